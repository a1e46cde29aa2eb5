//! Writing completions: ownership, scattered data, compression and events.

use crate::bus::be;
use crate::error::Syndrome;
use crate::faults::Dice;
use crate::ring::{Ring, Shape};
use crate::table::Object;
use crate::{Cause, Counters, CqConfig, Refused};

/// The consumer index has 24 bits.
const INDEX_MASK: u32 = 0xff_ffff;
const MAX_MINIS: usize = 7;

/// The high nibble of a CQE's last byte.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Requester = 0,
    WriteWithImmediate = 1,
    Send = 2,
    SendWithImmediate = 3,
    RequesterError = 13,
    ResponderError = 14,
}

/// A payload that travels in its CQE.
pub(crate) type Scattered = heapless::Vec<u8, 64>;

/// What a completion says. The last four fields are a responder's.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Cqe {
    pub(crate) kind: Kind,
    pub(crate) queue: u32,
    pub(crate) user_index: u32,
    pub(crate) counter: u16,
    pub(crate) wqe_opcode: u8,
    pub(crate) len: u32,
    pub(crate) syndrome: u8,
    pub(crate) scattered: Scattered,
    pub(crate) immediate: [u8; 4],
    pub(crate) solicited: bool,
    pub(crate) source_lid: u16,
    /// The routing-header flag, the service level and the source's queue number.
    pub(crate) source: u32,
}

impl Cqe {
    pub(crate) fn new(kind: Kind, queue: u32, user_index: u32, counter: u16) -> Self {
        Self {
            kind,
            queue,
            user_index,
            counter,
            wqe_opcode: 0,
            len: 0,
            syndrome: 0,
            scattered: Scattered::new(),
            immediate: [0; 4],
            solicited: false,
            source_lid: 0,
            source: 0,
        }
    }

    pub(crate) fn failed(self, syndrome: Syndrome) -> Self {
        let kind =
            if self.kind == Kind::Requester { Kind::RequesterError } else { Kind::ResponderError };
        Self { kind, syndrome: syndrome as u8, ..self }
    }

    /// Whether a driver can rebuild this from a compressed entry and the completion before it.
    fn follows(&self, last: &Self) -> bool {
        let in_sequence =
            self.kind == Kind::Requester || last.counter.checked_add(1) == Some(self.counter);
        let rebuilt = Self {
            counter: self.counter,
            wqe_opcode: self.wqe_opcode,
            len: self.len,
            ..last.clone()
        };
        in_sequence && self.syndrome == 0 && self.scattered.is_empty() && rebuilt == *self
    }

    fn compressed(&self) -> [u8; 8] {
        // A responder's counter means nothing here, so a driver that trusts it is caught.
        let counter = if self.kind == Kind::Requester { self.counter } else { !self.counter };
        (u64::from(counter) << 48 | u64::from(self.wqe_opcode) << 40 | u64::from(self.len))
            .to_be_bytes()
    }

    /// A 128-byte slot, less ownership. A 64-byte slot is its second half.
    fn encode(&self) -> [u8; 128] {
        let mut slot = [0; 128];
        let (front, cqe) = slot.split_at_mut(64);
        cqe[22..24].copy_from_slice(&self.source_lid.to_be_bytes());
        cqe[24..28].copy_from_slice(&self.source.to_be_bytes());
        cqe[32..36].copy_from_slice(&self.user_index.to_be_bytes());
        cqe[36..40].copy_from_slice(&self.immediate);
        cqe[44..48].copy_from_slice(&self.len.to_be_bytes());
        cqe[55] = self.syndrome;
        cqe[56..60].copy_from_slice(&(u32::from(self.wqe_opcode) << 24 | self.queue).to_be_bytes());
        cqe[60..62].copy_from_slice(&self.counter.to_be_bytes());
        cqe[63] = (self.kind as u8) << 4 | u8::from(self.solicited) << 1;
        match self.scattered.len() {
            0 => {}
            len @ ..=32 => {
                cqe[..len].copy_from_slice(&self.scattered);
                cqe[63] |= 0x04;
            }
            len => {
                front[..len].copy_from_slice(&self.scattered);
                cqe[63] |= 0x08;
            }
        }
        slot
    }
}

