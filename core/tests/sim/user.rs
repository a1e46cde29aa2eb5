//! What users do, each checked against the model as it returns.

use bellwire_core::Error;
use bellwire_core::proto::{Channel, Filter, MAX_HEADER_BYTES, MessageId, RequestId};

use crate::buffer::{Buffer, noise, to_vec};
use crate::model::{Kind, Message, Operation, Role, Wanted};
use crate::net::{Address, EndId};
use crate::trace::Trace;
use crate::world::{Call, World};

/// How many of the next workers each one connects to.
const NEIGHBOURS: usize = 3;

fn channel(is_collective: bool) -> Channel {
    if is_collective { Channel::COLLECTIVE } else { Channel::USER }
}

impl World {
    /// A length, often near a limit.
    pub(crate) fn some_len(&mut self) -> usize {
        let limit = self.rng.choice([64, 1088, 2000, 4000, 8192, 16 << 10, 64 << 10]).unwrap();
        match self.rng.u8(..40) {
            0..4 => 0,
            4..20 => self.rng.usize(..100),
            20..30 => limit + self.rng.usize(..3) - 1,
            30..39 => self.rng.usize(..limit),
            _ => self.rng.usize(..200_000),
        }
    }

    pub(crate) fn some_kind(&mut self) -> Kind {
        let kinds = [Kind::Tagged, Kind::Tagged, Kind::Tagged, Kind::Synchronous, Kind::Active];
        self.rng.choice(kinds).filter(|_| self.rng.u8(..6) != 0).unwrap_or(Kind::Stream)
    }

    fn some_tag(&mut self) -> u64 {
        self.rng.u64(..4) | self.rng.u64(..2) << 63
    }

    /// A connection of the node's, now and then one that has ended.
    pub(crate) fn some_end(&mut self, node: usize) -> Option<EndId> {
        let known = self.rng.choice(&self.model.ledgers[node].ends).copied();
        let is_live = known.is_some_and(|end| self.model.channels[&end].cause.is_none());
        if known.is_some() && self.rng.u8(..10) < if is_live { 7 } else { 1 } {
            return known;
        }
        let step = self.rng.usize(1..self.nodes.len().min(NEIGHBOURS + 1));
        self.connect(node, &Address::Node((node + step) % self.nodes.len()))
    }

    fn some_wish(&mut self, node: usize) -> Wanted {
        let mask = self.rng.choice([u64::MAX, u64::MAX, 0, 1, 2, 3, 1 << 63, 1 << 63 | 2]).unwrap();
        let from = (self.rng.u8(..3) == 0).then(|| self.some_end(node)).flatten();
        Wanted { tag: self.some_tag(), mask, from, is_collective: self.one_in(10) }
    }

    fn filter(&self, wanted: Wanted) -> Filter {
        let filter = Filter::masked(wanted.tag, wanted.mask).on(channel(wanted.is_collective));
        wanted.from.map_or(filter, |end| filter.sent_by(self.model.channels[&end].id.unwrap()))
    }

    fn some_buffer(&mut self, message: Option<usize>) -> Buffer {
        let len = match (message, self.rng.u8(..4)) {
            (Some(message), 1..) => self.model.messages[message].len + self.rng.usize(..2),
            (None, 1) => 66_000,
            _ => self.some_len(),
        };
        self.in_some_layout(Buffer::blank(len), true)
    }

    /// Now and then, makes a datatype of a buffer.
    pub(crate) fn in_some_layout(&mut self, buffer: Buffer, may_fail: bool) -> Buffer {
        let most = self.rng.choice([700, 5000, usize::MAX]).unwrap();
        let fails = may_fail && self.one_in(4);
        let fails_at = if fails { self.rng.usize(..=buffer.len()) } else { usize::MAX };
        if self.one_in(4) { buffer.in_pieces(most, fails_at) } else { buffer }
    }

    /// Packing takes memory, and the model could not tell which operation was refused it.
    pub(crate) fn some_source(&mut self, bytes: &[u8]) -> Buffer {
        let buffer = Buffer::copy_of(bytes);
        if self.model.may_refuse { buffer } else { self.in_some_layout(buffer, true) }
    }

