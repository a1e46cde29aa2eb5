//! Reductions: MPI's operators, and the way to write others.
//!
//! ```
//! use bellwire_core::coll::op::{Operator, Reduction};
//!
//! /// Composes the maps `x -> a * x + b`, which do not commute.
//! struct Compose;
//!
//! impl Operator<[u32; 2]> for Compose {
//!     fn apply([a, b]: [u32; 2], [c, d]: [u32; 2]) -> [u32; 2] {
//!         [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)]
//!     }
//! }
//!
//! let reduction = Reduction::of::<[u32; 2], Compose>();
//! ```

#![allow(clippy::float_arithmetic, reason = "only a program that reduces floats has any")]

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// An associative operation on two items.
pub trait Operator<T> {
    /// Whether the operands may be swapped, which allows faster algorithms. If not, they are taken
    /// in the order of their ranks.
    const COMMUTES: bool = false;

    /// The result. It runs inside calls to the worker.
    fn apply(left: T, right: T) -> T;
}

pub(super) type Combine = fn(&mut [u8], &[u8]);

/// An operator over items of some type, with both erased.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    pub(super) combine: Combine,
    pub(super) item_bytes: usize,
    pub(super) order: Order,
}

/// How operands may be taken. With a `bool`, a call's `None` would be stored as a byte and loaded as a
/// word, which stalls. Neither is 0, which stands for that `None` in a call's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
pub(super) enum Order {
    ByRank = 1,
    Any = 2,
}

impl Reduction {
    /// The reduction of `T` by `O`.
    pub const fn of<T: FromBytes + IntoBytes + Immutable, O: Operator<T>>() -> Self {
        Self::new(combine::<T, O>, size_of::<T>(), O::COMMUTES)
    }

    /// A reduction by a function that works like [`combine`].
    pub const fn new(combine: fn(&mut [u8], &[u8]), item_bytes: usize, commutes: bool) -> Self {
        Self { combine, item_bytes, order: if commutes { Order::Any } else { Order::ByRank } }
    }
}

/// Replaces each item in `left` by its result with the item at the same place in `right`. Neither
/// need be aligned. The loop is vectorised for whatever its caller is compiled for.
#[inline(always)]
pub fn combine<T: FromBytes + IntoBytes + Immutable, O: Operator<T>>(
    left: &mut [u8],
    right: &[u8],
) {
    let items = left.len().min(right.len()).checked_div(size_of::<T>()).unwrap_or(0);
    let (left, right) = (left.as_mut_ptr().cast::<T>(), right.as_ptr().cast::<T>());
    for index in 0..items {
        // SAFETY: both have that many items. Any bytes are a `T`, and a `T` has no padding.
        unsafe {
            let (left, right) = (left.add(index), right.add(index));
            left.write_unaligned(O::apply(left.read_unaligned(), right.read_unaligned()));
        }
    }
}

/// A value and where it was found, for [`MinLoc`] and [`MaxLoc`].
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, Immutable, IntoBytes)]
#[repr(C, packed)]
pub struct Located<T: Copy> {
    /// What is compared.
    pub value: T,
    /// Of equal values, the one with the lowest index wins.
    pub index: u32,
}

/// The sum. Integers wrap.
#[derive(Clone, Copy, Debug)]
pub struct Sum;
/// The product. Integers wrap.
#[derive(Clone, Copy, Debug)]
pub struct Product;
/// The least. With a NaN among floats, it is one of the items.
#[derive(Clone, Copy, Debug)]
pub struct Min;
/// The greatest. With a NaN among floats, it is one of the items.
#[derive(Clone, Copy, Debug)]
pub struct Max;
/// The least [`Located`] value.
#[derive(Clone, Copy, Debug)]
pub struct MinLoc;
/// The greatest [`Located`] value.
#[derive(Clone, Copy, Debug)]
pub struct MaxLoc;
/// The bits that all have.
#[derive(Clone, Copy, Debug)]
pub struct BitAnd;
/// The bits that any has.
#[derive(Clone, Copy, Debug)]
pub struct BitOr;
/// The bits that an odd number have.
#[derive(Clone, Copy, Debug)]
pub struct BitXor;
/// 1 if neither is zero, and otherwise 0.
#[derive(Clone, Copy, Debug)]
pub struct And;
/// 1 if either is not zero, and otherwise 0.
#[derive(Clone, Copy, Debug)]
pub struct Or;
/// 1 if exactly one is zero, and otherwise 0.
#[derive(Clone, Copy, Debug)]
pub struct Xor;

macro_rules! operators {
    ($item:ty, $left:ident, $right:ident: $($name:ident => $result:expr,)+) => {$(
        impl Operator<$item> for $name {
            const COMMUTES: bool = true;

            #[inline(always)]
            fn apply($left: $item, $right: $item) -> $item {
                $result
            }
        }
    )+};
}

macro_rules! ordered {
    ($($item:ty)+) => {$(
        operators! { $item, a, b:
            Min => if b < a { b } else { a },
            Max => if b > a { b } else { a },
        }
        operators! { Located<$item>, a, b:
            MinLoc => if (b.value, b.index) < (a.value, a.index) { b } else { a },
            MaxLoc => if (b.value, a.index) > (a.value, b.index) { b } else { a },
        }
    )+};
}

macro_rules! integers {
    ($($item:ty)+) => {$(
        ordered!($item);
        operators! { $item, a, b:
            Sum => a.wrapping_add(b),
            Product => a.wrapping_mul(b),
            BitAnd => a & b,
            BitOr => a | b,
            BitXor => a ^ b,
            And => ((a != 0) & (b != 0)).into(),
            Or => ((a != 0) | (b != 0)).into(),
            Xor => ((a != 0) ^ (b != 0)).into(),
        }
    )+};
}

integers!(i8 i16 i32 i64 i128 isize u8 u16 u32 u64 u128 usize);
ordered!(f32 f64);
operators!(f32, a, b: Sum => a + b, Product => a * b,);
operators!(f64, a, b: Sum => a + b, Product => a * b,);
