//! Fetches that the sender relays through its lane, which real machines choose only at times.

use bellwire_core::transport::{Key, Transport};

use crate::suite::bench::{Bench, End};
use crate::suite::buffer::noise;
use crate::system::Machine;

const LEN: usize = (5 << 18) + 1;

/// `b` fetches from `a`, which has a lane.
struct Pair {
    bench: Bench<Machine<false>>,
    a: End,
    b: End,
}

impl Pair {
    /// A pair that has found the relay quicker.
    fn relaying() -> Self {
        let (bench, a, b) = Bench::pair();
        let mut pair = Self { bench, a, b };
        assert_eq!(pair.fetch(0, LEN), LEN, "the first fetch was relayed");
        (1..24).for_each(|name| _ = pair.fetch(name, LEN));
        assert_eq!(pair.fetch(24, LEN), 0);
        pair
    }

    /// Keeps the lane in use, as offers do.
    fn chat(&mut self) {
        self.bench.send(self.a, 0, 8);
        self.bench.expect(self.b, 0, 8);
    }

    /// How much the system has copied since the last call.
    fn copied(&mut self) -> usize {
        std::mem::take(&mut self.bench.fixture.system().copied_bytes)
    }

    fn withdraw(&mut self, key: Key) {
        self.bench.transport(self.a.node).withdraw(self.a.link, key);
    }

    /// Checks one fetch, and returns how much of it the system copied.
    fn fetch(&mut self, name: usize, len: usize) -> usize {
        self.chat();
        self.copied();
        let (key, _) = self.bench.expose(self.a, noise(name, LEN));
        let target = self.bench.get(self.b, key, len, 0);
        assert_eq!(self.bench.got(0), Ok(()));
        assert!(target.holds(noise(name, len)), "wrong bytes in {len}");
        self.withdraw(key);
        self.copied()
    }

    fn run(&mut self, steps: usize) {
        (0..steps).for_each(|_| _ = self.bench.step());
    }
}

/// Before the plea, in each of the pleas, and after the last piece.
const STEPS: [usize; 8] = [0, 1, 2, 3, 9, 20, 37, 200];

#[test]
fn a_relay_fills_its_buffer_and_no_more() {
    let mut pair = Pair::relaying();
    for len in [65_536, 98_305, 512 << 10, (512 << 10) + 1, LEN - 1] {
        let relayed = (0..4).filter(|&name| pair.fetch(name, len) == 0).count();
        assert!(relayed >= 2, "{relayed} of {len} bytes");
    }
    assert_eq!(pair.fetch(0, 65_535), 65_535);
}

#[test]
fn fetches_in_a_row_get_their_own_pieces() {
    let mut pair = Pair::relaying();
    let targets = [1, 2, 3, 4, 5].map(|token| {
        let (key, _) = pair.bench.expose(pair.a, noise(token as usize, LEN));
        (token, pair.bench.get(pair.b, key, LEN, token))
    });
    for (token, target) in targets {
        assert_eq!(pair.bench.got(token), Ok(()));
        assert!(target.holds(noise(token as usize, LEN)), "wrong bytes for {token}");
    }
    assert!(pair.copied() <= LEN, "more than one trial of halves");
}

#[test]
fn a_sender_that_stops_delays_nothing_and_its_late_pieces_are_ignored() {
    for steps in STEPS {
        let mut pair = Pair::relaying();
        let (key, _) = pair.bench.expose(pair.a, noise(1, LEN));
        let target = pair.bench.get(pair.b, key, LEN, 1);
        pair.run(steps);
        pair.bench.nodes[pair.a.node].is_stopped = true;
        assert_eq!(pair.bench.got(1), Ok(()));
        assert!(target.holds(noise(1, LEN)), "wrong bytes after {steps} steps");
        assert_eq!(pair.copied() == 0, steps >= 20, "after {steps} steps");
        target.wipe();

        pair.bench.nodes[pair.a.node].is_stopped = false;
        pair.fetch(2, LEN);
        pair.bench.settle();
        assert!(target.holds(&[]), "written after its event");
    }
}

#[test]
fn a_buffer_that_is_taken_back_never_passes_for_relayed() {
    for steps in STEPS {
        let mut pair = Pair::relaying();
        let (key, source) = pair.bench.expose(pair.a, noise(1, LEN));
        let target = pair.bench.get(pair.b, key, LEN, 1);
        pair.run(steps);
        pair.withdraw(key);
        source.wipe();
        assert_eq!(pair.bench.got(1).is_ok(), steps == 200, "after {steps} steps");
        assert!(steps != 200 || target.holds(noise(1, LEN)));
        pair.fetch(2, LEN);
    }
}

#[test]
fn a_fetch_that_is_cut_short_ends_and_is_written_no_more() {
    let cuts: [fn(&mut Pair); 3] = [
        |pair| pair.bench.transport(pair.b.node).stop_get(pair.b.link, 1),
        |pair| _ = pair.bench.close(pair.b),
        |pair| pair.bench.nodes[pair.a.node].transport = None,
    ];
    for (cut, steps) in cuts.into_iter().flat_map(|cut| [0, 3, 20].map(|steps| (cut, steps))) {
        let mut pair = Pair::relaying();
        let (key, _) = pair.bench.expose(pair.a, noise(1, LEN));
        let target = pair.bench.get(pair.b, key, LEN, 1);
        pair.run(steps);
        cut(&mut pair);
        assert!(pair.bench.got(1).is_err(), "after {steps} steps");
        target.wipe();
        pair.bench.settle();
        assert!(target.holds(&[]), "written after its event");
    }
}
