//! A peer that writes anything anywhere in the ring. Each end goes on or reports an error, and a
//! step past the ring's end meets a guard page.

use bellwire_core::ring::{Corrupt, Frame, INLINE_BYTES, PushError, mpsc, spsc};
use fastrand::Rng;

use crate::rig::{Mapping, PAYLOAD_BYTES, name};

const SLOTS: u32 = 4;
const SEEDS: u64 = 200;
const STEPS: u32 = 100;

/// How often each result has come, to show that the garbage was noticed and did not stop the test.
#[derive(Debug, Default)]
struct Results {
    pushed: u32,
    refused: u32,
    frames: u32,
    corrupt: u32,
}

struct Trial<'a> {
    memory: &'a Mapping,
    bytes: usize,
    payload_bytes: u32,
    seed: u64,
    rng: Rng,
    results: &'a mut Results,
}

impl Trial<'_> {
    /// Overwrites a word, most often one of the first in a line, with a value that may pass for true.
    fn scribble(&mut self) {
        let rng = &mut self.rng;
        let offset = match rng.bool() {
            true => rng.usize(..2 + SLOTS as usize) * 64 + rng.usize(..3) * 4,
            false => rng.usize(..self.bytes / 4) * 4,
        };
        let word = self.memory.start().as_ptr().wrapping_add(offset).cast::<u32>();
        // SAFETY: the word is aligned and in the mapping, and no other thread uses that.
        let old = unsafe { word.read_volatile() };
        let near = rng.u32(..=2 * SLOTS).wrapping_sub(SLOTS);
        let base = [0, old, self.payload_bytes, 1 << 31, rng.u32(..)][rng.usize(..5)];
        // SAFETY: as above.
        unsafe { word.write_volatile(base.wrapping_add(near)) };
    }

    fn push(&mut self, push: impl FnOnce(&[u8]) -> Result<(), PushError>) {
        let len = self.rng.usize(..=self.payload_bytes as usize);
        match push(&[0xa5; PAYLOAD_BYTES as usize][..len]) {
            Ok(()) => self.results.pushed += 1,
            Err(PushError::Full) => self.results.refused += 1,
            Err(error) => panic!("{error}, with seed {}", self.seed),
        }
    }

    fn judge(&mut self, popped: Option<Result<Frame<'_>, Corrupt>>) {
        let limit = INLINE_BYTES.max(self.payload_bytes as usize);
        match popped {
            None => {}
            Some(Ok(Frame { payload, .. })) => {
                let offset = payload.as_ptr().addr().wrapping_sub(self.memory.start().addr().get());
                let fits = payload.len() <= limit && offset <= self.bytes - payload.len();
                assert!(fits, "{} bytes at {offset}, with seed {}", payload.len(), self.seed);
                self.results.frames += 1;
            }
            Some(Err(Corrupt { claimed_len, .. })) => {
                assert!(claimed_len as usize > limit, "with seed {}", self.seed);
                self.results.corrupt += 1;
            }
        }
    }
}

/// Runs `trial` from many seeds, on rings with and without room outside their slots.
fn try_seeds(bytes: fn(u32) -> usize, trial: fn(&mut Trial<'_>)) {
    for payload_bytes in [8, PAYLOAD_BYTES] {
        let (results, bytes) = (&mut Results::default(), bytes(payload_bytes));
        for seed in 0..SEEDS {
            let (memory, rng) = (&Mapping::new(bytes), Rng::with_seed(seed));
            trial(&mut Trial { memory, bytes, payload_bytes, seed, rng, results });
        }
        let &mut Results { pushed, refused, frames, corrupt } = results;
        assert!(pushed.min(refused).min(frames).min(corrupt) >= 10, "{results:?}");
    }
}

#[test]
fn a_single_producer_ring_stays_inside_its_region() {
    fn shape(payload_bytes: u32) -> spsc::Shape {
        spsc::Shape::new(SLOTS, payload_bytes, 0).unwrap()
    }
    try_seeds(
        |payload_bytes| shape(payload_bytes).bytes(),
        |trial| {
            // The ends start from counters in the ring, which may be garbage too.
            (0..8).for_each(|_| trial.scribble());
            let (mut producer, mut consumer) =
                spsc::split(trial.memory.region(), shape(trial.payload_bytes)).unwrap();
            for _ in 0..STEPS {
                match trial.rng.u8(..3) {
                    0 => trial.scribble(),
                    1 => trial.push(|payload| producer.push([0, 0], payload)),
                    _ => trial.judge(consumer.pop().transpose()),
                }
            }
        },
    );
}

#[test]
fn a_shared_ring_stays_inside_its_region() {
    fn shape(payload_bytes: u32) -> mpsc::Shape {
        mpsc::Shape::new(SLOTS, payload_bytes).unwrap()
    }
    try_seeds(
        |payload_bytes| shape(payload_bytes).bytes(),
        |trial| {
            let (producer, mut consumer) =
                mpsc::split(trial.memory.region(), shape(trial.payload_bytes)).unwrap();
            // Stamps that lead in a circle make each push search for long, so a few must do.
            let refusals = trial.results.refused + 2;
            for _ in 0..STEPS {
                match trial.rng.u8(..3) {
                    0 => trial.scribble(),
                    1 if trial.results.refused < refusals => {
                        trial.push(|payload| producer.push(name(1), [0, 0], payload));
                    }
                    _ => trial.judge(consumer.pop().map(|(_, frame)| frame)),
                }
            }
        },
    );
}
