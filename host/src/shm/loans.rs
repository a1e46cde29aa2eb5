//! Handing a region's memory to whoever knows its secret, while the owner's workers may be asleep.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bellwire_core::Refusal;

use super::Service;
use super::handshake::{Enclosure, Heard, Message};
use crate::address::{Doorway, Secret};
use crate::lock::lock;
use crate::os::{self, Socket};
use crate::{Cause, Error, Result};

/// How long a borrower waits for a process that may be stopped.
const PATIENCE: Duration = Duration::from_secs(3);

/// Where to ask for a segment, and with what.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Voucher {
    pub(crate) doorway: Doorway,
    pub(crate) context: u64,
    pub(crate) secret: Secret,
}

/// A context's segments that may be borrowed.
#[derive(Debug, Default)]
pub(super) struct Loans(Mutex<HashMap<Secret, Arc<OwnedFd>>>);

impl Loans {
    fn lock(&self) -> MutexGuard<'_, HashMap<Secret, Arc<OwnedFd>>> {
        lock(&self.0)
    }

    fn find(&self, secret: Secret) -> Option<Arc<OwnedFd>> {
        self.lock().get(&secret).cloned()
    }

    /// Answers a `Borrow`, with no descriptor if the secret is not known.
    pub(super) fn answer(&self, socket: &Socket, secret: Secret) -> Result<(), Refusal> {
        let segment = self.find(secret);
        let fds = segment.as_ref().map(AsFd::as_fd);
        Message::Lend.send_with(socket, fds.as_slice(), false).map_err(|_| Refusal::OutOfResources)
    }
}

/// Keeps a segment on offer.
#[derive(Debug)]
pub(crate) struct Loan {
    service: Arc<Service>,
    secret: Secret,
}

impl Loan {
    pub(crate) fn voucher(&self) -> Voucher {
        let Self { service, secret } = self;
        Voucher { doorway: service.doorway(), context: service.context, secret: *secret }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.service.loans.lock().remove(&self.secret);
    }
}

impl Service {
    pub(crate) fn lend(self: &Arc<Self>, segment: &Arc<OwnedFd>) -> io::Result<Loan> {
        let secret = os::random()?;
        self.loans.lock().insert(secret, Arc::clone(segment));
        Ok(Loan { service: Arc::clone(self), secret })
    }

    pub(crate) fn borrow(&self, voucher: Voucher) -> Result<Arc<OwnedFd>> {
        let Voucher { doorway, context, secret } = voucher;
        if context == self.context {
            return Ok(self.loans.find(secret).ok_or(Cause::StaleKey)?);
        }
        let (socket, start) = (self.call(doorway, context)?, Instant::now());
        Message::Borrow { secret }.send(&socket).map_err(Error::system("ask for a region"))?;
        let cause = loop {
            match (Message::receive(&socket), PATIENCE.checked_sub(start.elapsed())) {
                (Heard::Message(Message::Lend, Enclosure { mut fds, .. }), _) => {
                    return Ok(Arc::new(fds.pop().ok_or(Cause::StaleKey)?));
                }
                (Heard::Nothing, Some(left)) => {
                    os::wait_readable(&socket, Some(left.as_nanos() as u64));
                }
                (Heard::Nothing, None) => break Cause::Refused(Refusal::TimedOut),
                (Heard::End, _) => break Cause::PeerClosed,
                (Heard::Message(Message::Refuse(refusal), _) | Heard::Unusable(refusal), _) => {
                    break Cause::Refused(refusal);
                }
                (Heard::Message(..), _) => break Cause::Refused(Refusal::BadHandshake),
            }
        };
        Err(cause.into())
    }
}
