//! Messages whose bytes do not lie in one piece.
//!
//! On the wire every message is a run of bytes, so a sender's layout need not match the receiver's.
//! [`Strided`] and [`Slices`] cover the usual layouts, and [`Pack`] and [`Unpack`] any other. Calls
//! such as [`Worker::send_packed`] borrow a datatype, and every call that starts an operation takes
//! an [`Owned`] one in place of a vector.
//!
//! ```
//! use bellwire::datatype::{Owned, Slices, Strided};
//!
//! # let mut worker = bellwire::Context::new()?.worker()?;
//! # let peer = worker.connect(&worker.address().clone())?;
//! // The middle column of a 3 by 3 grid, into two separate vectors.
//! let receive = worker.start_recv(7, Owned::new(Slices::new(vec![vec![0u32], vec![0; 2]])));
//! let grid = [0u32, 1, 2, 10, 11, 12, 20, 21, 22];
//! worker.send_packed(peer, 7, &mut Strided::new(&grid[..], 1, 1, 3, 3)?)?;
//!
//! let (result, parts) = worker.wait(receive);
//! assert_eq!(result?.len, 12);
//! assert_eq!(parts.into_inner().into_inner(), [vec![1], vec![11, 21]]);
//! # Ok::<(), bellwire::Error>(())
//! ```
//!
//! A panic in `pack` or `unpack` is caught, and ends the operation with
//! [`Cause::Datatype`](crate::Cause::Datatype). A peer cannot forge a value through a layout:
//!
//! ```compile_fail,E0277
//! # fn f(worker: &mut bellwire::Worker) -> bellwire::Result<()> {
//! let mut flags = [false; 4];
//! worker.recv_unpacked(7, &mut bellwire::datatype::Strided::new(&mut flags[..], 0, 1, 2, 2)?)?;
//! # Ok(()) }
//! ```

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;

pub use bellwire_core::datatype::{DatatypeError, Pack, Slices, Strided, Unpack};
use bellwire_core::proto::{RecvBuffer, SendBuffer};

use crate::payload::sealed::{Sink, Source};
use crate::worker::NoUnwinding;
use crate::{
    Claimed, Endpoint, Envelope, Fill, Filter, Result, StreamRecv, StreamSend, View, Worker,
};

/// A datatype whose panics stop short of the engine, which is in the middle of an update.
#[repr(transparent)]
struct Caught<D>(D);

fn caught<T>(code: impl FnOnce() -> Result<T, DatatypeError>) -> Result<T, DatatypeError> {
    let guard = NoUnwinding;
    guard.end(panic::catch_unwind(AssertUnwindSafe(code)).unwrap_or(Err(DatatypeError)))
}

impl<D: Pack> Pack for Caught<D> {
    fn packed_len(&self) -> usize {
        self.0.packed_len()
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<usize, DatatypeError> {
        caught(|| self.0.pack(offset, out))
    }
}

impl<D: Unpack> Unpack for Caught<D> {
    fn capacity(&self) -> usize {
        self.0.capacity()
    }

    fn unpack(&mut self, offset: usize, bytes: View<'_>) -> Result<(), DatatypeError> {
        caught(|| self.0.unpack(offset, bytes))
    }
}

/// # Safety
///
/// As for [`SendBuffer::packed`].
pub(crate) unsafe fn packed<D: Pack>(datatype: NonNull<D>) -> SendBuffer {
    // SAFETY: the caller's promise, and the wrapper is transparent.
    unsafe { SendBuffer::packed(datatype.cast::<Caught<D>>()) }
}

/// # Safety
///
/// As for [`RecvBuffer::unpacked`].
pub(crate) unsafe fn unpacked<D: Unpack>(datatype: NonNull<D>) -> RecvBuffer {
    // SAFETY: the caller's promise, and the wrapper is transparent.
    unsafe { RecvBuffer::unpacked(datatype.cast::<Caught<D>>()) }
}

/// A datatype on the heap, which a request can own. It goes wherever the worker goes, and may
/// outlive any borrow:
///
/// ```compile_fail,E0597
/// # use bellwire::datatype::{Owned, Strided};
/// # fn f(worker: &mut bellwire::Worker) -> bellwire::Result<()> {
/// let mut grid = [0u8; 9];
/// std::mem::forget(worker.start_recv(7, Owned::new(Strided::new(&mut grid[..], 0, 1, 3, 3)?)));
/// # Ok(()) }
/// ```
/// ```compile_fail,E0277
/// # use bellwire::datatype::{Owned, Slices};
/// # fn f(worker: &mut bellwire::Worker, peer: bellwire::Endpoint) {
/// let part: std::rc::Rc<[u8]> = [1, 2].into();
/// worker.start_send(peer, 7, Owned::new(Slices::new(vec![part])));
/// # }
/// ```
// Not a `Box`, since moving one of those claims that nothing else points into it.
pub struct Owned<D>(NonNull<D>);

// SAFETY: it owns the datatype, as a box would.
unsafe impl<D: Send> Send for Owned<D> {}
// SAFETY: likewise.
unsafe impl<D: Sync> Sync for Owned<D> {}

impl<D> Owned<D> {
    /// Moves a datatype to the heap. It can serve one operation after another.
    pub fn new(datatype: D) -> Self {
        Self(Box::leak(Box::new(datatype)).into())
    }

