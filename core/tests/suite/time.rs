//! The clock of a test, and the two ways to wait by it.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bellwire_hal::Clock;

/// How long a test waits for what must happen.
const PATIENCE_NS: u64 = 60_000_000_000;
/// How long it waits for what must not.
const QUIET_NS: u64 = 25_000_000;
const PAUSE_NS: u64 = 100_000;

#[derive(Clone)]
pub(crate) enum Time {
    Real(Instant),
    Virtual(Rc<Cell<u64>>),
}

impl Clock for Time {
    fn now_ns(&self) -> u64 {
        match self {
            Self::Real(start) => start.elapsed().as_nanos() as u64,
            Self::Virtual(now_ns) => now_ns.get(),
        }
    }
}

impl Time {
    pub(super) fn new(is_real: bool) -> Self {
        if is_real { Self::Real(Instant::now()) } else { Self::Virtual(Rc::default()) }
    }

    /// Calls `step` until it returns `None`. Otherwise it returns whether anything happened.
    #[track_caller]
    pub(super) fn run(&self, step: &mut dyn FnMut() -> Option<bool>) {
        let deadline_ns = self.now_ns() + PATIENCE_NS;
        while let Some(was_busy) = step() {
            match self {
                Self::Real(_) if was_busy => {}
                Self::Real(_) => std::thread::sleep(Duration::from_nanos(PAUSE_NS)),
                Self::Virtual(now_ns) => {
                    now_ns.set(now_ns.get() + if was_busy { PAUSE_NS / 20 } else { PAUSE_NS });
                }
            }
            assert!(self.now_ns() < deadline_ns, "waited in vain");
        }
    }

    /// Calls `step` until nothing has happened for a while.
    #[track_caller]
    pub(super) fn run_until_quiet(&self, step: &mut dyn FnMut() -> bool) {
        let mut busy_ns = self.now_ns();
        self.run(&mut || {
            let was_busy = step();
            if was_busy {
                busy_ns = self.now_ns();
            }
            (self.now_ns() < busy_ns + QUIET_NS).then_some(was_busy)
        });
    }
}
