//! The mlx5 transport's control plane, as a table of the caller's functions.

use core::ffi::c_void;
use core::ops::Range;
use core::ptr;

use bellwire_core::mlx5::{Descriptor, Path, Region};
use bellwire_core::proto::WIRE_VERSION;
use bellwire_core::rcache::{Access, Invalidations, Refusal, Registrar};
use bellwire_core::transport::mlx5::{Config, Control, ControlError, Keys, Location, Mlx5};
use bellwire_core::transport::mlx5::{PeerQueue, Port, QKEY, SetupError};
use bellwire_hal::Dma;
use static_assertions::const_assert_eq;

use super::bw_board;
use crate::argument::{array, bytes, known, needed, or_default};
use crate::cache::{Device, bw_deregister_fn, bw_key, bw_register_fn};
use crate::object::Storage;
use crate::status::*;

/// The length of a queue's descriptor, in version 1 of its format.
pub const BW_DESCRIPTOR_BYTES: usize = 64;
const_assert_eq!(BW_DESCRIPTOR_BYTES, Descriptor::BYTES);

/// The Q_Key of the queue pair that carries handshakes.
pub const BW_MLX5_QKEY: u32 = 0x0b31_1b1e;
const_assert_eq!(BW_MLX5_QKEY, QKEY);

/// Links are DC, and `dc_target` is set.
pub const BW_MLX5_DC: u32 = 1;
/// Links do not check now and then that the peer's NIC answers.
pub const BW_MLX5_NO_KEEPALIVE: u32 = 2;

/// Where a port is on its fabric. What does not apply is zero.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct bw_location {
    /// Its local identifier, on InfiniBand.
    pub lid: u16,
    /// Its Ethernet address, on RoCE.
    pub mac: [u8; 6],
    /// Its global identifier.
    pub gid: [u8; 16],
    /// The most bytes in one of its packets, if it says. Both ends of an RC link must use the same.
    pub mtu_bytes: u16,
    /// Zero.
    pub reserved: [u8; 6],
}

/// The other end of an RC queue pair.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct bw_peer_queue {
    /// Its port.
    pub location: bw_location,
    /// Its number there.
    pub qpn: u32,
    /// The first sequence number of our packets.
    pub send_psn: u32,
    /// The first of the peer's.
    pub receive_psn: u32,
}

/// Memory that the loader has registered, and that the NIC knows by the CPU's addresses.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct bw_region {
    /// The first byte.
    pub start: *mut c_void,
    /// The size.
    pub len: usize,
    /// Its keys.
    pub key: bw_key,
}

/// What the loader hands a worker: a port, and functions that set links up and end them. Queues and
/// keys last until the worker is destroyed. docs/firmware.md says what each must be like.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct bw_mlx5_options {
    /// The sizeof this structure.
    pub size: usize,
    /// The board, which is copied. Null selects its defaults.
    pub board: *const bw_board,
    /// Where peers find the port.
    pub location: bw_location,
    /// A random number, which a peer must know in order to connect. It is the DC key too.
    pub secret: u64,
    /// The descriptor of a completion queue with room for every other queue.
    pub completions: *const c_void,
    /// That of the shared receive queue through which every queue pair receives.
    pub receives: *const c_void,
    /// That of the send queue of a UD queue pair with BW_MLX5_QKEY, in its reset state.
    pub datagrams: *const c_void,
    /// The length of each of those, and of what create_queue writes.
    pub descriptor_bytes: usize,
    /// One frame buffer for each entry of `receives`, and at least one more. The NIC may write it.
    pub buffers: bw_region,
    /// Memory for long messages, which the NIC may write and peers may read. A message that lies
    /// elsewhere is registered, or failing that is copied through frames.
    pub preloaded: *const bw_region,
    /// How many such regions there are.
    pub preloaded_len: usize,
    /// BW_MLX5 flags.
    pub flags: u32,
    /// The number of a working DC target.
    pub dc_target: u32,
    /// The size of a frame buffer: a multiple of 64 from 1,152 to 1 MiB. The default is 8,256.
    pub buffer_bytes: u32,
    /// How many frames a peer may send ahead of our polling, at least 2. The default is 64.
    pub window: u16,
    /// How many DC initiators to make. The default is 8.
    pub initiators: u16,
    /// How long a handshake may take. The default is a minute.
    pub timeout_ms: u32,
    /// How often a link checks its peer. The default is five seconds.
    pub keepalive_ms: u32,
    /// Passed to each function below. Those that answer return BW_OK or any error.
    pub context: *mut c_void,
    /// Makes an RC queue pair or a DC initiator in its reset state, and describes its send queue.
    /// BW_ERR_FULL says that there are no more.
    pub create_queue:
        Option<unsafe extern "C" fn(context: *mut c_void, descriptor: *mut c_void) -> i32>,
    /// Stores the 48-byte address vector for another port, as the vendor's driver makes it.
    pub find_path: Option<
        unsafe extern "C" fn(context: *mut c_void, to: *const bw_location, path: *mut u8) -> i32,
    >,
    /// Takes a queue pair from reset to ready. `peer` is null unless it is RC.
    pub connect_queue: Option<
        unsafe extern "C" fn(context: *mut c_void, qpn: u32, peer: *const bw_peer_queue) -> i32,
    >,
    /// Stops a queue pair, waits until every receive that it has begun has its completion, and
    /// returns it to reset.
    pub reset_queue: Option<unsafe extern "C" fn(context: *mut c_void, qpn: u32)>,
    /// How many events the completion queue has raised since the last call. A worker that never
    /// sleeps needs none.
    pub take_events: Option<unsafe extern "C" fn(context: *mut c_void) -> u32>,
    /// A worker that is being destroyed has frames on their way. Waits a moment and returns true, or
    /// returns false to give them up, as happens without this function.
    pub linger: Option<unsafe extern "C" fn(context: *mut c_void) -> bool>,
    /// Optional. Report memory that changes afterwards to bw_worker_invalidate.
    pub register_memory: bw_register_fn,
    /// Needed if register_memory is given.
    pub deregister_memory: bw_deregister_fn,
}

