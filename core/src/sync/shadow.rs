//! loom's atomics cannot overlay bytes, so under loom the memory has a shadow: an atomic for every
//! word, and an `UnsafeCell` for every 16 bytes, through which each plain access is declared.

extern crate std;

use core::ptr::NonNull;
use std::{sync::Arc, vec::Vec};

use loom::cell::UnsafeCell;

use super::AtomicU32;

#[derive(Debug)]
struct Shadow {
    start: NonNull<u8>,
    words: Vec<AtomicU32>,
    cells: Vec<UnsafeCell<()>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Place {
    shadow: Arc<Shadow>,
    offset: usize,
}

#[allow(clippy::arithmetic_side_effects, clippy::indexing_slicing, reason = "a model may panic")]
impl Place {
    #[allow(clippy::arc_with_non_send_sync, reason = "loom runs one thread at a time")]
    pub(crate) fn new(start: NonNull<u8>, len: usize) -> Self {
        let words = (0..len / 4).map(|_| AtomicU32::new(0)).collect();
        let cells = (0..len / 16).map(|_| UnsafeCell::new(())).collect();
        Self { shadow: Arc::new(Shadow { start, words, cells }), offset: 0 }
    }

    pub(crate) unsafe fn add(&self, offset: usize) -> Self {
        Self { shadow: self.shadow.clone(), offset: self.offset + offset }
    }

    pub(crate) unsafe fn word(&self, offset: usize) -> &AtomicU32 {
        &self.shadow.words[(self.offset + offset) / 4]
    }

    pub(crate) fn for_reading(&self, len: usize) -> *const u8 {
        self.cells(len).iter().for_each(|cell| cell.with(|_| ()));
        self.shadow.start.as_ptr().wrapping_add(self.offset)
    }

    pub(crate) fn for_writing(&self, len: usize) -> *mut u8 {
        self.cells(len).iter().for_each(|cell| cell.with_mut(|_| ()));
        self.shadow.start.as_ptr().wrapping_add(self.offset)
    }

    fn cells(&self, len: usize) -> &[UnsafeCell<()>] {
        &self.shadow.cells[self.offset / 16..(self.offset + len).div_ceil(16)]
    }
}
