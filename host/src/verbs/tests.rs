//! The suites that every transport must pass, and the failures that only RDMA has. They need two
//! devices, and `.ci/steps/70-verbs` runs them on soft-RoCE.

use std::collections::{BTreeMap, HashMap};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bellwire_core::Fault;
use bellwire_core::proto::MAX_EAGER_BYTES;
use bellwire_core::transport::{Key, Transport};
use ibverbs_sys::IBV_EVENT_DEVICE_FATAL;

use super::device::Notice;
use super::lane::{Lane, State};
use super::links::Phase;
use super::port::Remote;
use super::{Network, Pinned};
use crate::links::Links;
use crate::os::{Bell, Epoll};
use crate::suite::bench::{Bench, End};
use crate::suite::buffer::noise;
use crate::suite::rig::{Rig, with_threshold};
use crate::suite::{self, Fixture};
use crate::tcp::{Desk, Tcp};
use crate::{Address, Cause, Context, Rights, Settings, TransportKind};

struct Node {
    address: Address,
    epoll: Arc<Epoll>,
    bell: Arc<Bell>,
}

/// All tests share these, since opening devices takes most of an emulator's time.
fn context(has_tcp: bool, eager_bytes: usize, side: usize) -> Context {
    static CONTEXTS: Mutex<BTreeMap<(bool, usize, usize), Context>> = Mutex::new(BTreeMap::new());
    let open = || {
        let kinds = [TransportKind::Verbs].into_iter().chain(has_tcp.then_some(TransportKind::Tcp));
        let settings = Settings::default().transports(kinds).net_devices(["lo"]).rdma_receives(128);
        let settings = settings.rdma_timeout(Duration::from_millis(130));
        Context::with_settings(settings.rendezvous_threshold(eager_bytes)).unwrap()
    };
    CONTEXTS.lock().unwrap().entry((has_tcp, eager_bytes, side)).or_insert_with(open).clone()
}

/// Without TCP, no frame can pass by another way.
struct Devices<const HAS_TCP: bool = false> {
    nodes: Vec<Node>,
    regions: HashMap<Key, Pinned>,
    /// The threshold of each link. The suite expects only the engine to have one.
    eager_bytes: usize,
}

impl<const HAS_TCP: bool> Fixture for Devices<HAS_TCP> {
    type Transport = Network;
    type Address = Address;

    const IS_REAL_TIME: bool = true;
    const LONG_BYTES: usize = (256 << 10) + 1;
    const MANY: usize = 2000;
    const HAS_DEVICE: bool = true;

    fn new() -> Self {
        Self { nodes: Vec::new(), regions: HashMap::new(), eager_bytes: MAX_EAGER_BYTES }
    }

    fn transport(&mut self) -> (Network, Address) {
        let context = context(HAS_TCP, self.eager_bytes, self.nodes.len() % 2);
        let shared = context.shared().unwrap();
        let address = shared.next_address().unwrap();
        let (epoll, bell) = (Arc::new(Epoll::new().unwrap()), Arc::new(Bell::new().unwrap()));
        epoll.add(&bell.0, 0).unwrap();
        let links = Links::new(address.worker(), 1000);
        let desk = Desk::open(shared.tcp.as_ref().unwrap(), &address, &bell, &links);
        let (tcp, fabric) = (Tcp::new(desk, Arc::clone(&epoll)), shared.policy.fabric.as_ref());
        let transport = Network::new(tcp, Some(fabric.unwrap()), &epoll, &bell).unwrap();
        self.nodes.push(Node { address: address.clone(), epoll, bell });
        (transport, address)
    }

    unsafe fn register(&mut self, transport: &Network, bytes: NonNull<[u8]>) -> Key {
        let fabric = &transport.links.as_ref().unwrap().fabric;
        // SAFETY: the caller's promise.
        let (pinned, key) = unsafe { fabric.register(bytes, Rights::all()) }.unwrap();
        self.regions.insert(key, pinned);
        key
    }

    fn deregister(&mut self, _: &Network, key: Key) {
        self.regions.remove(&key);
    }

    fn is_signalled(&mut self, address: &Address, _: &Network) -> bool {
        let node = self.nodes.iter().find(|node| node.address == *address).unwrap();
        let mut ready = Vec::new();
        node.epoll.poll(&mut ready);
        if !ready.is_empty() {
            node.bell.clear();
        }
        !ready.is_empty()
    }
}

