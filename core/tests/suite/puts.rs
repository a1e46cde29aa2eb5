//! Puts and gets, and what refuses them.

use std::rc::Rc;

use bellwire_core::Error;
use bellwire_core::proto::{Config, Path, Remote, Signal, Worker};
use bellwire_core::region::{Atomic, RegionKey, Rights};

use super::Fixture;
use super::buffer::Buffer;
use super::rig::{Rig, payload, sizes};
use super::target::{FRAMES, Target, paths};

/// Tries each kind of operation on the eight bytes at `offset`: a get, two puts and two atomics.
fn attempts<F: Fixture>(rig: &mut Rig<F>, at: &Target, offset: usize) -> [Result<(), Error>; 5] {
    let (side, remote, one) = (at.side, &at.remote, Atomic::add(1u64));
    let got = rig.get(at, offset, 8).and_then(|get| rig.got(get)).map(drop);
    let put = rig.put(at, offset, 1, 8);
    let put = rig.flushed(side, put);
    let signal = rig.reading(side.node, Buffer::copy_of(&[1; 8]), |worker, bytes| {
        worker.put_signal(remote, offset, bytes, Signal::Word(offset, one))
    });
    let signal = rig.flushed(side, signal);
    let atomic = rig.start(side.node, |worker| worker.atomic(remote, offset, one));
    [got, put, signal, rig.flushed(side, atomic), rig.fetch(at, offset, one).map(drop)]
}

pub(crate) fn every_size_is_put_and_got<F: Fixture>() {
    let (sizes, (mut rig, a, b)) = (sizes::<F>(), Rig::<F>::pair(Config::default()));
    rig.sleeps = true;
    for via in paths::<F>().into_iter().filter(|via| *via != (Path::Cpu, Path::Progress)) {
        for (name, &len) in (0..).zip(&sizes) {
            let (offset, after) = (name as usize % 9, name as usize % 2);
            let mut target = rig.target(a, b, via, (offset + len + after).max(1));
            let put = rig.put(&target, offset, name, len);
            assert_eq!(rig.flushed(a, put), Ok(()));
            let mut expected = vec![0; target.memory.len()];
            expected[offset..][..len].copy_from_slice(payload(name, len));
            assert!(target.bytes() == expected, "wrong bytes put: {len} by {via:?}");
            let get = rig.get(&target, offset, len).unwrap();
            assert!(rig.got(get).unwrap() == payload(name, len), "wrong bytes: {len} by {via:?}");
            rig.revoke(&mut target);
        }
    }
}

/// More than a link has room for, and than a peer may be asked at once, in both directions.
pub(crate) fn many_may_be_under_way<F: Fixture>() {
    const LEN: usize = 1200;
    for via in paths::<F>() {
        let (mut rig, a, b) = Rig::<F>::pair(Config::default());
        let targets = [(a, b), (b, a)].map(|(from, to)| rig.target(from, to, via, 200 * LEN));
        let slots = || (0..200).flat_map(|slot| targets.iter().map(move |it| (it, slot)));
        let puts = slots().map(|(to, slot)| rig.put(to, slot * LEN, slot as u64, LEN).unwrap());
        let puts: Vec<_> = puts.collect();
        [a, b].iter().for_each(|side| rig.worker(side.node).fence(side.peer).unwrap());
        let gets = slots().map(|(from, slot)| (slot, rig.get(from, slot * LEN, LEN).unwrap()));
        let gets: Vec<_> = gets.collect();
        assert_eq!([rig.flush(a), rig.flush(b)], [Ok(()); 2]);
        for (put, (slot, get)) in puts.into_iter().zip(gets) {
            assert!(rig.has_ended(&put) && rig.has_ended(&get), "the flush did not wait");
            assert!(rig.got(get).unwrap() == payload(slot as u64, LEN), "wrong bytes by {via:?}");
            rig.sent(put);
        }
    }
}

/// The key with every right and twice the length, as a peer might make it.
fn forged(remote: &Remote) -> Remote {
    let mut bytes = remote.key().to_bytes();
    bytes[5] = Rights::all().bits();
    bytes[24..32].copy_from_slice(&(2 * remote.key().len() as u64).to_le_bytes());
    Remote::new(remote.peer(), RegionKey::from_bytes(&bytes).unwrap())
}

