//! A worker's endpoints, by connection and number.

use std::collections::{BTreeMap, VecDeque};
use std::ptr::{self, NonNull};

use bellwire::Endpoint as Peer;

use super::{Details, Endpoint, PAIRED};
use crate::state::{self, State};
use crate::text::Name;
use crate::worker::{Turn, Worker, serial_name};

#[derive(Default)]
struct Connection {
    endpoints: Vec<&'static Endpoint>,
    /// How many the client has made: ordinary ones, and those that are [`PAIRED`].
    made: [u32; 2],
}

#[derive(Default)]
pub(crate) struct Endpoints {
    connections: BTreeMap<Peer, Connection>,
    /// Those whose streams have had bytes since they were last reported.
    readable: VecDeque<&'static Endpoint>,
    /// Those that have been closed.
    spare: Vec<&'static Endpoint>,
    /// The memory of them all.
    all: Vec<NonNull<Endpoint>>,
}

impl Endpoints {
    /// The endpoint of this number. A partner's message may ask for it before the client does.
    fn find_or_make(
        &mut self,
        worker: &'static Worker,
        peer: Peer,
        number: u32,
    ) -> &'static Endpoint {
        let endpoints = &mut self.connections.entry(peer).or_default().endpoints;
        if let Some(found) = endpoints.iter().find(|endpoint| endpoint.number() == number) {
            return found;
        }
        let endpoint = self.spare.pop().unwrap_or_else(|| {
            let (peer, number, details) = (peer.into(), number.into(), Default::default());
            let memory =
                NonNull::from(Box::leak(Box::new(Endpoint { worker, peer, number, details })));
            self.all.push(memory);
            // SAFETY: it lasts as long as this table, and so as its worker.
            unsafe { memory.as_ref() }
        });
        endpoint.peer.set(peer);
        endpoint.number.set(number);
        endpoint
            .details
            .replace(Details { name: Name::new(None, serial_name), ..Details::default() });
        endpoints.push(endpoint);
        endpoint
    }

    pub(super) fn on(&self, peer: Peer) -> &[&'static Endpoint] {
        self.connections.get(&peer).map_or(&[], |connection| &connection.endpoints)
    }

    /// Takes an endpoint out, and forgets a connection that `has_ended` with its last.
    pub(super) fn remove(&mut self, endpoint: &'static Endpoint, has_ended: bool) {
        let peer = endpoint.peer.replace(Peer::NONE);
        if let Some(connection) = self.connections.get_mut(&peer) {
            connection.endpoints.retain(|&other| !ptr::eq(other, endpoint));
        }
        if has_ended {
            self.forget_if_unused(peer);
        }
        if endpoint.details.take().is_readable {
            self.readable.retain(|&other| !ptr::eq(other, endpoint));
        }
        self.spare.push(endpoint);
    }

    pub(super) fn forget_if_unused(&mut self, peer: Peer) {
        if self.on(peer).is_empty() {
            self.connections.remove(&peer);
        }
    }
}

impl Drop for Endpoints {
    fn drop(&mut self) {
        // SAFETY: each is a box that was leaked once, and nothing uses an endpoint after its worker.
        self.all.drain(..).for_each(|memory| drop(unsafe { Box::from_raw(memory.as_ptr()) }));
    }
}

impl State {
    /// Queues the endpoints of a connection that have bytes on their streams.
    fn note_readable(&mut self, peer: Peer) {
        let Endpoints { connections, readable, .. } = &mut self.endpoints;
        for &endpoint in connections.get(&peer).into_iter().flat_map(|it| &it.endpoints) {
            if state::engine(&mut self.host).stream_piece_on(peer, endpoint.number()) != 0
                && !std::mem::replace(&mut endpoint.details.borrow_mut().is_readable, true)
            {
                readable.push_back(endpoint);
            }
        }
    }

    /// An endpoint whose stream has bytes, some of which came since it was last reported.
    pub(crate) fn next_readable(&mut self) -> Option<&'static Endpoint> {
        while let Some(peer) = self.engine().next_readable() {
            self.note_readable(peer);
        }
        while let Some(endpoint) = self.endpoints.readable.pop_front() {
            endpoint.details.borrow_mut().is_readable = false;
            if self.engine().stream_piece_on(endpoint.peer(), endpoint.number()) != 0 {
                return Some(endpoint);
            }
        }
        None
    }
}

impl Turn {
    /// The client's next endpoint on a connection.
    pub(super) fn new_endpoint(&self, peer: Peer, is_paired: bool) -> &'static Endpoint {
        self.with(|state| {
            let connection = state.endpoints.connections.entry(peer).or_default();
            let made = &mut connection.made[usize::from(is_paired)];
            let number =
                std::mem::replace(made, (*made + 1) & !PAIRED) | if is_paired { PAIRED } else { 0 };
            let endpoint = state.endpoints.find_or_make(self.worker(), peer, number);
            state.note_readable(peer);
            endpoint
        })
    }

    /// The partner of the endpoint that an active message was sent on.
    #[inline(never)]
    pub(crate) fn reply_endpoint(&self, peer: Peer, number: u32) -> &'static Endpoint {
        self.with(|state| state.endpoints.find_or_make(self.worker(), peer, number))
    }
}
