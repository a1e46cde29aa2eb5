//! A transport made from a server's exported bytes, whose control plane runs on another thread.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use bellwire_core::mlx5::SetupError as QueueError;
use bellwire_core::rcache::{Access, Registrar};
use bellwire_core::transport::mlx5::{
    Config, Control, Hosted, MAILBOX_BYTES, Mlx5, Server, SetupError,
};
use bellwire_core::transport::{Event, Transport};
use bellwire_core::{Error, Refusal, View};
use bellwire_hal::{BadMemory, Dma};
use bellwire_model_loader::{Loader, ModelBoard};

use crate::network::Network;
use crate::suite::Fixture;
use crate::suite::heap::Heap;

type Firmware = Mlx5<Hosted<ModelBoard>, Heap>;

const MEMORY_BYTES: usize = 64 << 10;

fn server<const IS_DC: bool>(network: &mut Network<IS_DC, false>) -> (Server<Loader>, ModelBoard) {
    network.plan.spare_bytes = MEMORY_BYTES;
    let mut loader = network.loader();
    let [mailbox, memory] = [MAILBOX_BYTES, MEMORY_BYTES].map(|len| loader.allocate(len).unwrap());
    let start = memory.as_ptr().addr().get();
    let rights = Access::LOCAL_WRITE | Access::REMOTE_READ;
    let (keys, board) = (loader.register(start..start + MEMORY_BYTES, rights), loader.board());
    let buffer_bytes = network.plan.setup.buffer_bytes;
    (Server::new(loader, buffer_bytes, mailbox, memory, keys.unwrap()).unwrap(), board)
}

fn attach(bytes: &[u8], board: ModelBoard, config: Config) -> Result<(Firmware, Dma), SetupError> {
    // SAFETY: each test keeps its server, and spoils bytes only so that they are refused.
    unsafe { Hosted::attach(bytes, board, Box::leak(Box::default()), Heap::new(), config) }
}

/// Runs `firmware` while another thread serves it.
fn serving(server: &mut Server<Loader>, firmware: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);

    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }

    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                server.serve();
                thread::sleep(Duration::from_micros(20));
            }
        });
        let _stop = Stop(&is_over);
        firmware();
    });
}

/// Polls `it` for an event that `pick` takes, while the fabric and `other` run.
fn next<T>(
    network: &mut impl Fixture,
    it: &mut impl Transport,
    mut other: impl FnMut(),
    pick: impl Fn(Event<'_>) -> Option<T>,
) -> T {
    let round = |_| {
        network.drive();
        other();
        it.poll().and_then(&pick)
    };
    (0..10_000).find_map(round).expect("the event never came")
}

fn a_peer_reads_the_firmwares_memory_and_sees_it_leave<const IS_DC: bool>() {
    let mut network = Network::<IS_DC, false>::new();
    let (mut server, board) = server(&mut network);
    let (bytes, (mut peer, address)) = (server.export(), network.transport());
    serving(&mut server, || {
        let (mut firmware, mut memory) = attach(&bytes, board, network.plan.config).unwrap();
        let link = firmware.connect(&address).unwrap();
        let opened = |event: Event<'_>| matches!(event, Event::Opened(..)).then_some(());
        next(&mut network, &mut firmware, || _ = peer.poll(), opened);
        let back = peer.connect(&firmware.address()).unwrap();

        let sent: Vec<_> = (0..MEMORY_BYTES).map(|at| (at % 251) as u8).collect();
        memory.write(0, &sent).unwrap();
        // SAFETY: the memory is the loader's, and is left alone from here on.
        let key = unsafe {
            firmware.expose(link, View::from_raw(memory.as_ptr().as_ptr(), MEMORY_BYTES)).unwrap()
        };
        firmware.send(link, [1, key[1]], [View::EMPTY; 2]).unwrap();
        let header = |event: Event<'_>| match event {
            Event::Frame(_, header, _) => Some(header),
            _ => None,
        };
        assert_eq!(next(&mut network, &mut peer, || {}, header), [1, key[1]]);
        let mut landed = vec![0; MEMORY_BYTES];
        // SAFETY: it is left alone until the event.
        unsafe { peer.get(back, key, (&mut landed[..]).into(), 7) }.unwrap();
        next(
            &mut network,
            &mut peer,
            || {},
            |it| matches!(it, Event::Got(7, Ok(()))).then_some(()),
        );
        assert!(landed == sent);

        firmware.withdraw(link, key);
        drop(firmware);
        let closed =
            |it: Event<'_>| matches!(it, Event::Failed(_, Error::PeerClosed)).then_some(());
        next(&mut network, &mut peer, || {}, closed);
    });
}

crate::for_both! {
    a_peer_reads_the_firmwares_memory_and_sees_it_leave,
}

#[test]
fn the_servers_refusals_reach_the_firmware() {
    let mut network = Network::<false, false>::new();
    let (_peer, address) = network.transport();
    network.plan.setup.queues = 0;
    let (mut server, board) = server(&mut network);
    let bytes = server.export();
    serving(&mut server, || {
        let (mut firmware, _) = attach(&bytes, board, network.plan.config).unwrap();
        assert_eq!(firmware.connect(&address), Err(Error::Refused(Refusal::TooManyPeers)));
        let mut on_ethernet = address;
        on_ethernet[8] = 2;
        assert_eq!(firmware.connect(&on_ethernet), Err(Error::Refused(Refusal::NoRoute)));
    });
}

#[test]
fn spoilt_bytes_are_refused_by_name() {
    let mut network = Network::<false, false>::new();
    let (server, board) = server(&mut network);
    let (good, config) = (server.export(), network.plan.config);
    let refusal = |bytes: &[u8]| attach(bytes, board, config).unwrap_err();
    for len in 0..good.len() {
        assert_eq!(refusal(&good[..len]), SetupError::NotAHandover);
    }
    for (at, spoilt, expected) in [
        (0, &b"X"[..], SetupError::NotAHandover),
        (4, &[2], SetupError::HandoverVersion(2)),
        (52, &[1], SetupError::Setting("buffer_bytes")),
        (56, &[0; 8], SetupError::Memory("buffers", BadMemory::Address)),
        (88, &[0xff; 8], SetupError::Memory("memory", BadMemory::Address)),
        (104, &[1], SetupError::Memory("mailbox", BadMemory::Address)),
        (116, &[9], SetupError::Queue(QueueError::Version(9))),
    ] {
        let mut bytes = good;
        bytes[at..at + spoilt.len()].copy_from_slice(spoilt);
        assert_eq!(refusal(&bytes), expected);
    }
}
