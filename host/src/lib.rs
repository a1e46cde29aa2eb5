//! Fast, safe messages between threads and processes.
