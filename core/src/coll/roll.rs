//! A table that is filled from the front, and keeps its memory when it is emptied.

use crate::array::Array;
use crate::memory::{ChunkSource, OutOfMemory};

#[derive(Debug)]
pub(super) struct Roll<T, S: ChunkSource> {
    table: Array<T, S>,
    len: usize,
}

impl<T: Default, S: ChunkSource> Roll<T, S> {
    pub(super) fn new(source: S) -> Self {
        Self { table: Array::new(source), len: 0 }
    }

    #[inline]
    pub(super) fn get(&self) -> &[T] {
        self.table.get(..self.len).unwrap_or_default()
    }

    pub(super) fn push(&mut self, entry: T) -> Result<(), OutOfMemory> {
        if self.len == self.table.len() {
            self.table.reserve(self.len.saturating_add(1).max(16))?;
        }
        *self.table.get_mut(self.len).ok_or(OutOfMemory)? = entry;
        self.len = self.len.wrapping_add(1);
        Ok(())
    }

    /// Empties it, and makes room for `len` entries.
    pub(super) fn restart(&mut self, len: usize) -> Result<(), OutOfMemory> {
        self.len = 0;
        self.table.reserve(len)
    }

    pub(super) fn pop(&mut self) {
        self.len = self.len.saturating_sub(1);
    }
}
