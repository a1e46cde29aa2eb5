//! The state of a queue pair.

use crate::cq::Scattered;
use crate::receive::ReceiveQueue;
use crate::ring::Ring;
use crate::table::{Name, Object, Table};
use crate::{Address, QpConfig, Transport};

pub(crate) type Srqs = Table<ReceiveQueue, 128>;

/// The states of verbs that matter to a data path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QpState {
    /// New or reset. Receives may be posted, and nothing arrives.
    Reset,
    /// Working.
    Ready,
    /// Stopped. Whatever is outstanding or posted later completes as flushed.
    Failed,
}

pub(crate) struct QueuePair {
    pub(crate) name: Name,
    pub(crate) config: QpConfig,
    pub(crate) state: QpState,
    pub(crate) peer: Option<(Address, u32)>,
    pub(crate) sender: Option<Sender>,
    pub(crate) receiver: Option<Receiver>,
    pub(crate) request: Request,
}

impl Object for QueuePair {
    const KIND: &'static str = "queue pair";
}

impl QueuePair {
    /// An RC responder stops at its first error. The others go on serving everybody else.
    pub(crate) fn refuse(&mut self) {
        if self.config.transport == Transport::Rc {
            self.state = QpState::Failed;
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Sender {
    pub(crate) ring: Ring,
    pub(crate) cq: usize,
    /// The first block of the next WQE.
    pub(crate) next: u16,
    /// The block after the last WQE that had a CQE. The driver may reuse only what precedes it.
    pub(crate) freed: u16,
}

/// How far the WQE at the head of the send queue has come.
#[derive(Default)]
pub(crate) struct Request {
    pub(crate) stalled_steps: u8,
    pub(crate) blocked: bool,
    pub(crate) timeouts: u8,
    pub(crate) rnr_retries: u8,
    pub(crate) moved_bytes: usize,
    /// The queue pair at which it holds a receive.
    pub(crate) responder: Option<Name>,
    /// Once all has arrived: the reply that goes into the CQE, if any.
    pub(crate) delivered: Option<Scattered>,
}

pub(crate) enum Source {
    Own(ReceiveQueue),
    Shared(usize),
}

pub(crate) struct Receiver {
    pub(crate) source: Source,
    pub(crate) cq: usize,
    /// Receives that messages have begun to fill, by requester. A further requester waits.
    pub(crate) filling: heapless::LinearMap<Name, u16, 4>,
}

impl Receiver {
    pub(crate) fn queue<'a>(&'a mut self, srqs: &'a mut Srqs) -> &'a mut ReceiveQueue {
        match &mut self.source {
            Source::Own(queue) => queue,
            Source::Shared(slot) => &mut srqs[*slot],
        }
    }
}
