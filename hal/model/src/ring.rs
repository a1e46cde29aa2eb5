//! A ring and its doorbell record, once their sizes have been checked.

use core::ops::RangeInclusive;

use crate::bus::Span;
use crate::{Refused, RingConfig};

/// What one kind of ring may look like.
pub(crate) struct Shape {
    pub(crate) entry_bytes: RangeInclusive<u32>,
    pub(crate) counter_bits: u32,
    pub(crate) max_entries: u32,
    pub(crate) record_bytes: usize,
}

impl Shape {
    pub(crate) const fn work_queue(entry_bytes: RangeInclusive<u32>) -> Self {
        Self { entry_bytes, counter_bits: 16, max_entries: 1 << 15, record_bytes: 4 }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Ring {
    pub(crate) memory: Span,
    pub(crate) record: Span,
    pub(crate) entries: u32,
    pub(crate) entry_bytes: usize,
}

impl Ring {
    /// # Safety
    ///
    /// The ring and the record stay valid while the result is in use.
    pub(crate) unsafe fn new(config: RingConfig, shape: &Shape) -> Result<Self, Refused> {
        let RingConfig { address, entries, entry_bytes, record, first } = config;
        if !entries.is_power_of_two() || entries > shape.max_entries {
            return Err(Refused::Invalid("the ring's length is too large or no power of two"));
        }
        if !entry_bytes.is_power_of_two() || !shape.entry_bytes.contains(&entry_bytes) {
            return Err(Refused::Invalid("this kind of ring has no entries of that size"));
        }
        let entry_bytes = entry_bytes as usize;
        let bad_address = Refused::Invalid("the ring or its record is null or misaligned");
        // SAFETY: the caller's promise.
        let memory =
            unsafe { Span::new(address, entries as usize * entry_bytes, entry_bytes.min(64)) };
        // SAFETY: the caller's promise.
        let record = unsafe { Span::new(record, shape.record_bytes, 4) };
        let (memory, record) = memory.zip(record).ok_or(bad_address)?;
        if first != 0 {
            record.write(&(first % (1 << shape.counter_bits)).to_be_bytes());
        }
        Ok(Self { memory, record, entries, entry_bytes })
    }

    pub(crate) fn offset(&self, counter: u32) -> usize {
        (counter % self.entries) as usize * self.entry_bytes
    }

    pub(crate) fn entry(&self, counter: u32) -> Span {
        self.memory.part(self.offset(counter), self.entry_bytes)
    }
}