suite::tests!(#[ignore = "needs an RDMA device"] Devices: frames, fetches, messages, data, memory, peers, chaos);

fn links<F: Fixture<Transport = Network>>(bench: &Bench<F>, end: End) -> &super::links::Links {
    bench.nodes[end.node].transport.as_ref().unwrap().links.as_ref().unwrap()
}

fn lanes<F: Fixture<Transport = Network>>(bench: &Bench<F>, end: End) -> [Option<&Lane>; 2] {
    links(bench, end)
        .table
        .get(end.link)
        .map_or([None; 2], |entry| entry.lanes.each_ref().map(Option::as_ref))
}

fn pair_with_two_lanes() -> (Bench<Devices>, End, End) {
    let (mut bench, a, b) = Bench::<Devices>::pair();
    let is_up = |lane: Option<&Lane>| lane.expect("there is one device").state == State::Up;
    bench.until(&|bench| [a, b].iter().flat_map(|&end| lanes(bench, end)).all(is_up));
    (bench, a, b)
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_link_lowers_the_engines_threshold() {
    let mut rig = Rig::<Devices>::new(with_threshold(MAX_EAGER_BYTES));
    rig.fixture.eager_bytes = 20_000;
    let (a, b) = (rig.add(), rig.add());
    let (a, b) = rig.join(a, b);
    for (len, fetched_bytes) in [(20_000, 0), (20_001, 20_001)] {
        rig.exchange(a, b, 1, len);
        assert_eq!(rig.stats(b).fetched_bytes, fetched_bytes);
    }
}

#[test]
#[ignore = "needs two RDMA devices"]
fn a_long_buffer_is_read_over_both_lanes() {
    let (mut bench, a, b) = pair_with_two_lanes();
    let (key, _) = bench.expose(a, noise(0, 1 << 20));
    let target = bench.get(b, key, 1 << 20, 5);
    assert_eq!(lanes(&bench, b).map(|lane| lane.unwrap().bytes), [1 << 19; 2]);
    assert_eq!(bench.got(5), Ok(()));
    assert!(target.holds(noise(0, 1 << 20)));
}

#[test]
#[ignore = "needs two RDMA devices"]
fn a_failed_bulk_lane_leaves_its_work_to_the_first() {
    let (mut bench, a, b) = pair_with_two_lanes();
    let (key, _) = bench.expose(a, noise(0, 1 << 20));
    lanes(&bench, b)[1].unwrap().qp.stop().unwrap();
    let target = bench.get(b, key, 1 << 20, 5);
    assert_ne!(lanes(&bench, b)[1].unwrap().bytes, 0);
    assert_eq!(bench.got(5), Ok(()));
    assert!(target.holds(noise(0, 1 << 20)) && lanes(&bench, b)[1].is_none());
    bench.send(b, 0, 100);
    bench.expect(a, 0, 100);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_failed_queue_pair_ends_its_link_on_both_sides_and_no_more() {
    let (mut bench, a, b) = Bench::<Devices>::pair();
    lanes(&bench, a)[0].unwrap().qp.stop().unwrap();
    bench.send(a, 0, 8);
    bench.until(&|bench| bench[a].is_released && bench[b].is_released);
    let causes = [Fault::Stopped, Fault::PeerFailed].map(|fault| Some(fault.into()));
    assert_eq!([bench[a].failure, bench[b].failure], causes);
    let (a, b) = bench.join(a.node, b.node);
    bench.send(a, 1, 1000);
    bench.expect(b, 1, 1000);
}

/// The peer's socket stays open, and the peer never looks.
#[test]
#[ignore = "needs an RDMA device"]
fn a_probe_finds_a_silent_fabric_with_nothing_pending() {
    let (mut bench, a, b) = pair_with_two_lanes();
    bench.nodes[b.node].is_stopped = true;
    lanes(&bench, b)[0].unwrap().qp.stop().unwrap();
    let due_ns = bench.transport(a.node).deadline_ns().unwrap();
    bench.transport(a.node).tick(due_ns);
    bench.until(&|bench| bench[a].is_released);
    assert_eq!(bench[a].failure, Some(Cause::PeerSilent));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_peer_that_has_sent_and_gone_is_heard_out_before_it_is_found_silent() {
    let mut bench = Bench::<Devices<true>>::new();
    let (a, b) = (bench.add(), bench.add());
    let (a, b) = bench.join(a, b);
    bench.until(&|bench| lanes(bench, b)[0].unwrap().state != State::Offered);
    assert!(!links(&bench, b).table.get(b.link).unwrap().peer_has_moved, "it is too late to tell");
    // The reader's next poll finds its failed probe, with frames and `Moved` still on the socket.
    bench.nodes[b.node].is_stopped = true;
    (0..20).for_each(|number| bench.send(a, number, 300));
    bench.until(&|bench| links(bench, a).table.get(a.link).unwrap().has_moved);
    (20..40).for_each(|number| bench.send(a, number, 300));
    bench.nodes[a.node].transport = None;
    let reader = bench.transport(b.node).links.as_mut().unwrap();
    reader.probe(b.link);
    while reader.suspects.is_empty() {
        reader.poll_queues();
        reader.probe(b.link);
        assert_eq!(reader.table.get(b.link).unwrap().phase, Phase::Live);
        std::thread::sleep(Duration::from_millis(1));
    }
    bench.nodes[b.node].is_stopped = false;
    (0..40).for_each(|number| bench.expect(b, number, 300));
    bench.until(&|bench| bench[b].is_released);
    assert_eq!(bench[b].failure, Some(Cause::PeerClosed));
}

#[test]
#[ignore = "needs an RDMA device"]
fn notice_of_a_failed_device_wakes_a_sleeper_and_ends_its_links() {
    let (mut bench, a, _) = Bench::<Devices>::pair();
    bench.fall_asleep();
    links(&bench, a)
        .inbox
        .put(0, Notice { kind: IBV_EVENT_DEVICE_FATAL, subject: 0, text: "fatal".into() });
    bench.until(&|bench| bench[a].is_released);
    assert_eq!(bench[a].failure, Some(Fault::Device.into()));
}

#[test]
#[ignore = "needs an RDMA device"]
fn frames_keep_their_order_while_a_link_leaves_its_socket() {
    for stride in [1, 7, 60] {
        let (mut bench, a, b) = Bench::<Devices<true>>::pair();
        assert!(bench.transport(a.node).route(a.link).is_err(), "it has moved too soon to tell");
        let (mut sent, mut since_moving) = (0, 0);
        while since_moving < 100 {
            for _ in 0..stride {
                [a, b].into_iter().for_each(|end| bench.send(end, sent, 300));
                sent += 1;
            }
            bench.step();
            if [a, b].iter().all(|end| bench.transport(end.node).route(end.link).is_ok()) {
                since_moving += stride;
            }
        }
        (0..sent)
            .for_each(|number| [a, b].into_iter().for_each(|end| bench.expect(end, number, 300)));
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_link_whose_queue_pairs_fail_at_the_start_keeps_its_socket() {
    let mut bench = Bench::<Devices<true>>::new();
    let (a, b) = (bench.add(), bench.add());
    bench.nodes[b].is_stopped = true;
    let early = bench.connect(a, b);
    bench.until(&|bench| bench[early].payload_bytes.is_some());
    // It cannot be connected a second time.
    let port = &links(&bench, early).fabric.ports[0];
    let (qp, psns) = (&lanes(&bench, early)[0].unwrap().qp, [0; 2]);
    let (lid, gid, qpn, mtu) = (port.lid, port.gid, qp.number, port.mtu);
    port.connect(qp, &Remote { lid, gid, qpn, mtu, reads: 1, psns }).unwrap();
    bench.nodes[b].is_stopped = false;
    let (a, b) = bench.join(a, b);
    bench.until(&|bench| [a, b].iter().flat_map(|&end| lanes(bench, end)).all(|it| it.is_none()));
    bench.settle();
    let why = bench.transport(b.node).route(b.link).unwrap_err().to_owned();
    assert!(why.starts_with("the peer says: on ") && why.contains("cannot connect"), "{why}");
    bench.send(a, 0, 8000);
    bench.expect(b, 0, 8000);
    let (key, _) = bench.expose(b, noise(0, 100_000));
    let target = bench.get(a, key, 100_000, 5);
    assert!(bench.got(5).is_ok() && target.holds(noise(0, 100_000)));
    assert!(bench.transport(b.node).revoke(b.link, key));
}
