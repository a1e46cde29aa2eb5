//! A node's transport, which checks the worker's side of the contract.

use std::ptr::NonNull;

use bellwire_core::transport::{
    Access, AccessError, Event, Full, Gather, GetError, Glance, Header, Key, Limits, Link,
    Transport,
};
use bellwire_core::{Error, Refusal, View};

use super::{EndId, Get, Job, Phase, Shared, Step};
use crate::buffer::to_vec;
use crate::trace::{Seen, Trace};

pub(crate) enum Address {
    Node(usize),
    /// A connection that the node has already, to learn its handle.
    End(EndId),
}

/// One node's transport.
pub(crate) struct Port {
    net: Shared,
    node: usize,
    frame: Vec<u8>,
}

impl Port {
    pub(crate) fn new(net: Shared, node: usize) -> Self {
        Self { net, node, frame: Vec::new() }
    }

    fn end(&self, link: Link) -> EndId {
        self.net.borrow().find(self.node, link).expect("the worker used a link that it has not got")
    }

    fn arrive(&mut self, id: EndId) -> (Link, Header, View<'_>) {
        let net = &mut *self.net.borrow_mut();
        let header;
        (_, header, self.frame) = net.ends[id].inbox.pop_front().unwrap();
        net.trace.push(Trace::Arrived(id, Seen::of(header, &self.frame)));
        (net.number(id), header, View::new(&self.frame))
    }

    fn next_step(&mut self) -> Option<(EndId, Step)> {
        self.frame.fill(0xDD);
        let net = &mut *self.net.borrow_mut();
        net.trace.push(Trace::Polled);
        net.choose(self.node)
    }
}

// SAFETY: a frame lies on the heap until the next poll, tick or arm. A get or an access is forgotten as
// it is reported, and an exposed buffer when it is withdrawn or its node is killed.
unsafe impl Transport for Port {
    type Address = Address;
    type ConnectError = Error;

    fn connect(&mut self, address: &Address) -> Result<Link, Error> {
        let net = &mut *self.net.borrow_mut();
        let id = match *address {
            Address::End(id) => id,
            Address::Node(peer) => {
                let live = net.ends_of[self.node].iter().copied().find(|&id| {
                    net.ends[id ^ 1].node == peer && net.ends[id].phase != Phase::Ending
                });
                live.unwrap_or_else(|| {
                    let (ours, theirs) = (net.add_end(self.node), net.add_end(peer));
                    if net.one_in(20) && !net.has_collectives {
                        net.ends_of[peer].pop();
                        net.ends[theirs].phase = Phase::Released;
                        net.hang_up(theirs, Error::Refused(Refusal::TooManyPeers));
                    }
                    ours
                })
            }
        };
        net.trace.push(Trace::Connected(id));
        Ok(net.number(id))
    }

    fn send(&mut self, link: Link, header: Header, payload: Gather<'_>) -> Result<(), Full> {
        let (id, bytes) = (self.end(link), payload[0].len() + payload[1].len());
        let net = &mut *self.net.borrow_mut();
        assert_ne!(header[0] as u8, 0, "that kind of frame is the transport's");
        assert!(bytes <= net.ends[id].payload_bytes as usize, "a frame is over the link's limit");
        if net.ends[id].phase != Phase::Open {
            return Err(Full);
        }
        if !net.has_room(id) || net.one_in(50) {
            net.ends[id].was_full = true;
            return Err(Full);
        }
        let (payload, due_ns) = (payload.map(to_vec).concat(), net.later());
        net.trace.push(Trace::Sent(id, Seen::of(header, &payload)));
        net.ends[id].outbox.push((header, payload));
        if net.ends[id].holds_frames && !net.one_in(4) {
            net.ends[id].push_ns.get_or_insert(due_ns);
        } else {
            net.push(id);
        }
        Ok(())
    }

    fn is_holding(&mut self, link: Link) -> bool {
        !self.net.borrow().ends[self.end(link)].outbox.is_empty()
    }

