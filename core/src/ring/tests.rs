//! What needs a ring's private state: counters that start just below a wrap.
