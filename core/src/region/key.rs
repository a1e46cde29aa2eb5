//! What a peer needs to reach a region. `docs/wire.md` describes the packed form.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Atomic, check_range};
use crate::Error;

const MAGIC: [u8; 3] = *b"BWK";
const VERSION: u8 = 1;
const HOST_MEMORY: u8 = 0;
const HAS_DEVICE: u8 = 1;
const DEVICE_ATOMICS: u8 = 2;
const OWNER_ATOMICS: u8 = 4;

/// What a transport needs to reach a region through a device. Only that transport reads it.
pub type DeviceKey = [u64; 2];

bitflags::bitflags! {
    /// What peers may do to a region.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Rights: u8 {
        /// Get.
        const READ = 1;
        /// Put.
        const WRITE = 2;
        /// Run atomics, with or without a fetch.
        const ATOMIC = 4;
    }
}

/// Names a region in its directory: the slot in the low 24 bits, and a serial number above.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ticket(pub(crate) u64);

impl Ticket {
    pub(super) const SLOT_BITS: u32 = 24;

    pub(super) fn new(slot: u32, serial: u64) -> Self {
        Self((serial << Self::SLOT_BITS) | u64::from(slot))
    }

    #[inline(always)]
    pub(super) fn slot(self) -> u32 {
        self.0 as u32 & const { (1 << Self::SLOT_BITS) - 1 }
    }
}

/// Why bytes are not a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// They are something else, or cut short.
    #[error("the bytes are not a whole Bellwire region key")]
    Malformed,
    /// Run the same release on both sides.
    #[error("the key has version {0}, and we read version {VERSION}")]
    Version(u8),
    /// The region is in a kind of memory that this release cannot reach.
    #[error("the key is for memory of kind {0}, and we know only host memory")]
    MemoryKind(u8),
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Packed {
    magic: [u8; 3],
    version: u8,
    memory_kind: u8,
    rights: u8,
    paths: u8,
    unused: u8,
    ticket: U64,
    address: U64,
    len: U64,
    device: [U64; 2],
}

static_assertions::const_assert_eq!(size_of::<Packed>(), RegionKey::BYTES);

/// Where a region is and what it allows. It is no secret from connected peers: the owner checks
/// every access against its own record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionKey {
    pub(crate) ticket: Ticket,
    address: u64,
    len: usize,
    rights: Rights,
    paths: u8,
    device: DeviceKey,
}

impl RegionKey {
    /// The length of a packed key.
    pub const BYTES: usize = 48;

    /// The key of no region.
    pub(crate) const NONE: Self = Self::new(Ticket(0), 0, 0, Rights::empty());

    pub(super) const fn new(ticket: Ticket, address: u64, len: usize, rights: Rights) -> Self {
        Self { ticket, address, len, rights, paths: 0, device: [0; 2] }
    }

    /// The key as versioned bytes.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        zerocopy::transmute!(Packed {
            magic: MAGIC,
            version: VERSION,
            memory_kind: HOST_MEMORY,
            rights: self.rights.bits(),
            paths: self.paths,
            unused: 0,
            ticket: self.ticket.0.into(),
            address: self.address.into(),
            len: (self.len as u64).into(),
            device: self.device.map(U64::new),
        })
    }

    /// Reads the key at the start of `bytes`.
    ///
    /// # Errors
    ///
    /// If there is none that this release can use.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, KeyError> {
        match bytes.strip_prefix(&MAGIC) {
            Some([VERSION, ..]) => {}
            Some(&[version, ..]) => return Err(KeyError::Version(version)),
            _ => return Err(KeyError::Malformed),
        }
        let (packed, _) = Packed::read_from_prefix(bytes).map_err(|_| KeyError::Malformed)?;
        if packed.memory_kind != HOST_MEMORY {
            return Err(KeyError::MemoryKind(packed.memory_kind));
        }
        Ok(Self {
            ticket: Ticket(packed.ticket.get()),
            address: packed.address.get(),
            // A small machine reaches as much of a large region as it can address.
            len: packed.len.get().try_into().unwrap_or(usize::MAX),
            rights: Rights::from_bits_truncate(packed.rights),
            paths: packed.paths,
            device: packed.device.map(U64::get),
        })
    }

    /// Where the region starts in its owner. Operations take offsets from there.
    pub const fn address(&self) -> u64 {
        self.address
    }

    /// Its length in bytes.
    pub const fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What it allows.
    pub const fn rights(&self) -> Rights {
        self.rights
    }

    pub(super) fn set_device(&mut self, device: DeviceKey, runs_atomics: bool) {
        self.device = device;
        self.paths = HAS_DEVICE | if runs_atomics { DEVICE_ATOMICS } else { 0 };
    }

    pub(super) fn set_owner_atomics(&mut self) {
        self.paths = (self.paths & !DEVICE_ATOMICS) | OWNER_ATOMICS;
    }

    pub(crate) fn device(&self) -> Option<DeviceKey> {
        (self.paths & HAS_DEVICE != 0).then_some(self.device)
    }

    /// Whether atomics must run on the device, with which no CPU's are coherent.
    pub(crate) fn has_device_atomics(&self) -> bool {
        self.paths & DEVICE_ATOMICS != 0
    }

    /// Whether a peer that has mapped the region may run atomics itself.
    pub(crate) fn has_mapped_atomics(&self) -> bool {
        self.paths & (DEVICE_ATOMICS | OWNER_ATOMICS) == 0
    }

    #[inline]
    pub(crate) fn check(&self, right: Rights, offset: usize, len: usize) -> Result<(), Error> {
        if !self.rights.contains(right) {
            return Err(Error::AccessDenied);
        }
        check_range(self.len, offset, len)
    }

    #[inline]
    pub(crate) fn check_atomic(&self, offset: usize, atomic: &Atomic) -> Result<(), Error> {
        self.check(Rights::ATOMIC, offset, atomic.bytes())?;
        let address = self.address.wrapping_add(offset as u64);
        if address.is_multiple_of(atomic.bytes() as u64) { Ok(()) } else { Err(Error::Misaligned) }
    }
}
