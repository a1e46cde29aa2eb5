//! Messages, puts, gets and atomics.

use std::{ptr, slice, thread};

use bellwire::{Access, Atomic, BulkPath, Cause, Context, Error, Path, Rights, TransportKind};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::data::{assert_pattern, pattern};
use crate::device::{Device, MR};
use crate::{SIZES, drive, join, settings, worker};

#[test]
#[ignore = "needs the mock kernel"]
fn messages_of_every_size_wake_a_sleeping_peer() {
    let device = Device::take();
    let scattered = device.nic().fabric().counters().scattered;
    let (mut client, mut server) = (worker(settings()), worker(settings()));
    let peer = client.connect(server.address()).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            for len in SIZES {
                let (from, bytes) = server.recv_vec(1).unwrap();
                assert_pattern(1, len, &bytes);
                server.send(from.peer, 2, &pattern(2, len)).unwrap();
            }
        });
        for len in SIZES {
            client.send(peer, 1, &pattern(1, len)).unwrap();
            assert_pattern(2, len, &client.recv_vec(2).unwrap().1);
        }
    });
    let path = client.explain(peer).unwrap();
    assert_eq!((path.transport, path.bulk_path), (TransportKind::Mlx5, BulkPath::Rdma));
    let long: usize = SIZES.iter().filter(|&&len| len > path.eager_bytes).sum();
    for stats in [client.stats().engine, server.stats().engine] {
        assert_eq!((stats.fetched_bytes, stats.streamed_bytes), (long as u64, 0));
    }
    assert!(device.nic().fabric().counters().scattered > scattered);
}

#[test]
#[ignore = "needs the mock kernel"]
fn floods_from_more_peers_than_there_are_receives_for_keep_their_order() {
    // Together they take the receive queue's counter past its 16 bits.
    const EACH: u64 = 17_000;
    let _device = Device::take();
    let context = Context::with_settings(settings().rdma_receives(128)).unwrap();
    let mut sink = context.worker().unwrap();
    thread::scope(|scope| {
        for tag in 0..4 {
            let mut source = context.worker().unwrap();
            let peer = source.connect(sink.address()).unwrap();
            scope.spawn(move || {
                for n in 0..EACH {
                    source.send(peer, tag, &[n; 40][..1 + n as usize % 40]).unwrap();
                }
                source.recv_vec(tag).unwrap();
            });
        }
        let mut next = [0; 4];
        while next != [EACH; 4] {
            let mut words = [u64::MAX; 40];
            let from = sink.recv(bellwire::Filter::masked(0, 0), &mut words).unwrap();
            let n = &mut next[from.tag as usize];
            assert_eq!(words[..from.len / 8], [*n; 40][..1 + *n as usize % 40]);
            *n += 1;
            if *n == EACH {
                sink.send(from.peer, from.tag, b"").unwrap();
            }
        }
    });
}

