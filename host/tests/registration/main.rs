//! The registration cache against the kernel's own memory management.

#[path = "../common/mod.rs"]
mod common;
mod device;
#[allow(dead_code, reason = "these tests use a part")]
#[path = "../processes/system.rs"]
mod system;
mod windows;

use std::os::fd::AsRawFd;
use std::{fs, panic, ptr, thread};

use bellwire::TransportKind;
use bellwire::registration::{Access, Cache, Error, Stable, invalidate};
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, ftruncate, memfd_create};

use self::common::{Scene, on};
use self::device::{LEN, PRIVATE, Pipes, cache, discard, fill, map, map_at};
use self::device::{remap, send, try_map, unmap, warm};
use self::system::check;

const A: u8 = 0xa1;
const B: u8 = 0xb2;

/// A way to give an address other pages.
type Change = fn(usize);

const CHANGES: [(&str, Change); 7] = [
    ("munmap", |start| {
        unmap(start, LEN);
        map_at(start, LEN);
    }),
    ("MAP_FIXED", |start| map_at(start, LEN)),
    ("mremap away", |start| {
        remap(start, LEN, map(LEN), LEN, 0);
        map_at(start, LEN);
    }),
    ("mremap onto", |start| remap(map(LEN), LEN, start, LEN, 0)),
    ("MREMAP_DONTUNMAP", |start| remap(start, LEN, map(LEN), LEN, libc::MREMAP_DONTUNMAP)),
    ("MADV_DONTNEED", |start| discard(start, LEN)),
    ("MADV_DONTNEED of more", |start| discard(start - LEN, 3 * LEN)),
];

fn alone(role: fn(&mut Scene)) {
    on(TransportKind::Loopback, move |scene| scene.alone(role));
}

fn vouch(start: usize, len: usize) -> Stable {
    // SAFETY: no worker is given these addresses, and the device here only reads.
    unsafe { Stable::new(start, len) }
}

/// For each change: sends A, makes the change, writes B, and checks what is sent next.
fn assert_each_change_sends(cache: &mut Cache<Pipes>, is_vouched_for: bool, expected: u8) {
    for (name, change) in CHANGES {
        let start = map(3 * LEN) + LEN;
        let _stable = is_vouched_for.then(|| vouch(start, LEN));
        fill(start, A);
        warm(cache, start, LEN);
        assert_eq!(send(cache, start), A);
        change(start);
        fill(start, B);
        assert_eq!(send(cache, start), expected, "after {name}");
    }
}

#[test]
fn new_pages_at_an_old_address_are_sent() {
    alone(|scene| {
        let mut cache = cache(scene);
        (0..10).for_each(|_| assert_each_change_sends(&mut cache, false, B));
    });
}

/// The test above can fail: the device does keep its pages.
#[test]
fn a_cache_that_nobody_tells_sends_the_old_pages() {
    alone(|scene| {
        scene.set("memory_monitor", "off");
        assert_each_change_sends(&mut cache(scene), true, A);
    });
}

#[test]
fn without_the_monitor_only_stable_memory_is_cached() {
    fn check(scene: &Scene) {
        let mut cache = cache(scene);
        assert!(!cache.is_monitored());
        assert_each_change_sends(&mut cache, false, B);
        assert_eq!((cache.counters().hits, cache.counters().regions), (0, 0));

        let start = map(LEN);
        let [first, second] = [0, 1].map(|_| vouch(start + 1, LEN - 2));
        fill(start, A);
        send(&mut cache, start);
        drop(first);
        assert_eq!((send(&mut cache, start), cache.counters().hits), (A, 1));
        drop(second);
        map_at(start, LEN);
        fill(start, B);
        assert_eq!((send(&mut cache, start), cache.counters().regions), (B, 0));
    }
    alone(|scene| {
        scene.set("memory_monitor", "off");
        system::forbid(libc::SYS_userfaultfd);
        check(scene);
    });
    alone(|scene| {
        system::deny(libc::SYS_userfaultfd);
        check(scene);
    });
}

#[test]
#[ignore = "needs userfaultfd, which containers often deny"]
fn the_monitor_needs_no_privilege() {
    alone(|scene| {
        if rustix::process::geteuid().is_root() {
            // SAFETY: it takes no pointer.
            check(unsafe { libc::setuid(65534) });
        }
        let mut cache = cache(scene);
        assert!(cache.is_monitored());
        assert_each_change_sends(&mut cache, false, B);
    });
}

#[test]
fn an_outside_event_reaches_every_cache() {
    alone(|scene| {
        // The next cache takes over this one's place in the monitor's list.
        drop(cache(scene));
        let mut caches = [cache(scene), cache(scene)];
        let start = map(LEN);
        let _stable = vouch(start, LEN);
        fill(start, A);
        assert_eq!(caches.each_mut().map(|cache| send(cache, start)), [A; 2]);
        map_at(start, LEN);
        fill(start, B);
        assert_eq!(caches.each_mut().map(|cache| send(cache, start)), [A; 2]);
        thread::spawn(move || invalidate(start + LEN - 1, 1)).join().unwrap();
        assert_eq!(caches.each_mut().map(|cache| send(cache, start)), [B; 2]);
    });
}

