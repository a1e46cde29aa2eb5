//! Addresses: opaque, versioned bytes that name a worker.

use std::fmt;
use std::str::FromStr;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 3] = *b"BWA";
const VERSION: u8 = 1;

/// Tells a worker from every other, on any machine and in any namespace.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, FromBytes, Immutable, IntoBytes,
)]
#[repr(C)]
pub(crate) struct WorkerId {
    /// Random.
    pub(crate) context: U64,
    /// Counts the context's workers.
    pub(crate) serial: U32,
}

pub(crate) type Secret = [u8; 16];

/// Where a context takes shared-memory handshakes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Doorway {
    None = 0,
    Abstract = 1,
    Directory = 2,
}

/// What a peer needs to reach a worker. Pass it around as bytes or as text, by any means.
///
/// It holds a secret: whoever has it can connect to the worker and write its shared memory.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address(Fields);

#[derive(Clone, PartialEq, Eq, Hash, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Fields {
    magic: [u8; 3],
    version: u8,
    /// Of the whole, for callers that are handed a pointer alone.
    len: U16,
    doorway: u8,
    reserved: u8,
    worker: WorkerId,
    secret: Secret,
}

static_assertions::assert_eq_size!(Fields, [u8; 36]);

/// Why bytes or text are not an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AddressError {
    /// They are something else altogether.
    #[error("that is not a Bellwire address")]
    Foreign,
    /// Run the same release on both sides.
    #[error("the address has version {theirs}, and this release reads version {ours}")]
    Version {
        /// The version that this release reads.
        ours: u8,
        /// The version of the address.
        theirs: u8,
    },
    /// It was cut short, or has something after it.
    #[error("the address has {found} bytes instead of {expected}")]
    Length {
        /// The length of an address of its version.
        expected: usize,
        /// Its length.
        found: usize,
    },
}

impl Address {
    pub(crate) fn new(worker: WorkerId, secret: Secret, doorway: Doorway) -> Self {
        let len = U16::new(size_of::<Fields>() as u16);
        Self(Fields {
            magic: MAGIC,
            version: VERSION,
            len,
            doorway: doorway as u8,
            reserved: 0,
            worker,
            secret,
        })
    }

    /// The address as bytes. Their number may differ in another release.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// Reads what [`as_bytes`](Self::as_bytes) gave.
    ///
    /// # Errors
    ///
    /// [`AddressError`] says what is wrong with them.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, AddressError> {
        let wrong_length =
            AddressError::Length { expected: size_of::<Fields>(), found: bytes.len() };
        match bytes.strip_prefix(&MAGIC) {
            None if !MAGIC.starts_with(bytes) => Err(AddressError::Foreign),
            Some(&[theirs, ..]) if theirs != VERSION => {
                Err(AddressError::Version { ours: VERSION, theirs })
            }
            _ => Fields::read_from_bytes(bytes).map(Self).map_err(|_| wrong_length),
        }
    }

    pub(crate) fn worker(&self) -> WorkerId {
        self.0.worker
    }

    pub(crate) fn secret(&self) -> Secret {
        self.0.secret
    }

    pub(crate) fn doorway(&self) -> Doorway {
        let known = [Doorway::Abstract, Doorway::Directory]
            .into_iter()
            .find(|&known| known as u8 == self.0.doorway);
        known.unwrap_or(Doorway::None)
    }
}

/// The bytes in hexadecimal, for an argument or a variable.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.as_bytes()))
    }
}

/// Reads what `Display` wrote, in either case and with any white space around it.
impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        Self::from_bytes(&hex::decode(text.trim()).map_err(|_| AddressError::Foreign)?)
    }
}

/// Leaves out the secret.
impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({:016x}.{})", self.0.worker.context, self.0.worker.serial)
    }
}