    /// The datatype.
    pub fn into_inner(self) -> D {
        // SAFETY: `new` leaked the box, and `drop` does not run.
        *unsafe { Box::from_raw(ManuallyDrop::new(self).0.as_ptr()) }
    }
}

impl<D> Drop for Owned<D> {
    fn drop(&mut self) {
        // SAFETY: `new` leaked the box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl<D> Deref for Owned<D> {
    type Target = D;

    fn deref(&self) -> &D {
        // SAFETY: it is ours, and out of reach while an operation has it.
        unsafe { self.0.as_ref() }
    }
}

impl<D> DerefMut for Owned<D> {
    fn deref_mut(&mut self) -> &mut D {
        // SAFETY: as for `deref`.
        unsafe { self.0.as_mut() }
    }
}

impl<D: fmt::Debug> fmt::Debug for Owned<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Owned").field(&**self).finish()
    }
}

impl<D: Pack + Send> Source for Owned<D> {
    fn bytes(&self) -> Option<&[u8]> {
        None
    }

    unsafe fn lend(&mut self) -> SendBuffer {
        // SAFETY: the datatype does not move with its owner, and may go to any thread.
        unsafe { packed(self.0) }
    }
}

impl<D: Unpack + Send> Sink for Owned<D> {
    unsafe fn lend(&mut self) -> RecvBuffer {
        // SAFETY: as for a send.
        unsafe { unpacked(self.0) }
    }
}

// A callback can lend the worker to a scoped thread, so even a borrowed datatype is `Send`.
impl Worker {
    /// A [`send`](Self::send) of a datatype.
    ///
    /// # Errors
    ///
    /// As for `send`, or [`Cause::Datatype`](crate::Cause::Datatype), as with all of these calls.
    pub fn send_packed(
        &mut self,
        peer: Endpoint,
        tag: u64,
        data: &mut (impl Pack + Send),
    ) -> Result<()> {
        // SAFETY: the exclusive borrow lasts until `run` returns.
        let buffer = unsafe { packed(data.into()) };
        self.run::<()>(|worker| worker.begin_send(peer, tag, buffer))
    }

    /// A [`send_active`](Self::send_active) of a datatype.
    ///
    /// # Errors
    ///
    /// As for `send_active`.
    pub fn send_active_packed(
        &mut self,
        peer: Endpoint,
        id: u16,
        header: &[u8],
        payload: &mut (impl Pack + Send),
    ) -> Result<()> {
        // SAFETY: the exclusive borrow lasts until `run` returns.
        let buffer = unsafe { packed(payload.into()) };
        self.run::<()>(|worker| worker.begin_send_active(peer, id, header, buffer))
    }

    /// A [`send_stream`](Self::send_stream) of a datatype.
    ///
    /// # Errors
    ///
    /// As for `send_stream`.
    pub fn send_stream_packed(
        &mut self,
        peer: Endpoint,
        data: &mut (impl Pack + Send),
    ) -> Result<()> {
        // SAFETY: the exclusive borrow lasts until `run` returns.
        let buffer = unsafe { packed(data.into()) };
        self.run::<StreamSend>(|worker| worker.engine.send_stream(peer, buffer))
    }

    /// A [`recv`](Self::recv) into a datatype.
    ///
    /// # Errors
    ///
    /// As for `recv`.
    pub fn recv_unpacked(
        &mut self,
        filter: impl Into<Filter>,
        buffer: &mut (impl Unpack + Send),
    ) -> Result<Envelope> {
        // SAFETY: the exclusive borrow lasts until `run` returns.
        let (filter, buffer) = (filter.into(), unsafe { unpacked(buffer.into()) });
        self.run::<Envelope>(|worker| worker.engine.recv(filter, buffer).map(Some))
    }

    /// A [`recv_claimed`](Self::recv_claimed) into a datatype.
    ///
    /// # Errors
    ///
    /// As for `recv_claimed`.
    pub fn recv_claimed_unpacked(
        &mut self,
        message: Claimed,
        buffer: &mut (impl Unpack + Send),
    ) -> Result<Envelope> {
        // SAFETY: the exclusive borrow lasts until `run` returns.
        let buffer = unsafe { unpacked(buffer.into()) };
        self.run::<Envelope>(|worker| message.redeem(worker, buffer).map(Some))
    }

    /// A [`recv_stream`](Self::recv_stream) into a datatype. The piece that it refuses is gone.
    ///
    /// # Errors
    ///
    /// As for `recv_stream`.
    pub fn recv_stream_unpacked(
        &mut self,
        peer: Endpoint,
        buffer: &mut (impl Unpack + Send),
        fill: Fill,
    ) -> Result<usize> {
        // SAFETY: the exclusive borrow lasts until `run` returns.
        let buffer = unsafe { unpacked(buffer.into()) };
        self.run::<StreamRecv>(|worker| worker.engine.recv_stream(peer, buffer, fill).map(Some))
    }
}
