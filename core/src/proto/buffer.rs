//! The caller's memory, and the cursor that walks it.

use core::ptr::{self, NonNull};
use core::slice;

use crate::View;
use crate::datatype::{DatatypeError, Pack, Unpack};

/// Packs into or unpacks from `len` bytes, for the datatype at the first pointer. Returns how many
/// it moved.
pub(super) type Convert = unsafe fn(*mut u8, usize, *mut u8, usize) -> Result<usize, DatatypeError>;

#[derive(Clone, Copy, Debug)]
pub(super) struct Buffer {
    /// The first byte, or the datatype if there is a `convert`.
    pub(super) start: *mut u8,
    pub(super) len: usize,
    pub(super) convert: Option<Convert>,
}

// SAFETY: the memory or the datatype is lent to an operation, on whichever thread that runs.
unsafe impl Send for Buffer {}
// SAFETY: only a cursor, which is borrowed exclusively for that, follows the pointer.
unsafe impl Sync for Buffer {}

/// What an operation reads.
#[derive(Clone, Copy, Debug)]
pub struct SendBuffer(Buffer);

impl SendBuffer {
    /// Bytes that never change.
    #[inline(always)]
    pub const fn new(bytes: &'static [u8]) -> Self {
        Self(Buffer { start: bytes.as_ptr().cast_mut(), len: bytes.len(), convert: None })
    }

    /// Bytes that are lent for one operation.
    ///
    /// # Safety
    ///
    /// They stay valid and unchanged until each operation that is given them has ended, or its
    /// worker has been dropped after [`shut_down`](super::Worker::shut_down) returned `true`.
    #[inline(always)]
    pub const unsafe fn from_raw(bytes: NonNull<[u8]>) -> Self {
        Self(Buffer { start: bytes.cast().as_ptr(), len: bytes.len(), convert: None })
    }

    /// A datatype that is lent for one operation.
    ///
    /// # Safety
    ///
    /// It stays where it is, and nothing else uses it, for as long as [`from_raw`](Self::from_raw)
    /// says. It may be used on the thread of any call to the worker meanwhile.
    pub unsafe fn packed<T: Pack>(datatype: NonNull<T>) -> Self {
        unsafe fn pack<T: Pack>(
            datatype: *mut u8,
            offset: usize,
            out: *mut u8,
            len: usize,
        ) -> Result<usize, DatatypeError> {
            // SAFETY: the datatype is the `T` that was lent, and `Cursor::pack` passes a slice.
            unsafe { (*datatype.cast::<T>()).pack(offset, slice::from_raw_parts_mut(out, len)) }
        }
        // SAFETY: the caller's promise.
        let len = unsafe { datatype.as_ref() }.packed_len();
        Self(Buffer { start: datatype.cast().as_ptr(), len, convert: Some(pack::<T>) })
    }

    #[inline(always)]
    pub(super) fn len(self) -> usize {
        self.0.len
    }

    /// The bytes, if they lie in one piece. Use them only in the call that was given the buffer.
    #[inline(always)]
    pub(super) fn bytes(&self) -> Option<View<'_>> {
        // SAFETY: each constructor without a `convert` vouches for them.
        self.0.convert.is_none().then(|| unsafe { View::from_raw(self.0.start, self.0.len) })
    }
}

/// What an operation writes.
#[derive(Debug)]
pub struct RecvBuffer(pub(super) Buffer);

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
        Self(Buffer { start: bytes.cast().as_ptr(), len: bytes.len(), convert: None })
    }

    /// A datatype that is lent for one operation.
    ///
    /// # Safety
    ///
    /// As for [`SendBuffer::packed`].
    pub unsafe fn unpacked<T: Unpack>(datatype: NonNull<T>) -> Self {
        unsafe fn unpack<T: Unpack>(
            datatype: *mut u8,
            offset: usize,
            bytes: *mut u8,
            len: usize,
        ) -> Result<usize, DatatypeError> {
            // SAFETY: the datatype is the `T` that was lent, and `Cursor::write` passes a view.
            unsafe { (*datatype.cast::<T>()).unpack(offset, View::from_raw(bytes, len)) }?;
            Ok(len)
        }
        // SAFETY: the caller's promise.
        let len = unsafe { datatype.as_ref() }.capacity();
        Self(Buffer { start: datatype.cast().as_ptr(), len, convert: Some(unpack::<T>) })
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.0.len
    }

    /// The first byte, if they lie in one piece.
    #[inline(always)]
    pub(super) fn start(&self) -> Option<*mut u8> {
        self.0.convert.is_none().then_some(self.0.start)
    }

    /// Where a whole message of `len` bytes can simply be copied, if it can.
    #[inline(always)]
    pub(super) fn room_for(&self, len: usize) -> Option<*mut u8> {
        self.0.room_for(len)
    }
}

