//! The mlx5 queues alone, the transport's control plane, and the board that they share.

pub(crate) mod control;
mod cq;
mod receive;
mod send;

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use bellwire_core::mlx5::{Descriptor, PostError, SetupError, Sge, Stray};
use bellwire_hal::Board;

use crate::argument::{array, bytes, known, sized};
use crate::object::Tape;
use crate::status::*;

/// The most entries in a gather or scatter list.
pub const BW_MAX_SGES: usize = 16;

/// Send queues have no doorbell record.
pub const BW_BOARD_NO_SEND_RECORD: u32 = 1;

/// How a CPU reaches its NIC. The defaults describe coherent memory and a mapped UAR.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct bw_board {
    /// The sizeof this structure.
    pub size: usize,
    /// Passed to each callback.
    pub context: *mut c_void,
    /// Rings a doorbell in place of a store of the eight bytes at `word` to `address`.
    pub ring: Option<unsafe extern "C" fn(context: *mut c_void, address: u64, word: *const u8)>,
    /// Makes what this CPU has stored in a range visible to the NIC.
    pub write_back:
        Option<unsafe extern "C" fn(context: *mut c_void, start: *mut c_void, len: usize)>,
    /// Makes later loads from a range see what the NIC has stored. Bytes outside it keep their values.
    pub invalidate:
        Option<unsafe extern "C" fn(context: *mut c_void, start: *mut c_void, len: usize)>,
    /// BW_BOARD flags.
    pub flags: u32,
    /// Zero.
    pub reserved: u32,
}

impl bw_board {
    const COHERENT: Self = Self {
        size: 0,
        context: core::ptr::null_mut(),
        ring: None,
        write_back: None,
        invalidate: None,
        flags: 0,
        reserved: 0,
    };

    /// # Safety
    ///
    /// As for [`sized`].
    pub(crate) unsafe fn read(board: *const Self) -> Result<Self> {
        // SAFETY: the caller's promise.
        let board = if board.is_null() { Self::COHERENT } else { *unsafe { sized(board) }? };
        known(board.flags, BW_BOARD_NO_SEND_RECORD).and(known(board.reserved, 0)).map(|_| board)
    }
}

impl Board for bw_board {
    fn ring(&self, register: u64, word: [u8; 8]) -> bool {
        // SAFETY: the caller gave this function for this context.
        self.ring.map(|ring| unsafe { ring(self.context, register, word.as_ptr()) }).is_some()
    }

    fn has_send_record(&self) -> bool {
        self.flags & BW_BOARD_NO_SEND_RECORD == 0
    }

    unsafe fn write_back(&self, start: NonNull<u8>, len: usize) {
        if let Some(write_back) = self.write_back {
            // SAFETY: as in `ring`, and the range is valid.
            unsafe { write_back(self.context, start.as_ptr().cast(), len) }
        }
    }

    unsafe fn invalidate(&self, start: NonNull<u8>, len: usize) {
        if let Some(invalidate) = self.invalidate {
            // SAFETY: as in `ring`, and the range is valid.
            unsafe { invalidate(self.context, start.as_ptr().cast(), len) }
        }
    }
}

/// A queue that the loader has made. Its ring, record and doorbell must be as the descriptor says,
/// and idle.
#[repr(C)]
pub struct bw_queue_options {
    /// The sizeof this structure.
    pub size: usize,
    /// The descriptor, in the format of docs/mlx5.md.
    pub descriptor: *const c_void,
    /// Its length.
    pub descriptor_bytes: usize,
    /// The board, which is copied. Null selects its defaults.
    pub board: *const bw_board,
}

/// One entry of a gather or scatter list. The memory is the NIC's until the request has completed.
#[repr(C)]
pub struct bw_sge {
    /// The first byte, as the NIC knows it.
    pub address: u64,
    /// Below 2^31.
    pub len: u32,
    /// The local key.
    pub lkey: u32,
}

/// As [`answer`], except that a library without mlx5 keeps nothing of `body`.
#[inline(always)]
fn if_built_in(body: impl FnOnce() -> Result) -> bw_status {
    if cfg!(feature = "mlx5") { answer(body) } else { BW_ERR_UNSUPPORTED }
}

/// # Safety
///
/// The header's rules.
unsafe fn read_options(options: *const bw_queue_options) -> Result<(Descriptor, bw_board)> {
    // SAFETY: the caller's promise.
    unsafe {
        let options = sized(options)?;
        let descriptor = bytes(options.descriptor, options.descriptor_bytes)?;
        Ok((Descriptor::from_bytes(descriptor)?, bw_board::read(options.board)?))
    }
}

/// Answers the size query for a queue of type `T`.
///
/// # Safety
///
/// The header's rules.
unsafe fn queue_bytes<T>(
    options: *const bw_queue_options,
    bytes: Option<&mut MaybeUninit<usize>>,
) -> bw_status {
    // SAFETY: the caller's promise.
    if_built_in(|| unsafe { read_options(options) }.and_then(|_| Tape::new::<T>().read(bytes)))
}

/// Lends `post` the driver's form of a list.
///
/// # Safety
///
/// `list` is null or has `len` entries, each of which keeps the promise of [`Sge::from_raw`].
unsafe fn with_list<T>(
    list: *const bw_sge,
    len: usize,
    post: impl FnOnce(&[Sge]) -> Result<T>,
) -> Result<T> {
    let mut room = [const { MaybeUninit::<Sge>::uninit() }; BW_MAX_SGES];
    let room = room.get_mut(..len).ok_or(BW_ERR_TOO_LARGE)?;
    // SAFETY: the caller's promise, and `array` has refused null.
    for (to, from) in room.iter_mut().zip(unsafe { array(list, len)?.as_ref() }) {
        // SAFETY: the caller's promise.
        let entry = unsafe { Sge::from_raw(from.address, from.len as usize, from.lkey) };
        to.write(entry.ok_or(BW_ERR_TOO_LARGE)?);
    }
    // SAFETY: both slices have `len` entries, so the loop has filled all of `room`.
    post(unsafe { room.assume_init_ref() })
}

impl From<SetupError> for bw_status {
    fn from(error: SetupError) -> Self {
        match error {
            SetupError::Version(_) => BW_ERR_VERSION,
            SetupError::WrongCq { .. } => BW_ERR_WRONG_CQ,
            SetupError::CqTooSmall { .. } => BW_ERR_CQ_TOO_SMALL,
            SetupError::OutOfMemory => BW_ERR_NO_MEMORY,
            _ => BW_ERR_DESCRIPTOR,
        }
    }
}

impl From<PostError> for bw_status {
    fn from(error: PostError) -> Self {
        match error {
            PostError::Full => BW_ERR_FULL,
            PostError::Failed => BW_ERR_QUEUE_FAILED,
            PostError::TooLarge => BW_ERR_TOO_LARGE,
            PostError::NotGranted | PostError::SendOnly => BW_ERR_NOT_GRANTED,
            PostError::Address => BW_ERR_ADDRESS,
            _ => BW_ERR_INVALID,
        }
    }
}

impl From<Stray> for bw_status {
    fn from(_: Stray) -> Self {
        BW_ERR_STRAY
    }
}
