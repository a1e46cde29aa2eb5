//! Registered memory, and the checks on each use of it.

use core::ops::Range;

use crate::bus::{Span, be};
use crate::table::{Name, Object, Table};
use crate::{Access, Cause};

pub(crate) struct Key {
    pub(crate) memory: Span,
    pub(crate) device_address: u64,
    pub(crate) access: Access,
}

impl Object for Key {
    const KIND: &'static str = "key";
    const NUMBERS: Range<u32> = 0..u32::MAX;
}

pub(crate) type Keys = Table<Key, 2048>;

/// A place in registered memory, as a WQE names it.
#[derive(Clone, Copy)]
pub(crate) struct Keyed {
    pub(crate) key: u32,
    pub(crate) address: u64,
}

impl Keyed {
    /// Splits a data segment into its place and its length.
    pub(crate) fn from_data_segment(segment: &[u8; 16]) -> Result<(Self, usize), Cause> {
        let place = Self { key: be(&segment[4..8]) as u32, address: be(&segment[8..]) };
        match be(&segment[..4]) {
            0 => Err(Cause::BadSegment("a data segment's length of zero would mean 2 GiB")),
            len => Ok((place, len as usize)),
        }
    }

    /// The memory behind `len` bytes here, if the key lets `nic` use them with `access`.
    pub(crate) fn resolve(
        self,
        keys: &Keys,
        nic: u8,
        len: usize,
        access: Access,
    ) -> Result<Span, Cause> {
        let slot = keys.find(Name { nic, number: self.key });
        let key = &keys[slot.map_err(|_| Cause::UnknownKey(self.key))?];
        if !key.access.contains(access) {
            return Err(Cause::KeyDenies(self.key, access));
        }
        let room = key.memory.len().checked_sub(len);
        match (self.address.checked_sub(key.device_address), room) {
            (Some(at), Some(room)) if at <= room as u64 => Ok(key.memory.part(at as usize, len)),
            _ => Err(Cause::OutOfBounds(self.key)),
        }
    }
}
