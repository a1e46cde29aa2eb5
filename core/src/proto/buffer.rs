//! The caller's memory, and the cursor that walks it.

use core::ptr::NonNull;

use crate::View;

/// Bytes that an operation reads.
#[derive(Clone, Copy, Debug)]
pub struct SendBuffer(pub(super) View<'static>);

impl SendBuffer {
    /// Bytes that never change.
    #[inline(always)]
    pub const fn new(bytes: &'static [u8]) -> Self {
        Self(View::new(bytes))
    }

    /// Bytes that are lent for one operation.
    ///
    /// # Safety
    ///
    /// They stay valid and unchanged until each operation that is given them has ended, or its
    /// worker has been dropped after [`shut_down`](super::Worker::shut_down) returned `true`.
    #[inline(always)]
    pub const unsafe fn from_raw(bytes: NonNull<[u8]>) -> Self {
        // SAFETY: the view is used only by those operations.
        Self(unsafe { View::from_raw(bytes.cast().as_ptr(), bytes.len()) })
    }
}

/// Bytes that an operation writes.
#[derive(Debug)]
pub struct RecvBuffer(NonNull<[u8]>);

impl RecvBuffer {
    /// Bytes that are lent for one operation. They need not be initialised.
    ///
    /// # Safety
    ///
    /// They stay valid, and nothing else uses them, until the operation that is given them has
    /// ended, or its worker has been dropped after [`shut_down`](super::Worker::shut_down) returned
    /// `true`.
    #[inline(always)]
    pub const unsafe fn from_raw(bytes: NonNull<[u8]>) -> Self {
        Self(bytes)
    }
}

/// How far a transfer has got in a buffer. Every byte of every protocol moves through here.
#[derive(Debug)]
pub(super) struct Cursor {
    start: *mut u8,
    capacity: usize,
    /// Bytes of the message so far. It passes `capacity` when the message is truncated.
    moved: usize,
}

// SAFETY: the buffer was lent to the operation, on whichever thread that ends.
unsafe impl Send for Cursor {}

impl Default for Cursor {
    fn default() -> Self {
        Self::reading(SendBuffer::new(&[]))
    }
}

impl Cursor {
    #[inline(always)]
    pub(super) fn reading(SendBuffer(bytes): SendBuffer) -> Self {
        Self { start: bytes.as_ptr().cast_mut(), capacity: bytes.len(), moved: 0 }
    }

    #[inline(always)]
    pub(super) fn writing(RecvBuffer(bytes): RecvBuffer) -> Self {
        Self { start: bytes.cast().as_ptr(), capacity: bytes.len(), moved: 0 }
    }

    #[inline(always)]
    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    #[inline(always)]
    pub(super) fn moved(&self) -> usize {
        self.moved
    }

    /// Leaves out everything past the first `len` bytes.
    pub(super) fn shorten(&mut self, len: usize) {
        self.capacity = self.capacity.min(len);
    }

    #[inline(always)]
    pub(super) fn left(&self) -> usize {
        self.capacity.saturating_sub(self.moved)
    }

    #[inline(always)]
    pub(super) fn advance(&mut self, len: usize) {
        self.moved = self.moved.wrapping_add(len);
    }

    /// The next `most` bytes of a send, or as many as are left.
    ///
    /// # Safety
    ///
    /// The cursor is [`reading`](Self::reading), and its operation has not ended.
    #[inline(always)]
    pub(super) unsafe fn peek<'a>(&self, most: usize) -> View<'a> {
        // SAFETY: the buffer is still lent, and `left` keeps the range inside it.
        unsafe { View::from_raw(self.start.wrapping_add(self.moved), self.left().min(most)) }
    }

    /// Appends the next bytes of the message, and drops those that do not fit.
    ///
    /// # Safety
    ///
    /// The cursor is [`writing`](Self::writing), and its operation has not ended.
    #[inline(always)]
    pub(super) unsafe fn write(&mut self, bytes: View<'_>) {
        // SAFETY: the buffer is still ours alone, and `left` keeps the range inside it.
        unsafe { bytes.split_at(self.left()).0.copy_to_raw(self.start.wrapping_add(self.moved)) };
        self.advance(bytes.len());
    }

    /// The whole buffer, if a transport can fill it in one piece.
    pub(super) fn contiguous(&self) -> Option<NonNull<[u8]>> {
        Some(NonNull::slice_from_raw_parts(NonNull::new(self.start)?, self.capacity))
    }
}
