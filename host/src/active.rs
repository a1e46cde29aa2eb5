//! Active messages.

use bellwire_core::proto::SendBuffer;
use zerocopy::IntoBytes;

use crate::request::Started;
use crate::transports::Host;
use crate::worker::PROGRESS_BUDGET;
use crate::{
    Cause, Claimed, Endpoint, Envelope, Kept, Payload, Plain, Request, Result, View, Worker,
};

/// An active message, borrowed where it arrived. Read it there, [`keep`](Self::keep) it, or
/// [`claim`](Self::claim) it for a buffer of your choice. To reply, note its
/// [`sender`](Self::sender) and drop it.
///
/// ```
/// # let mut worker = bellwire::Context::new()?.worker()?;
/// # let peer = worker.connect(&worker.address().clone())?;
/// const DOUBLE: u16 = 1;
/// const ANSWER: u16 = 2;
/// worker.send_active(peer, DOUBLE, b"", &[21u64])?;
///
/// let call = worker.recv_active()?;
/// assert_eq!(call.id(), DOUBLE);
/// let (caller, number) = (call.sender(), call.payload().and_then(|bytes| bytes.read::<u64>()));
/// drop(call);
/// worker.send_active(caller, ANSWER, b"", &[2 * number.unwrap()])?;
///
/// assert_eq!(worker.recv_active()?.keep()?.payload(), 42u64.to_ne_bytes());
/// # Ok::<(), bellwire::Error>(())
/// ```
#[derive(Debug)]
pub struct Active<'w> {
    message: bellwire_core::proto::Active<'w, Host>,
    worker: u64,
}

impl Active<'_> {
    /// The id that it was sent with.
    #[inline]
    pub fn id(&self) -> u16 {
        self.message.id()
    }

    /// The endpoint that leads back to its sender.
    #[inline]
    pub fn sender(&self) -> Endpoint {
        self.envelope().peer
    }

    /// Its sender, its id, and the length of its payload.
    #[inline]
    pub fn envelope(&self) -> Envelope {
        self.message.envelope()
    }

    /// The header.
    #[inline]
    pub fn header(&self) -> View<'_> {
        self.message.header()
    }

    /// The payload. It is here if it is no longer than 8 KiB (64 KiB over TCP) together with the
    /// header, and otherwise waits at the sender for a [`claim`](Self::claim).
    #[inline]
    pub fn payload(&self) -> Option<View<'_>> {
        self.message.payload()
    }

    /// Copies the header and the payload into pooled memory, which can go to another thread.
    ///
    /// # Errors
    ///
    /// If the payload is still at the sender, or there is no memory.
    pub fn keep(&mut self) -> Result<Kept> {
        Ok(self.message.keep()?)
    }

    /// Sets the message aside for [`Worker::recv_claimed`], which takes a payload of any length.
    ///
    /// # Errors
    ///
    /// If there is no memory, which ends the endpoint too.
    pub fn claim(self) -> Result<Claimed> {
        let envelope = self.envelope();
        Ok(Claimed { id: self.message.claim()?, envelope, worker: self.worker })
    }
}

impl Worker {
    /// Sends an active message with a header of up to 1024 bytes, and waits until the peer can get
    /// it without our help. A long payload waits until the peer has taken or dropped it.
    ///
    /// Active messages from one worker to another arrive in the order in which they were sent.
    ///
    /// # Errors
    ///
    /// If the header is too long, or why the endpoint has ended.
    #[inline]
    pub fn send_active<T: Plain>(
        &mut self,
        peer: Endpoint,
        id: u16,
        header: &[u8],
        payload: &[T],
    ) -> Result<()> {
        if self.try_send_active(peer, id, header, payload) {
            return Ok(());
        }
        self.send_borrowed(payload.as_bytes(), |worker, buffer| {
            worker.begin_send_active(peer, id, header, buffer)
        })
    }

    /// Does a [`send_active`](Self::send_active) if it can end at once, and returns whether it did.
    #[inline(always)]
    #[must_use]
    pub fn try_send_active<T: Plain>(
        &mut self,
        peer: Endpoint,
        id: u16,
        header: &[u8],
        payload: &[T],
    ) -> bool {
        self.engine.try_send_active(peer, id, header, payload.as_bytes().into())
    }

    #[inline(never)]
    pub(crate) fn begin_send_active(
        &mut self,
        peer: Endpoint,
        id: u16,
        header: &[u8],
        buffer: SendBuffer,
    ) -> Started {
        self.engine.send_active(peer, id, header, buffer)
    }

    /// Starts a [`send_active`](Self::send_active) without waiting.
    #[inline]
    pub fn start_send_active<B: Payload>(
        &mut self,
        peer: Endpoint,
        id: u16,
        header: &[u8],
        payload: B,
    ) -> Request<B> {
        if payload.bytes().is_some_and(|bytes| self.try_send_active(peer, id, header, bytes)) {
            return self.sent(payload);
        }
        self.send_owned(payload, |worker, buffer| {
            worker.begin_send_active(peer, id, header, buffer)
        })
    }

    /// Waits for the next active message from any peer. To notice failures meanwhile, use
    /// [`try_recv_active`](Self::try_recv_active) with [`wait_for_event`](Self::wait_for_event).
    ///
    /// # Errors
    ///
    /// If a [deadline](Self::with_deadline) or an [`Interrupter`](crate::Interrupter) ends the call,
    /// or the worker was inherited through `fork`.
    #[inline(always)]
    pub fn recv_active(&mut self) -> Result<Active<'_>> {
        if !self.engine.has_active() && !self.engine.poll_for_active() {
            self.wait_for_active()?;
        }
        Ok(self.take_active().expect("a message that has arrived stays until it is taken"))
    }

    /// Makes some progress, and returns the next active message if there is one.
    #[inline]
    pub fn try_recv_active(&mut self) -> Option<Active<'_>> {
        (0..PROGRESS_BUDGET).find(|_| self.engine.has_active() || !self.step());
        self.take_active()
    }

    #[inline(never)]
    fn wait_for_active(&mut self) -> Result<(), Cause> {
        self.block_within_with::<true, _>(
            #[inline(always)]
            |worker| worker.engine.has_active().then_some(()),
        )
    }

    #[inline(always)]
    pub(crate) fn take_active(&mut self) -> Option<Active<'_>> {
        Some(Active { worker: self.orphanage.number, message: self.engine.active()? })
    }
}
