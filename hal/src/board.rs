//! The one trait of a port.

use core::ptr::NonNull;

/// How a CPU reaches its NIC.
///
/// The defaults describe coherent memory and a mapped UAR, and compile to nothing. The embedded
/// cores of a DPU override what differs:
///
/// ```
/// use core::ptr::NonNull;
/// # fn ring_through_the_runtime(_: u64, _: [u8; 8]) {}
/// # fn clean_lines(_: NonNull<u8>, _: usize) {}
/// # fn discard_lines(_: NonNull<u8>, _: usize) {}
///
/// struct Dpu;
///
/// impl bellwire_hal::Board for Dpu {
///     fn ring(&self, register: u64, word: [u8; 8]) -> bool {
///         ring_through_the_runtime(register, word);
///         true
///     }
///     fn has_send_record(&self) -> bool {
///         false
///     }
///     unsafe fn write_back(&self, start: NonNull<u8>, len: usize) {
///         clean_lines(start, len);
///     }
///     unsafe fn invalidate(&self, start: NonNull<u8>, len: usize) {
///         discard_lines(start, len);
///     }
/// }
/// ```
pub trait Board {
    /// Rings a doorbell through a call and returns `true`, or returns `false` to have it stored.
    ///
    /// `register` is the address that the store would go to, and `word` its first eight bytes in
    /// memory order: the start of the last WQE, or a CQ's arm word and number. The doorbell record
    /// is visible by now.
    #[inline(always)]
    fn ring(&self, register: u64, word: [u8; 8]) -> bool {
        let _ = (register, word);
        false
    }

    /// Whether send queues have a doorbell record. Without one, the doorbell alone tells the NIC
    /// which WQE is the last.
    #[inline(always)]
    fn has_send_record(&self) -> bool {
        true
    }

    /// Makes what this CPU has stored in a range visible to the NIC, before it returns.
    ///
    /// # Safety
    ///
    /// The range is valid memory.
    #[inline(always)]
    unsafe fn write_back(&self, start: NonNull<u8>, len: usize) {
        let _ = (start, len);
    }

    /// Makes later loads from a range see what the NIC has stored there. Bytes outside the range
    /// must keep their values, even in a cache line that it touches.
    ///
    /// # Safety
    ///
    /// The range is valid memory to which no reference exists.
    #[inline(always)]
    unsafe fn invalidate(&self, start: NonNull<u8>, len: usize) {
        let _ = (start, len);
    }
}

/// A machine whose NIC sees its caches and whose UAR is mapped, as on any Linux host.
#[derive(Clone, Copy, Debug, Default)]
pub struct Coherent;

impl Board for Coherent {}

impl<B: Board + ?Sized> Board for &B {
    #[inline(always)]
    fn ring(&self, register: u64, word: [u8; 8]) -> bool {
        (**self).ring(register, word)
    }

    #[inline(always)]
    fn has_send_record(&self) -> bool {
        (**self).has_send_record()
    }

    #[inline(always)]
    unsafe fn write_back(&self, start: NonNull<u8>, len: usize) {
        // SAFETY: the caller's promise is passed on.
        unsafe { (**self).write_back(start, len) }
    }

    #[inline(always)]
    unsafe fn invalidate(&self, start: NonNull<u8>, len: usize) {
        // SAFETY: the caller's promise is passed on.
        unsafe { (**self).invalidate(start, len) }
    }
}
