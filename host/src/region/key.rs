//! Keys: opaque, versioned bytes that name a region.

use std::fmt;
use std::str::FromStr;

use bellwire_core::region::{KeyError, RegionKey, Rights};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::address::Doorway;
use crate::shm::Voucher;

const MAGIC: [u8; 3] = *b"BWR";
const VERSION: u8 = 1;

/// What a peer needs to reach a region. Pass it around as bytes or as text, by any means, and give
/// it to [`Worker::unpack`](crate::Worker::unpack).
///
/// The key of an allocated region holds a secret: whoever has it on this machine can map the memory.
#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    fields: Fields,
    region: RegionKey,
}

#[derive(Clone, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Fields {
    magic: [u8; 3],
    version: u8,
    /// Of the whole, for callers that are handed a pointer alone.
    len: U16,
    doorway: u8,
    is_export: u8,
    context: U64,
    secret: [u8; 16],
    region: [u8; RegionKey::BYTES],
}

static_assertions::assert_eq_size!(Fields, [u8; 80]);

impl Key {
    pub(super) fn new(region: RegionKey, voucher: Option<Voucher>) -> Self {
        let Voucher { doorway, context, secret } =
            voucher.unwrap_or(Voucher { doorway: Doorway::None, context: 0, secret: [0; 16] });
        let fields = Fields {
            magic: MAGIC,
            version: VERSION,
            len: U16::new(size_of::<Fields>() as u16),
            doorway: doorway as u8,
            is_export: 0,
            context: context.into(),
            secret,
            region: region.to_bytes(),
        };
        Self { fields, region }
    }

    /// The key as bytes. There are fewer than 1024, and their number may differ in another release.
    pub fn as_bytes(&self) -> &[u8] {
        self.fields.as_bytes()
    }

    /// Reads what [`as_bytes`](Self::as_bytes) gave.
    ///
    /// # Errors
    ///
    /// [`KeyError`] says what is wrong with them.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, KeyError> {
        match bytes.strip_prefix(&MAGIC) {
            Some([VERSION, ..]) => {}
            Some(&[version, ..]) => return Err(KeyError::Version(version)),
            _ => return Err(KeyError::Malformed),
        }
        let is_whole = |fields: &Fields| usize::from(fields.len.get()) == bytes.len();
        let fields = Fields::read_from_bytes(bytes).ok().filter(is_whole);
        let fields = fields.ok_or(KeyError::Malformed)?;
        Ok(Self { region: RegionKey::from_bytes(&fields.region)?, fields })
    }

    /// Where the region starts in its owner. Operations take offsets from there.
    pub fn address(&self) -> u64 {
        self.region.address()
    }

    /// The region's length in bytes.
    pub fn len(&self) -> usize {
        self.region.len()
    }

    /// Whether the region has no bytes.
    pub fn is_empty(&self) -> bool {
        self.region.is_empty()
    }

    /// What the region allows.
    pub fn rights(&self) -> Rights {
        self.region.rights()
    }

    pub(crate) fn region(&self) -> &RegionKey {
        &self.region
    }

    /// What the region's memory is handed over for, if it can be mapped.
    pub(crate) fn voucher(&self) -> Option<Voucher> {
        let Fields { doorway, context, secret, .. } = self.fields;
        let doorway = Doorway::from_byte(doorway);
        (doorway != Doorway::None).then(|| Voucher { doorway, context: context.get(), secret })
    }

    pub(super) fn exported(&self) -> Self {
        Self { fields: Fields { is_export: 1, ..self.fields }, ..*self }
    }

    pub(super) fn is_export(&self) -> bool {
        self.fields.is_export != 0
    }
}

/// The bytes in hexadecimal, for an argument or a variable.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.as_bytes()))
    }
}

/// Reads what `Display` wrote, in either case and with any white space around it.
impl FromStr for Key {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        Self::from_bytes(&hex::decode(text.trim()).map_err(|_| KeyError::Malformed)?)
    }
}

/// Leaves out the secret.
impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({} bytes at {:#x}, {:?})", self.len(), self.address(), self.rights())
    }
}