#[test]
#[ignore = "needs the mock kernel"]
fn the_device_puts_gets_and_runs_atomics_while_the_owner_is_away() {
    let _device = Device::take();
    let context = Context::with_settings(settings()).unwrap();
    let (mut user, mut owner) = (worker(settings()), context.worker().unwrap());
    let (peer, _) = join(&mut user, &mut owner);
    let access = Access::new(Rights::all()).atomics([Path::Nic, Path::Progress]);
    let region = context.register(vec![0u64; 9 << 17], access).unwrap();
    let remote = user.unpack(peer, region.key()).unwrap();
    assert_eq!((remote.copy_path(), remote.atomic_path()), (Path::Nic, Path::Nic));

    // An empty one is the owner's to check.
    for len in SIZES.into_iter().filter(|&len| len != 0) {
        let mut bytes = vec![0u8; len];
        user.put(&remote, 11, &pattern(3, len)).unwrap();
        user.flush(peer).unwrap();
        region.read(11, &mut bytes).unwrap();
        assert_pattern(3, len, &bytes);
        region.write(13, &pattern(4, len)).unwrap();
        user.get(&remote, 13, &mut bytes).unwrap();
        assert_pattern(4, len, &bytes);
    }

    // No two of its bytes are alike, so a wrong byte order shows.
    const WORD: u64 = 0x0102_0304_0506_07ff;
    assert_eq!(user.fetch(&remote, 0, Atomic::add(WORD)).unwrap(), 0);
    assert_eq!(user.fetch(&remote, 0, Atomic::add(1u64)).unwrap(), WORD);
    assert_eq!(user.fetch(&remote, 0, Atomic::compare_swap(WORD, 5)).unwrap(), WORD + 1);
    assert_eq!(user.fetch(&remote, 0, Atomic::compare_swap(WORD + 1, !WORD)).unwrap(), WORD + 1);
    assert_eq!(region.load::<u64>(0).unwrap(), !WORD);
    let masked = user.fetch(&remote, 0, Atomic::xor(1u64));
    assert!(matches!(masked, Err(Error::Failed(Cause::Unsupported))), "{masked:?}");

    drop(region);
    let stale = user.get(&remote, 0, &mut [0u8; 8]);
    assert!(matches!(stale, Err(Error::Failed(Cause::StaleKey))), "{stale:?}");
}

#[test]
#[ignore = "needs the mock kernel"]
fn by_default_the_owner_runs_every_kind_of_atomic() {
    let _device = Device::take();
    let context = Context::with_settings(settings()).unwrap();
    let (mut user, mut owner) = (worker(settings()), context.worker().unwrap());
    let (peer, _) = join(&mut user, &mut owner);
    let region = context.register(vec![6u32], Rights::all()).unwrap();
    let remote = user.unpack(peer, region.key()).unwrap();
    assert_eq!((remote.copy_path(), remote.atomic_path()), (Path::Nic, Path::Progress));
    let fetch = user.start_fetch(&remote, 0, Atomic::xor(3u32));
    drive(&mut [&mut user, &mut owner], |both| both[0].test(&fetch));
    assert_eq!((user.wait(fetch).unwrap(), region.load::<u32>(0).unwrap()), (6, 5));
}

#[test]
#[ignore = "needs the mock kernel and userfaultfd"]
fn a_buffer_is_registered_once_until_its_pages_change() {
    const LEN: usize = 1 << 20;
    let device = Device::take();
    let (mut sender, mut receiver) = (worker(settings()), worker(settings()));
    let (peer, _) = join(&mut sender, &mut receiver);
    let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
    // SAFETY: the system picks the address.
    let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), LEN, rights, flags) }.unwrap();
    let keys = || {
        let keys = device.all(MR).into_iter().filter(|key| key.addr == start.addr() as u64);
        keys.map(|key| (key.number, key.length)).collect::<Vec<_>>()
    };
    let mut send = |seed| {
        // SAFETY: the mapping is ours, and nothing else refers to it.
        let bytes = unsafe { slice::from_raw_parts_mut(start.cast::<u8>(), LEN) };
        bytes.copy_from_slice(&pattern(seed, LEN));
        thread::scope(|scope| {
            scope.spawn(|| assert_pattern(seed, LEN, &receiver.recv_vec(1).unwrap().1));
            sender.send(peer, 1, bytes).unwrap();
        });
        keys()
    };
    let first = send(1);
    assert!(matches!(first[..], [(_, len)] if len == LEN as u64), "{first:?}");
    assert_eq!(send(2), first);
    // SAFETY: as above.
    unsafe { mm::mmap_anonymous(start, LEN, rights, flags | MapFlags::FIXED) }.unwrap();
    assert!(!send(3).contains(&first[0]));
    // SAFETY: as above.
    unsafe { mm::munmap(start, LEN) }.unwrap();
    drive(&mut [&mut sender], |_| keys().is_empty());
}
