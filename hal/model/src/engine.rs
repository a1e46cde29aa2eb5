//! The fabric's state, and the step that takes WQEs off the rings and ends them.

use crate::cq::{CompletionQueue, Cqe, Kind};
use crate::doorbell::Register;
use crate::error::Syndrome;
use crate::faults::Dice;
use crate::keys::Keys;
use crate::qp::{QueuePair, Request, Sender, Source, Srqs};
use crate::table::{Name, Table};
use crate::wqe::{Requester, Wqe};
use crate::{Cause, Counters, Doorbells, Faults, NicConfig, QpState, Rejection, Transport};

pub(crate) const MAX_NICS: usize = 64;
pub(crate) const MAX_QPS: usize = 512;
pub(crate) const MAX_CQS: usize = 256;

/// The most WQEs that one queue ends in a step.
const BURST: usize = 16;

pub(crate) struct Port {
    pub(crate) config: NicConfig,
    pub(crate) link_up: bool,
}

/// How an attempt at a request stands, short of failure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    Done,
    /// A later step will get further.
    UnderWay,
    /// Only a driver can move it on, by posting a receive.
    Blocked,
}

/// What the requester's CQE says, and why.
pub(crate) struct Failure(pub(crate) Syndrome, pub(crate) Cause);

impl From<Cause> for Failure {
    fn from(cause: Cause) -> Self {
        Self(cause.local_syndrome(), cause)
    }
}

pub(crate) struct Engine {
    pub(crate) ports: heapless::Vec<Port, MAX_NICS>,
    pub(crate) qps: Table<QueuePair, MAX_QPS>,
    pub(crate) cqs: Table<CompletionQueue, MAX_CQS>,
    pub(crate) srqs: Srqs,
    pub(crate) keys: Keys,
    pub(crate) dice: Dice,
    pub(crate) counters: Counters,
    pub(crate) rejections: heapless::Deque<Rejection, 16>,
}

impl Engine {
    pub(crate) const fn new() -> Self {
        Self {
            ports: heapless::Vec::new(),
            qps: Table::new(),
            cqs: Table::new(),
            srqs: Table::new(),
            keys: Table::new(),
            dice: Dice::new(Faults::NONE),
            counters: Counters::ZERO,
            rejections: heapless::Deque::new(),
        }
    }

    pub(crate) fn port(&self, name: Name) -> &Port {
        &self.ports[usize::from(name.nic)]
    }

    pub(crate) fn reject(&mut self, queue: Name, cause: Cause) {
        self.counters.rejections += 1;
        let nic = self.port(queue).config.address;
        // The first failures explain the later ones, so a full log keeps those.
        let _ = self.rejections.push_back(Rejection { nic, queue: queue.number, cause });
    }

    pub(crate) fn complete(&mut self, cq: usize, cqe: Cqe) {
        let pushed = self.cqs[cq].push(cqe, &mut self.dice, &mut self.counters);
        if let (Err(cause), Some(name)) = (pushed, self.cqs.name(cq)) {
            self.reject(name, cause);
        }
    }

    /// Works on one queue pair, and tells whether anything moved or will move by itself.
    pub(crate) fn serve(&mut self, slot: usize, doorbell: &Register) -> bool {
        let qp = &self.qps[slot];
        let (posted, stale) = match (qp.sender, self.port(qp.name).config.doorbells) {
            (None, _) => return self.flush_receives(slot),
            (_, Doorbells::Polled) if qp.state == QpState::Reset => return false,
            (Some(sender), Doorbells::Polled) => (sender.ring.record.counter(0) as u16, false),
            _ => doorbell.rung(),
        };
        let mut busy = false;
        for _ in 0..BURST {
            let Some(sender) = self.qps[slot].sender.filter(|sender| sender.next != posted) else {
                break;
            };
            let progress = self.serve_head(slot, sender, posted, stale);
            busy |= progress != Progress::Blocked;
            if progress != Progress::Done {
                break;
            }
        }
        self.flush_receives(slot) || busy
    }