pub(crate) struct Callbacks {
    /// Its pointers to data are followed only during `bw_worker_init`.
    options: bw_mlx5_options,
    board: bw_board,
    device: Device,
    invalidations: &'static Invalidations,
}

impl bw_mlx5_options {
    pub(crate) fn config(&self) -> Result<Config> {
        let mut config = Config::new(WIRE_VERSION);
        config.buffer_bytes = or_default(self.buffer_bytes, config.buffer_bytes);
        config.window = or_default(self.window, config.window);
        config.initiators = or_default(self.initiators, config.initiators);
        config.timeout_ms = or_default(self.timeout_ms, config.timeout_ms);
        config.keepalive_ms = or_default(self.keepalive_ms, config.keepalive_ms);
        if known(self.flags, BW_MLX5_DC | BW_MLX5_NO_KEEPALIVE)? & BW_MLX5_NO_KEEPALIVE != 0 {
            config.keepalive_ms = 0;
        }
        Ok(config)
    }

    /// # Safety
    ///
    /// The header's rules.
    unsafe fn port(&self) -> Result<Port> {
        // SAFETY: the caller's promise.
        let read =
            |at| Result::Ok(Descriptor::from_bytes(unsafe { bytes(at, self.descriptor_bytes) }?)?);
        let queues = [read(self.completions)?, read(self.receives)?, read(self.datagrams)?];
        let bw_region { start, len, key } = self.buffers;
        let start = array(start.cast::<u8>(), len)?.cast();
        // SAFETY: the options give this memory and its key to the worker.
        let buffers =
            unsafe { Region::new(Dma::from_raw(start, len, start.addr().get() as u64), key.lkey) };
        let bw_location { lid, mac, gid, mtu_bytes, reserved: [0, 0, 0, 0, 0, 0] } = self.location
        else {
            return Err(BW_ERR_UNSUPPORTED);
        };
        let mut location = Location::default();
        (location.lid, location.mac, location.gid, location.mtu_bytes) = (lid, mac, gid, mtu_bytes);
        let mut port = Port::new(location, self.secret, queues, buffers);
        port.target = (self.flags & BW_MLX5_DC != 0).then_some(self.dc_target);
        Ok(port)
    }

    /// # Safety
    ///
    /// The header's rules, and everything that the members' descriptions ask.
    pub(crate) unsafe fn open(
        &self,
        source: Storage,
        invalidations: &'static Invalidations,
    ) -> Result<Mlx5<Callbacks, Storage>> {
        needed(
            self.create_queue.and(self.find_path).and(self.connect_queue).and(self.reset_queue),
        )?;
        let device = Device::new(self.context, self.register_memory, self.deregister_memory)?;
        // SAFETY: the caller's promise. The port is read early because `Control` has no word for
        // what can be wrong with it.
        let (_, board, preloaded) = unsafe {
            (
                self.port()?,
                bw_board::read(self.board)?,
                array(self.preloaded, self.preloaded_len)?.as_ref(),
            )
        };
        let callbacks = Callbacks { options: *self, board, device, invalidations };
        let mut transport = Mlx5::new(callbacks, source, self.config()?)?;
        for &bw_region { start, len, key } in preloaded {
            // SAFETY: the caller's promise.
            unsafe { transport.preload(start.addr(), len, key.into()) }?;
        }
        Ok(transport)
    }
}

