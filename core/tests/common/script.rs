//! A transport that reports what a test tells it to, so that the test can play a worker's peers.

#![allow(dead_code, reason = "each test binary uses a different part")]

use std::cell::{RefCell, RefMut};
use std::collections::BTreeSet;
use std::ptr::NonNull;
use std::rc::Rc;

use bellwire_core::proto::{Config, EndpointId, Platform, Progress, Worker};
use bellwire_core::transport::{
    Event, Full, Gather, GetError, Header, Key, Limits, Link, Transport,
};
use bellwire_core::{Error, View};
use bellwire_hal::Clock;

use crate::buffer::to_vec;
use crate::common::Heap;

/// The kinds of frame, as in `docs/wire.md`.
pub(crate) const TAG: u8 = 1;
pub(crate) const MORE: u8 = 2;
pub(crate) const TAG_OFFER: u8 = 3;
pub(crate) const ACTIVE: u8 = 4;
pub(crate) const ACTIVE_OFFER: u8 = 5;
pub(crate) const READY: u8 = 6;
pub(crate) const DATA: u8 = 7;
pub(crate) const DONE: u8 = 8;
pub(crate) const CREDIT: u8 = 9;

pub(crate) const PAYLOAD_BYTES: usize = 2048;

pub(crate) fn header(kind: u8, number: u64, word: u64) -> Header {
    [number << 8 | u64::from(kind), word]
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) now_ns: u64,
    /// Links that take no frames.
    pub(crate) full: BTreeSet<Link>,
    /// Links that the worker has closed, until the test takes them.
    pub(crate) closed: BTreeSet<Link>,
    pub(crate) sent: Vec<(Link, Header, Vec<u8>)>,
    /// The gets that the test has yet to end: link, token and buffer.
    pub(crate) gets: Vec<(Link, u32, NonNull<[u8]>)>,
    pub(crate) exposed: BTreeSet<Key>,
    /// The failures that the worker has reported.
    pub(crate) failures: Vec<(EndpointId, Error)>,
    next: Option<(Event<'static>, Vec<u8>)>,
}

/// The test's side of the transport, and the worker's clock.
#[derive(Clone, Default)]
pub(crate) struct Script(Rc<RefCell<State>>);

pub(crate) struct Scripted {
    script: Script,
    /// The last payload, in an allocation of its size that is freed as soon as it may be.
    payload: Vec<u8>,
}

impl Platform for Scripted {
    type Source = Heap;
    type Clock = Script;
    type Transport = Self;
}

impl Clock for Script {
    fn now_ns(&self) -> u64 {
        self.state().now_ns
    }
}

impl Script {
    pub(crate) fn state(&self) -> RefMut<'_, State> {
        self.0.borrow_mut()
    }

    pub(crate) fn worker(&self, heap: Heap, config: Config) -> Worker<Scripted> {
        let transport = Scripted { script: self.clone(), payload: Vec::new() };
        Worker::new(heap, self.clone(), transport, config)
    }

    pub(crate) fn open(&self, worker: &mut Worker<Scripted>, link: Link) -> EndpointId {
        self.report(worker, Event::Opened(link, Limits::new(PAYLOAD_BYTES as u32)));
        worker.connect(&link).unwrap()
    }

    pub(crate) fn poll(&self, worker: &mut Worker<Scripted>) -> Progress {
        let progress = worker.poll();
        if let Progress::Failed(peer, cause) = progress {
            self.state().failures.push((peer, cause));
        }
        progress
    }

    /// Polls until the worker has taken the event.
    pub(crate) fn report(&self, worker: &mut Worker<Scripted>, event: Event<'static>) {
        self.deliver(worker, event, Vec::new());
    }

    pub(crate) fn feed(
        &self,
        worker: &mut Worker<Scripted>,
        link: Link,
        header: Header,
        payload: &[u8],
    ) {
        self.deliver(worker, Event::Frame(link, header, View::EMPTY), payload.to_vec());
    }

    fn deliver(&self, worker: &mut Worker<Scripted>, event: Event<'static>, payload: Vec<u8>) {
        self.state().next = Some((event, payload));
        while self.state().next.is_some() {
            self.poll(worker);
        }
    }
}

// SAFETY: a payload lies on the heap until the next poll, tick or arm. The transport touches no
// other buffer, and a test that ends a get stops using its buffer first.
unsafe impl Transport for Scripted {
    type Address = Link;
    type ConnectError = Error;

    fn connect(&mut self, &link: &Link) -> Result<Link, Error> {
        Ok(link)
    }

    fn send(&mut self, link: Link, header: Header, payload: Gather<'_>) -> Result<(), Full> {
        let (mut state, payload) = (self.script.state(), payload.map(to_vec).concat());
        assert!(payload.len() <= PAYLOAD_BYTES && header[0] as u8 != 0);
        if state.full.contains(&link) || state.closed.contains(&link) {
            return Err(Full);
        }
        state.sent.push((link, header, payload));
        Ok(())
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        self.payload = Vec::new();
        let event;
        (event, self.payload) = self.script.state().next.take()?;
        Some(match event {
            Event::Frame(link, header, _) => Event::Frame(link, header, View::new(&self.payload)),
            event => event,
        })
    }

    fn close(&mut self, link: Link) -> bool {
        self.script.state().closed.insert(link);
        link.is_multiple_of(2)
    }

    fn arm(&mut self) -> bool {
        self.payload = Vec::new();
        true
    }

    fn tick(&mut self, _: u64) {
        self.payload = Vec::new();
    }

    unsafe fn expose(&mut self, link: Link, buffer: View<'_>) -> Option<Key> {
        let key = [link.into(), buffer.as_ptr().addr() as u64];
        assert!(self.script.state().exposed.insert(key), "a buffer is exposed twice");
        Some(key)
    }

    fn withdraw(&mut self, _: Link, key: Key) {
        assert!(self.script.state().exposed.remove(&key), "withdrew a key that is not out");
    }

    unsafe fn get(
        &mut self,
        link: Link,
        key: Key,
        buffer: NonNull<[u8]>,
        token: u32,
    ) -> Result<(), GetError> {
        if key[0] & 1 != 0 {
            return Err(GetError::Unavailable);
        }
        self.script.state().gets.push((link, token, buffer));
        Ok(())
    }
}
