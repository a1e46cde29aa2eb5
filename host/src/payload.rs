//! What messages are made of, and what an operation can own.

use std::sync::Arc;

use bellwire_core::proto::{RecvBuffer, SendBuffer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Buffer;

/// A type that messages can be made of: it has no padding, and any bytes are a valid value.
///
/// Integers, floats and arrays of them are plain. So is a `Copy` struct that derives `FromBytes`,
/// `IntoBytes` and `Immutable` from `zerocopy` 0.8. A type that holds a `bool`, a reference or a
/// `Vec` is not, since a peer could then forge one:
///
/// ```compile_fail,E0277
/// # fn f(worker: &mut bellwire::Worker) {
/// worker.recv(7, &mut [false]);
/// # }
/// ```
/// ```compile_fail,E0277
/// # fn f(worker: &mut bellwire::Worker) {
/// worker.recv(7, &mut [&0u8]);
/// # }
/// ```
/// ```compile_fail,E0277
/// # fn f(worker: &mut bellwire::Worker) {
/// worker.start_recv(7, vec![vec![0u8]]);
/// # }
/// ```
/// ```
/// # fn f(worker: &mut bellwire::Worker) {
/// worker.recv(7, &mut [0u8]);
/// worker.start_recv(7, vec![[0.0f64; 3]]);
/// # }
/// ```
pub trait Plain: Copy + FromBytes + IntoBytes + Immutable + Send + Sync + 'static {}

impl<T: Copy + FromBytes + IntoBytes + Immutable + Send + Sync + 'static> Plain for T {}

/// What a send can own while it is under way: a `Vec<T>`, an `Arc<[T]>`, a `&'static [T]`, a
/// [`Buffer`] or an [`Owned`](crate::datatype::Owned) datatype. A borrow could end before the send does:
///
/// ```compile_fail,E0597
/// # fn f(worker: &mut bellwire::Worker, peer: bellwire::Endpoint) {
/// let bytes = [0u8; 8];
/// std::mem::forget(worker.start_send(peer, 7, &bytes[..]));
/// # }
/// ```
pub trait Payload: sealed::Source + Send + 'static {}

impl<B: sealed::Source + Send + 'static> Payload for B {}

/// What a receive can own while it is under way: a `Vec<T>`, whose length is the room there is, a
/// [`Buffer`] or an [`Owned`](crate::datatype::Owned) datatype.
pub trait Room: sealed::Sink + Send + 'static {}

impl<B: sealed::Sink + Send + 'static> Room for B {}

pub(crate) mod sealed {
    use super::{RecvBuffer, SendBuffer};

    pub trait Source {
        /// The bytes, if they lie in one piece.
        fn bytes(&self) -> Option<&[u8]>;

        /// # Safety
        ///
        /// `self` may move, but is neither used nor dropped until the operation has ended.
        unsafe fn lend(&mut self) -> SendBuffer;
    }

    pub trait Sink {
        /// # Safety
        ///
        /// As for [`Source::lend`].
        unsafe fn lend(&mut self) -> RecvBuffer;
    }
}

/// Lends bytes that do not move with their owner.
macro_rules! contiguous {
    (Source for $owner:ty $(, $item:ident)?) => {
        impl<$($item: Plain)?> sealed::Source for $owner {
            #[inline(always)]
            fn bytes(&self) -> Option<&[u8]> {
                Some(self[..].as_bytes())
            }

            #[inline(always)]
            unsafe fn lend(&mut self) -> SendBuffer {
                // SAFETY: the caller leaves the owner alone.
                unsafe { SendBuffer::from_raw(self[..].as_bytes().into()) }
            }
        }
    };
    (Sink for $owner:ty $(, $item:ident)?) => {
        impl<$($item: Plain)?> sealed::Sink for $owner {
            #[inline(always)]
            unsafe fn lend(&mut self) -> RecvBuffer {
                // SAFETY: the caller leaves the owner alone, and any bytes are valid items.
                unsafe { RecvBuffer::from_raw(self[..].as_mut_bytes().into()) }
            }
        }
    };
}

contiguous!(Source for Vec<T>, T);
contiguous!(Source for Arc<[T]>, T);
contiguous!(Source for &'static [T], T);
contiguous!(Source for Buffer);
contiguous!(Sink for Vec<T>, T);
contiguous!(Sink for Buffer);
