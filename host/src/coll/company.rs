//! What yields show of the other threads on our core. Time is an argument.
//!
//! A yield to other ranks is short. One to a *hog*, a thread that does not yield in turn, costs a time
//! slice, and then sleeping is better, since a thread that wakes goes first. But so ranks that sleep
//! also keep one that yields waiting. Lest they all take each other for hogs for ever, a yield counts
//! against one only if it is longer than whole waits have been while they slept.

/// A yield that takes longer than this has let another thread run.
pub(super) const SHARED_YIELD_NS: u64 = 1_500;
/// How long a hog's turn is. A longer absence counts as the most, as when the process was stopped.
const TURN_NS: std::ops::RangeInclusive<u64> = 500_000..=10_000_000;
/// How many yields in a row must show no sign of company, or of a hog, before that is taken as gone.
const MEMORY_YIELDS: u32 = 16;
/// While there is a hog, waits sleep for up to this many times as long as its last turn.
const LONGEST_PAUSE: u64 = 32;
/// For how long the cost of sleeping is remembered. It outlasts every rank's pause.
const MEMORY_NS: u64 = 2 * LONGEST_PAUSE * *TURN_NS.end();

#[derive(Default)]
pub(super) struct Company {
    /// Each counts down the yields until its last sign is forgotten.
    presence: u32,
    hogging: u32,
    /// Grows with each turn that a hog takes, so that one which merely passes by costs no sleep.
    pause: u64,
    paused_until_ns: u64,
    /// A moving mean of the waits that slept in a pause.
    sleepy_wait_ns: u64,
}

impl Company {
    #[inline(always)]
    pub(super) fn is_present(&self) -> bool {
        self.presence != 0
    }

    /// Whether a wait should sleep and not yield.
    pub(super) fn has_hog(&self, now_ns: u64) -> bool {
        now_ns < self.paused_until_ns
    }

    pub(super) fn note_yield(&mut self, from_ns: u64, to_ns: u64) {
        if from_ns.saturating_sub(self.paused_until_ns) > MEMORY_NS {
            self.sleepy_wait_ns = 0;
        }
        let away_ns = to_ns - from_ns;
        let is_hogged = away_ns > (2 * self.sleepy_wait_ns).max(*TURN_NS.start());
        if is_hogged {
            self.pause =
                if self.hogging == 0 { 0 } else { (2 * self.pause).clamp(1, LONGEST_PAUSE) };
            self.paused_until_ns = to_ns + away_ns.min(*TURN_NS.end()) * self.pause;
        }
        let recall =
            |left: u32, is_seen| if is_seen { MEMORY_YIELDS } else { left.saturating_sub(1) };
        self.presence = recall(self.presence, away_ns > SHARED_YIELD_NS);
        self.hogging = recall(self.hogging, is_hogged);
    }

    /// Otherwise a rank that has once had company, and is the slower for it, might never wait or yield again.
    pub(super) fn note_wait_without_yield(&mut self) {
        self.presence = self.presence.saturating_sub(1);
    }

    pub(super) fn note_sleepy_wait(&mut self, from_ns: u64, to_ns: u64) {
        let wait_ns = (to_ns - from_ns).min(*TURN_NS.end());
        self.sleepy_wait_ns = (7 * self.sleepy_wait_ns + wait_ns) / 8;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLICE_NS: u64 = 3_000_000;

    #[derive(Default)]
    struct Rank {
        company: Company,
        now_ns: u64,
    }

    impl Rank {
        /// Yields for `away_ns`, and returns how many waits of `wait_ns` then sleep.
        fn take_turn(&mut self, away_ns: u64, wait_ns: u64) -> u64 {
            self.company.note_yield(self.now_ns, self.now_ns + away_ns);
            self.now_ns += away_ns;
            let mut waits = 0;
            while self.company.has_hog(self.now_ns) {
                self.company.note_sleepy_wait(self.now_ns, self.now_ns + wait_ns);
                (self.now_ns, waits) = (self.now_ns + wait_ns, waits + 1);
            }
            waits
        }
    }

    #[test]
    fn company_outlasts_a_few_yields_that_find_nobody() {
        let mut rank = Rank::default();
        let mut is_present_after = |yields, away_ns| {
            (0..yields).for_each(|_| assert_eq!(rank.take_turn(away_ns, 1), 0));
            rank.company.is_present()
        };
        assert!(!is_present_after(4, 300));
        assert!(is_present_after(1, 20_000));
        assert!(is_present_after(15, 300));
        assert!(!is_present_after(1, 300));
        assert!(is_present_after(1, 20_000));
        (0..MEMORY_YIELDS).for_each(|_| rank.company.note_wait_without_yield());
        assert!(!rank.company.is_present());
    }

    #[test]
    fn only_a_hog_that_stays_sends_waits_to_sleep() {
        let mut rank = Rank::default();
        for _ in 0..2 {
            let waits = [SLICE_NS; 8].map(|away_ns| rank.take_turn(away_ns, SLICE_NS / 10));
            assert_eq!(waits, [0, 10, 20, 40, 80, 160, 320, 320]);
            assert_eq!(rank.take_turn(3_600_000_000_000, 100_000), 3200);
            assert_eq!([20_000; 16].map(|away_ns| rank.take_turn(away_ns, 1)), [0; 16]);
        }
    }

    #[test]
    fn a_crowd_whose_sleep_is_as_slow_is_no_hog_until_that_is_forgotten() {
        let mut rank = Rank::default();
        let waits = [SLICE_NS; 100].map(|away_ns| rank.take_turn(away_ns, SLICE_NS));
        assert_eq!((&waits[..4], &waits[4..]), (&[0, 1, 2, 4][..], &[0; 96][..]));
        assert!((0..200).any(|_| rank.take_turn(SLICE_NS, SLICE_NS) != 0));
    }
}
