//! Payloads in which a lost, repeated or misplaced piece shows.

/// A prime, so that no offset that a transport favours lands on the same bytes.
const PERIOD: usize = 65_521;

fn period(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; PERIOD];
    fastrand::Rng::with_seed(seed).fill(&mut bytes[..len.next_multiple_of(8).min(PERIOD)]);
    bytes
}

/// `len` bytes that depend on the seed. A shorter pattern is the start of a longer one.
pub(crate) fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let (period, mut bytes) = (period(seed, len), Vec::with_capacity(len));
    while bytes.len() < len {
        bytes.extend_from_slice(&period[..PERIOD.min(len - bytes.len())]);
    }
    bytes
}

/// Checks every byte against the [`pattern`].
#[track_caller]
pub(crate) fn assert_pattern(seed: u64, len: usize, bytes: &[u8]) {
    assert_eq!(bytes.len(), len, "the length of pattern {seed}");
    let period = period(seed, len);
    let wrong = bytes.chunks(PERIOD).position(|chunk| *chunk != period[..chunk.len()]);
    assert_eq!(wrong.map(|chunk| chunk * PERIOD), None, "pattern {seed} of {len} bytes differs");
}
