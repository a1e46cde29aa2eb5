//! When a wait stops polling and goes to sleep. Time is an argument.
//!
//! A wait polls for `spin`. Where a wake-up takes longer than that, as on a busy hypervisor, two
//! peers that have once slept would go on putting each other to sleep. So time awake earns as much
//! overtime, which outlasts the peer's wake-up and at most doubles what polling costs.

use std::ops::RangeInclusive;

/// The most overtime that can be saved, in spins.
const OVERTIME_SPINS: u64 = 32;
/// For how long waits go straight to sleep on a crowded core. It doubles each time that they find
/// the core crowded again.
const CROWDED_NS: RangeInclusive<u64> = 100_000..=100_000_000;

#[derive(Debug)]
pub(crate) struct Patience {
    pub(crate) spin_ns: u64,
    overtime_ns: u64,
    /// The overtime ran out. It is not used again until half is back, since scraps outlast nothing.
    is_spent: bool,
    /// The time up to which overtime has been earned and spent.
    booked_ns: u64,
    crowded_until_ns: u64,
    crowded_ns: u64,
}

impl Patience {
    pub(crate) fn new(spin_ns: u64) -> Self {
        Self {
            spin_ns,
            overtime_ns: 0,
            is_spent: false,
            booked_ns: 0,
            crowded_until_ns: 0,
            crowded_ns: 0,
        }
    }

    /// Whether a wait that has had no work for `idle_ns` goes on polling.
    pub(crate) fn lasts(&mut self, now_ns: u64, idle_ns: u64) -> bool {
        if now_ns < self.crowded_until_ns {
            return false;
        }
        let Some(over_ns) = idle_ns.checked_sub(self.spin_ns) else { return true };
        if let Some(awake_ns) = (now_ns - over_ns).checked_sub(self.booked_ns) {
            let most_ns = self.spin_ns * OVERTIME_SPINS;
            self.overtime_ns = (self.overtime_ns + awake_ns).min(most_ns);
            self.is_spent &= self.overtime_ns < most_ns / 2;
            self.booked_ns += awake_ns;
        }
        if !self.is_spent {
            self.overtime_ns = self.overtime_ns.saturating_sub(now_ns - self.booked_ns);
            self.is_spent = self.overtime_ns == 0;
        }
        self.booked_ns = now_ns;
        !self.is_spent
    }

    /// Notes the end of a sleep, which earns nothing.
    pub(crate) fn woke(&mut self, now_ns: u64) {
        self.booked_ns = now_ns;
    }

    /// Notes that another thread had the core from `from_ns` to `to_ns`.
    pub(crate) fn was_crowded(&mut self, from_ns: u64, to_ns: u64) {
        let is_again = from_ns - self.crowded_until_ns < self.crowded_ns.max(1_000_000);
        let period_ns = if is_again { self.crowded_ns * 2 } else { 0 };
        self.crowded_ns = period_ns.clamp(*CROWDED_NS.start(), *CROWDED_NS.end());
        self.crowded_until_ns = to_ns + self.crowded_ns;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPIN_NS: u64 = 200_000;
    const LOOK_NS: u64 = 10_000;

    /// Waits `len_ns` for a message. Returns how much of that was spent polling.
    fn wait(patience: &mut Patience, now_ns: &mut u64, len_ns: u64) -> u64 {
        let mut looks = (0..len_ns).step_by(LOOK_NS as usize);
        let slept_at = looks.find(|&idle_ns| !patience.lasts(*now_ns + idle_ns, idle_ns));
        *now_ns += len_ns;
        slept_at.inspect(|_| patience.woke(*now_ns)).unwrap_or(len_ns)
    }

    #[test]
    fn a_peer_that_is_slow_to_wake_is_soon_outlasted() {
        let (mut patience, mut now_ns) = (Patience::new(SPIN_NS), 1 << 40);
        wait(&mut patience, &mut now_ns, 1_000_000_000);
        let sleeps =
            (0..100).position(|_| wait(&mut patience, &mut now_ns, 3_000_000) == 3_000_000);
        assert_eq!(sleeps, Some(15));
    }

    #[test]
    fn overtime_at_most_doubles_the_polling() {
        for len_ns in [300_000, 1_000_000, 5_000_000, 50_000_000] {
            let (mut patience, mut now_ns) = (Patience::new(SPIN_NS), 1 << 40);
            let polled_ns: u64 = (0..1000).map(|_| wait(&mut patience, &mut now_ns, len_ns)).sum();
            let most_ns = 2 * 1000 * SPIN_NS + OVERTIME_SPINS * SPIN_NS + 1000 * LOOK_NS;
            assert!(polled_ns <= most_ns, "{polled_ns} ns in waits of {len_ns}");
        }
    }

    #[test]
    fn no_spin_means_no_overtime_and_a_crowded_core_no_spin() {
        assert_eq!(wait(&mut Patience::new(0), &mut (1 << 40), 1_000_000), 0);
        let (mut patience, mut now_ns) = (Patience::new(SPIN_NS), 1 << 40);
        patience.was_crowded(now_ns - 50_000, now_ns);
        assert_eq!(wait(&mut patience, &mut now_ns, SPIN_NS), 0);
        assert_eq!(wait(&mut patience, &mut now_ns, SPIN_NS), SPIN_NS);
    }
}