pub(crate) struct CompletionQueue {
    pub(crate) ring: Ring,
    config: CqConfig,
    /// The index after the last completion, counting those in `minis`.
    produced: u32,
    /// The index after the last solicited or failed one.
    urgent: Option<u32>,
    last: Option<Cqe>,
    minis: heapless::Vec<[u8; 8], MAX_MINIS>,
    /// The sequence number of the arm word that raised the last event.
    answered: Option<u32>,
    ruined: bool,
}

impl Object for CompletionQueue {
    const KIND: &'static str = "completion queue";
}

impl CompletionQueue {
    /// # Safety
    ///
    /// The ring and the record stay valid while the result is in use.
    pub(crate) unsafe fn new(config: CqConfig) -> Result<Self, Refused> {
        let shape = Shape {
            entry_bytes: 64..=128,
            counter_bits: 24,
            max_entries: 1 << 22,
            record_bytes: 8,
        };
        Ok(Self {
            // SAFETY: the caller's promise.
            ring: unsafe { Ring::new(config.ring, &shape) }?,
            config,
            produced: config.ring.first,
            urgent: None,
            last: None,
            minis: heapless::Vec::new(),
            answered: None,
            ruined: false,
        })
    }

    pub(crate) fn can_scatter(&self, len: usize) -> bool {
        (1..=self.ring.entry_bytes / 2).contains(&len)
    }

    /// Adds a completion. A compressed one waits for company until [`flush`](Self::flush).
    pub(crate) fn push(
        &mut self,
        cqe: Cqe,
        dice: &mut Dice,
        counters: &mut Counters,
    ) -> Result<(), Cause> {
        if self.ruined {
            return Ok(());
        }
        let unread = || self.produced.wrapping_sub(self.ring.record.counter(0)) & INDEX_MASK;
        if !self.config.ignore_overrun && unread() >= self.ring.entries {
            self.ruined = true;
            return Err(Cause::CqOverrun);
        }
        let compress = self.config.compression
            && self.last.as_ref().is_some_and(|last| cqe.follows(last))
            && dice.one_in(dice.faults.compress);
        if !compress || self.minis.is_full() {
            self.flush();
        }
        if !compress || self.minis.push(cqe.compressed()).is_err() {
            self.store(self.produced, cqe.encode());
        }
        self.produced = self.produced.wrapping_add(1);
        if cqe.solicited || cqe.syndrome != 0 {
            self.urgent = Some(self.produced);
        }
        counters.completions += 1;
        counters.completion_wraps += u64::from(self.produced & INDEX_MASK == 0);
        counters.compressed += u64::from(compress);
        counters.scattered += u64::from(!cqe.scattered.is_empty());
        self.last = Some(cqe);
        Ok(())
    }

    /// Writes the waiting compressed entries to the first of their slots, and leaves the others.
    pub(crate) fn flush(&mut self) {
        let Some(more) = self.minis.len().checked_sub(1) else { return };
        let mut slot = [0; 128];
        slot[64..][..8 * (more + 1)].copy_from_slice(self.minis.as_flattened());
        slot[127] = (more as u8) << 4 | 0x0c;
        self.store(self.produced.wrapping_sub(more as u32 + 1), slot);
        self.minis.clear();
    }

    fn store(&self, index: u32, slot: [u8; 128]) {
        let (entry, lap) = (self.ring.entry(index), (index / self.ring.entries) as u8);
        entry.write(&slot[128 - entry.len()..126]);
        let signature = if self.config.compression { lap } else { 0 };
        entry.hand_over(entry.len() - 2, [signature, slot[127] | lap & 1]);
    }

    /// Whether an arm word calls for an event now. One that repeats the last sequence number has
    /// had its answer.
    pub(crate) fn answers(&mut self, arm: u32) -> bool {
        let [flags, index @ ..] = arm.to_be_bytes();
        let sequence = Some(u32::from(flags >> 4 & 3));
        let newest = if flags & 1 == 0 { Some(self.produced) } else { self.urgent };
        let is_news = |newest: u32| {
            (1..1 << 23).contains(&(newest.wrapping_sub(be(&index) as u32) & INDEX_MASK))
        };
        let due = sequence != self.answered && self.last.is_some() && newest.is_some_and(is_news);
        if due {
            self.answered = sequence;
        }
        due
    }
}
