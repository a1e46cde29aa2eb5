//! Runs of a seeded test. `BELLWIRE_TEST_SEED` replays one, and `BELLWIRE_TEST_SEEDS` says how many.

/// Prints the way to replay a run that panics.
struct Replay(u64);

impl Drop for Replay {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("replay with BELLWIRE_TEST_SEED={}", self.0);
        }
    }
}

fn setting(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().parse().unwrap_or_else(|_| panic!("{name}={value} is not a number")))
}

/// Returns whether the `usual` seeds were among those that ran.
pub(crate) fn for_each(usual: u64, mut run: impl FnMut(u64)) -> bool {
    let count = setting("BELLWIRE_TEST_SEEDS").unwrap_or(usual);
    let only = setting("BELLWIRE_TEST_SEED");
    for seed in only.map_or(1..=count, |seed| seed..=seed) {
        let _replay = Replay(seed);
        run(seed);
    }
    only.is_none() && count >= usual
}
