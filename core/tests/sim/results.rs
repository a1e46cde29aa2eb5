//! The results that each role allows, and what may still be waiting when the workers rest.

use bellwire_core::Error;
use bellwire_core::proto::Completion;

use crate::model::{Kind, Model, Operation, Role};
use crate::net::{EndId, Net};
use crate::windows::Work;
use crate::world::World;

impl Model {
    /// Checks a send that has succeeded.
    pub(crate) fn check_sent(&mut self, net: &Net, index: usize) {
        let message = &mut self.messages[index];
        let is_bad = net.bad_buffers.contains(&message.address) && !message.fate.is_abandoned;
        let must_be_met = message.kind == Kind::Synchronous || message.is_offered();
        assert!(message.fate.has_left && !is_bad && !message.fate.is_lost, "{message:?}");
        assert!(message.fate.is_taken || !must_be_met, "ended early: {message:?}");
        message.fate.is_sent = true;
    }

    fn check_send(&mut self, net: &Net, index: usize, send: &Operation, completion: Completion) {
        let message = &self.messages[index];
        assert!(send.buffer.holds(self.payload(index)), "a send's buffer was written");
        assert!(message.kind != Kind::Stream || completion.envelope.len == message.fate.moved);
        match completion.result {
            Ok(()) => self.check_sent(net, index),
            Err(Error::BadBuffer) => assert!(net.bad_buffers.contains(&message.address)),
            Err(Error::Datatype) => assert!(send.buffer.has_failed()),
            Err(Error::CancelledMidway | Error::TimedOutMidway) => {}
            Err(error) => assert_eq!(Some(error), self.channels[&(message.to ^ 1)].cause),
        }
    }

    fn check_recv(&mut self, net: &Net, index: usize, recv: &Operation, completion: Completion) {
        self.check_envelope(index, completion.envelope);
        let (payload, message) = (self.payload(index), &mut self.messages[index]);
        let (len, end) = (payload.len().min(recv.buffer.len()), message.to);
        assert!(recv.buffer.is_blank_from(len), "written past the message: {message:?}");
        let is_bad = net.bad_buffers.contains(&message.address);
        match completion.result {
            Ok(()) | Err(Error::Truncated) => {
                assert_eq!(completion.result.is_ok(), len == payload.len());
                assert!(!is_bad && recv.buffer.holds(&payload[..len]), "wrong bytes: {message:?}");
            }
            Err(Error::BadBuffer) => assert!(is_bad),
            Err(Error::Datatype) => assert!(recv.buffer.has_failed()),
            Err(Error::CancelledMidway | Error::TimedOutMidway) => {}
            Err(error) => {
                let cause = self.channels[&end].cause;
                message.fate.is_lost = error == Error::Withdrawn
                    || matches!(cause, Some(Error::PeerClosed | Error::PeerDied));
                let is_owed = message.fate.is_lost && message.fate.is_sent;
                assert!(!message.is_whole() && !is_owed, "{error}, yet {message:?}");
                match error {
                    Error::Withdrawn => assert!(message.fate.is_withdrawn, "{message:?}"),
                    _ => self.check_cause(end, error),
                }
            }
        }
    }

    pub(crate) fn check_flush_error(&self, node: usize, only: Option<EndId>, error: Error) {
        let is_explained = |&end: &EndId| match error {
            Error::StaleKey => self.has_stale_key(end),
            Error::StaleHandle => self.channels[&end].cause.is_some(),
            _ => self.channels[&end].cause == Some(error),
        };
        let ends = if only.is_some() { only.as_slice() } else { &self.ledgers[node].ends };
        let is_refusal = self.may_refuse && error == Error::OutOfMemory;
        assert!(is_refusal || ends.iter().any(is_explained), "a flush says: {error}");
    }

