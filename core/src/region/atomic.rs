//! Atomic operations on a word of a region.

use core::sync::atomic::Ordering::{Acquire, SeqCst};

use crate::Error;

/// An integer of 32 or 64 bits.
pub trait Word: Copy + Ord + Send + 'static + sealed::Sealed {
    /// Its bits, with zeros above.
    fn to_bits(self) -> u64;
    /// The value that the low bits stand for.
    fn from_bits(bits: u64) -> Self;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! word {
    ($($type:ty as $unsigned:ty),*) => {$(
        impl sealed::Sealed for $type {}
        impl Word for $type {
            #[inline(always)]
            fn to_bits(self) -> u64 {
                self as $unsigned as u64
            }

            #[inline(always)]
            fn from_bits(bits: u64) -> Self {
                bits as Self
            }
        }
    )*};
}

word!(u32 as u32, i32 as u32, u64 as u64, i64 as u64);

/// What an [`Atomic`] does to its word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Adds the operand, and wraps around.
    Add = 0,
    /// Keeps the bits that the operand has.
    And = 1,
    /// Sets the bits that the operand has.
    Or = 2,
    /// Flips the bits that the operand has.
    Xor = 3,
    /// Stores the operand.
    Swap = 4,
    /// Stores the operand if the word is as expected.
    CompareSwap = 5,
}

impl AtomicOp {
    pub(crate) const ALL: [Self; 6] =
        [Self::Add, Self::And, Self::Or, Self::Xor, Self::Swap, Self::CompareSwap];
}

/// An operation and its operands. The word has the width of their type, is aligned to that, and is
/// in the byte order of its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic<W = u64> {
    pub(crate) op: AtomicOp,
    pub(crate) is_wide: bool,
    pub(crate) operand: W,
    pub(crate) expected: W,
}

impl<W: Word> Atomic<W> {
    #[inline(always)]
    const fn new(op: AtomicOp, operand: W) -> Self {
        Self { op, is_wide: size_of::<W>() == 8, operand, expected: operand }
    }

    /// Adds, and wraps around.
    #[inline(always)]
    pub const fn add(operand: W) -> Self {
        Self::new(AtomicOp::Add, operand)
    }

    /// Keeps the bits that `operand` has.
    #[inline(always)]
    pub const fn and(operand: W) -> Self {
        Self::new(AtomicOp::And, operand)
    }

    /// Sets the bits that `operand` has.
    #[inline(always)]
    pub const fn or(operand: W) -> Self {
        Self::new(AtomicOp::Or, operand)
    }

    /// Flips the bits that `operand` has.
    #[inline(always)]
    pub const fn xor(operand: W) -> Self {
        Self::new(AtomicOp::Xor, operand)
    }

    /// Stores `new`.
    #[inline(always)]
    pub const fn swap(new: W) -> Self {
        Self::new(AtomicOp::Swap, new)
    }

    /// Stores `new` if the word is `expected`.
    #[inline(always)]
    pub const fn compare_swap(expected: W, new: W) -> Self {
        Self { expected, ..Self::new(AtomicOp::CompareSwap, new) }
    }

    /// The same operation on a word of the same width, with its operands as [bits](Word::to_bits).
    #[inline(always)]
    pub fn erased(self) -> Atomic {
        let Self { op, is_wide, operand, expected } = self;
        Atomic { op, is_wide, operand: operand.to_bits(), expected: expected.to_bits() }
    }

    /// What it does.
    pub const fn op(&self) -> AtomicOp {
        self.op
    }

    /// The width of the word: 4 or 8.
    #[inline(always)]
    pub const fn bytes(&self) -> usize {
        if self.is_wide { 8 } else { 4 }
    }

    /// The operand.
    pub const fn operand(&self) -> W {
        self.operand
    }

    /// What [`AtomicOp::CompareSwap`] expects.
    pub const fn expected(&self) -> W {
        self.expected
    }
}

/// Evaluates `$body` with `$name` as the atomic integer at `$address`.
macro_rules! with_word {
    ($address:expr, $is_wide:expr, |$name:ident| $body:expr) => {
        match $is_wide {
            _ if !$address.addr().is_multiple_of(if $is_wide { 8 } else { 4 }) => {
                Err(Error::Misaligned)
            }
            #[cfg(target_has_atomic = "64")]
            true => {
                // SAFETY: the word is aligned, and the caller vouches for the rest.
                let $name = unsafe { core::sync::atomic::AtomicU64::from_ptr($address.cast()) };
                Ok($body)
            }
            #[cfg(not(target_has_atomic = "64"))]
            true => Err(Error::Unsupported),
            false => {
                // SAFETY: as above.
                let $name = unsafe { core::sync::atomic::AtomicU32::from_ptr($address.cast()) };
                Ok(u64::from($body))
            }
        }
    };
}

impl Atomic {
    /// Runs it on the CPU, and returns what the word was.
    ///
    /// # Safety
    ///
    /// [`bytes`](Self::bytes) at `address` are valid for reads and writes, and not borrowed.
    #[inline(always)]
    pub(crate) unsafe fn apply(self, address: *mut u8) -> Result<u64, Error> {
        // ORDERING: users build locks and signals from these, so each pairs with every other and
        // with `load`.
        with_word!(address, self.is_wide, |word| match self.op {
            AtomicOp::Add => word.fetch_add(self.operand as _, SeqCst),
            AtomicOp::And => word.fetch_and(self.operand as _, SeqCst),
            AtomicOp::Or => word.fetch_or(self.operand as _, SeqCst),
            AtomicOp::Xor => word.fetch_xor(self.operand as _, SeqCst),
            AtomicOp::Swap => word.swap(self.operand as _, SeqCst),
            AtomicOp::CompareSwap => word
                .compare_exchange(self.expected as _, self.operand as _, SeqCst, SeqCst)
                .unwrap_or_else(|found| found),
        })
    }
}

/// # Safety
///
/// A `W` at `address` is valid for reads, and not borrowed.
#[inline(always)]
pub(super) unsafe fn load<W: Word>(address: *mut u8) -> Result<W, Error> {
    // ORDERING: pairs with `Atomic::apply` and with a writer's fence, so what was put before a
    // signal is seen after it.
    with_word!(address, size_of::<W>() == 8, |word| word.load(Acquire)).map(W::from_bits)
}
