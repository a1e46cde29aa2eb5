//! `examples/hosted` on a loader's queues, with a thread for its core.

use std::thread;
use std::time::{Duration, Instant};

use bellwire::{Address, Cause, Context, Filter};
use bellwire_core::memory::Arena;
use bellwire_core::rcache::Invalidations;
use bellwire_hosted::{Firmware, HELLO, STOP};

use crate::data::{assert_pattern, pattern};
use crate::device::Device;
use crate::{SIZES, settings, worker};

struct Uptime(Instant);

impl bellwire_hal::Clock for Uptime {
    fn now_ns(&self) -> u64 {
        self.0.elapsed().as_nanos() as u64
    }
}

fn pause() {
    thread::sleep(Duration::from_micros(50));
}

#[test]
#[ignore = "needs the mock kernel"]
fn firmware_with_only_the_exported_bytes_answers_ordinary_workers() {
    static ARENA: Arena<{ 1 << 20 }> = Arena::new();
    static UNMAPPED: Invalidations = Invalidations::new();

    let _device = Device::take();
    let context = Context::with_settings(settings()).unwrap();
    let mut loader = context.loader(SIZES[SIZES.len() - 1]).unwrap();
    let (mut first, mut second) = (context.worker().unwrap(), worker(settings()));
    let (exported, host) = (loader.export(), first.address().mlx5().unwrap().to_vec());
    let core = thread::spawn(move || {
        // SAFETY: the loader is served until this thread has ended.
        let firmware = unsafe {
            Firmware::attach(&exported, &ARENA, &UNMAPPED, Uptime(Instant::now()), pause)
        };
        firmware.unwrap().run(&host)
    });
    let server = thread::spawn(move || {
        while !core.is_finished() {
            if !loader.serve().unwrap() {
                pause();
            }
        }
        core.join().unwrap()
    });

    let (hello, address) = first.recv_vec(HELLO).unwrap();
    let address = Address::from_mlx5(&address).unwrap();
    assert_eq!(first.peer_id(hello.peer).unwrap(), Some(address.peer_id()));
    for worker in [&mut first, &mut second] {
        let peer = worker.connect(&address).unwrap();
        for (tag, len) in (1..).zip(SIZES) {
            worker.send(peer, tag, &pattern(tag, len)).unwrap();
            let (_, answer) = worker.recv_vec(tag).unwrap();
            assert_pattern(tag, len, &answer.iter().map(|byte| !byte).collect::<Vec<_>>());
        }
        let stats = worker.stats().engine;
        assert!(stats.fetched_bytes > 0 && stats.streamed_bytes == 0, "{stats:?}");
    }
    assert_eq!(first.connect(&address).unwrap(), hello.peer);
    first.send(hello.peer, STOP, b"").unwrap();
    let after = first.recv_vec(Filter::tag(1).sent_by(hello.peer));
    assert!(matches!(after, Err(bellwire::Error::Failed(Cause::PeerClosed))), "{after:?}");
    assert_eq!(server.join().unwrap(), Ok(2 * SIZES.len() as u64));
}