    pub(crate) fn check_end(&mut self, net: &Net, node: usize, it: &Operation, end: Completion) {
        let (buffer, result) = (&it.buffer, end.result);
        assert!(!net.lent.contains(&buffer.address()), "the transport still has the buffer");
        // An interruption can run out of memory, and so end an endpoint before the next one's turn.
        let is_overtaken =
            self.may_refuse && result == Err(Error::OutOfMemory) && !it.cuts.is_empty();
        let is_cut = it.check_cut(end);
        match it.role {
            Role::Send(index) => self.check_send(net, index, it, end),
            Role::Recv(index) => self.check_recv(net, index, it, end),
            Role::Probed(index) => self.check_envelope(index, end.into_result().unwrap()),
            Role::Settled(expected) => {
                assert!((result == expected || is_overtaken) && buffer.holds(&[]), "{result:?}");
            }
            Role::Read(from, expected) => {
                if result != expected && !is_overtaken {
                    assert_eq!(expected.err(), self.channels[&from].cause, "{result:?}");
                    assert_eq!(result, Err(Error::StaleHandle));
                }
                assert!(buffer.len() == 0 || end.envelope.len == it.read.len(), "wrong count");
                assert!(buffer.holds(&it.read), "wrong bytes in a stream");
            }
            Role::Remote(..) => {}
            Role::Flush(only, _) => {
                result
                    .err()
                    .filter(|_| !is_cut)
                    .inspect(|&it| self.check_flush_error(node, only, it));
            }
            role @ (Role::Posted(_) | Role::Probing(_) | Role::Reading(..) | Role::Custom) => {
                panic!("{role:?} met nothing, yet {end:?}");
            }
        }
    }
}

impl World {
    /// Whether the peer at an end's other side has a right to give it no credit.
    fn is_held_back(&self, end: EndId) -> bool {
        let peer = self.net.borrow().node_of(end ^ 1);
        let (stats, theirs) = (self.nodes[peer].worker.stats(), &self.model.ledgers[peer]);
        let is_holding = theirs.stored().any(|held| self.model.messages[held].to == end ^ 1);
        let must_grant =
            stats.pending_requests != 0 && stats.unexpected_bytes < theirs.config.unexpected_limit;
        self.model.channels[&end].cause.is_none() && is_holding && !must_grant
    }

    /// Whatever has not ended must be waiting for a user.
    pub(crate) fn check_rest(&mut self, node: usize) {
        let (model, ledger) = (&self.model, &self.model.ledgers[node]);
        assert_eq!(ledger.unreported, [], "a failure was not reported");
        for message in ledger.unexpected.iter().map(|&index| &model.messages[index]) {
            let is_void = message.is_offered() && message.fate.is_withdrawn;
            let is_open = model.channels[&message.to].cause.is_none();
            assert!(!(is_void && is_open), "an offer was not retracted: {message:?}");
        }
        // An event that waits for credit holds up the one-sided operations behind it.
        let blocked = ledger.operations.values().filter_map(|operation| {
            let Role::Remote(index, place) = operation.role else { return None };
            let (end, work) = (model.windows[index].end, model.windows[index].log[place].work);
            (work == Work::PutAndEvent && self.is_held_back(end)).then_some(end)
        });
        let (blocked, mut is_held_back): (Vec<_>, _) = (blocked.collect(), false);
        let pending = self.nodes[node].worker.stats().pending_requests;
        assert!(
            pending == ledger.operations.len() || !blocked.is_empty(),
            "{:?}",
            self.states(node)
        );
        for operation in ledger.operations.values() {
            let is_lent = self.net.borrow().lent.contains(&operation.buffer.address());
            assert!(operation.cuts.is_empty() || is_lent, "not cut: {:?}", operation.role);
            assert_eq!(operation.deadline_ns, None, "slept through a deadline");
            let message = match operation.role {
                Role::Posted(_) | Role::Probing(_) | Role::Reading(..) | Role::Custom => continue,
                Role::Remote(index, _) if blocked.contains(&model.windows[index].end) => continue,
                Role::Flush(only, _) if blocked.iter().any(|&it| only.unwrap_or(it) == it) => {
                    continue;
                }
                Role::Send(message) => &model.messages[message],
                role => panic!("{role:?} has not ended: {:?}", self.states(node)),
            };
            assert_eq!(model.channels[&(message.to ^ 1)].cause, None, "stuck: {message:?}");
            if message.fate.has_left {
                assert!(message.is_offered() && !message.fate.is_taken, "stuck: {message:?}");
            } else {
                assert!(self.is_held_back(message.to ^ 1), "starved of credit: {message:?}");
                is_held_back = true;
            }
        }
        if is_held_back {
            self.count("held back by credit");
        }
    }
}
