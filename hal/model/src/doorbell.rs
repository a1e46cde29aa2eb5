//! The registers: what a driver reaches without the fabric's lock, and so from an interrupt.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicUsize};

use crate::bus::{Span, be};
use crate::table::Name;

/// In `owner`: a queue has this register. In `value`: it has been rung.
const SET: u32 = 1 << 31;
/// In `value`: a doorbell came before its record.
const STALE: u32 = 1 << 30;

fn tag(name: Name) -> u32 {
    SET | u32::from(name.nic) << 24 | name.number
}

/// One queue's doorbell, in the slot that the queue has in its table.
pub(crate) struct Register {
    owner: AtomicU32,
    /// The address of the word that must be stored before the doorbell, or zero.
    record: AtomicUsize,
    /// The end of the newest WQE, or a completion queue's arm word.
    value: AtomicU32,
    events: AtomicU32,
}

impl Register {
    pub(crate) const fn new() -> Self {
        Self {
            owner: AtomicU32::new(0),
            record: AtomicUsize::new(0),
            value: AtomicU32::new(0),
            events: AtomicU32::new(0),
        }
    }

    pub(crate) fn find(registers: &[Self], name: Name) -> Option<&Self> {
        let tag = Some(tag(name)).filter(|_| name.number < 1 << 24)?;
        // ORDERING: pairs with the store in `open`.
        registers.iter().find(|register| register.owner.load(Acquire) == tag)
    }

    pub(crate) fn open(&self, name: Name, record: Option<Span>, first: u16) {
        self.record.store(record.map_or(0, Span::address), Relaxed);
        self.value.store(first.into(), Relaxed);
        self.events.store(0, Relaxed);
        // ORDERING: pairs with the load in `find`.
        self.owner.store(tag(name), Release);
    }

    pub(crate) fn close(&self) {
        self.owner.store(0, Relaxed);
    }

    pub(crate) fn rewind(&self) {
        self.value.store(0, Relaxed);
    }

    fn record(&self) -> Option<u32> {
        // SAFETY: whoever made the queue keeps its record valid for doorbells that have begun.
        unsafe { Span::new(self.record.load(Relaxed) as u64, 4, 4) }.map(|word| word.counter(0))
    }

    /// Takes the first eight bytes of a WQE. Threads that share a queue may ring out of order, and
    /// their record may be ahead.
    pub(crate) fn ring_send(&self, control: [u8; 8]) {
        let at_or_past = |counter: u32, mark: u32| counter.wrapping_sub(mark) & 0xffff <= 0x8000;
        let blocks = u32::from(control[7] & 0x3f).div_ceil(4).max(1);
        let end = (be(&control[1..3]) as u32 + blocks) & 0xffff;
        let stale =
            if self.record().is_none_or(|record| at_or_past(record, end)) { 0 } else { STALE };
        let advance = |old| if at_or_past(end, old) { old & STALE | end } else { old } | stale;
        // ORDERING: pairs with the load in `rung`, so that the NIC sees the WQEs.
        let _ = self.value.fetch_update(Release, Relaxed, |old| Some(advance(old)));
    }

    /// The counter after the newest WQE that was rung, and whether any record was stale.
    pub(crate) fn rung(&self) -> (u16, bool) {
        // ORDERING: pairs with the update in `ring_send`.
        let value = self.value.load(Acquire);
        (value as u16, value & STALE != 0)
    }

    pub(crate) fn arm(&self, word: u32) {
        let stale = if self.record() == Some(word) { 0 } else { STALE };
        self.value.store(SET | stale | word & !STALE, Relaxed);
    }

    /// The latest arm word, or an error, once, if its record did not hold it.
    pub(crate) fn armed(&self) -> Result<Option<u32>, ()> {
        let value = self.value.load(Relaxed);
        if value & STALE == 0 {
            return Ok((value & SET != 0).then_some(value & !SET));
        }
        let _ = self.value.compare_exchange(value, 0, Relaxed, Relaxed);
        Err(())
    }

    pub(crate) fn raise_event(&self) {
        // ORDERING: pairs with the load in `events`, so that its caller sees the CQE.
        self.events.fetch_add(1, Release);
    }

    pub(crate) fn events(&self) -> u32 {
        // ORDERING: pairs with the update in `raise_event`.
        self.events.load(Acquire)
    }
}