    pub(crate) fn enter(&mut self, node: usize, id: RequestId, role: Role, buffer: Buffer) {
        let (is_watched, deadline_ns, cuts, read) = Default::default();
        let operation = Operation { role, buffer, is_watched, deadline_ns, cuts, read };
        let earlier = self.model.ledgers[node].operations.insert(id, operation);
        assert!(earlier.is_none(), "two operations have one handle");
    }

    pub(crate) fn send_something(&mut self, node: usize) {
        let Some(end) = self.some_end(node) else { return };
        let (kind, len) = (self.some_kind(), self.some_len());
        self.send(node, end, kind, len);
    }

    pub(crate) fn send(&mut self, node: usize, end: EndId, kind: Kind, len: usize) {
        let header_len = match kind {
            Kind::Active => self.rng.choice([0, 0, 8, 65, MAX_HEADER_BYTES]).unwrap(),
            _ => 0,
        };
        let tag = if kind == Kind::Active { self.rng.u16(..).into() } else { self.some_tag() };
        let index = self.model.messages.len();
        let (buffer, net) = (self.some_source(noise(index, len)), self.net.clone());
        buffer.on_failure(move || net.borrow_mut().trace.push(Trace::PackFailed(index)));
        let (address, is_collective) = (buffer.address(), kind == Kind::Tagged && self.one_in(8));
        let mut message = Message::new(index, kind, end ^ 1, noise(index, len));
        message.fate.has_left = kind == Kind::Stream && len == 0;
        let is_unsent = !message.fate.has_left;
        self.model.messages.push(Message { tag, is_collective, header_len, address, ..message });
        let mut header = self.model.header(index).to_vec();
        let way = self.model.channel(end);
        let (peer, was_live) = (way.id.unwrap(), way.cause.is_none());
        way.unsent.extend(is_unsent.then_some(index));
        // SAFETY: buffers last as long as the world.
        let (worker, bytes) = (&mut self.nodes[node].worker, unsafe { buffer.to_send() });
        let result = match kind {
            Kind::Tagged => worker.send_on(channel(is_collective), peer, tag, bytes),
            Kind::Stream => worker.send_stream(peer, bytes),
            Kind::Synchronous => worker.send_sync(peer, tag, bytes),
            Kind::Active => worker.send_active(peer, tag as u16, &header, bytes),
        };
        header.fill(0);
        let outcome = self.follow(node, Call::default());
        assert!(was_live || result.is_err(), "sent on an endpoint that has ended");
        match result {
            Ok(Some(id)) => return self.enter(node, id, Role::Send(index), buffer),
            Ok(None) => self.model.check_sent(&self.net.borrow(), index),
            Err(Error::Datatype) => assert!(buffer.has_failed()),
            Err(error) => {
                self.model.channel(end).unsent.retain(|&other| other != index);
                if !(outcome.was_refused && error == Error::OutOfMemory) {
                    self.model.check_cause(end, error);
                }
            }
        }
        self.retire(buffer);
    }

    /// The message that `wanted` meets, or else the connection whose end it must report.
    fn expect(&self, node: usize, wanted: Wanted) -> Result<Option<usize>, EndId> {
        let ended = wanted.from.filter(|end| self.model.channels[end].cause.is_some());
        match (self.model.oldest(node, wanted), ended) {
            (None, Some(end)) => Err(end),
            (message, _) => Ok(message),
        }
    }

    pub(crate) fn recv(&mut self, node: usize) {
        let wanted = self.some_wish(node);
        self.recv_wanted(node, wanted);
    }

    pub(crate) fn recv_wanted(&mut self, node: usize, wanted: Wanted) {
        let (expected, filter) = (self.expect(node, wanted), self.filter(wanted));
        let buffer = self.some_buffer(expected.ok().flatten());
        // SAFETY: buffers last as long as the world.
        let result = self.nodes[node].worker.recv(filter, unsafe { buffer.to_recv() });
        if let (Ok(_), Ok(Some(message))) = (result, expected) {
            self.model.ledgers[node].forget(message);
            self.model.messages[message].fate.is_taken = true;
        }
        let was_refused = self.follow(node, Call::default()).was_refused;
        match (result, expected) {
            (Ok(id), Ok(Some(message))) => self.enter(node, id, Role::Recv(message), buffer),
            (Ok(id), Ok(None)) if was_refused && self.nodes[node].worker.has_ended(id) => {
                self.enter(node, id, Role::Settled(Err(Error::OutOfMemory)), buffer);
            }
            (Ok(id), Ok(None)) => {
                self.model.ledgers[node].posted.push(id);
                self.enter(node, id, Role::Posted(wanted), buffer);
            }
            (Err(error), Err(end)) => self.model.check_cause(end, error),
            (Err(Error::OutOfMemory), _) if was_refused => {}
            mismatch => panic!("{mismatch:?}"),
        }
    }

