//! The model of one-sided operations.
//!
//! A window is memory that one connection reaches, by two keys whose paths may differ. It has a few
//! cells, and its user puts a fence between any two operations on a cell that do not commute. So what
//! each must find follows from the log of those before it.

use std::rc::Rc;
use std::sync::atomic::AtomicU32;

use bellwire_core::Error;
use bellwire_core::proto::Remote;
use bellwire_core::region::{Atomic, AtomicOp, Directory, Region};
use bellwire_core::transport::Key;

use crate::buffer::{Buffer, noise, to_vec};
use crate::model::{Kind, Message, Model};
use crate::net::{EndId, apply};

pub(crate) static REGIONS: Directory = Directory::new(0);

/// The first cells are words of 8 and 4 bytes. The others are slots for puts, with a word for
/// signals. Each cell's word is at 8 times its number, and the slots follow.
pub(crate) const WORDS: usize = 2;
pub(crate) const CELLS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    /// Fills the slot with the noise of its serial number, which is also its signal's value or tag.
    Put,
    PutAndWord,
    PutAndEvent,
    /// Of the slot from this offset on.
    Get(usize),
    Atomic(Atomic),
    Fetch(Atomic),
}

impl Work {
    pub(crate) fn commutes_with(self, other: Self) -> bool {
        match (self, other) {
            (Self::Get(_), Self::Get(_)) => true,
            (Self::Atomic(a), Self::Atomic(b)) => [a.op(), b.op()] == [AtomicOp::Add; 2],
            _ => false,
        }
    }

    fn is_put(self) -> bool {
        matches!(self, Self::Put | Self::PutAndWord | Self::PutAndEvent)
    }
}

/// Whether an operation takes effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Whole,
    Unknown,
    None,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) serial: u64,
    pub(crate) cell: usize,
    pub(crate) work: Work,
    pub(crate) effect: Effect,
    /// Whether its event has been sent, and whether it has arrived.
    pub(crate) event: [bool; 2],
}

#[derive(Debug)]
pub(crate) struct Window {
    /// The user's end.
    pub(crate) end: EndId,
    pub(crate) remotes: Vec<Remote>,
    /// Empty once it has been revoked.
    pub(crate) regions: Vec<Region>,
    pub(crate) device: Key,
    pub(crate) is_open: Rc<AtomicU32>,
    pub(crate) memory: Buffer,
    pub(crate) slot_len: usize,
    pub(crate) log: Vec<Entry>,
    /// How much of the log is before the last fence.
    pub(crate) fenced: usize,
    /// The last signal that was seen for each cell.
    pub(crate) signals: [u64; CELLS],
}

impl Window {
    pub(crate) fn is_revoked(&self) -> bool {
        self.regions.is_empty()
    }

    pub(crate) fn slot_offset(&self, cell: usize) -> usize {
        8 * CELLS + (cell - WORDS) * self.slot_len
    }

    pub(crate) fn contents(&self, serial: u64) -> &'static [u8] {
        noise(serial as usize, self.slot_len)
    }

    /// What a cell holds after the start of the log: a word, or the serial number of a put.
    pub(crate) fn value(&self, cell: usize, entries: usize) -> Option<u64> {
        let mut value = Some(0);
        for entry in self.log[..entries].iter().filter(|entry| entry.cell == cell) {
            value = match (entry.work, entry.effect) {
                (Work::Get(_), _) | (_, Effect::None) => value,
                (_, Effect::Unknown) => None,
                (Work::Atomic(it) | Work::Fetch(it), _) => {
                    value.or((it.op() == AtomicOp::Swap).then_some(0)).map(|word| apply(it, word))
                }
                _ => Some(entry.serial),
            };
        }
        value
    }

    fn word(&self, cell: usize) -> u64 {
        self.regions[0].load(8 * cell).unwrap()
    }

    /// Whether nothing after `serial` may have changed the cell.
    fn is_last(&self, cell: usize, serial: u64) -> bool {
        let mut later = self.log.iter().rev().take_while(|entry| entry.serial > serial);
        !later.any(|entry| entry.cell == cell && !matches!(entry.work, Work::Get(_)))
    }

    #[track_caller]
    fn check_slot(&self, cell: usize, serial: u64) {
        let slot = self.memory.view().split_at(self.slot_offset(cell)).1.split_at(self.slot_len).0;
        assert!(to_vec(slot) == self.contents(serial), "put {serial} is not there");
    }

    /// Checks what a flush after `serial` promises. Returns how many puts that proved.
    pub(crate) fn check_flushed(&self, serial: u64) -> usize {
        let (entries, mut proved) = (self.log.partition_point(|it| it.serial <= serial), 0);
        for entry in self.log[..entries].iter().filter(|it| it.effect == Effect::Whole) {
            assert!(entry.work != Work::PutAndEvent || entry.event[1], "no event: {entry:?}");
            let has_signal = entry.work == Work::PutAndWord;
            assert!(!has_signal || self.word(entry.cell) >= entry.serial, "no signal: {entry:?}");
        }
        for cell in (0..CELLS).filter(|&cell| self.is_last(cell, serial)) {
            match self.value(cell, entries) {
                Some(word) if cell < WORDS => assert_eq!(self.word(cell), word, "wrong word"),
                Some(put) => {
                    self.check_slot(cell, put);
                    proved += usize::from(put != 0);
                }
                None => {}
            }
        }
        proved
    }

    /// Checks what a get or a fetch found. Returns whether the model knew.
    pub(crate) fn check_found(&self, place: usize, buffer: &Buffer, word: u64) -> bool {
        let entry = self.log[place];
        match (entry.work, self.value(entry.cell, place)) {
            (Work::Fetch(_), Some(expected)) => assert_eq!(word, expected, "{entry:?}"),
            (Work::Get(from), Some(put)) => {
                assert!(buffer.holds(&self.contents(put)[from..]), "wrong bytes: {entry:?}");
            }
            _ => return false,
        }
        true
    }

    fn check_signal(&self, entry: &Entry) {
        assert_ne!(entry.effect, Effect::None, "a signal of what was never seen");
        if self.is_last(entry.cell, entry.serial) {
            self.check_slot(entry.cell, entry.serial);
        }
    }
}

