//! What a loader gives its firmware at the start. `docs/mlx5.md` describes the format.

use bellwire_hal::{BadMemory, Dma};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Keys, Location, SetupError};
use crate::mlx5::Descriptor;

pub(super) const MAGIC: [u8; 4] = *b"BWLD";
/// Of the handover and of the mailbox.
pub(super) const VERSION: u16 = 1;

/// The length of what a [`Server`](super::Server) exports.
pub const HANDOVER_BYTES: usize = 304;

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