impl Buffer {
    #[inline(always)]
    fn room_for(&self, len: usize) -> Option<*mut u8> {
        (self.convert.is_none() && len <= self.len).then_some(self.start)
    }
}

/// How far a transfer has got in a buffer. Every byte of every request moves through here.
#[derive(Debug)]
pub(super) struct Cursor {
    buffer: Buffer,
    /// Bytes of the message so far. It passes the capacity when the message is truncated.
    moved: usize,
}

impl Default for Cursor {
    fn default() -> Self {
        Self::reading(SendBuffer::new(&[]))
    }
}

impl Cursor {
    #[inline(always)]
    pub(super) fn reading(SendBuffer(buffer): SendBuffer) -> Self {
        Self { buffer, moved: 0 }
    }

    #[inline(always)]
    pub(super) fn writing(RecvBuffer(buffer): RecvBuffer) -> Self {
        Self { buffer, moved: 0 }
    }

    #[inline(always)]
    pub(super) fn capacity(&self) -> usize {
        self.buffer.len
    }

    #[inline(always)]
    pub(super) fn moved(&self) -> usize {
        self.moved
    }

    /// Leaves out everything past the first `len` bytes.
    #[inline]
    pub(super) fn shorten(&mut self, len: usize) {
        self.buffer.len = self.buffer.len.min(len);
    }

    #[inline(always)]
    pub(super) fn left(&self) -> usize {
        self.buffer.len.saturating_sub(self.moved)
    }

    #[inline(always)]
    pub(super) fn advance(&mut self, len: usize) {
        self.moved = self.moved.wrapping_add(len);
    }

    /// Forgets the buffer. From now on the cursor only counts what it is given.
    pub(super) fn let_go(&mut self) {
        self.buffer.start = ptr::null_mut();
        self.buffer.convert = Some(|_, _, _, len| Ok(len));
    }

    /// The whole buffer, if it lies in one piece.
    #[inline(always)]
    pub(super) fn contiguous(&self) -> Option<NonNull<[u8]>> {
        let start = NonNull::new(self.buffer.start).filter(|_| self.buffer.convert.is_none())?;
        Some(NonNull::slice_from_raw_parts(start, self.buffer.len))
    }

    /// The next `most` bytes of a send, or as many as are left, if they lie in one piece.
    ///
    /// # Safety
    ///
    /// The cursor is [`reading`](Self::reading), and its operation has not ended.
    #[inline(always)]
    pub(super) unsafe fn peek<'a>(&self, most: usize) -> Option<View<'a>> {
        let (start, len) = (self.buffer.start.wrapping_add(self.moved), self.left().min(most));
        // SAFETY: the buffer is still lent, and `left` keeps the range inside it.
        (self.buffer.convert.is_none() || len == 0).then(|| unsafe { View::from_raw(start, len) })
    }

    /// Has the datatype pack its next bytes into `out`, and returns how many. It does not advance.
    ///
    /// # Safety
    ///
    /// As for [`peek`](Self::peek).
    pub(super) unsafe fn pack(&mut self, out: &mut [u8]) -> Result<usize, DatatypeError> {
        let (convert, room) =
            (self.buffer.convert.ok_or(DatatypeError)?, out.len().min(self.left()));
        // SAFETY: the datatype is still lent, and `out` has the room.
        let packed = unsafe { convert(self.buffer.start, self.moved, out.as_mut_ptr(), room) }?;
        if (1..=room).contains(&packed) { Ok(packed) } else { Err(DatatypeError) }
    }

    /// Appends the next bytes of the message, and drops those that do not fit. After an error it
    /// drops them all.
    ///
    /// # Safety
    ///
    /// The cursor is [`writing`](Self::writing), and its operation has not ended or it has let go.
    #[inline]
    pub(super) unsafe fn write(&mut self, bytes: View<'_>) -> Result<(), DatatypeError> {
        let (fitting, offset) = (bytes.split_at(self.left()).0, self.moved);
        self.advance(bytes.len());
        let Buffer { start, convert, .. } = self.buffer;
        // SAFETY: the buffer is still ours alone, and `left` keeps the range inside it.
        unsafe {
            match convert {
                None => fitting.copy_to_raw(start.wrapping_add(offset)),
                Some(_) if fitting.is_empty() => {}
                Some(unpack) => {
                    unpack(start, offset, fitting.as_ptr().cast_mut(), fitting.len())
                        .inspect_err(|_| self.let_go())?;
                }
            }
        }
        Ok(())
    }

    /// Where a whole message of `len` bytes can simply be copied, if it can.
    #[inline(always)]
    pub(super) fn room_for(&self, len: usize) -> Option<*mut u8> {
        self.buffer.room_for(len)
    }
}