    pub(crate) fn start_probe(&mut self, node: usize) {
        let wanted = self.some_wish(node);
        let (expected, filter) = (self.expect(node, wanted), self.filter(wanted));
        let result = self.nodes[node].worker.start_probe(filter);
        let was_refused = self.follow(node, Call::default()).was_refused;
        self.model.ledgers[node].has_missed |= expected == Ok(None);
        match (result, expected) {
            (Ok(id), Ok(Some(it))) => self.enter(node, id, Role::Probed(it), Buffer::blank(0)),
            (Ok(id), Ok(None)) => {
                self.model.ledgers[node].posted.push(id);
                self.enter(node, id, Role::Probing(wanted), Buffer::blank(0));
            }
            (Err(error), Err(end)) => self.model.check_cause(end, error),
            (Err(Error::OutOfMemory), _) if was_refused => {}
            mismatch => panic!("{mismatch:?}"),
        }
    }

    pub(crate) fn start_custom(&mut self, node: usize) {
        let result = self.nodes[node].worker.start_custom();
        assert_eq!(result.is_err(), self.follow(node, Call::default()).was_refused);
        let Ok(id) = result else { return };
        self.model.ledgers[node].customs.push(id);
        self.enter(node, id, Role::Custom, Buffer::blank(0));
    }

    pub(crate) fn end_custom(&mut self, node: usize) {
        let (ledger, worker) = (&mut self.model.ledgers[node], &mut self.nodes[node].worker);
        let Some(id) = ledger.customs.pop() else { return };
        let result = if self.rng.bool() { Ok(()) } else { Err(Error::TooLong) };
        let ends = [result; 2].map(|result| worker.end_custom(id, result));
        assert_eq!(ends, [Ok(()), Err(Error::StaleHandle)]);
        if let Some(Operation { role: role @ Role::Custom, .. }) = ledger.operations.get_mut(&id) {
            *role = Role::Settled(result);
        }
    }

    pub(crate) fn probe(&mut self, node: usize, is_claim: bool) {
        let wanted = self.some_wish(node);
        let (expected, filter) = (self.expect(node, wanted), self.filter(wanted));
        let worker = &mut self.nodes[node].worker;
        let result = match is_claim {
            true => worker.claim(filter).map(|found| found.map(|(id, it)| (Some(id), it))),
            false => worker.probe(filter).map(|found| found.map(|it| (None, it))),
        };
        self.follow(node, Call::default());
        let ledger = &mut self.model.ledgers[node];
        match (result, expected) {
            (Ok(Some((id, envelope))), Ok(Some(message))) => {
                if let Some(id) = id {
                    ledger.forget(message);
                    ledger.claimed.push((id, message));
                }
                self.model.check_envelope(message, envelope);
            }
            (Ok(None), Ok(None)) => ledger.has_missed = true,
            (Err(error), Err(end)) => self.model.check_cause(end, error),
            mismatch => panic!("{mismatch:?}"),
        }
    }

    /// Receives or discards a claimed message.
    pub(crate) fn use_claim(&mut self, node: usize) {
        let claimed = &mut self.model.ledgers[node].claimed;
        let Some(place) = self.rng.choice(0..claimed.len()) else { return };
        let (id, message) = claimed.swap_remove(place);
        if self.rng.u8(..3) == 0 {
            self.nodes[node].worker.discard(id).unwrap();
            self.count("discarded");
        } else {
            let buffer = self.some_buffer(Some(message));
            // SAFETY: buffers last as long as the world.
            match self.nodes[node].worker.recv_claimed(id, unsafe { buffer.to_recv() }) {
                Ok(request) => self.enter(node, request, Role::Recv(message), buffer),
                Err(error) => return self.keep_claim(node, id, message, error),
            }
        }
        self.model.messages[message].fate.is_taken = true;
        self.follow(node, Call::default());
        assert_eq!(self.nodes[node].worker.discard(id), Err(Error::StaleHandle));
    }