    fn glance(&mut self) -> Glance<'_> {
        match self.next_step() {
            _ if self.net.borrow().losing.is_some() => Glance::Unsure,
            None => Glance::Nothing,
            Some((id, Step::Frame)) => {
                let (link, header, payload) = self.arrive(id);
                Glance::Frame(link, header, payload)
            }
            Some(_) => Glance::Unsure,
        }
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        if self.net.borrow().losing.is_some() {
            self.net.borrow_mut().kill(self.node);
            return Some(Event::Lost(Error::Forked));
        }
        let (id, step) = self.next_step()?;
        if step == Step::Frame {
            let (link, header, payload) = self.arrive(id);
            return Some(Event::Frame(link, header, payload));
        }
        let net = &mut *self.net.borrow_mut();
        let link = net.number(id);
        let end = &mut net.ends[id];
        Some(match step {
            Step::Open => {
                end.phase = Phase::Open;
                net.trace.push(Trace::Opened(id));
                let mut limits = Limits::new(end.payload_bytes);
                limits.holds_frames = end.holds_frames;
                Event::Opened(link, limits)
            }
            Step::Frame => unreachable!(),
            Step::Push => {
                end.push_ns = None;
                net.push(id);
                Event::Room(link)
            }
            Step::Room => {
                end.was_full = false;
                Event::Room(link)
            }
            Step::Get(index) => net.step_get(id, index),
            Step::Job(index) => net.step_job(id, index),
            Step::Fail(cause) => {
                net.begin_to_end(id);
                net.trace.push(Trace::Failed(id, cause));
                Event::Failed(link, cause)
            }
            Step::Release => {
                assert!(end.holds_exposed || end.exposed.is_empty(), "a key was not withdrawn");
                end.phase = Phase::Released;
                for (_, view) in end.exposed.drain() {
                    net.lent.remove(&view.as_ptr().addr());
                }
                net.ends_of[self.node].retain(|&other| other != id);
                Event::Released(link)
            }
        })
    }

    fn close(&mut self, link: Link) -> bool {
        if self.net.borrow().losing.is_some() {
            return true;
        }
        let id = self.end(link);
        let net = &mut *self.net.borrow_mut();
        net.begin_to_end(id);
        net.trace.push(Trace::Closed(id));
        !net.ends[id].holds_exposed
    }

    fn arm(&mut self) -> bool {
        self.frame.fill(0xDD);
        let net = self.net.borrow();
        net.signal_ns(self.node).is_none_or(|due_ns| due_ns > net.now_ns)
    }

    fn tick(&mut self, now_ns: u64) {
        self.frame.fill(0xDD);
        self.net.borrow_mut().trace.push(Trace::Ticked(now_ns));
    }

    unsafe fn expose(&mut self, link: Link, buffer: View<'_>) -> Option<Key> {
        let id = self.end(link);
        let net = &mut *self.net.borrow_mut();
        if net.one_in(4) {
            return None;
        }
        let key = net.new_key();
        let is_new = net.lent.insert(buffer.as_ptr().addr());
        assert!(is_new || net.has_collectives, "a buffer is exposed twice");
        // SAFETY: the worker keeps it readable until the key is withdrawn.
        let buffer = unsafe { View::from_raw(buffer.as_ptr(), buffer.len()) };
        net.ends[id].exposed.insert(key, buffer);
        Some(key)
    }

    fn withdraw(&mut self, link: Link, key: Key) {
        let net = &mut *self.net.borrow_mut();
        // Keys that were held until the release went with it.
        let Some(id) = net.find(self.node, link) else { return };
        let end = &mut net.ends[id];
        assert!(end.phase != Phase::Ending || !end.holds_exposed, "withdrawn before the release");
        let view = end.exposed.remove(&key).expect("withdrew a key that is not out");
        net.lent.remove(&view.as_ptr().addr());
    }

    fn revoke(&mut self, link: Link, key: Key) -> bool {
        let id = self.end(link);
        let net = &mut *self.net.borrow_mut();
        if net.ends[id].can_revoke {
            let view = net.ends[id].exposed.remove(&key).expect("revoked a key that is not out");
            net.lent.remove(&view.as_ptr().addr());
        }
        net.ends[id].can_revoke
    }

    fn stop_get(&mut self, link: Link, token: u32) {
        let id = self.end(link);
        let net = &mut *self.net.borrow_mut();
        let get = net.ends[id].gets.iter_mut().find(|get| get.token == token);
        let get = get.expect("stopped a get that is not under way");
        if net.rng.bool() {
            get.key = Key::default();
        }
    }

    unsafe fn access(
        &mut self,
        link: Link,
        key: Key,
        address: u64,
        access: Access,
        token: u32,
    ) -> Result<(), AccessError> {
        let id = self.end(link);
        let net = &mut *self.net.borrow_mut();
        let job = Job { due_ns: net.later(), key, address, access, token, result: None };
        assert_eq!(net.ends[id].phase, Phase::Open);
        if net.one_in(10) {
            net.ends[id].was_full = true;
            return Err(AccessError::Full);
        }
        if let Some(buffer) = job.buffer() {
            if net.one_in(5) {
                return Err(AccessError::Unavailable);
            }
            assert!(net.lent.insert(buffer.addr().get()), "a buffer is in two accesses at once");
        }
        net.ends[id].jobs.push(job);
        Ok(())
    }

    unsafe fn get(
        &mut self,
        link: Link,
        key: Key,
        buffer: NonNull<[u8]>,
        token: u32,
    ) -> Result<(), GetError> {
        let id = self.end(link);
        let net = &mut *self.net.borrow_mut();
        if net.one_in(5) {
            return Err(GetError::Unavailable);
        }
        assert!(net.lent.insert(buffer.addr().get()), "a buffer is filled twice at once");
        let get = Get { due_ns: net.later(), key, buffer, token, has_begun: net.rng.bool() };
        net.ends[id].gets.push(get);
        Ok(())
    }
}
