//! Firmware that answers each message with its bytes inverted, on queues that a host has made.
//!
//! It has no OS and no allocator, and knows of the NIC only what `bellwire::Loader` exports.
//! `host/tests/mlx5` runs it against ordinary workers.

#![no_std]

use core::marker::PhantomData;
use core::ptr::NonNull;

use bellwire_core::Error;
use bellwire_core::memory::ChunkSource;
use bellwire_core::proto::{
    self, Envelope, Filter, Platform, Progress, RecvBuffer, RequestId, SendBuffer, WIRE_VERSION,
    Worker,
};
use bellwire_core::rcache::Invalidations;
use bellwire_core::transport::mlx5::{Config, Hosted, Mlx5, SetupError};
use bellwire_hal::{Clock, Coherent, Dma};

/// The tag of the message in which the firmware tells its address.
pub const HELLO: u64 = 0;
/// The tag of a message that stops it. Any other is answered under the same tag.
pub const STOP: u64 = u64::MAX;

struct Board<S, C>(PhantomData<(S, C)>);

impl<S: ChunkSource, C: Clock> Platform for Board<S, C> {
    type Source = S;
    type Clock = C;
    type Transport = Mlx5<Hosted<Coherent>, S>;
}

/// A worker, and the registered memory that its messages pass through.
#[derive(Debug)]
pub struct Firmware<S: ChunkSource, C: Clock> {
    worker: Worker<Board<S, C>>,
    memory: Dma,
    /// Called when there is nothing to do.
    pause: fn(),
}

impl<S: ChunkSource, C: Clock> Firmware<S, C> {
    /// Takes over the queues in `exported`.
    ///
    /// # Errors
    ///
    /// If the bytes are refused, or `arena` is too small.
    ///
    /// # Safety
    ///
    /// The bytes are a loader's, are used once, and the loader is served for as long as this lives.
    pub unsafe fn attach(
        exported: &[u8],
        arena: S,
        invalidations: &'static Invalidations,
        clock: C,
        pause: fn(),
    ) -> Result<Self, SetupError> {
        let config = Config::new(WIRE_VERSION);
        // SAFETY: the caller's promise.
        let (transport, memory) =
            unsafe { Hosted::attach(exported, Coherent, invalidations, arena.clone(), config) }?;
        let worker = Worker::new(arena, clock, transport, proto::Config::default());
        Ok(Self { worker, memory, pause })
    }

    /// Says [`HELLO`] to the worker at `host`, and answers anybody until it is told to [`STOP`].
    /// Returns how many messages it has answered.
    ///
    /// # Errors
    ///
    /// The first with which a message ends.
    pub fn run(mut self, host: &[u8]) -> Result<u64, Error> {
        let (host, address) = (self.worker.connect(host)?, self.worker.transport().address());
        self.memory.write(0, &address).map_err(|_| Error::OutOfMemory)?;
        self.send(host, HELLO, address.len())?;
        let mut answered = 0;
        loop {
            // SAFETY: the memory is left alone until the request has ended.
            let room = unsafe { RecvBuffer::from_raw(self.bytes(self.memory.len())) };
            let request = self.worker.recv(Filter::masked(0, 0), room)?;
            let Envelope { peer, tag, len, .. } = self.wait(request)?;
            if tag == STOP {
                return Ok(answered);
            }
            // SAFETY: the receive has ended, and has filled this much.
            unsafe { self.bytes(len).as_mut() }.iter_mut().for_each(|byte| *byte = !*byte);
            self.send(peer, tag, len)?;
            answered += 1;
        }
    }

    fn bytes(&self, len: usize) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.memory.as_ptr(), len.min(self.memory.len()))
    }

    fn send(&mut self, peer: proto::EndpointId, tag: u64, len: usize) -> Result<(), Error> {
        // SAFETY: the memory is left alone until the request has ended.
        let bytes = unsafe { SendBuffer::from_raw(self.bytes(len)) };
        self.worker.send(peer, tag, bytes)?.map_or(Ok(()), |request| self.wait(request).map(drop))
    }

    fn wait(&mut self, request: RequestId) -> Result<Envelope, Error> {
        loop {
            if let Some(completion) = self.worker.take(request) {
                return completion.into_result();
            }
            if self.worker.poll() == Progress::Idle {
                (self.pause)();
            }
        }
    }
}
