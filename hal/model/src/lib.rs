//! An executable ConnectX.

#![no_std]
