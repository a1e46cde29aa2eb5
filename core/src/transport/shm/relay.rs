//! Asking a sender to put an exposed buffer in its lane, a piece at a time.
//!
//! The sender keeps no record and may stop at any piece, for want of room or of a lane. The receiver
//! soon gives up on one that has stopped or is away, reads the rest itself, and ignores late pieces.

/// The most that one plea asks for. Two may be unanswered, which a lane has room for.
const PLEA_BYTES: usize = 512 << 10;
/// How long the receiver waits for the next piece.
const PATIENCE_NS: u64 = 20_000;
/// The same, while each piece costs the sender page faults.
const COLD_PATIENCE_NS: u64 = 500_000;

#[derive(Debug)]
pub(super) struct Relay {
    /// The bytes before this have been asked for.
    pub(super) asked: usize,
    wait: Wait,
    is_cold: bool,
}

#[derive(Debug)]
enum Wait {
    /// A piece has just come, and the next is likely to be there before the clock could be read.
    Unlikely,
    Untimed,
    Since(u64),
}

impl Relay {
    pub(super) fn new(is_cold: bool) -> Self {
        Self { asked: 0, wait: Wait::Unlikely, is_cold }
    }

    /// How much more of `len` bytes to ask for, when `ahead` are yet to come.
    pub(super) fn next_plea(&self, len: usize, ahead: usize) -> Option<usize> {
        Some(len.wrapping_sub(self.asked).min(PLEA_BYTES))
            .filter(|&more| more != 0 && ahead <= PLEA_BYTES)
    }

    pub(super) fn note_piece(&mut self) {
        self.wait = Wait::Unlikely;
    }

    pub(super) fn is_overdue(&mut self, now_ns: impl FnOnce() -> Option<u64>) -> bool {
        self.wait = match self.wait {
            Wait::Unlikely => Wait::Untimed,
            Wait::Untimed => Wait::Since(now_ns().unwrap_or(0)),
            Wait::Since(then) => {
                let patience_ns = if self.is_cold { COLD_PATIENCE_NS } else { PATIENCE_NS };
                return now_ns().is_none_or(|now| now.wrapping_sub(then) > patience_ns);
            }
        };
        false
    }
}
