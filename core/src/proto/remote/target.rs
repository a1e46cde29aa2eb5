//! Serving peers' operations on our regions. Each is checked against the directory, whatever the
//! peer's key said.

use crate::arbiter::Verdict;
use crate::proto::outgoing::{Queue, send_frame, send_words};
use crate::proto::request::{Flags, Request, State};
use crate::proto::wire::{Frame, MAX_QUESTIONS, Operands, words};
use crate::proto::{Channel, EndpointId, Envelope, Platform, RequestId, Worker};
use crate::region::{Directory, Rights, Ticket};
use crate::transport::Link;
use crate::{Error, View, Violation};

fn pin<T>(
    directory: Option<&Directory>,
    (ticket, offset): (Ticket, usize),
    right: Rights,
    len: usize,
    access: impl FnOnce(*mut u8) -> T,
) -> Result<T, Error> {
    directory.ok_or(Error::StaleKey)?.pin(ticket, right, offset, len, access)
}

impl<P: Platform> Worker<P> {
    /// Lets peers reach the regions of `directory` through this worker, whenever it polls. Until
    /// then every key is stale here.
    pub fn serve(&mut self, directory: &'static Directory) {
        self.remotes.directory = Some(directory);
    }

    /// Keeps the first refusal of something that has no reply, for the peer's next `Flush`.
    fn note_refusal(&mut self, peer: EndpointId, result: Result<(), Error>) {
        if let (Err(cause), Some(endpoint)) = (result, self.endpoints.find(peer)) {
            endpoint.traffic.refusal.get_or_insert(cause);
        }
    }

    pub(in crate::proto) fn on_put(
        &mut self,
        peer: EndpointId,
        at: (Ticket, usize),
        bytes: View<'_>,
    ) {
        // SAFETY: the pin keeps the range writable, and a frame lies in no region.
        let write = |address| unsafe { bytes.publish_to(address) };
        self.note_refusal(peer, pin(self.remotes.directory, at, Rights::WRITE, bytes.len(), write));
    }

    pub(in crate::proto) fn on_atomic(
        &mut self,
        peer: EndpointId,
        at: (Ticket, usize),
        payload: View<'_>,
    ) -> Result<(), Error> {
        let Operands(atomic, asker) = Operands::parse(payload)?;
        // SAFETY: the pin keeps the word writable.
        let apply = |address| unsafe { atomic.apply(address) };
        let found =
            pin(self.remotes.directory, at, Rights::ATOMIC, atomic.bytes(), apply).flatten();
        if asker == RequestId::NONE {
            self.note_refusal(peer, found.map(drop));
            return Ok(());
        }
        self.reply(peer, asker, State::Answering, |reply| {
            (reply.tag, reply.result) = (found.unwrap_or(0), found.map(drop));
        })
    }

    pub(in crate::proto) fn on_event(
        &mut self,
        peer: EndpointId,
        ticket: Ticket,
        payload: View<'_>,
    ) -> Result<(), Error> {
        let [tag] = words(payload)?;
        // A key never comes back to life, so if it is good now the put before this was accepted.
        let accepted = pin(self.remotes.directory, (ticket, 0), Rights::WRITE, 0, drop);
        self.note_refusal(peer, accepted);
        match accepted {
            Ok(()) => self.on_tag(Channel::USER, Envelope { peer, tag, len: 0 }, View::EMPTY),
            Err(_) => Ok(()),
        }
    }

    pub(in crate::proto) fn on_get(
        &mut self,
        peer: EndpointId,
        (ticket, offset): (Ticket, usize),
        payload: View<'_>,
    ) -> Result<(), Error> {
        let [len, asker] = words(payload)?;
        self.reply(peer, RequestId::from_bits(asker), State::Serving, |reply| {
            (reply.len, reply.key) =
                (len.try_into().unwrap_or(usize::MAX), [ticket.0, offset as u64]);
        })
    }

    pub(in crate::proto) fn on_flush(&mut self, peer: EndpointId) -> Result<(), Error> {
        let refusal = self.endpoints.find(peer).and_then(|it| it.traffic.refusal.take());
        self.reply(peer, RequestId::NONE, State::Answering, |reply| {
            reply.result = refusal.map_or(Ok(()), Err);
        })
    }

    fn reply(
        &mut self,
        peer: EndpointId,
        asker: RequestId,
        state: State,
        fill: impl FnOnce(&mut Request),
    ) -> Result<(), Error> {
        let endpoint = self.endpoints.find(peer).filter(|it| it.traffic.answers < MAX_QUESTIONS);
        let traffic = &mut endpoint.ok_or(Violation::NoCredit)?.traffic;
        let envelope = Envelope { peer, tag: 0, len: 0 };
        let (index, reply) =
            self.requests.open_for(&mut self.arbiter, envelope, Flags::DETACHED)?;
        (reply.partner, traffic.answers) = (asker, traffic.answers.wrapping_add(1));
        fill(reply);
        self.bind(peer.index(), index, state);
        let queue = if state == State::Serving { Queue::Bulk } else { Queue::Replies };
        self.run_in_order(queue, peer.index(), index);
        Ok(())
    }

    pub(in crate::proto) fn send_answer(&mut self, link: Link, index: u32) -> Option<Verdict> {
        let (endpoint, reply) = (self.endpoints.open(link)?, self.requests.at(index)?);
        let (transport, asker) = (&mut self.transport, reply.partner);
        if reply.state == State::Answering {
            send_words(
                transport,
                link,
                Frame::Answer { result: reply.result, asker },
                [reply.tag],
            )?;
        } else {
            let ([ticket, start], moved) = (reply.key, reply.cursor.moved());
            let len = reply.len.wrapping_sub(moved).min(endpoint.payload_bytes as usize);
            let send = |address: *mut u8| {
                // SAFETY: the pin keeps the whole range readable, and the piece is inside it.
                let piece = unsafe { View::from_raw(address.wrapping_add(moved), len) };
                let frame = Frame::Data { offset: moved, recv: asker };
                send_frame(transport, link, frame, [piece, View::EMPTY])
            };
            let at = (Ticket(ticket), start as usize);
            match pin(self.remotes.directory, at, Rights::READ, reply.len, send) {
                Ok(sent) => {
                    sent?;
                    reply.cursor.advance(len);
                    if reply.cursor.moved() != reply.len {
                        return Some(Verdict::More);
                    }
                }
                Err(cause) => send_words(transport, link, Frame::Stop { cause, recv: asker }, [])?,
            }
        }
        endpoint.traffic.answers = endpoint.traffic.answers.wrapping_sub(1);
        self.done(index, Ok(()))
    }
}