impl From<bw_key> for Keys {
    fn from(key: bw_key) -> Self {
        Self { local: key.lkey, remote: key.rkey }
    }
}

impl From<&Location> for bw_location {
    fn from(&Location { lid, mac, gid, mtu_bytes, .. }: &Location) -> Self {
        Self { lid, mac, gid, mtu_bytes, reserved: [0; 6] }
    }
}

impl From<&PeerQueue> for bw_peer_queue {
    fn from(&PeerQueue { ref location, qpn, send_psn, receive_psn, .. }: &PeerQueue) -> Self {
        Self { location: location.into(), qpn, send_psn, receive_psn }
    }
}

impl From<SetupError> for bw_status {
    fn from(error: SetupError) -> Self {
        match error {
            SetupError::Control(ControlError::Exhausted) => BW_ERR_FULL,
            SetupError::Control(_) => BW_ERR_REFUSED,
            SetupError::Queue(error) => error.into(),
            SetupError::Cache(error) => error.into(),
            SetupError::SendQueueTooSmall => BW_ERR_DESCRIPTOR,
            SetupError::OutOfMemory => BW_ERR_NO_MEMORY,
            _ => BW_ERR_INVALID,
        }
    }
}

type Outcome<T> = core::result::Result<T, ControlError>;

fn outcome(status: Option<i32>) -> Outcome<()> {
    match status {
        Some(status) if status == BW_OK as i32 => Ok(()),
        Some(status) if status == BW_ERR_FULL as i32 => Err(ControlError::Exhausted),
        _ => Err(ControlError::Refused),
    }
}

impl Registrar for Callbacks {
    type Key = Keys;
    type Error = ();

    fn register(
        &mut self,
        range: Range<usize>,
        access: Access,
    ) -> core::result::Result<Keys, Refusal<()>> {
        self.device.register(range, access).map(Keys::from)
    }

    fn deregister(&mut self, range: Range<usize>, keys: Keys) {
        self.device.deregister(range, bw_key { lkey: keys.local, rkey: keys.remote });
    }
}

// SAFETY: the options ask the same of the caller as this trait does of us.
unsafe impl Control for Callbacks {
    type Board = bw_board;
    type Invalidations = &'static Invalidations;

    fn board(&self) -> bw_board {
        self.board
    }

    fn invalidations(&self) -> &'static Invalidations {
        self.invalidations
    }

    fn open(&mut self) -> Outcome<Port> {
        // SAFETY: the transport calls this once, as it is made.
        unsafe { self.options.port() }.map_err(|_| ControlError::Refused)
    }

    fn create(&mut self) -> Outcome<Descriptor> {
        let (options, mut descriptor) = (&self.options, [0; Descriptor::BYTES]);
        let room = descriptor.as_mut_ptr().cast();
        // SAFETY: the caller gave this function for this context. The port's descriptors have been
        // accepted, so `descriptor_bytes` is the size of the room.
        outcome(options.create_queue.map(|create| unsafe { create(options.context, room) }))?;
        Descriptor::from_bytes(&descriptor).map_err(|_| ControlError::Refused)
    }

    fn path(&mut self, to: &Location) -> Outcome<Path> {
        let (options, mut path) = (&self.options, [0; 48]);
        // SAFETY: the caller gave this function for this context.
        let status = options
            .find_path
            .map(|find| unsafe { find(options.context, &to.into(), path.as_mut_ptr()) });
        outcome(status).map(|()| Path::from_bytes(path)).map_err(|_| ControlError::NoPath)
    }

    fn connect(&mut self, qpn: u32, peer: Option<&PeerQueue>) -> Outcome<()> {
        let peer = peer.map(bw_peer_queue::from);
        let (options, peer) = (&self.options, peer.as_ref().map_or(ptr::null(), ptr::from_ref));
        // SAFETY: the caller gave this function for this context.
        outcome(options.connect_queue.map(|connect| unsafe { connect(options.context, qpn, peer) }))
    }

    fn reset(&mut self, qpn: u32) {
        if let Some(reset) = self.options.reset_queue {
            // SAFETY: the caller gave this function for this context.
            unsafe { reset(self.options.context, qpn) }
        }
    }

    fn take_events(&mut self) -> u32 {
        // SAFETY: the caller gave this function for this context.
        self.options.take_events.map_or(0, |take| unsafe { take(self.options.context) })
    }

    fn linger(&mut self) -> bool {
        // SAFETY: the caller gave this function for this context.
        self.options.linger.is_some_and(|linger| unsafe { linger(self.options.context) })
    }
}
