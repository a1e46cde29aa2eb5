//! Connecting by socket address, as clients and servers do.

use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use crate::lock::lock;
use crate::os::Native;
use crate::tcp::{Answer, Call, MAX_DATA_BYTES, Porch};
use crate::transports::Destination;
use crate::{ByteSize, Cause, Endpoint, Error, Refusal, Result, Worker, os};

/// A shorter key could be found by trying them all against one overheard handshake.
const MIN_KEY_BYTES: usize = 16;
const MAX_KEY_FILE: ByteSize = ByteSize(64 << 10);

/// A socket address at which clients [`dial`](Worker::dial). Dropping it frees the port and rejects
/// those that are waiting. Endpoints that were accepted go on.
///
/// Anyone who reaches the port can ask to connect, unless the `listener_key_file` setting names a
/// key. Each call makes an endpoint of its own, over TCP or RDMA.
///
/// ```
/// let context = bellwire::Context::new()?;
/// let (mut server, mut client) = (context.worker()?, context.worker()?);
/// let listener = server.listen(([127, 0, 0, 1], 0))?;
///
/// let call = client.dial(listener.address(), b"alice")?;
/// let incoming = server.next_incoming(&listener)?;
/// assert_eq!(incoming.data(), b"alice");
/// server.accept(incoming, b"welcome")?;
///
/// assert_eq!(client.wait_for_answer(&call)?, b"welcome");
/// client.send(call.endpoint(), 1, b"hello")?;
/// assert_eq!(server.recv_vec(1)?.1, b"hello");
/// # Ok::<(), bellwire::Error>(())
/// ```
#[derive(Debug)]
pub struct Listener(Native<Porch>);

static_assertions::assert_impl_all!(Listener: Send, Sync);
static_assertions::assert_impl_all!(Incoming: Send, Sync);

impl Listener {
    /// The most private data that a call or its answer carries.
    pub const MAX_DATA_BYTES: usize = MAX_DATA_BYTES;

    /// Where it listens, with the port that the system picked if it was given 0.
    pub fn address(&self) -> SocketAddr {
        self.0.address
    }

    /// The client that has waited longest, if any is waiting. A client's arrival is an event for the
    /// worker that made the listener, so it ends that worker's sleep.
    ///
    /// # Errors
    ///
    /// [`Cause::Forked`].
    pub fn try_next(&self) -> Result<Option<Incoming>> {
        if self.0.is_inherited() {
            return Err(Cause::Forked.into());
        }
        Ok(lock(&self.0.calls).try_recv().ok().map(Incoming))
    }
}

/// A client that waits to be [accepted](Worker::accept). Dropping it rejects the client.
#[must_use = "dropping it rejects the client"]
pub struct Incoming(Call);

impl Incoming {
    /// The client's private data.
    pub fn data(&self) -> &[u8] {
        self.0.data()
    }

    /// Where the client's connection comes from.
    pub fn remote(&self) -> SocketAddr {
        self.0.from
    }

    /// Turns the client away. It gets `data` in [`Error::Rejected`].
    ///
    /// # Errors
    ///
    /// If `data` is too long. The client is then rejected without it.
    pub fn reject(mut self, data: &[u8]) -> Result<()> {
        self.0.refuse(Refusal::Rejected, checked(data)?);
        Ok(())
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Incoming").field(&self.remote()).finish()
    }
}

/// A call to a listener. It goes on if this is dropped; [`abort`](Worker::abort) its endpoint to end it.
#[derive(Clone, Debug)]
pub struct Outgoing {
    endpoint: Endpoint,
    answer: Arc<OnceLock<Answer>>,
}

impl Outgoing {
    /// The endpoint. Sends can start at once, and fail with it if the call does.
    pub fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    /// What [`Worker::wait_for_answer`] would return, if the call has been answered or has failed.
    pub fn answer(&self) -> Option<Result<&[u8]>> {
        Some(match self.answer.get()? {
            (Ok(()), data) => Ok(data),
            (Err(Refusal::Rejected), data) => Err(Error::Rejected(data.clone())),
            &(Err(refusal), _) => Err(Cause::Refused(refusal).into()),
        })
    }
}

