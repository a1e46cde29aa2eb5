//! The one path by which an endpoint ends, whether it is closed, broken or dead.

use super::endpoint::{self, Assembly};
use super::outgoing::Queue;
use super::request::{Flags, State};
use super::{Channel, EndpointId, Platform, Progress, Worker};
use crate::Error;
use crate::list::List;
use crate::trace::Event;
use crate::transport::{Link, Transport};

impl<P: Platform> Worker<P> {
    /// Ends an endpoint now, for both sides. Its operations end with [`Error::Closed`]: at once,
    /// except that a receive which is being fetched ends in a later poll. What has been sent still
    /// reaches the peer, and whole messages that have been polled from it can still be received.
    /// If the peer is this worker, poll until idle first, or what it has sent itself is dropped.
    pub fn close(&mut self, peer: EndpointId) {
        if self.endpoints.check(peer).is_ok() {
            self.end_endpoint(peer.index(), Error::Closed);
        }
    }

    /// Closes every endpoint, and returns whether no peer or device can still touch a buffer. If one
    /// can, poll and ask again before dropping the worker, or never reuse the buffers.
    pub fn shut_down(&mut self) -> bool {
        (0..self.endpoints.table.len() as u32)
            .for_each(|link| _ = self.end_endpoint(link, Error::Closed));
        self.endpoints.table.iter().all(|endpoint| endpoint.requests == 0)
    }

    /// How many operations are under way with a peer. Receives count once they have met a message.
    ///
    /// # Errors
    ///
    /// Why the endpoint has ended, if it has.
    pub fn pending(&self, peer: EndpointId) -> Result<u32, Error> {
        self.endpoints.check(peer).map(|endpoint| endpoint.requests)
    }

    /// Ends an endpoint for a reason that a poll will report.
    #[cold]
    pub(super) fn fail(&mut self, link: Link, cause: Error) {
        if self.end_endpoint(link, cause) {
            self.failed.push(&mut self.endpoints.table, link, |endpoint| &mut endpoint.node);
            self.has_chores = true;
        }
    }

    pub(super) fn next_failure(&mut self) -> Option<(EndpointId, Error)> {
        let link = self.failed.pop(&mut self.endpoints.table, |endpoint| &mut endpoint.node)?;
        self.endpoints.at(link).map(|endpoint| (endpoint.id, endpoint.cause))
    }

    /// Returns whether it was alive.
    fn end_endpoint(&mut self, link: Link, cause: Error) -> bool {
        let Some(endpoint) = self.endpoints.at(link).filter(|endpoint| endpoint.is_alive()) else {
            return false;
        };
        (endpoint.state, endpoint.cause) = (endpoint::State::Ending, cause);
        (endpoint.is_clear, endpoint.held) = (false, List::EMPTY);
        endpoint.holds_exposed = !self.transport.close(link);
        let (peer, assembly) = (endpoint.id, core::mem::take(&mut endpoint.assembly));
        self.observer.note(&self.clock, Event::Closed { link, cause: Some(cause) });
        self.credits.timers.cancel(link);
        self.end_traffic(link, cause);
        for queue in Queue::ALL {
            self.arbiter.purge(queue.of(link)).for_each(drop);
        }
        self.abort_bound(link);
        for channel in Channel::ALL {
            while let Some(index) =
                self.mailboxes.of(channel).posted.find_for(&mut self.requests.table, peer)
            {
                self.abort(index, cause);
            }
        }
        // What needs the peer in order to be whole never will be.
        if let Assembly::Message(index) = assembly {
            self.drop_shelved(index, peer);
        }
        let mut place = self.messages.offered.first(link);
        while let Some(index) = self.messages.offered.next(&mut place) {
            self.drop_shelved(index, peer);
        }
        true
    }

    fn drop_shelved(&mut self, index: u32, peer: EndpointId) {
        if self.messages.table.at(index).is_some_and(|message| message.is_shelved_from(peer)) {
            self.unshelve(index);
            self.free_message(index);
        }
    }

    /// Ends every request that is bound to an ended endpoint, if the transport has done with its buffer.
    fn abort_bound(&mut self, link: Link) {
        let Some(endpoint) = self.endpoints.at(link) else { return };
        let (peer, cause, holds_exposed) = (endpoint.id, endpoint.cause, endpoint.holds_exposed);
        let mut place = self.requests.bound.first(link);
        while let Some(index) = self.requests.bound.next(&mut place) {
            let Some(request) = self.requests.at(index).filter(|request| request.peer == peer)
            else {
                continue;
            };
            match request.state {
                State::Getting | State::Accessing => {}
                _ if holds_exposed && request.flags.contains(Flags::EXPOSED) => {}
                _ => self.abort(index, cause),
            }
        }
    }

    /// Ends a request whose endpoint has ended. A receive that lacks only its `Done` has its result.
    pub(super) fn abort(&mut self, index: u32, cause: Error) {
        let Some(request) = self.requests.at(index) else { return };
        match request.state {
            State::Acking | State::Acked => return self.finish(index),
            State::Posted => {
                self.mailboxes.of(request.channel).posted.remove(&mut self.requests.table, index);
            }
            _ => self.withdraw(index),
        }
        self.end(index, Err(cause));
    }

    /// Ends every endpoint and every request, since the transport will report nothing more.
    #[cold]
    pub(super) fn on_lost(&mut self, cause: Error) -> Progress {
        if self.lost.replace(cause).is_some() && self.requests.pending == 0 {
            return Progress::Idle;
        }
        for link in 0..self.endpoints.table.len() as u32 {
            self.fail(link, cause);
        }
        for index in 0..self.requests.table.len() as u32 {
            if self.requests.at(index).is_some_and(|request| request.state != State::Idle) {
                self.abort(index, cause);
            }
        }
        Progress::Busy
    }

    pub(super) fn on_released(&mut self, link: Link) {
        let Some(endpoint) = self.endpoints.at(link) else { return };
        endpoint.state = endpoint::State::Vacant;
        if core::mem::take(&mut endpoint.holds_exposed) {
            self.abort_bound(link);
        }
    }
}
