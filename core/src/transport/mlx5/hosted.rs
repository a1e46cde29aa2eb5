//! The firmware's side of a handover.

use core::ops::Range;

use bellwire_hal::{Board, Dma};

use super::handover::Handover;
use super::mailbox::{Command, MAILBOX_BYTES, Mailbox, Reply, verb};
use super::{Config, Control, ControlError, Keys, Location, Mlx5, PeerQueue, Port, SetupError};
use crate::memory::ChunkSource;
use crate::mlx5::{Descriptor, Path, Region};
use crate::rcache::{Access, Invalidations, Refusal, Registrar};

/// The control plane of firmware whose queues another CPU has made, with a [`Server`](super::Server).
///
/// Each call goes through a mailbox in memory, and spins until the server has answered: when a link
/// is set up or ends, and when the worker is armed. It registers no memory.
#[derive(Debug)]
pub struct Hosted<B> {
    mailbox: Mailbox,
    board: B,
    invalidations: &'static Invalidations,
    port: Option<Port>,
}

impl<B: Board + Clone> Hosted<B> {
    /// Makes a transport from the bytes that a server has [exported](super::Server::export), with the
    /// server's `buffer_bytes`. It also returns the memory in which long messages need no copy.
    ///
    /// # Errors
    ///
    /// If the bytes are no handover, are of another version or have a field out of range, and as for
    /// [`Mlx5::new`].
    ///
    /// # Safety
    ///
    /// The bytes are a server's, and are attached once. That server outlives the transport and the
    /// memory, was given that memory's own keys, and names only what this CPU reaches at the same
    /// addresses.
    pub unsafe fn attach<S: ChunkSource>(
        bytes: &[u8],
        board: B,
        invalidations: &'static Invalidations,
        source: S,
        mut config: Config,
    ) -> Result<(Mlx5<Self, S>, Dma), SetupError> {
        let handover = Handover::parse(bytes)?;
        let [completions, receives, datagrams] = &handover.queues;
        let queues = [
            Descriptor::from_bytes(completions)?,
            Descriptor::from_bytes(receives)?,
            Descriptor::from_bytes(datagrams)?,
        ];
        // SAFETY: the server has given up its handle on each range, and this is the only taker.
        let (mailbox, (buffers, buffer_keys), (memory, keys)) = unsafe {
            let mailbox = Dma::from_address(handover.mailbox.get(), MAILBOX_BYTES);
            (mailbox, handover.buffers.take("buffers")?, handover.memory.take("memory")?)
        };
        let mailbox = Mailbox::new(mailbox.map_err(|cause| SetupError::Memory("mailbox", cause))?)?;
        // SAFETY: it is the region of the server's port.
        let buffers = unsafe { Region::new(buffers, buffer_keys.local) };
        let mut port = Port::new(handover.place.location(), handover.secret.get(), queues, buffers);
        port.target = (handover.has_target != 0).then_some(handover.target.get());

        config.buffer_bytes = handover.buffer_bytes.get();
        let control = Self { mailbox, board, invalidations, port: Some(port) };
        let mut transport = Mlx5::new(control, source, config)?;
        if !memory.is_empty() {
            // SAFETY: those are the rights of a server's keys, which last as long as it does.
            unsafe { transport.preload(memory.as_ptr().addr().get(), memory.len(), keys) }?;
        }
        Ok((transport, memory))
    }

    #[inline(never)]
    fn call(&mut self, verb: u32, qpn: u32, peer: Option<&PeerQueue>) -> Reply {
        let command = Command::new(verb, qpn, &peer.copied().unwrap_or_default());
        self.mailbox.call(&self.board, command)
    }

    fn ask(&mut self, verb: u32) -> u32 {
        self.call(verb, 0, None).map_or(0, |[a, b, c, d, ..]| u32::from_le_bytes([a, b, c, d]))
    }
}

impl<B: Board + Clone> Registrar for Hosted<B> {
    type Key = Keys;
    type Error = ControlError;

    fn register(&mut self, _: Range<usize>, _: Access) -> Result<Keys, Refusal<ControlError>> {
        Err(Refusal::Invalid(ControlError::Refused))
    }

    fn deregister(&mut self, _: Range<usize>, _: Keys) {}
}

// SAFETY: by the contract of `attach` the server's control plane outlives this, and keeps the same
// promises. Each call returns only once that has carried it out.
unsafe impl<B: Board + Clone> Control for Hosted<B> {
    type Board = B;
    type Invalidations = &'static Invalidations;

    fn board(&self) -> B {
        self.board.clone()
    }

    fn invalidations(&self) -> &'static Invalidations {
        self.invalidations
    }

    fn open(&mut self) -> Result<Port, ControlError> {
        self.port.take().ok_or(ControlError::Refused)
    }

    fn create(&mut self) -> Result<Descriptor, ControlError> {
        Descriptor::from_bytes(&self.call(verb::CREATE, 0, None)?)
            .map_err(|_| ControlError::Refused)
    }

    fn path(&mut self, to: &Location) -> Result<Path, ControlError> {
        let reply =
            self.call(verb::PATH, 0, Some(&PeerQueue { location: *to, ..PeerQueue::default() }))?;
        reply.first_chunk().copied().map(Path::from_bytes).ok_or(ControlError::NoPath)
    }

    fn connect(&mut self, qpn: u32, peer: Option<&PeerQueue>) -> Result<(), ControlError> {
        self.call(if peer.is_some() { verb::CONNECT } else { verb::ENABLE }, qpn, peer).map(drop)
    }

    fn reset(&mut self, qpn: u32) {
        // It cannot fail.
        let _ = self.call(verb::RESET, qpn, None);
    }

    fn take_events(&mut self) -> u32 {
        self.ask(verb::TAKE_EVENTS)
    }

    fn linger(&mut self) -> bool {
        self.ask(verb::LINGER) != 0
    }
}