/// The tag of an event names its entry.
pub(crate) fn event_tag(window: usize, place: usize) -> u64 {
    (window as u64) << 32 | (place as u64) << 8 | 3
}

impl Model {
    fn event(&mut self, tag: u64) -> (&mut Window, usize) {
        (&mut self.windows[(tag >> 32) as usize], tag as u32 as usize >> 8)
    }

    pub(crate) fn on_event_sent(&mut self, end: EndId, tag: u64) {
        let (window, place) = self.event(tag);
        assert!(!std::mem::replace(&mut window.log[place].event[0], true), "an event came twice");
        self.launch(Message {
            tag,
            ..Message::new(self.messages.len(), Kind::Tagged, end ^ 1, &[])
        });
    }

    /// Returns whether the event becomes a message.
    pub(crate) fn on_event(&mut self, tag: u64) -> bool {
        let (window, place) = self.event(tag);
        window.log[place].event[1] = true;
        if !window.is_revoked() {
            window.check_signal(&window.log[place]);
        }
        !window.is_revoked()
    }

    /// Checks that each new signal which a node may have caused has its data.
    pub(crate) fn check_signals(&mut self, node: usize) {
        self.ledgers[node].windows.retain(|&index| !self.windows[index].is_revoked());
        for &index in &self.ledgers[node].windows {
            let window = &mut self.windows[index];
            for cell in WORDS..CELLS {
                let serial = window.word(cell);
                if std::mem::replace(&mut window.signals[cell], serial) != serial {
                    let entry = window.log.iter().rfind(|entry| entry.serial == serial);
                    window.check_signal(entry.expect("a signal from nowhere"));
                }
            }
        }
    }

    /// Whether a connection has had a key go stale, which a flush or a signal may then report.
    pub(crate) fn has_stale_key(&self, end: EndId) -> bool {
        self.channels[&end].windows.iter().any(|&window| self.windows[window].is_revoked())
    }

    /// Notes how an operation ended, at once or later.
    pub(crate) fn check_remote(
        &mut self,
        (index, place): (usize, usize),
        buffer: &Buffer,
        result: Result<(), Error>,
    ) {
        let (end, entry) = (self.windows[index].end, self.windows[index].log[place]);
        let contents = self.windows[index].contents(entry.serial);
        assert!(!entry.work.is_put() || buffer.holds(contents), "a put's buffer was written");
        assert!(buffer.is_blank_from(buffer.len()), "written outside the buffer");
        match result {
            Ok(()) => assert!(!buffer.has_failed()),
            Err(Error::Cancelled | Error::TimedOut) => {
                assert!(entry.work.is_put() || buffer.holds(&[]), "unseen, yet written");
            }
            Err(Error::CancelledMidway | Error::TimedOutMidway) => {}
            Err(Error::Datatype) => assert!(buffer.has_failed()),
            Err(Error::StaleKey) => assert!(self.has_stale_key(end)),
            Err(Error::OutOfMemory) => assert!(self.may_refuse),
            Err(Error::Queue(_)) => assert!(self.channels[&end].cause.is_some()),
            Err(error) => self.check_cause(end, error),
        }
        self.windows[index].log[place].effect = match result {
            Ok(()) => Effect::Whole,
            Err(Error::Cancelled | Error::TimedOut) => Effect::None,
            Err(_) => Effect::Unknown,
        };
    }
}
