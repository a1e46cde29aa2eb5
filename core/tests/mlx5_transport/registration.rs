//! Large messages, and the registration cache under them.

use std::ptr::NonNull;

use bellwire_core::proto::{Config, Filter, RecvBuffer, RequestId, SendBuffer};
use bellwire_core::transport::Transport;
use bellwire_core::transport::mlx5::{Control, Keys};
use bellwire_core::{Error, View};
use bellwire_nic_model::{Access, KeyConfig};

use crate::network::{Network, Plan};
use crate::suite::Fixture;
use crate::suite::bench::Bench;
use crate::suite::buffer::noise;
use crate::suite::rig::{Rig, Side, with_threshold};

crate::for_both! {
    a_device_with_64_keys_serves_10_000_buffers,
    a_long_transfer_without_the_cache_arrives_or_ends_once,
    what_the_cache_refuses_goes_in_frames,
    a_buffer_is_registered_once_until_its_memory_changes,
    preloaded_keys_serve_memory_that_is_not_coherent,
}

type Plain<const IS_DC: bool> = Rig<Network<IS_DC, false>>;

fn pair<const IS_DC: bool>(
    config: Config,
    change: impl Fn(&mut Plan),
) -> (Plain<IS_DC>, Side, Side) {
    let mut rig = Plain::<IS_DC>::new(config);
    change(&mut rig.fixture.plan);
    let (a, b) = (rig.add(), rig.add());
    let (a, b) = rig.join(a, b);
    (rig, a, b)
}

/// Starts a transfer. The test waits for both ends before it looks at either buffer again.
fn start<const IS_DC: bool>(
    rig: &mut Plain<IS_DC>,
    (a, from): (Side, &[u8]),
    (b, into): (Side, &mut [u8]),
) -> [(usize, RequestId); 2] {
    // SAFETY: as the comment above says.
    let (from, into) =
        unsafe { (SendBuffer::from_raw(from.into()), RecvBuffer::from_raw(into.into())) };
    let recv = rig.worker(b.node).recv(Filter::tag(0), into).unwrap();
    [(a.node, rig.worker(a.node).send(a.peer, 0, from).unwrap().unwrap()), (b.node, recv)]
}

fn finish<const IS_DC: bool>(
    rig: &mut Plain<IS_DC>,
    ends: [(usize, RequestId); 2],
) -> [Result<(), Error>; 2] {
    ends.map(|(node, request)| rig.wait_for(node, request).result)
}

fn a_device_with_64_keys_serves_10_000_buffers<const IS_DC: bool>() {
    const LEN: usize = 1200;
    let (mut rig, a, b) = pair::<IS_DC>(with_threshold(0), |plan| {
        (plan.max_keys, plan.setup.buffer_bytes, plan.config.buffer_bytes) = (64, 1152, 1152);
    });
    let (mut sources, mut target) = (vec![0; 10_001 * 4096], [0; LEN]);
    let first = sources.as_ptr().align_offset(4096);
    for (number, page) in sources[first..].chunks_mut(4096).take(10_000).enumerate() {
        page[..LEN].copy_from_slice(noise(number, LEN));
        let ends = start(&mut rig, (a, &page[..LEN]), (b, &mut target));
        assert_eq!(finish(&mut rig, ends), [Ok(()); 2]);
        assert!(target == noise(number, LEN));
    }
    assert_eq!(rig.stats(b).fetched_bytes, 10_000 * LEN as u64);
    let cache = rig.worker(a.node).transport().stats().cache;
    // The frame buffers have the 64th key.
    assert_eq!((cache.registrations, cache.regions, cache.evictions), (10_000, 63, 10_000 - 63));
}

fn a_long_transfer_without_the_cache_arrives_or_ends_once<const IS_DC: bool>() {
    const LEN: usize = 64 << 20;
    let (mut rig, a, b) = pair::<IS_DC>(Config::default(), |plan| {
        (plan.config.cache.caching, plan.config.keepalive_ms) = (false, 100);
    });
    let (mut source, mut target) = (noise(0, (1 << 20) + 1).repeat(64), vec![0; LEN]);
    source.truncate(LEN);
    (source[LEN / 2], source[LEN - 1]) = (1, 1);
    let middle = &raw const target[LEN / 2];
    let ends = start(&mut rig, (a, &source), (b, &mut target));
    // SAFETY: the NIC runs only on this thread.
    rig.until(&mut |_| unsafe { middle.read_volatile() } == 1);
    rig.fixture.nics[a.node].set_link(false);
    assert_eq!(finish(&mut rig, ends), [Err(Error::PeerSilent); 2]);
    assert_eq!((rig.failure(a), rig.failure(b)), (Error::PeerSilent, Error::PeerSilent));
    rig.settle();
    rig.fixture.nics[a.node].set_link(true);
    rig.settle();
    assert_eq!(target[LEN - 1], 0, "written after its end");
    for side in [a, b] {
        let stats = rig.worker(side.node).transport().stats();
        assert_eq!((stats.loans, stats.cache.regions, stats.cache.registrations), (0, 0, 1));
    }

    let (a, b) = rig.join(a.node, b.node);
    let ends = start(&mut rig, (a, &source), (b, &mut target));
    assert_eq!(finish(&mut rig, ends), [Ok(()); 2]);
    assert!(source == target && rig.stats(b).fetched_bytes == LEN as u64);
}

