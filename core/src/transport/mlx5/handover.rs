//! What a loader and its firmware say to each other. `docs/mlx5.md` describes the formats.

use bellwire_hal::{BadMemory, Board, Dma, Ring, barrier};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{ControlError, Keys, Location, PeerQueue, SetupError};
use crate::mlx5::Descriptor;

pub(super) const MAGIC: [u8; 4] = *b"BWLD";
/// Of everything in this file.
pub(super) const VERSION: u16 = 1;

/// The length of what a [`Server`](super::Server) exports.
pub const HANDOVER_BYTES: usize = 304;
/// The size of a [`Server`](super::Server)'s mailbox.
pub const MAILBOX_BYTES: usize = 256;

/// A [`Location`].
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Place {
    lid: U16,
    mac: [u8; 6],
    gid: [u8; 16],
    mtu_bytes: U16,
    unused: [u8; 6],
}

impl Place {
    pub(super) fn new(&Location { lid, mac, gid, mtu_bytes }: &Location) -> Self {
        Self { lid: lid.into(), mac, gid, mtu_bytes: mtu_bytes.into(), unused: [0; 6] }
    }

    pub(super) fn location(self) -> Location {
        let (lid, mtu_bytes) = (self.lid.get(), self.mtu_bytes.get());
        Location { lid, mac: self.mac, gid: self.gid, mtu_bytes }
    }
}

/// Registered memory.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Grant {
    start: U64,
    len: U64,
    keys: [U32; 2],
}

impl Grant {
    pub(super) fn new(memory: &Dma, keys: Keys) -> Self {
        let (start, len) = (address_of(memory), (memory.len() as u64).into());
        Self { start, len, keys: [keys.local.into(), keys.remote.into()] }
    }

    /// # Safety
    ///
    /// As for [`Dma::from_address`].
    pub(super) unsafe fn take(self, name: &'static str) -> Result<(Dma, Keys), SetupError> {
        let len = usize::try_from(self.len.get()).map_err(|_| BadMemory::Size);
        // SAFETY: the caller's promise is passed on.
        let memory = len.and_then(|len| unsafe { Dma::from_address(self.start.get(), len) });
        let [local, remote] = self.keys.map(U32::get);
        Ok((memory.map_err(|cause| SetupError::Memory(name, cause))?, Keys { local, remote }))
    }
}

