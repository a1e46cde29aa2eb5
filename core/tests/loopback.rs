//! The suites over a worker's link to itself.

mod suite;

use bellwire_core::transport::Loopback;
use suite::Fixture;
use suite::heap::Heap;

struct Itself;

impl Fixture for Itself {
    type Transport = Loopback<Heap>;
    type Address = ();

    const IS_REAL_TIME: bool = false;
    const IS_LOOPBACK: bool = true;

    fn new() -> Self {
        Self
    }

    fn transport(&mut self) -> (Loopback<Heap>, ()) {
        (Loopback::new(Heap::new()), ())
    }

    /// Only its own worker gives it work.
    fn is_signalled(&mut self, (): &(), _: &Loopback<Heap>) -> bool {
        false
    }
}

suite::tests!(Itself: frames, fetches, messages, data, memory);
