//! Buffers to lend to a worker, with guard bytes on both sides.

#![allow(dead_code, reason = "each test binary uses a different part")]

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::LazyLock;

use bellwire_core::View;
use bellwire_core::proto::{RecvBuffer, SendBuffer};

const GUARD_BYTES: usize = 32;
const BLANK: u8 = 0xEE;

/// Up to 3 MiB of noise, which differs with `name`.
pub(crate) fn noise(name: usize, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mixed = |index: u32| index.wrapping_mul(index ^ 0x9e37_79b9).wrapping_mul(0x85eb_ca6b);
        (0..4 << 20).map(|index| (mixed(index) >> 24) as u8).collect()
    });
    &NOISE[name.wrapping_mul(7919) % (1 << 20)..][..len]
}

pub(crate) fn to_vec(view: View<'_>) -> Vec<u8> {
    let mut bytes = vec![0; view.len()];
    view.copy_to(&mut bytes);
    bytes
}

/// Its bytes stay where they are when it moves.
#[derive(Debug)]
pub(crate) struct Buffer(Vec<Cell<u8>>);

impl Buffer {
    pub(crate) fn blank(len: usize) -> Self {
        Self(vec![Cell::new(BLANK); len + 2 * GUARD_BYTES])
    }

    pub(crate) fn copy_of(bytes: &[u8]) -> Self {
        let buffer = Self::blank(bytes.len());
        // SAFETY: the new buffer is that long.
        unsafe { buffer.raw().cast::<u8>().as_ptr().copy_from(bytes.as_ptr(), bytes.len()) };
        buffer
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len() - 2 * GUARD_BYTES
    }

    pub(crate) fn raw(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(NonNull::from(&self.0[GUARD_BYTES..]).cast(), self.len())
    }

    pub(crate) fn view(&self) -> View<'_> {
        // SAFETY: the bytes are initialised, and borrowed for as long as the view.
        unsafe { View::from_raw(self.raw().cast().as_ptr(), self.len()) }
    }

    pub(crate) fn address(&self) -> usize {
        self.raw().addr().get()
    }

    /// # Safety
    ///
    /// The buffer outlives the operation.
    pub(crate) unsafe fn to_send(&self) -> SendBuffer {
        // SAFETY: the caller's promise.
        unsafe { SendBuffer::from_raw(self.raw()) }
    }

    /// # Safety
    ///
    /// The buffer outlives the operation.
    pub(crate) unsafe fn to_recv(&self) -> RecvBuffer {
        // SAFETY: the caller's promise.
        unsafe { RecvBuffer::from_raw(self.raw()) }
    }

    /// Whether it starts with `bytes`, and nothing else has been written, guards included.
    pub(crate) fn holds(&self, bytes: &[u8]) -> bool {
        self.is_blank_from(bytes.len()) && self.all()[GUARD_BYTES..].starts_with(bytes)
    }

    /// Whether the guards, and the bytes from `offset` on, have not been written.
    pub(crate) fn is_blank_from(&self, offset: usize) -> bool {
        let is_blank = |bytes: &[u8]| bytes[0] == BLANK && bytes[1..] == bytes[..bytes.len() - 1];
        offset <= self.len()
            && is_blank(&self.all()[..GUARD_BYTES])
            && is_blank(&self.all()[GUARD_BYTES + offset..])
    }

    /// Makes it blank, so that a late reader gets wrong bytes and a late writer shows.
    pub(crate) fn wipe(&self) {
        // SAFETY: the range is inside the cells, and no reference to their contents is live.
        unsafe { self.raw().cast::<u8>().write_bytes(BLANK, self.len()) };
    }

    fn all(&self) -> &[u8] {
        // SAFETY: the tests have one thread, and make no call that writes while they hold this.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len()) }
    }
}
