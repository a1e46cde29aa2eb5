//! Operators, compiled for the vectors of the CPU that they meet.

use bellwire_core::coll::op::{Operator, Reduction, combine};

use crate::Plain;

/// The reduction of `T` by `O`, with the widest vectors that this CPU has.
#[inline(always)]
pub(super) fn reduction_by<T: Plain, O: Operator<T>>(_: O) -> Reduction {
    fn best<T: Plain, O: Operator<T>>(left: &mut [u8], right: &[u8]) {
        #[cfg(target_arch = "x86_64")]
        if left.len() >= 256 && is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn wide<T: Plain, O: Operator<T>>(left: &mut [u8], right: &[u8]) {
                combine::<T, O>(left, right);
            }
            // SAFETY: the CPU has just been found to have the feature.
            return unsafe { wide::<T, O>(left, right) };
        }
        combine::<T, O>(left, right);
    }
    Reduction::new(best::<T, O>, size_of::<T>(), O::COMMUTES)
}
