//! Puts and gets.

use std::ptr::NonNull;

use bellwire_core::proto::{RecvBuffer, SendBuffer};
use zerocopy::IntoBytes;

use super::Remote;
use crate::{Envelope, Payload, Plain, Request, Result, Room, Signal, Worker};

impl Worker {
    /// Writes `data` to the byte at `offset` in a region and on, and waits until `data` is ours again.
    ///
    /// The bytes are known to be there after a [`flush`](Self::flush). One-sided operations take
    /// effect in any order, unless a flush or a [`fence`](Self::fence) lies between them.
    ///
    /// # Errors
    ///
    /// [`OutOfBounds`](crate::Cause::OutOfBounds), [`AccessDenied`](crate::Cause::AccessDenied) or
    /// [`StaleKey`](crate::Cause::StaleKey), and nothing is written; or why the endpoint has ended.
    /// If the region is not mapped, only its owner can tell that the key is stale, and the next flush
    /// reports that.
    #[inline(always)]
    pub fn put<T: Plain>(&mut self, remote: &Remote, offset: usize, data: &[T]) -> Result<()> {
        let bytes = data.as_bytes();
        if self.may_hurry(bytes.len()) && self.engine.try_put(&remote.route, offset, bytes.into()) {
            return Ok(());
        }
        self.put_slowly(remote, offset, bytes)
    }

    #[cold]
    #[inline(never)]
    fn put_slowly(&mut self, remote: &Remote, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the borrow lasts until this returns, which is not before the operation has ended.
        let buffer = unsafe { SendBuffer::from_raw(bytes.into()) };
        self.run_borrowed(|worker| worker.engine.put(&remote.route, offset, buffer)).map(drop)
    }

    /// Starts a [`put`](Self::put) without waiting.
    #[inline]
    pub fn start_put<B: Payload>(&mut self, remote: &Remote, offset: usize, data: B) -> Request<B> {
        self.send_owned(data, |worker, buffer| {
            worker.count(0)?;
            let started = worker.engine.put(&remote.route, offset, buffer);
            worker.hold(remote, started)
        })
    }

    /// A [`put`](Self::put), and then a signal that the owner sees only once the bytes are there.
    ///
    /// The owner [waits](Self::wait_until) for a [`Signal::Word`], and receives a [`Signal::Event`]
    /// like any tagged message. Only an event wakes it from sleep whatever the path.
    ///
    /// # Errors
    ///
    /// As for `put` and for [`atomic`](Self::atomic). A bad signal stops the put too.
    #[inline]
    pub fn put_signal<T: Plain>(
        &mut self,
        remote: &Remote,
        offset: usize,
        data: &[T],
        signal: Signal,
    ) -> Result<()> {
        let (route, bytes) = (&remote.route, data.as_bytes());
        if self.may_hurry(size_of_val(data))
            && self.engine.try_put_signal(route, offset, bytes.into(), signal)
        {
            return Ok(());
        }
        // SAFETY: the borrow lasts until this returns, which is not before the operation has ended.
        let buffer = unsafe { SendBuffer::from_raw(bytes.into()) };
        self.run_borrowed(|worker| worker.engine.put_signal(route, offset, buffer, signal))
            .map(drop)
    }

    /// Starts a [`put_signal`](Self::put_signal) without waiting.
    pub fn start_put_signal<B: Payload>(
        &mut self,
        remote: &Remote,
        offset: usize,
        data: B,
        signal: Signal,
    ) -> Request<B> {
        self.send_owned(data, |worker, buffer| {
            worker.count(0)?;
            let started = worker.engine.put_signal(&remote.route, offset, buffer, signal);
            worker.hold(remote, started)
        })
    }

    /// Fills `buffer` from the byte at `offset` in a region on.
    ///
    /// The owner could forge a value that is not [`Plain`]:
    ///
    /// ```compile_fail,E0277
    /// # fn f(worker: &mut bellwire::Worker, remote: &bellwire::Remote) {
    /// worker.get(remote, 0, &mut [&0u8]);
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`OutOfBounds`](crate::Cause::OutOfBounds), [`AccessDenied`](crate::Cause::AccessDenied),
    /// [`StaleKey`](crate::Cause::StaleKey), or why the endpoint has ended. The buffer is unchanged,
    /// unless the key or the endpoint ended in the middle.
    #[inline(always)]
    pub fn get<T: Plain>(
        &mut self,
        remote: &Remote,
        offset: usize,
        buffer: &mut [T],
    ) -> Result<()> {
        let bytes = buffer.as_mut_bytes();
        if self.may_hurry(bytes.len()) && self.engine.try_get(&remote.route, offset, bytes) {
            return Ok(());
        }
        self.get_slowly(remote, offset, bytes)
    }

    #[cold]
    #[inline(never)]
    fn get_slowly(&mut self, remote: &Remote, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the borrow lasts until this returns, which is not before the operation has ended.
        let buffer = unsafe { RecvBuffer::from_raw(NonNull::from(bytes)) };
        self.run_borrowed(|worker| worker.engine.get(&remote.route, offset, buffer)).map(drop)
    }

    /// Starts a [`get`](Self::get) of the buffer's length without waiting.
    pub fn start_get<B: Room>(
        &mut self,
        remote: &Remote,
        offset: usize,
        buffer: B,
    ) -> Request<B, Envelope> {
        self.recv_owned(buffer, |worker, buffer| {
            worker.count(0)?;
            let id = worker.engine.start_get(&remote.route, offset, buffer)?;
            worker.hold(remote, Ok(Some(id))).map(|_| id)
        })
    }
}