pub(crate) fn bounds_and_rights_are_checked_on_both_sides<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let honest = paths::<F>().into_iter().map(|via| (via, false));
    for (via, is_forged) in honest.chain([(FRAMES, true)]) {
        let open = |rig: &mut Rig<F>, rights| {
            let memory = Rc::new(Buffer::copy_of(payload(0, 60)));
            let mut target = rig.open_region((a, b.node), via, memory, rights);
            target.remote = if is_forged { forged(&target.remote) } else { target.remote };
            target
        };
        let target = open(&mut rig, Rights::all());
        for offset in [56, 64, 1 << 20, usize::MAX - 7] {
            assert_eq!(attempts(&mut rig, &target, offset), [Err(Error::OutOfBounds); 5]);
        }
        assert_eq!(rig.fetch(&target, 4, Atomic::add(1u64)), Err(Error::Misaligned));
        assert_eq!(rig.fetch(&target, 2, Atomic::add(1u32)), Err(Error::Misaligned));
        assert_eq!(target.bytes(), payload(0, 60));

        let (target, denied) = (open(&mut rig, Rights::READ), Err(Error::AccessDenied));
        assert_eq!(attempts(&mut rig, &target, 8), [Ok(()), denied, denied, denied, denied]);
        assert_eq!(target.bytes(), payload(0, 60));
        let target = open(&mut rig, Rights::WRITE);
        assert_eq!(attempts(&mut rig, &target, 8), [denied, Ok(()), denied, denied, denied]);
        let target = open(&mut rig, Rights::ATOMIC);
        assert_eq!(attempts(&mut rig, &target, 8), [denied, denied, denied, Ok(()), Ok(())]);
    }
}

pub(crate) fn a_stale_key_changes_nothing<F: Fixture>() {
    for via in paths::<F>() {
        let (mut rig, a, b) = Rig::<F>::pair(Config::default());
        let mut stale = rig.target(a, b, via, 64);
        rig.revoke(&mut stale);
        let fresh = rig.open_region((a, b.node), FRAMES, stale.memory.clone(), Rights::all());
        if via.0 == Path::Nic {
            // A device that refuses a key takes the link down with it.
            let put = rig.put(&stale, 0, 1, 8);
            assert_eq!(rig.flushed(a, put), Err(Error::StaleKey));
            [a, b].into_iter().for_each(|side| _ = rig.failure(side));
            assert_eq!(fresh.bytes(), [0; 64]);
            continue;
        }
        assert_eq!(attempts(&mut rig, &stale, 8), [Err(Error::StaleKey); 5]);
        let event = rig.reading(a.node, Buffer::blank(8), |worker, bytes| {
            worker.put_signal(&stale.remote, 0, bytes, Signal::Event(7))
        });
        assert_eq!(rig.flushed(a, event), Err(Error::StaleKey));
        assert_eq!((fresh.bytes(), rig.stats(b).unexpected_messages), (vec![0; 64], 0));
        assert_eq!(attempts(&mut rig, &fresh, 8), [Ok(()); 5]);
    }
}

pub(crate) fn a_region_may_be_revoked_in_the_middle_of_a_get<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    for steps in [0, 1, 2, 3, 8, 30] {
        let memory = Rc::new(Buffer::copy_of(payload(0, F::LONG_BYTES)));
        let mut target = rig.open_region((a, b.node), FRAMES, memory, Rights::READ);
        let get = rig.get(&target, 0, F::LONG_BYTES).unwrap();
        (0..steps).for_each(|_| _ = rig.step());
        rig.revoke(&mut target);
        target.memory.wipe();
        match rig.got(get) {
            Ok(bytes) => assert!(steps != 0 && bytes == payload(0, F::LONG_BYTES), "read too late"),
            Err(error) => assert_eq!(error, Error::StaleKey),
        }
    }
}

pub(crate) fn closing_ends_every_operation<F: Fixture>() {
    for (via, steps) in paths::<F>().into_iter().flat_map(|via| [(via, 0), (via, 4)]) {
        let (mut rig, a, b) = Rig::<F>::pair(Config::default());
        let [slow, target] = [FRAMES, via].map(|via| rig.target(a, b, via, 200_000));
        let mut ops = vec![rig.get(&target, 0, 200_000), rig.put(&slow, 0, 1, 200_000)];
        ops.push(rig.put(&target, 0, 1, 200_000));
        (0..steps).for_each(|_| _ = rig.step());
        ops.extend([rig.get(&slow, 0, 8), rig.start(a.node, Worker::flush_all)]);
        rig.worker(a.node).fence(a.peer).unwrap();
        let fenced = rig.put(&target, 0, 2, 8).unwrap();
        rig.worker(a.node).close(a.peer);
        assert_eq!(rig.end(fenced), Err(Error::Closed));
        let results: Vec<_> = ops.into_iter().map(|op| rig.end(op.unwrap())).collect();
        assert!(results.iter().all(|it| matches!(it, Ok(()) | Err(Error::Closed))), "{results:?}");
        assert!(results.ends_with(&[Err(Error::Closed); 2]));
        assert_eq!(attempts(&mut rig, &target, 0), [Err(Error::Closed); 5]);
        assert!(!rig.worker(a.node).holds_mappings(a.peer));
        if !F::IS_LOOPBACK {
            assert_eq!(rig.failure(b), Error::PeerClosed);
        }
    }
}