#[test]
fn memory_that_can_change_without_an_event_is_not_cached() {
    alone(|scene| {
        let mut cache = cache(scene);
        let memfd = memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
        let file = tempfile::tempfile().unwrap();
        ftruncate(&memfd, LEN as u64).unwrap();
        file.set_len(LEN as u64).unwrap();

        let start = try_map(0, LEN, libc::MAP_SHARED, memfd.as_raw_fd()).unwrap();
        fill(start, A);
        assert_eq!(send(&mut cache, start), A);
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(&memfd, hole, 0, LEN as u64).unwrap();
        fill(start, B);
        assert_eq!(send(&mut cache, start), B);

        // SAFETY: the system picks the address, and the segment goes with this process.
        let segment = unsafe {
            let id = check(libc::shmget(libc::IPC_PRIVATE, LEN, 0o600));
            let start = libc::shmat(id, ptr::null(), 0);
            check(libc::shmctl(id, libc::IPC_RMID, ptr::null_mut()));
            Some(start.expose_provenance())
        };
        let half = map(2 * LEN);
        try_map(half + LEN, LEN, libc::MAP_SHARED | libc::MAP_FIXED, memfd.as_raw_fd()).unwrap();
        for start in [
            segment,
            try_map(0, LEN, libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1),
            try_map(0, LEN, libc::MAP_PRIVATE, memfd.as_raw_fd()),
            try_map(0, LEN, libc::MAP_SHARED, file.as_raw_fd()),
            Some(half + LEN / 2),
        ] {
            fill(start.unwrap(), A);
            assert_eq!((send(&mut cache, start.unwrap()), cache.counters().regions), (A, 0));
        }
    });
}

#[test]
fn watching_splits_no_mapping() {
    alone(|scene| {
        let (mut cache, start) = (cache(scene), map(9 * LEN));
        (1..9).step_by(2).for_each(|index| warm(&mut cache, start + index * LEN, LEN));
        let whole = format!("{start:x}-{:x} ", start + 9 * LEN);
        assert!(fs::read_to_string("/proc/self/maps").unwrap().contains(&whole));
        remap(start, 9 * LEN, map(20 * LEN), 20 * LEN, 0);
    });
}

/// Every turn replaces a page of a watched mapping, so every turn raises an event.
fn pile_up(scene: &Scene, turns: usize) {
    // SAFETY: it takes no pointer.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let (mut cache, first) = (cache(scene), map(turns * page + LEN));
    let start = first + turns * page;
    fill(start, A);
    warm(&mut cache, start, LEN);
    let before = system::resident_bytes();
    for address in (first..start).step_by(page) {
        map_at(address, page);
        unmap(address, page);
    }
    let grown = system::resident_bytes().saturating_sub(before);
    assert!(grown <= 64 << 10, "{turns} events took {grown} bytes");

    map_at(start, LEN);
    fill(start, B);
    assert_eq!(send(&mut cache, start), B);
    assert_eq!(cache.counters().overflows, u64::from(cache.is_monitored()));
}

#[test]
fn events_do_not_pile_up() {
    alone(|scene| pile_up(scene, 20_000));
}

#[test]
#[ignore = "takes many seconds"]
fn a_million_events_do_not_pile_up() {
    alone(|scene| pile_up(scene, 1_000_000));
}

#[test]
#[cfg(target_env = "gnu")]
fn a_buffer_arrives_whole_while_the_heap_around_it_is_trimmed() {
    const BYTES: usize = 100_000;
    alone(|scene| {
        let mut cache = cache(scene);
        let [below, buffer, above] = [1, 2, 3].map(|byte| vec![byte; BYTES]);
        let start = buffer.as_ptr().expose_provenance();
        // They share pages, so they come to share a registration.
        for bytes in [&below, &above, &buffer] {
            warm(&mut cache, bytes.as_ptr().expose_provenance(), BYTES);
        }
        let lease = cache.acquire(start, BYTES, Access::REMOTE_READ).unwrap();
        drop((below, above));
        // SAFETY: it touches only free memory.
        assert_eq!(unsafe { libc::malloc_trim(0) }, 1);
        while cache.is_monitored() && cache.counters().invalidations == 0 {
            cache.apply_invalidations();
            thread::yield_now();
        }
        assert!(cache.registrar().read(lease.key(), start, BYTES) == buffer);
        cache.release(lease).unwrap();
        assert_eq!(cache.counters().regions, 0);
    });
}

#[test]
fn threads_that_are_given_each_others_addresses_send_their_own_bytes() {
    alone(|scene| {
        let threads = [0, 1, 2, 3].map(|number| {
            let mut cache = cache(scene);
            thread::spawn(move || {
                for turn in 0..250u8 {
                    let start = try_map(0, LEN, PRIVATE, -1).unwrap();
                    let byte = turn << 2 | number;
                    fill(start, byte);
                    assert_eq!(send(&mut cache, start), byte);
                    unmap(start, LEN);
                }
            })
        });
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_forked_child_has_a_monitor_of_its_own() {
    alone(|scene| {
        let (mut inherited, start) = (cache(scene), map(LEN));
        let stable = vouch(start, LEN);
        assert_each_change_sends(&mut inherited, false, B);
        // SAFETY: the C library's allocator works after `fork`, and the monitor holds no lock.
        let pid = check(unsafe { libc::fork() });
        if pid == 0 {
            let result = panic::catch_unwind(panic::AssertUnwindSafe(|| {
                let refused = inherited.acquire(start, LEN, Access::empty());
                assert!(matches!(refused, Err(Error::Forked)) && !inherited.evict());
                let mut fresh = cache(scene);
                assert_eq!(fresh.is_monitored(), inherited.is_monitored());
                for byte in [A, B] {
                    map_at(start, LEN);
                    fill(start, byte);
                    assert_eq!(send(&mut fresh, start), byte, "the parent's promise was believed");
                }
                drop((inherited, stable));
                assert_each_change_sends(&mut fresh, false, B);
            }));
            // SAFETY: it ends the process.
            unsafe { libc::_exit(result.is_err().into()) }
        }
        let mut status = 0;
        // SAFETY: it writes only `status`.
        check(unsafe { libc::waitpid(pid, &raw mut status, 0) });
        assert_eq!(status, 0, "the forked child failed");
        assert_each_change_sends(&mut inherited, false, B);
    });
}
