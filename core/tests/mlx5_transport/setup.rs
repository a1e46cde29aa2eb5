//! Settings, addresses and limits.

use bellwire_core::mlx5;
use bellwire_core::transport::Transport;
use bellwire_core::transport::mlx5::{ControlError, Mlx5, SetupError, name_in};
use bellwire_core::{Error, Refusal};

use crate::network::{Dc, Network, Plan, Rc};
use crate::suite::Fixture;
use crate::suite::bench::Bench;
use crate::suite::heap::Heap;

crate::for_both! {
    a_bad_address_is_refused_at_once,
    a_wrong_secret_is_refused,
    a_full_side_refuses_until_a_link_ends,
    frames_fit_the_smaller_side,
    both_sides_learn_the_others_name,
    running_out_of_memory_harms_nothing,
}

#[test]
fn bad_settings_and_queues_are_named() {
    type Case = (fn(&mut Plan), SetupError);
    let too_few = SetupError::BuffersTooSmall { needed_bytes: 129 * 8256, given_bytes: 128 * 8256 };
    let cases: [Case; 9] = [
        (|plan| plan.config.buffer_bytes = 1088, SetupError::Setting("buffer_bytes")),
        (|plan| plan.config.buffer_bytes = 2000, SetupError::Setting("buffer_bytes")),
        (|plan| plan.config.window = 1, SetupError::Setting("window")),
        (|plan| plan.config.initiators = 0, SetupError::Setting("initiators")),
        (|plan| plan.config.max_links = 1 << 20, SetupError::Setting("max_links")),
        (|plan| plan.config.initiators = 9, ControlError::Exhausted.into()),
        (|plan| plan.setup.send_blocks = 4, SetupError::SendQueueTooSmall),
        (|plan| plan.setup.send_buffers = 0, too_few),
        (|plan| plan.setup.receives = 1, mlx5::SetupError::Field("entries").into()),
    ];
    for (change, error) in cases {
        let mut network = Dc::new();
        change(&mut network.plan);
        let made = Mlx5::new(network.loader(), Heap::new(), network.plan.config);
        assert_eq!(made.err(), Some(error));
    }
}

fn a_bad_address_is_refused_at_once<const IS_DC: bool>() {
    let mut network = Network::<IS_DC, false>::new();
    let ((mut transport, _), (_peer, address)) = (network.transport(), network.transport());
    let mut refusal = |address: &[u8]| match transport.connect(address) {
        Err(Error::Refused(refusal)) => refusal,
        other => panic!("{other:?}"),
    };
    let with = |at: usize, byte| [&address[..at], &[byte], &address[at + 1..]].concat();
    (0..address.len()).for_each(|len| assert_eq!(refusal(&address[..len]), Refusal::BadAddress));
    assert_eq!(refusal(&[&address[..], &[0]].concat()), Refusal::BadAddress);
    assert_eq!(refusal(&with(0, 0)), Refusal::BadAddress);
    assert_eq!(refusal(&with(35, 1)), Refusal::BadAddress, "a queue number of 25 bits");
    assert_eq!(refusal(&with(4, 9)[..20]), Refusal::Version { ours: 1, theirs: 9 });
    assert_eq!(refusal(&with(5, 0)), Refusal::Version { ours: address[5], theirs: 0 });
    assert_eq!(refusal(&with(8, 2)), Refusal::NoRoute, "RoCE from InfiniBand");
    assert_eq!(refusal(&with(14, (!IS_DC).into())), Refusal::NoRoute, "RC and DC");
    assert_eq!(transport.stats().links, 0);
}

fn a_wrong_secret_is_refused<const IS_DC: bool>() {
    let mut bench = Bench::<Network<IS_DC, false>>::new();
    let (a, b) = (bench.add(), bench.add());
    bench.nodes[b].address[47] ^= 1;
    let end = bench.connect(a, b);
    bench.until(&|bench| bench[end].is_released);
    assert_eq!(bench[end].failure, Some(Error::Refused(Refusal::NoSuchWorker)));
    assert_eq!(bench.transport(b).stats().links, 0);
}

fn a_full_side_refuses_until_a_link_ends<const IS_DC: bool>() {
    let mut bench = Bench::<Network<IS_DC, false>>::new();
    match IS_DC {
        true => bench.fixture.plan.config.max_links = 1,
        false => bench.fixture.plan.setup.queues = 1,
    }
    let [hub, b, c] = [(); 3].map(|()| bench.add());
    let (to_b, b) = bench.join(hub, b);
    assert_eq!(bench.try_connect(hub, c), Err("Refused(TooManyPeers)".into()));
    let refused = bench.connect(c, hub);
    bench.until(&|bench| bench[refused].is_released);
    assert_eq!(bench[refused].failure, Some(Error::Refused(Refusal::TooManyPeers)));
    bench.close(b);
    bench.until(&|bench| bench[to_b].is_released);
    let (c, to_c) = bench.join(c, hub);
    bench.send(c, 0, 8);
    bench.expect(to_c, 0, 8);
}

fn frames_fit_the_smaller_side<const IS_DC: bool>() {
    let mut bench = Bench::<Network<IS_DC, false>>::new();
    let a = bench.add();
    (bench.fixture.plan.setup.buffer_bytes, bench.fixture.plan.config.buffer_bytes) = (1152, 1152);
    let b = bench.add();
    let (a, b) = bench.join(a, b);
    assert_eq!((bench.limit(a), bench.limit(b)), (1136, 1136));
    bench.send(a, 0, 1136);
    bench.expect(b, 0, 1136);
}

fn both_sides_learn_the_others_name<const IS_DC: bool>() {
    let mut bench = Bench::<Network<IS_DC, false>>::new();
    let names = [*b"the caller's", *b"the callee's"];
    let [a, b] = names.map(|name| {
        bench.fixture.plan.config.name = name;
        bench.add()
    });
    let (a, b) = bench.join(a, b);
    let seen = [b, a].map(|end| name_in(&bench.transport(end.node).peer(end.link).unwrap()));
    assert_eq!(seen, names);
    bench.close(a);
    bench.until(&|bench| bench[a].is_released);
    assert_eq!(bench.transport(a.node).peer(a.link), None);
}

fn running_out_of_memory_harms_nothing<const IS_DC: bool>() {
    let mut refusals = 0;
    for successes in 0..12 {
        let mut bench = Bench::<Network<IS_DC, false>>::new();
        let (a, b) = (bench.add(), bench.add());
        bench.fixture.heaps[b].fail_after(successes);
        let first = bench.connect(a, b);
        bench.until(&|bench| bench[first].is_released || bench[first].payload_bytes.is_some());
        if let Some(cause) = bench[first].failure {
            assert_eq!(cause, Error::Refused(Refusal::OutOfResources));
            refusals += 1;
        }
        bench.fixture.heaps[b].recover();
        let (a, b) = bench.join(a, b);
        bench.send(a, 0, 8);
        bench.expect(b, 0, 8);
    }
    assert!((1..12).contains(&refusals));
}

#[test]
fn a_transport_can_change_threads() {
    let mut network = Rc::new();
    let (transport, address) = network.transport();
    let moved = std::thread::spawn(move || transport.address()).join().unwrap();
    assert_eq!(moved[..], address);
}
