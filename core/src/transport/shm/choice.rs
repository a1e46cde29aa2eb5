//! Choosing how to fetch from a peer, by timing both ways.
//!
//! Between cores that share a cache, two copies through a lane take half as long as the kernel's one.
//! Between others they take several times as long. Threads move, and a virtual machine hides where.

/// Sizes from this many bits each have a record, up to the last.
const LEAST_BITS: u32 = 16;
const CLASSES: usize = 8;
/// The slower way is tried so seldom that it costs one part in this many.
const THRIFT: u32 = 128;
const GAPS: (u32, u32) = (16, 512);
/// Faulting a lane's pages in takes about as long as fetching this much, which therefore comes first.
const OPENING_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    /// The sender copies into its lane, and we copy out.
    Relay,
    /// Each side has the system copy half.
    Halves,
}

#[derive(Clone, Copy, Debug, Default)]
struct Record {
    /// For each way, nanoseconds for 64 KiB, or zero until it has been timed.
    costs: [u32; 2],
    /// The fetches from one trial of the slower way to the next. It starts low, since first times
    /// include page faults.
    gap: u16,
    since_trial: u16,
}

#[derive(Debug)]
pub(super) struct Choice {
    /// This much goes by halves before anything is relayed.
    opening_bytes: usize,
    /// Until this much has been relayed, the lane's pages are still being faulted in.
    cold_bytes: usize,
    records: [Record; CLASSES],
}

impl Choice {
    pub(super) fn new(lane_bytes: u32) -> Self {
        // The second lap touches the gaps that the first has left.
        let cold_bytes = (lane_bytes as usize).saturating_mul(2);
        Self { opening_bytes: OPENING_BYTES, cold_bytes, records: Default::default() }
    }

    pub(super) fn is_cold(&self) -> bool {
        self.cold_bytes != 0
    }

    fn record(&mut self, len: usize) -> Option<&mut Record> {
        let class = len.checked_ilog2()?.checked_sub(LEAST_BITS)?;
        self.records.get_mut((class as usize).min(CLASSES - 1))
    }

    /// The way for the next fetch, or `None` if it is too short for a choice.
    pub(super) fn choose(&mut self, len: usize) -> Option<Way> {
        let is_opening = self.opening_bytes != 0;
        let record = self.record(len)?;
        if is_opening {
            return Some(Way::Halves);
        }
        let [relay, halves] = record.costs;
        let excess = relay.abs_diff(halves).saturating_mul(THRIFT).checked_div(relay.min(halves));
        let is_trial = excess.is_some_and(|excess| {
            let gap = match relay <= halves {
                // What halves cost hardly depends on where the cores are.
                true => GAPS.1,
                false => excess.clamp(GAPS.0, GAPS.1).min(record.gap.into()),
            };
            record.since_trial = record.since_trial.saturating_add(1);
            u32::from(record.since_trial) > gap
        });
        if is_trial {
            (record.since_trial, record.gap) = (0, record.gap.max(1).saturating_mul(2));
        }
        Some(if (relay <= halves) == is_trial { Way::Halves } else { Way::Relay })
    }

    /// Notes that a sender did not relay all that it was asked for.
    pub(super) fn note_absence(&mut self) {
        if self.is_cold() {
            self.opening_bytes = OPENING_BYTES;
        }
    }

    /// Notes how long a fetch took. A cost falls at once and rises by steps, since anything can delay one.
    pub(super) fn note(&mut self, way: Way, len: usize, ns: u64) {
        self.opening_bytes = self.opening_bytes.saturating_sub(len);
        if way == Way::Relay && self.is_cold() {
            self.cold_bytes = self.cold_bytes.saturating_sub(len);
        } else if let Some(Record { costs: [relay, halves], .. }) = self.record(len) {
            let cost = if way == Way::Relay { relay } else { halves };
            let timed = ns.saturating_mul(1 << LEAST_BITS).checked_div(len as u64);
            let timed = timed.and_then(|it| it.try_into().ok()).unwrap_or(u32::MAX).max(1);
            *cost = if *cost == 0 { timed } else { timed.min(cost.saturating_add(*cost / 4)) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 1 << 20;

    /// How many of `count` fetches are relayed, when that takes `relay_ns` and halves take 50 µs.
    fn relayed(choice: &mut Choice, len: usize, count: usize, relay_ns: u64) -> usize {
        let mut fetch = || {
            let way = choice.choose(len).unwrap();
            choice.note(way, len, if way == Way::Relay { relay_ns } else { 50_000 });
            way
        };
        (0..count).filter(|_| fetch() == Way::Relay).count()
    }

    #[test]
    fn it_takes_the_quicker_way_and_follows_a_lasting_change() {
        let choice = &mut Choice::new(2 << 20);
        assert_eq!(relayed(choice, LEN, 16, 5_000_000), 0);
        assert_eq!(relayed(choice, LEN, 4, 5_000_000), 4, "page faults do not count");
        assert!((980..1000).contains(&relayed(choice, LEN, 1000, 25_000)));
        relayed(choice, LEN, 1, 5_000_000);
        assert!(relayed(choice, LEN, 10, 25_000) >= 9, "one delay changes nothing");
        assert!(relayed(choice, LEN, 1000, 200_000) < 30);
        assert!(relayed(choice, LEN, 1000, 25_000) > 500);
    }

    #[test]
    fn each_size_has_its_own_way_and_a_short_one_has_none() {
        let choice = &mut Choice { opening_bytes: 0, ..Choice::new(0) };
        assert!(relayed(choice, LEN, 100, 25_000) > 90);
        assert!(relayed(choice, usize::MAX >> 32, 100, 200_000) < 10);
        assert!(relayed(choice, LEN, 100, 25_000) > 90);
        assert_eq!([0, 65_535].map(|len| choice.choose(len)), [None; 2]);
    }
}