pub(super) fn address_of(memory: &Dma) -> U64 {
    (memory.as_ptr().as_ptr().expose_provenance() as u64).into()
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Handover {
    pub(super) magic: [u8; 4],
    pub(super) version: U16,
    pub(super) has_target: U16,
    pub(super) place: Place,
    pub(super) secret: U64,
    pub(super) target: U32,
    pub(super) buffer_bytes: U32,
    pub(super) buffers: Grant,
    pub(super) memory: Grant,
    pub(super) mailbox: U64,
    /// Completions, receives and datagrams.
    pub(super) queues: [[u8; Descriptor::BYTES]; 3],
}

static_assertions::assert_eq_size!(Handover, [u8; HANDOVER_BYTES]);

impl Handover {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, SetupError> {
        // The version is judged first, since another one may have another size.
        let version = bytes.strip_prefix(&MAGIC).and_then(<[u8]>::first_chunk);
        match u16::from_le_bytes(*version.ok_or(SetupError::NotAHandover)?) {
            VERSION => Self::read_from_bytes(bytes).map_err(|_| SetupError::NotAHandover),
            other => Err(SetupError::HandoverVersion(other)),
        }
    }
}

/// The methods of [`Control`](super::Control) that a [`Command`] can call.
pub(super) mod verb {
    pub(crate) const CREATE: u32 = 1;
    pub(crate) const PATH: u32 = 2;
    /// `connect`, without a peer.
    pub(crate) const ENABLE: u32 = 3;
    pub(crate) const CONNECT: u32 = 4;
    pub(crate) const RESET: u32 = 5;
    pub(crate) const TAKE_EVENTS: u32 = 6;
    pub(crate) const LINGER: u32 = 7;
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Command {
    pub(super) verb: U32,
    pub(super) qpn: U32,
    peer_qpn: U32,
    peer: Place,
    psns: [U32; 2],
    unused: [u8; 12],
}

impl Command {
    pub(super) fn new(verb: u32, qpn: u32, peer: &PeerQueue) -> Self {
        Self {
            verb: verb.into(),
            qpn: qpn.into(),
            peer_qpn: peer.qpn.into(),
            peer: Place::new(&peer.location),
            psns: [peer.send_psn.into(), peer.receive_psn.into()],
            unused: [0; 12],
        }
    }

    pub(super) fn peer(&self) -> PeerQueue {
        let [send_psn, receive_psn] = self.psns.map(U32::get);
        PeerQueue {
            location: self.peer.location(),
            qpn: self.peer_qpn.get(),
            send_psn,
            receive_psn,
        }
    }
}

/// A descriptor, or a path or a number with zeroes after it.
pub(super) type Reply = Result<[u8; 64], ControlError>;

/// Each side writes only its own half: 64 bytes, and in the next 64 the number of the call and the
/// reply's status. The number is stored last.
#[derive(Debug)]
pub(super) struct Mailbox {
    ring: Ring,
    /// The number of the last call.
    calls: u32,
}

const COMMAND: u32 = 0;
const REPLY: u32 = 128;

impl Mailbox {
    pub(super) fn new(memory: Dma) -> Result<Self, SetupError> {
        let ring = memory.split_at(MAILBOX_BYTES).and_then(|(memory, _)| Ring::new(memory));
        Ok(Self { ring: ring.map_err(|cause| SetupError::Memory("mailbox", cause))?, calls: 0 })
    }

    pub(super) fn clear(&self, board: &impl Board) {
        self.put(board, COMMAND, [0; 64], 0);
        self.put(board, REPLY, [0; 64], 0);
    }

    fn put(&self, board: &impl Board, half: u32, bytes: [u8; 64], status: u32) {
        let (body, trailer) = (self.ring.window::<64>(half), self.ring.window::<8>(half | 64));
        body.write(0, &bytes);
        trailer.store(4, status.to_le());
        body.write_back(board);
        trailer.write_back(board);
        // ORDERING: pairs with the barrier in `get`.
        barrier::to_device();
        trailer.store(0, self.calls.to_le());
        trailer.write_back(board);
    }

    fn get(&self, board: &impl Board, half: u32, call: u32) -> Option<([u8; 64], u32)> {
        let (body, trailer) = (self.ring.window::<64>(half), self.ring.window::<8>(half | 64));
        trailer.invalidate(board);
        if u32::from_le(trailer.load(0)) != call {
            return None;
        }
        // ORDERING: pairs with the barrier in `put`.
        barrier::from_device();
        body.invalidate(board);
        Some((body.read(), u32::from_le(trailer.load(4))))
    }

    /// The firmware's side: makes a call, and spins until it is answered.
    pub(super) fn call(&mut self, board: &impl Board, command: Command) -> Reply {
        self.calls = self.calls.wrapping_add(1);
        self.put(board, COMMAND, zerocopy::transmute!(command), 0);
        loop {
            return match self.get(board, REPLY, self.calls) {
                Some((bytes, 0)) => Ok(bytes),
                Some((_, 1)) => Err(ControlError::Exhausted),
                Some((_, 2)) => Err(ControlError::NoPath),
                Some(_) => Err(ControlError::Refused),
                None => {
                    core::hint::spin_loop();
                    continue;
                }
            };
        }
    }

    /// The loader's side: the next call, which stays until it is [answered](Self::answer).
    pub(super) fn peek(&self, board: &impl Board) -> Option<Command> {
        let (bytes, _) = self.get(board, COMMAND, self.calls.wrapping_add(1))?;
        Some(zerocopy::transmute!(bytes))
    }

    pub(super) fn answer(&mut self, board: &impl Board, reply: Reply) {
        let status = match reply {
            Ok(_) => 0,
            Err(ControlError::Exhausted) => 1,
            Err(ControlError::NoPath) => 2,
            Err(ControlError::Refused) => 3,
        };
        self.calls = self.calls.wrapping_add(1);
        self.put(board, REPLY, reply.unwrap_or([0; 64]), status);
    }
}
