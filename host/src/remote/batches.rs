//! Several puts or gets in one call: at offsets of their own, or from and to a list of slices.

use std::ptr::NonNull;

use bellwire_core::datatype::Slices;
use bellwire_core::proto::{RecvBuffer, SendBuffer};
use zerocopy::IntoBytes;

use super::Remote;
use crate::request::Started;
use crate::worker::NoUnwinding;
use crate::{Cause, Path, Plain, Result, Rights, Worker};

/// How many operations of a batch are under way at once.
const WINDOW: usize = 64;

fn total_bytes<T>(slices: &[impl AsRef<[T]>]) -> usize {
    slices.iter().fold(0, |sum, slice| sum.saturating_add(size_of_val(slice.as_ref())))
}

/// Gives each piece the offset at which the one before it ends.
fn side_by_side(
    mut next: usize,
    pieces: impl Iterator<Item = NonNull<[u8]>>,
) -> impl Iterator<Item = (usize, NonNull<[u8]>)> {
    pieces.map(move |piece| {
        next += piece.len();
        (next - piece.len(), piece)
    })
}

impl Worker {
    /// [Puts](Self::put) each slice at its offset, all at once.
    ///
    /// # Errors
    ///
    /// As for `put`. If any is out of bounds, none is written.
    pub fn put_batch<T: Plain>(&mut self, remote: &Remote, puts: &[(usize, &[T])]) -> Result<()> {
        let check = |&(offset, data): &(usize, &[T])| {
            remote.route.check(Rights::WRITE, offset, size_of_val(data))
        };
        puts.iter().try_for_each(check)?;
        let pieces = puts.iter().map(|&(offset, data)| (offset, data.as_bytes().into()));
        // SAFETY: the slices are borrowed for the call.
        unsafe { self.put_each(remote, pieces) }
    }

    /// [Gets](Self::get) each slice from its offset, all at once.
    ///
    /// # Errors
    ///
    /// As for `get`. If any is out of bounds, none is filled.
    pub fn get_batch<T: Plain>(
        &mut self,
        remote: &Remote,
        gets: &mut [(usize, &mut [T])],
    ) -> Result<()> {
        let check = |(offset, buffer): &(usize, &mut [T])| {
            remote.route.check(Rights::READ, *offset, size_of_val(*buffer))
        };
        gets.iter().try_for_each(check)?;
        let pieces =
            gets.iter_mut().map(|(offset, buffer)| (*offset, buffer.as_mut_bytes().into()));
        // SAFETY: the slices are borrowed exclusively for the call, and any bytes are a valid `T`.
        unsafe { self.get_each(remote, pieces) }
    }

    /// One [`put`](Self::put) that gathers the slices, in order.
    ///
    /// # Errors
    ///
    /// As for `put`.
    pub fn put_vectored<T: Plain>(
        &mut self,
        remote: &Remote,
        offset: usize,
        slices: &[&[T]],
    ) -> Result<()> {
        let len = total_bytes(slices);
        remote.route.check(Rights::WRITE, offset, len)?;
        if remote.copy_path() == Path::Cpu {
            let pieces = slices.iter().map(|slice| slice.as_bytes().into());
            // SAFETY: the slices are borrowed for the call.
            return unsafe { self.put_each(remote, side_by_side(offset, pieces)) };
        }
        self.count(len)?;
        let mut list = Slices::new(slices);
        // SAFETY: the list is left alone until this returns, after the operation has ended.
        let buffer = unsafe { SendBuffer::packed(NonNull::from(&mut list)) };
        self.run_borrowed(|worker| worker.engine.put(&remote.route, offset, buffer)).map(drop)
    }

    /// One [`get`](Self::get) that scatters into the slices, in order.
    ///
    /// # Errors
    ///
    /// As for `get`.
    pub fn get_vectored<T: Plain>(
        &mut self,
        remote: &Remote,
        offset: usize,
        slices: &mut [&mut [T]],
    ) -> Result<()> {
        let len = total_bytes(slices);
        remote.route.check(Rights::READ, offset, len)?;
        self.count(len)?;
        let mut list = Slices::new(slices);
        // SAFETY: the list is left alone until this returns, after the operation has ended.
        let buffer = unsafe { RecvBuffer::unpacked(NonNull::from(&mut list)) };
        self.run_borrowed(|worker| worker.engine.get(&remote.route, offset, buffer)).map(drop)
    }

    /// # Safety
    ///
    /// The pieces may be read, and stay unchanged, during the call.
    unsafe fn put_each(
        &mut self,
        remote: &Remote,
        pieces: impl Iterator<Item = (usize, NonNull<[u8]>)>,
    ) -> Result<()> {
        self.run_batch(pieces, |worker, offset, piece| {
            // SAFETY: the caller's promise, and `run_batch` waits for the operation.
            worker.engine.put(&remote.route, offset, unsafe { SendBuffer::from_raw(piece) })
        })
    }

    /// # Safety
    ///
    /// Any bytes may be written to the pieces during the call, and nothing else uses them.
    unsafe fn get_each(
        &mut self,
        remote: &Remote,
        pieces: impl Iterator<Item = (usize, NonNull<[u8]>)>,
    ) -> Result<()> {
        self.run_batch(pieces, |worker, offset, piece| {
            // SAFETY: the caller's promise, and `run_batch` waits for the operation.
            worker.engine.get(&remote.route, offset, unsafe { RecvBuffer::from_raw(piece) })
        })
    }

    /// Starts an operation for each piece until one fails, and waits for all that were started.
    fn run_batch(
        &mut self,
        mut pieces: impl Iterator<Item = (usize, NonNull<[u8]>)>,
        start: impl Fn(&mut Self, usize, NonNull<[u8]>) -> Started,
    ) -> Result<()> {
        let (mut running, mut turn, guard) = ([None; WINDOW], 0, NoUnwinding);
        let mut result = pieces.try_for_each(|(offset, piece)| {
            self.count(piece.len())?;
            if let Some(id) = start(self, offset, piece)? {
                turn = (turn + 1) % WINDOW;
                self.await_end(Ok(running[turn].replace(id)))?;
            }
            Ok::<_, Cause>(())
        });
        for id in running.into_iter().flatten() {
            result = result.and(self.await_end(Ok(Some(id))).map(drop));
        }
        Ok(guard.end(result)?)
    }
}
