//! The `Transport` contract for exposed buffers.

use bellwire_core::proto::Config;
use bellwire_core::transport::{Key, Transport};

use super::Fixture;
use super::bench::Bench;
use super::buffer::noise;
use super::rig::Rig;

pub(crate) fn a_get_fills_its_buffer_and_no_more<F: Fixture>() {
    let (mut bench, a, b) = Bench::<F>::pair();
    bench.fall_asleep();
    let bytes = noise(0, F::LONG_BYTES);
    for (token, len) in (0..).zip([1, 63, 4097, 100_000, F::LONG_BYTES - 1, F::LONG_BYTES]) {
        let (key, source) = bench.expose(a, bytes);
        let target = bench.get(b, key, len, token);
        assert_eq!(bench.got(token), Ok(()));
        assert!(target.holds(&bytes[..len]) && source.holds(bytes), "wrong bytes in {len}");
        bench.transport(a.node).withdraw(a.link, key);
    }
    bench.fall_asleep();
}

pub(crate) fn each_get_reports_its_own_token<F: Fixture>() {
    let (mut bench, a, b) = Bench::<F>::pair();
    let bytes = |token: u32| noise(token as usize, 70_000 + token as usize % 1000);
    let gets = [0, 1, 7, 500, 1 << 16, 1 << 31, u32::MAX - 1, 3].map(|token| {
        let (from, to) = if token % 2 == 0 { (a, b) } else { (b, a) };
        let (key, _) = bench.expose(from, bytes(token));
        (token, bench.get(to, key, bytes(token).len(), token))
    });
    for (token, target) in &gets {
        assert_eq!(bench.got(*token), Ok(()));
        assert!(target.holds(bytes(*token)), "wrong bytes for {token}");
        target.wipe();
    }
    bench.settle();
    assert!(gets.iter().all(|(_, target)| target.holds(&[])), "written after its event");
}

pub(crate) fn room_is_real_while_a_fetch_is_served<F: Fixture>() {
    let (mut bench, a, b) = Bench::<F>::pair();
    let (bytes, len) = (noise(0, F::LONG_BYTES), bench.limit(a));
    let (key, _) = bench.expose(a, bytes);
    bench.nodes[a.node].is_stopped = true;
    let target = bench.get(b, key, bytes.len(), 1);
    bench.settle();
    let mut sent = bench.fill(a, len);
    bench.nodes[a.node].is_stopped = false;
    for _ in 0..4 {
        bench.until(&|bench| !bench[a].is_full);
        // A false word of room is harmless, unless it comes again and again while nothing changes.
        bench.nodes[b.node].is_stopped = !F::IS_LOOPBACK;
        let mut is_told_in_vain = || {
            let more = bench.fill(a, len);
            sent += more;
            bench.step();
            more == 0 && !bench[a].is_full
        };
        assert!(!(0..100).all(|_| is_told_in_vain()), "told of room that is not there");
        bench.nodes[b.node].is_stopped = false;
    }
    bench.until(&|bench| bench[b].frames.len() == sent);
    assert_eq!(bench.got(1), Ok(()));
    assert!(target.holds(bytes));
}

/// The link may fail as well, as it does on a device.
pub(crate) fn a_wrong_key_fetches_nothing<F: Fixture>() {
    let spoilers: [fn(Key) -> Key; 3] =
        [|key| key.map(|word| !word), |_| [u64::MAX; 2], |_| [999, 999]];
    for spoil in spoilers {
        let (mut bench, a, b) = Bench::<F>::pair();
        let (key, source) = bench.expose(a, noise(0, 100_000));
        let target = bench.get(b, spoil(key), 100_000, 5);
        assert!(bench.got(5).is_err());
        bench.settle();
        assert!(target.is_blank_from(100_000) && source.holds(noise(0, 100_000)));
    }
}

/// It may succeed, where reading does no harm.
pub(crate) fn a_withdrawn_key_ends_its_get<F: Fixture>() {
    let (mut bench, a, b) = Bench::<F>::pair();
    let (key, _) = bench.expose(a, noise(0, 100_000));
    bench.transport(a.node).withdraw(a.link, key);
    let target = bench.get(b, key, 100_000, 5);
    assert!(bench.got(5).is_err() || target.holds(noise(0, 100_000)));
    assert!(target.is_blank_from(100_000));
}

pub(crate) fn gets_end_before_the_release<F: Fixture>() {
    for steps in 0..6 {
        let (mut bench, a, b) = Bench::<F>::pair();
        let (key, _) = bench.expose(a, noise(0, F::LONG_BYTES));
        let target = bench.get(b, key, F::LONG_BYTES, 5);
        (0..steps).for_each(|_| _ = bench.step());
        bench.close(b);
        assert!(bench.got(5).is_err() || target.holds(noise(0, F::LONG_BYTES)));
        target.wipe();
        bench.until(&|bench| bench[a].is_released && bench[b].is_released);
        assert!(target.holds(&[]), "written after its event");
    }
}

pub(crate) fn a_buffer_taken_back_never_passes_for_fetched<F: Fixture>() {
    for steps in 0..6 {
        let (mut bench, a, b) = Bench::<F>::pair();
        let (key, source) = bench.expose(a, noise(0, F::LONG_BYTES));
        let target = bench.get(b, key, F::LONG_BYTES, 5);
        (0..steps).for_each(|_| _ = bench.step());
        if !bench.close(a) {
            bench.until(&|bench| bench[a].is_released);
        }
        bench.transport(a.node).withdraw(a.link, key);
        source.wipe();
        assert!(bench.got(5).is_err() || target.holds(noise(0, F::LONG_BYTES)), "wrong bytes");
    }
}

pub(crate) fn long_messages_are_fetched<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());

    for tag in 0..40 {
        rig.exchange(a, b, tag, 100_000);
    }
    let stats = rig.stats(b);
    assert_eq!((stats.fetched_bytes, stats.streamed_bytes), (4_000_000, 0));
}
