//! Buffers to lend to a worker, with guard bytes on both sides.

#![allow(dead_code, reason = "each test binary uses a different part")]

use std::cell::{Cell, UnsafeCell};
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::LazyLock;

use bellwire_core::View;
use bellwire_core::datatype::{DatatypeError, Pack, Unpack};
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

/// A datatype over a buffer, which checks what `Pack` and `Unpack` are promised.
struct Pieces {
    bytes: NonNull<[u8]>,
    most: usize,
    fails_at: usize,
    /// Where the next piece starts, unless it has failed or been handed back.
    next: Option<usize>,
    has_failed: bool,
    on_failure: Box<dyn Fn()>,
}

impl Pieces {
    fn take(&mut self, offset: usize, len: usize) -> Result<&mut [u8], DatatypeError> {
        assert_eq!(self.next.take(), Some(offset), "a datatype was called out of turn");
        assert!(len != 0 && offset + len <= self.bytes.len());
        if offset + len > self.fails_at {
            self.has_failed = true;
            (self.on_failure)();
            return Err(DatatypeError);
        }
        self.next = Some(offset + len);
        // SAFETY: the buffer outlives its datatype, and is lent to the same operation.
        Ok(&mut unsafe { self.bytes.as_mut() }[offset..][..len])
    }
}

impl Pack for Pieces {
    fn packed_len(&self) -> usize {
        self.bytes.len()
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<usize, DatatypeError> {
        assert!(offset + out.len() <= self.bytes.len());
        Ok(View::new(self.take(offset, out.len().min(self.most))?).copy_to(out))
    }
}

impl Unpack for Pieces {
    fn capacity(&self) -> usize {
        self.bytes.len()
    }

    fn unpack(&mut self, offset: usize, bytes: View<'_>) -> Result<(), DatatypeError> {
        bytes.copy_to(self.take(offset, bytes.len())?);
        Ok(())
    }
}

/// Its bytes stay where they are when it moves.
#[derive(Debug)]
pub(crate) struct Buffer(Vec<Cell<u8>>, Option<Rc<UnsafeCell<Pieces>>>);

impl Buffer {
    pub(crate) fn blank(len: usize) -> Self {
        Self(vec![Cell::new(BLANK); len + 2 * GUARD_BYTES], None)
    }

    /// Has it lent as a datatype that packs `most` bytes at a time, and fails at the piece which
    /// has byte `fails_at`.
    pub(crate) fn in_pieces(self, most: usize, fails_at: usize) -> Self {
        let (bytes, on_failure) = (self.raw(), Box::new(|| ()));
        let pieces = Pieces { bytes, most, fails_at, next: Some(0), has_failed: false, on_failure };
        Self(self.0, Some(Rc::new(pieces.into())))
    }

    fn pieces(&self) -> Option<NonNull<Pieces>> {
        NonNull::new(self.1.as_ref()?.get())
    }

    /// Has its datatype, if it has one, call `report` as it fails.
    pub(crate) fn on_failure(&self, report: impl Fn() + 'static) {
        if let Some(mut pieces) = self.pieces() {
            // SAFETY: as in `has_failed`.
            unsafe { pieces.as_mut() }.on_failure = Box::new(report);
        }
    }

    pub(crate) fn may_fail(&self) -> bool {
        // SAFETY: as in `has_failed`.
        self.pieces().is_some_and(|pieces| unsafe { pieces.as_ref() }.fails_at < self.len())
    }

    /// Whether its datatype has returned an error.
    pub(crate) fn has_failed(&self) -> bool {
        // SAFETY: the datatype is in use only during a call to a worker, on this thread.
        self.pieces().is_some_and(|pieces| unsafe { pieces.as_ref() }.has_failed)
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
        unsafe {
            self.pieces().map_or(SendBuffer::from_raw(self.raw()), |it| SendBuffer::packed(it))
        }
    }

    /// # Safety
    ///
    /// The buffer outlives the operation.
    pub(crate) unsafe fn to_recv(&self) -> RecvBuffer {
        // SAFETY: the caller's promise.
        unsafe {
            self.pieces().map_or(RecvBuffer::from_raw(self.raw()), |it| RecvBuffer::unpacked(it))
        }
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
        if let Some(mut pieces) = self.pieces() {
            // SAFETY: as in `has_failed`.
            unsafe { pieces.as_mut() }.next = None;
        }
    }

    fn all(&self) -> &[u8] {
        // SAFETY: the tests have one thread, and make no call that writes while they hold this.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len()) }
    }
}
