//! How firmware calls its loader's control plane. `docs/mlx5.md` describes the format, which has the
//! handover's version.

use bellwire_hal::{Board, Dma, Ring, barrier};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::handover::Place;
use super::{ControlError, PeerQueue, SetupError};

/// The size of a [`Server`](super::Server)'s mailbox.
pub const MAILBOX_BYTES: usize = 256;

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