    fn keep_claim(&mut self, node: usize, id: MessageId, message: usize, error: Error) {
        assert!(self.follow(node, Call::default()).was_refused && error == Error::OutOfMemory);
        self.model.ledgers[node].claimed.push((id, message));
    }

    /// Looks at the next active message, and keeps, claims or drops it.
    pub(crate) fn take_active(&mut self, node: usize) {
        let (ledger, state) = (&mut self.model.ledgers[node], &mut self.nodes[node]);
        let (expected, active) = (ledger.actives.pop_front(), state.worker.active());
        assert_eq!(expected.is_some(), active.is_some());
        let (Some(message), Some(mut active)) = (expected, active) else {
            ledger.has_missed = true;
            return;
        };
        let is_in_place = ledger.in_place.take_if(|other| *other == message).is_some();
        let is_offered = self.model.messages[message].is_offered();
        self.model.check_envelope(message, active.envelope());
        assert_eq!(u64::from(active.id()), self.model.messages[message].tag);
        assert!(to_vec(active.header()) == self.model.header(message), "wrong header");
        let payload = (!is_offered).then(|| self.model.payload(message));
        assert!(active.payload().map(to_vec).as_deref() == payload, "wrong payload");
        let (mut claimed, mut error) = (None, None);
        if self.rng.bool() {
            match active.keep() {
                Ok(kept) => state.kept.push((message, kept)),
                Err(refusal) if is_offered => assert_eq!(refusal, Error::PayloadAtSender),
                Err(refusal) => error = Some(refusal),
            }
        }
        match self.rng.bool().then(move || active.claim()) {
            Some(Ok(id)) => claimed = Some((id, message)),
            Some(Err(refusal)) => error = Some(refusal),
            None => self.model.messages[message].fate.is_taken = true,
        }
        self.model.ledgers[node].claimed.extend(claimed);
        let was_refused = self.follow(node, Call::default()).was_refused;
        assert!(error.is_none_or(|error| was_refused && error == Error::OutOfMemory));
        self.count(if is_in_place { "active in place" } else { "active queued" });
    }

    pub(crate) fn drop_kept(&mut self, node: usize) {
        for (message, kept) in std::mem::take(&mut self.nodes[node].kept) {
            self.model.check_envelope(message, kept.envelope());
            assert!(kept.header() == self.model.header(message), "a kept header changed");
            assert!(kept.payload() == self.model.payload(message), "a kept payload changed");
            self.count("active kept");
        }
    }

    pub(crate) fn some_request(&mut self, node: usize) -> Option<RequestId> {
        self.rng.choice(self.model.ledgers[node].operations.keys()).copied()
    }

    pub(crate) fn watch(&mut self, node: usize, id: RequestId) {
        self.nodes[node].worker.watch(id).unwrap();
        self.model.ledgers[node].operations.get_mut(&id).unwrap().is_watched = true;
    }

    /// Takes one completion by its handle, watched or not.
    pub(crate) fn take(&mut self, node: usize, id: RequestId) {
        if let Some(completion) = self.nodes[node].worker.take(id) {
            self.finish(node, id, completion);
        }
    }

    pub(crate) fn close(&mut self, node: usize, end: EndId) {
        self.nodes[node].worker.close(self.model.channels[&end].id.unwrap());
        self.follow(node, Call { is_close: true, storing: None });
        assert!(self.model.channels[&end].cause.is_some());
    }

    /// Closes every endpoint. If the worker says that its buffers are free, it is dropped at once.
    pub(crate) fn shut_down(&mut self, node: usize) {
        let is_free = self.nodes[node].worker.shut_down();
        self.follow(node, Call { is_close: true, storing: None });
        if is_free {
            let mut operations = self.model.ledgers[node].operations.values();
            let is_lent = |it: &Operation| self.net.borrow().lent.contains(&it.buffer.address());
            assert!(!operations.any(is_lent), "shut down with a buffer still lent");
            self.kill(node);
        }
    }
}