    fn serve_head(
        &mut self,
        slot: usize,
        mut sender: Sender,
        posted: u16,
        stale: bool,
    ) -> Progress {
        let qp = &self.qps[slot];
        let control: [u8; 8] = sender.ring.entry(sender.next.into()).bytes(0);
        let cqe = Cqe::new(Kind::Requester, qp.name.number, qp.config.user_index, sender.next);
        let cqe = Cqe { wqe_opcode: control[3], ..cqe };
        let cqe = if qp.state == QpState::Failed {
            Some(cqe.failed(Syndrome::Flushed))
        } else {
            let wqe = self.fetch(slot, &sender, posted, stale).map_err(Failure::from);
            match wqe
                .and_then(|wqe| Ok((self.advance(slot, &wqe)?, wqe.signalled, wqe.local.len())))
            {
                Ok((Progress::Done, signalled, len)) => {
                    self.counters.requests += 1;
                    let scattered = self.qps[slot].request.delivered.take().unwrap_or_default();
                    signalled.then_some(Cqe { len: len as u32, scattered, ..cqe })
                }
                Ok((progress, ..)) => return progress,
                Err(Failure(syndrome, cause)) => {
                    self.qps[slot].state = QpState::Failed;
                    self.reject(self.qps[slot].name, cause);
                    Some(cqe.failed(syndrome))
                }
            }
        };
        self.end_request(slot);
        // The clamp lets a flush walk over whatever a faulty driver left in the ring.
        let blocks =
            u16::from(control[7] & 0x3f).div_ceil(4).clamp(1, posted.wrapping_sub(sender.next));
        self.counters.send_wraps += u64::from(sender.next.checked_add(blocks).is_none());
        sender.next = sender.next.wrapping_add(blocks);
        if let Some(cqe) = cqe {
            sender.freed = sender.next;
            self.complete(sender.cq, cqe);
        }
        self.qps[slot].sender = Some(sender);
        Progress::Done
    }

    /// Runs at every attempt, so a key that is deregistered in mid-transfer is noticed.
    fn fetch(&self, slot: usize, sender: &Sender, posted: u16, stale: bool) -> Result<Wqe, Cause> {
        let QueuePair { name, config, state, .. } = &self.qps[slot];
        let waiting = posted.wrapping_sub(sender.next);
        let outstanding = u32::from(waiting) + u32::from(sender.next.wrapping_sub(sender.freed));
        if *state != QpState::Ready {
            Err(Cause::NotReady)
        } else if stale {
            Err(Cause::StaleRecord)
        } else if outstanding > sender.ring.entries {
            Err(Cause::SendOverrun)
        } else {
            let requester =
                Requester { name: *name, config, nic: &self.port(*name).config, keys: &self.keys };
            requester.decode(&sender.ring, sender.next, waiting)
        }
    }

    /// Forgets the head request. A DC target gets back the receive that it was filling, as aborted;
    /// an RC responder cannot tell, and keeps its receive until it is flushed.
    pub(crate) fn end_request(&mut self, slot: usize) {
        let requester = self.qps[slot].name;
        let Request { responder, .. } = core::mem::take(&mut self.qps[slot].request);
        if let Some(responder) = responder.and_then(|name| self.qps.find(name).ok())
            && self.qps[responder].config.transport != Transport::Rc
        {
            self.fail_receive(responder, requester, Syndrome::RemoteAborted);
        }
    }

    /// Ends with an error the receive that `requester` is filling at `slot`, if there is one.
    pub(crate) fn fail_receive(&mut self, slot: usize, requester: Name, syndrome: Syndrome) {
        let QueuePair { name, config, receiver: Some(receiver), .. } = &mut self.qps[slot] else {
            return;
        };
        if let Some(receive) = receiver.filling.remove(&requester) {
            let (cq, cqe) =
                (receiver.cq, Cqe::new(Kind::Send, name.number, config.user_index, receive));
            self.complete(cq, cqe.failed(syndrome));
        }
    }

    /// A failed queue pair flushes the receives that are its own; shared ones stay for others.
    pub(crate) fn flush_receives(&mut self, slot: usize) -> bool {
        let mut busy = false;
        for _ in 0..BURST {
            let QueuePair { name, state: QpState::Failed, receiver: Some(receiver), .. } =
                &mut self.qps[slot]
            else {
                break;
            };
            if let (true, Source::Own(queue)) = (receiver.filling.is_empty(), &mut receiver.source)
                && let Ok(Some(receive)) = queue.take()
            {
                let _ = receiver.filling.insert(*name, receive);
            }
            let Some(&requester) = receiver.filling.keys().next() else { break };
            self.fail_receive(slot, requester, Syndrome::Flushed);
            busy = true;
        }
        busy
    }

    /// Publishes what a completion queue has held back, and tells whether it raises an event.
    pub(crate) fn notify(&mut self, slot: usize, name: Name, doorbell: &Register) -> bool {
        self.cqs[slot].flush();
        let arm = match self.port(name).config.doorbells {
            Doorbells::Polled => Ok(Some(self.cqs[slot].ring.record.counter(4))),
            _ => doorbell.armed(),
        };
        if arm.is_err() {
            self.reject(name, Cause::StaleRecord);
        }
        matches!(arm, Ok(Some(arm)) if self.cqs[slot].answers(arm))
    }
}