fn checked(data: &[u8]) -> Result<&[u8]> {
    if data.len() > MAX_DATA_BYTES { Err(Error::DataTooLong(data.len())) } else { Ok(data) }
}

impl Worker {
    /// Listens at exactly `address`: `[::]` takes no IPv4 clients.
    ///
    /// # Errors
    ///
    /// If the system refuses the address, the key cannot be read, or the settings leave out TCP.
    pub fn listen(&self, address: impl Into<SocketAddr>) -> Result<Listener> {
        let desk = self.engine.transport().tcp()?.desk();
        Ok(Listener(Native::new(desk.listen(address.into(), &self.listener_key()?)?)))
    }

    /// Waits for a client at one of this worker's listeners.
    ///
    /// # Errors
    ///
    /// [`Cause::StaleHandle`] if the listener is another worker's, or [`Cause::Forked`].
    pub fn next_incoming(&mut self, listener: &Listener) -> Result<Incoming> {
        self.block_within(|worker| worker.caller_at(listener))?
    }

    pub(crate) fn caller_at(&self, listener: &Listener) -> Option<Result<Incoming>> {
        if listener.0.worker != self.address().worker() {
            return Some(Err(Cause::StaleHandle.into()));
        }
        listener.try_next().transpose()
    }

    /// Makes an endpoint of a client from any worker's listener, and answers it with `data`.
    ///
    /// # Errors
    ///
    /// If `data` is too long, the client has gone, or we have too many peers. The client is refused.
    pub fn accept(&mut self, incoming: Incoming, data: &[u8]) -> Result<Endpoint> {
        if incoming.0.origin.is_inherited() {
            return Err(Cause::Forked.into());
        }
        let link = self.engine.transport().tcp()?.desk().accept(incoming.0, checked(data)?)?;
        self.engine.connect(&Destination::Tcp(link))
    }

    /// Calls the listener at `address`, with private `data` for its program. It does not wait.
    ///
    /// # Errors
    ///
    /// If `data` is too long, the key cannot be read, the settings leave out TCP, or there is no
    /// descriptor. Everything else comes later, as the answer and as the endpoint's failure.
    pub fn dial(&mut self, address: impl Into<SocketAddr>, data: &[u8]) -> Result<Outgoing> {
        let desk = self.engine.transport().tcp()?.desk();
        let (link, answer) = desk.dial(address.into(), &self.listener_key()?, checked(data)?)?;
        Ok(Outgoing { endpoint: self.engine.connect(&Destination::Tcp(link))?, answer })
    }

    /// Waits until one of this worker's calls has been accepted, and returns the private data of the
    /// answer. The listener's program may take as long as it likes.
    ///
    /// # Errors
    ///
    /// [`Error::Rejected`], or why else the call has failed. A [deadline](Self::with_deadline) ends
    /// only the wait.
    pub fn wait_for_answer<'a>(&mut self, call: &'a Outgoing) -> Result<&'a [u8]> {
        self.block_within(|worker| worker.answer_to(call))?
    }

    pub(crate) fn answer_to<'a>(&self, call: &'a Outgoing) -> Option<Result<&'a [u8]>> {
        // The answer is stored before the endpoint fails.
        let ended = self.link(call.endpoint).err();
        call.answer().or(ended.map(Err))
    }

    fn listener_key(&self) -> Result<Vec<u8>> {
        let Some(path) = &self.engine.transport().policy.settings.listener_key_file else {
            return Ok(Vec::new());
        };
        let read = || match os::read_file(path, MAX_KEY_FILE)?.trim_ascii() {
            key if key.len() >= MIN_KEY_BYTES => Ok(key.to_vec()),
            key => Err(std::io::Error::other(format!(
                "it has {} bytes, and a key needs {MIN_KEY_BYTES} or more",
                key.len()
            ))),
        };
        read().map_err(Error::system(format!("use the `listener_key_file` {}", path.display())))
    }
}
