//! Receive queues, private and shared.

use crate::bus::{Buffers, be};
use crate::keys::{Keyed, Keys};
use crate::ring::{Ring, Shape};
use crate::table::Object;
use crate::{Access, Cause, Refused, RingConfig};

/// The key that ends a list shorter than its stride.
const END_OF_LIST: u64 = 0x100;

pub(crate) struct ReceiveQueue {
    ring: Ring,
    pub(crate) taken: u16,
    /// In a shared queue, the slot that the last receive linked to.
    next_slot: Option<u16>,
}

impl Object for ReceiveQueue {
    const KIND: &'static str = "shared receive queue";
}

impl ReceiveQueue {
    /// # Safety
    ///
    /// The ring and the record stay valid while the result is in use.
    pub(crate) unsafe fn new(config: RingConfig, shared: bool) -> Result<Self, Refused> {
        let shape = Shape::work_queue(if shared { 32..=512 } else { 16..=512 });
        // SAFETY: the caller's promise.
        let ring = unsafe { Ring::new(config, &shape) }?;
        let next_slot = shared.then_some((config.first % ring.entries) as u16);
        Ok(Self { ring, taken: config.first as u16, next_slot })
    }

    pub(crate) fn rewind(&mut self) {
        self.taken = 0;
    }

    /// Takes the next receive, and returns what its CQE will call it: its counter, or in a shared
    /// queue its slot.
    pub(crate) fn take(&mut self) -> Result<Option<u16>, Cause> {
        match (self.ring.record.counter(0) as u16).wrapping_sub(self.taken) {
            0 => return Ok(None),
            posted if u32::from(posted) > self.ring.entries => return Err(Cause::ReceiveOverrun),
            _ => {}
        }
        let receive = self.next_slot.unwrap_or(self.taken);
        if let Some(next_slot) = &mut self.next_slot {
            if u32::from(receive) >= self.ring.entries {
                return Err(Cause::BadLink(receive));
            }
            *next_slot = u16::from_be_bytes(self.ring.entry(receive.into()).bytes(2));
        }
        self.taken = self.taken.wrapping_add(1);
        Ok(Some(receive))
    }

    /// The first `len` bytes of a receive. Segments that those do not reach go unchecked.
    pub(crate) fn buffers(
        &self,
        receive: u16,
        len: usize,
        keys: &Keys,
        nic: u8,
    ) -> Result<Buffers, Cause> {
        let entry = self.ring.entry(receive.into());
        let first = if self.next_slot.is_some() { 16 } else { 0 };
        let mut segments = (first..entry.len())
            .step_by(16)
            .map(|offset| entry.bytes::<16>(offset))
            .take_while(|segment| be(&segment[4..8]) != END_OF_LIST);
        let (mut buffers, mut room) = (Buffers::default(), 0);
        while room < len {
            let segment = segments.next().ok_or(Cause::BadLength { len, limit: room })?;
            let (place, segment_len) = Keyed::from_data_segment(&segment)?;
            let used = segment_len.min(len - room);
            buffers.push(place.resolve(keys, nic, used, Access::LOCAL_WRITE)?);
            room += used;
        }
        Ok(buffers)
    }
}