fn what_the_cache_refuses_goes_in_frames<const IS_DC: bool>() {
    /// With how many of three messages it leaves room for at once.
    type Limit = (fn(&mut Plan), u64);
    let limits: [Limit; 4] = [
        (|plan| plan.config.cache.max_regions = 1, 1),
        (|plan| plan.config.cache.max_bytes = 64 << 10, 0),
        (|plan| plan.max_keys = 3, 2),
        (|plan| plan.setup.registers = false, 0),
    ];
    for (limit, fetched) in limits {
        for limited in 0..2 {
            let mut rig = Plain::<IS_DC>::new(Config::default());
            let plan = rig.fixture.plan;
            let [a, b] = [0, 1].map(|node| {
                rig.fixture.plan = plan;
                // Neighbours on the heap would otherwise be merged.
                rig.fixture.plan.config.cache.caching = false;
                if node == limited {
                    limit(&mut rig.fixture.plan);
                }
                rig.add()
            });
            let (a, b) = rig.join(a, b);
            let sends = [0, 1, 2].map(|tag| rig.send(a, tag, 100_000));
            rig.arrival(b, 2);
            for (tag, recv) in (0..).zip([0, 1, 2].map(|tag| rig.recv(b, tag, 100_000))) {
                rig.expect(recv, tag, 100_000);
            }
            sends.into_iter().for_each(|send| rig.sent(send));
            let stats = rig.stats(b);
            assert_eq!(
                [stats.fetched_bytes, stats.streamed_bytes],
                [fetched, 3 - fetched].map(|n| n * 100_000)
            );
        }
    }
}

fn a_buffer_is_registered_once_until_its_memory_changes<const IS_DC: bool>() {
    let (mut rig, a, b) = pair::<IS_DC>(Config::default(), |_| {});
    let (source, mut target) = (noise(0, 100_000), vec![0; 100_000]);
    for registrations in [1, 2] {
        for _ in 0..5 {
            let ends = start(&mut rig, (a, source), (b, &mut target));
            assert_eq!(finish(&mut rig, ends), [Ok(()); 2]);
        }
        let transport = rig.worker(a.node).transport();
        assert_eq!(transport.stats().cache.registrations, registrations);
        transport.control_plane().invalidations().invalidate(source.as_ptr().addr(), 1);
    }
}

/// Without the board's write-back the NIC would read zeros, and without its invalidation so would we.
fn preloaded_keys_serve_memory_that_is_not_coherent<const IS_DC: bool>() {
    const LEN: usize = 1 << 16;
    let mut bench = Bench::<Network<IS_DC, true>>::new();
    let [(a, source), (b, target)] = [(); 2].map(|()| {
        let (node, network) = (bench.add(), &mut bench.fixture);
        (network.plan.setup.registers, network.plan.spare_bytes) = (false, LEN + 4096);
        let mut loader = network.loader_on(node);
        let memory = loader.allocate(LEN).unwrap();
        let start = memory.device_address();
        let mut key = KeyConfig::new(loader.device_view(start), LEN, Access::all());
        key.device_address = start;
        // SAFETY: the memory lasts as long as the fabric.
        let key = unsafe { loader.nic().register(key) }.unwrap();
        let (mut transport, address) = network.open(loader);
        // SAFETY: the key is for that memory, with every right.
        unsafe { transport.preload(start as usize, LEN, Keys { local: key, remote: key }) }
            .unwrap();
        (bench.nodes[node].transport, bench.nodes[node].address) = (Some(transport), address);
        (node, memory)
    });
    let ((a, b), mut source) = (bench.join(a, b), source);
    for (token, len) in (0..).zip([LEN, 8, 64, 65]) {
        source.write(0, noise(len, LEN)).unwrap();
        // SAFETY: both are the loaders' memory, which is left alone until the get has ended.
        let key = unsafe {
            let view = View::from_raw(source.as_ptr().as_ptr(), LEN);
            let key = bench.transport(a.node).expose(a.link, view).unwrap();
            let into = NonNull::slice_from_raw_parts(target.as_ptr(), len);
            bench.transport(b.node).get(b.link, key, into, token).unwrap();
            key
        };
        bench.drive_until(&mut |bench| {
            let event = bench.transport(b.node).poll();
            matches!(event, Some(bellwire_core::transport::Event::Got(got, Ok(()))) if got == token)
        });
        bench.transport(a.node).withdraw(a.link, key);
        let mut bytes = vec![0; len];
        target.read(0, &mut bytes).unwrap();
        assert!(bytes == noise(len, len), "wrong bytes in {len}");
    }
    assert!(bench.fixture.fabric.counters().scattered != 0 && !bench.fixture.drive());
}
