//! The model NIC and its control plane, as `loader.h` declares them. It is an archive of its
//! own, so that the library under test is the one that ships.

#![no_std]

use core::ffi::c_char;

use bellwire_core::mlx5::Capabilities;
use bellwire_core::rcache::{Access, Invalidations, Registrar};
use bellwire_core::transport::mlx5::{Control, ControlError, Keys, Location, PeerQueue};
use bellwire_hal::{Board, Dma};
use bellwire_model_loader::{Loader, Setup};
use bellwire_nic_model::{Address, Fabric, NicConfig};
use static_cell::{ConstStaticCell, StaticCell};

const SETUP: Setup = {
    let mut setup = Setup::new();
    (setup.queues, setup.send_blocks, setup.receives) = (2, 16, 16);
    (setup.send_buffers, setup.buffer_bytes) = (8, 2112);
    setup.capabilities = Capabilities::all();
    setup
};
const NICS: usize = 8;

static FABRIC: Fabric = Fabric::new();
static UNUSED: Invalidations = Invalidations::new();
static LOADERS: [StaticCell<Loader>; NICS] = [const { StaticCell::new() }; NICS];
static MEMORY: [ConstStaticCell<[u8; SETUP.memory_bytes()]>; NICS] =
    [const { ConstStaticCell::new([0; SETUP.memory_bytes()]) }; NICS];

#[repr(C)]
struct Port {
    loader: &'static mut Loader,
    descriptors: [[u8; 64]; 3],
    buffers: *mut u8,
    buffers_bytes: usize,
    secret: u64,
    dc_target: u32,
}

#[repr(C)]
struct Key(u32, u32);

/// The first member of a `bw_location`.
type Lid = u16;

/// The start of a `bw_peer_queue`.
#[repr(C)]
struct Peer {
    lid: Lid,
    rest_of_location: [u8; 30],
    qpn: u32,
}

fn at(lid: Lid) -> Location {
    let mut location = Location::default();
    location.lid = lid;
    location
}

/// `BW_OK`, `BW_ERR_FULL` or `BW_ERR_REFUSED`.
fn status(result: Result<(), ControlError>) -> i32 {
    match result {
        Ok(()) => 0,
        Err(ControlError::Exhausted) => -10,
        Err(_) => -18,
    }
}

#[unsafe(no_mangle)]
extern "C" fn loader_open(lid: Lid, dc: bool) -> Port {
    let nic = FABRIC.add_nic(NicConfig::new(Address::Lid(lid))).unwrap();
    let mut setup = SETUP;
    setup.dc = dc;
    let memory = Dma::from_static(MEMORY[nic.index()].take(), 0);
    // SAFETY: the test program registers only static memory, to which Rust has no reference.
    let loader = LOADERS[nic.index()].init(unsafe { Loader::new(nic, memory, &UNUSED, setup) });
    let port = loader.open().unwrap();
    Port {
        loader,
        descriptors: [port.completions, port.receives, port.datagrams].map(|it| it.to_bytes()),
        buffers: port.buffers.as_ptr().as_ptr(),
        buffers_bytes: port.buffers.len(),
        secret: port.secret,
        dc_target: port.target.unwrap_or(0),
    }
}

#[unsafe(no_mangle)]
extern "C" fn loader_step() {
    FABRIC.settle();
}

#[unsafe(no_mangle)]
extern "C" fn loader_fail_queues(loader: &Loader) {
    loader.queues().iter().for_each(|&qp| loader.nic().fail(qp).unwrap());
}

#[unsafe(no_mangle)]
extern "C" fn loader_ring(loader: &Loader, address: u64, word: &[u8; 8]) {
    loader.board().ring(address, *word);
}

#[unsafe(no_mangle)]
extern "C" fn loader_create_queue(loader: &mut Loader, descriptor: &mut [u8; 64]) -> i32 {
    status(loader.create().map(|queue| *descriptor = queue.to_bytes()))
}

#[unsafe(no_mangle)]
extern "C" fn loader_find_path(loader: &mut Loader, to: &Lid, path: &mut [u8; 48]) -> i32 {
    status(loader.path(&at(*to)).map(|found| *path = found.to_bytes()))
}

#[unsafe(no_mangle)]
extern "C" fn loader_connect_queue(loader: &mut Loader, qpn: u32, peer: Option<&Peer>) -> i32 {
    let peer = peer.map(|peer| {
        let mut queue = PeerQueue::default();
        (queue.location, queue.qpn) = (at(peer.lid), peer.qpn);
        queue
    });
    status(loader.connect(qpn, peer.as_ref()))
}

#[unsafe(no_mangle)]
extern "C" fn loader_reset_queue(loader: &mut Loader, qpn: u32) {
    loader.reset(qpn);
}

#[unsafe(no_mangle)]
extern "C" fn loader_take_events(loader: &mut Loader) -> u32 {
    loader.take_events()
}

#[unsafe(no_mangle)]
extern "C" fn loader_register(
    loader: &mut Loader,
    start: usize,
    len: usize,
    access: u32,
    key: &mut Key,
) -> i32 {
    let keys = loader.register(start..start + len, Access::from_bits(access as u8).unwrap());
    status(keys.map(|keys| *key = Key(keys.local, keys.remote)).map_err(|_| ControlError::Refused))
}

#[unsafe(no_mangle)]
extern "C" fn loader_deregister(loader: &mut Loader, start: usize, len: usize, key: Key) {
    loader.deregister(start..start + len, Keys { local: key.0, remote: key.1 });
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        fn bw_panic(file: *const c_char, file_len: usize, line: u32) -> !;
    }
    let (file, line) = info.location().map_or(("", 0), |place| (place.file(), place.line()));
    // SAFETY: the string lives for ever, and the test program's hook exits.
    unsafe { bw_panic(file.as_ptr().cast(), file.len(), line) }
}
