//! The worker, which owns the tables and routes what the transport reports.

use core::fmt;

use bellwire_hal::Clock;

use super::active::Actives;
use super::credit::Credits;
use super::endpoint::{self, Assembly, Endpoint, Endpoints};
use super::matching::{Posted, Unexpected};
use super::message::Messages;
use super::outgoing::{QUOTA, Queue};
use super::request::Requests;
use super::tag::Tags;
use super::wire::{Frame, MAX_EAGER_BYTES, Offer};
use super::{Config, EndpointId, Envelope, Platform};
use crate::arbiter::Arbiter;
use crate::list::List;
use crate::transport::{Event, Header, Limits, Link, MIN_PAYLOAD_BYTES, Transport};
use crate::{Error, Refusal, View, Violation};

/// How many polls share one reading of the clock while no timer is set.
const POLLS_PER_TICK: u32 = 1024;

type Address<P> = <<P as Platform>::Transport as Transport>::Address;
type ConnectError<P> = <<P as Platform>::Transport as Transport>::ConnectError;

/// What a poll did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// Nothing. It is a good time to [arm](Worker::arm) and sleep.
    Idle,
    /// Something, and there may be more.
    Busy,
    /// It reports, once, that an endpoint has ended without our closing it.
    Failed(EndpointId, Error),
}

/// What a worker holds and has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Endpoints whose link has not been released.
    pub endpoints: usize,
    /// Operations that have not ended.
    pub pending_requests: usize,
    /// Messages that have arrived and have not been received.
    pub unexpected_messages: usize,
    /// The memory that they take.
    pub unexpected_bytes: usize,
    /// Pool elements in use, by the worker or in kept messages.
    pub pool_elements: usize,
    /// Bytes of rendezvous messages that were copied straight from the sender's buffer.
    pub fetched_bytes: u64,
    /// Bytes of rendezvous messages that came in frames instead.
    pub streamed_bytes: u64,
}

/// One thread's messaging engine. The [module](super) has an example.
pub struct Worker<P: Platform> {
    pub(super) until_tick: u32,
    /// Whether there may be queued frames to send or failures to report.
    pub(super) has_chores: bool,
    pub(super) endpoints: Endpoints<P::Source>,
    pub(super) requests: Requests<P::Source>,
    pub(super) transport: P::Transport,
    pub(super) tags: Tags<P::Source>,
    pub(super) actives: Actives,
    pub(super) messages: Messages<P::Source>,
    pub(super) credits: Credits<P::Source>,
    pub(super) arbiter: Arbiter<P::Source>,
    /// Endpoints whose failure has not been reported.
    pub(super) failed: List,
    pub(super) stats: Stats,
    pub(super) clock: P::Clock,
}

impl<P: Platform> Worker<P> {
    /// A worker with no endpoints. It takes no memory until it is used.
    pub fn new(
        source: P::Source,
        clock: P::Clock,
        transport: P::Transport,
        config: Config,
    ) -> Self {
        Self {
            until_tick: 1,
            has_chores: false,
            endpoints: Endpoints::new(source.clone(), config.seed),
            requests: Requests::new(source.clone()),
            transport,
            tags: Tags {
                posted: Posted::new(source.clone()),
                unexpected: Unexpected::new(&source),
                threshold: config.rendezvous_threshold.min(MAX_EAGER_BYTES),
            },
            actives: Actives::default(),
            messages: Messages::new(source.clone(), config.seed),
            credits: Credits::new(source.clone(), &config),
            arbiter: Arbiter::new(source, QUOTA),
            failed: List::EMPTY,
            stats: Stats::default(),
            clock,
        }
    }

    /// The transport, to ask about.
    #[inline(always)]
    pub fn transport(&self) -> &P::Transport {
        &self.transport
    }

    /// The link of an endpoint that has not ended, to ask the transport about.
    ///
    /// # Errors
    ///
    /// Why it has ended.
    pub fn link(&self, peer: EndpointId) -> Result<Link, Error> {
        self.endpoints.check(peer).map(|_| peer.index())
    }

    /// What the worker holds and has done. It takes time in proportion to the endpoints.
    pub fn stats(&self) -> Stats {
        Stats {
            endpoints: self
                .endpoints
                .table
                .iter()
                .filter(|endpoint| endpoint.state != endpoint::State::Vacant)
                .count(),
            pending_requests: self.requests.pending as usize,
            unexpected_messages: self.messages.count,
            unexpected_bytes: self.messages.total_bytes,
            pool_elements: self.messages.pools.outstanding(),
            ..self.stats
        }
    }

    /// The endpoint that leads to `address`. There is one for each peer, whichever side connected,
    /// and sends need not wait for its handshake.
    ///
    /// # Errors
    ///
    /// If it is plain at once that the peer is out of reach. Otherwise the endpoint fails later.
    pub fn connect(&mut self, address: &Address<P>) -> Result<EndpointId, ConnectError<P>> {
        let link = self.transport.connect(address)?;
        Ok(self.occupy(link)?.id)
    }

    fn occupy(&mut self, link: Link) -> Result<&mut Endpoint, Error> {
        let links = (link as usize).saturating_add(1);
        let reserved = self.arbiter.reserve(links.saturating_mul(Queue::ALL.len()), 0);
        let reserved =
            reserved.and_then(|()| self.credits.timers.reserve(links)).map_err(Error::from);
        reserved
            .and_then(|()| self.endpoints.occupy(link))
            .inspect_err(|_| _ = self.transport.close(link))
    }

    /// Does a bounded amount of work: sends some of what is queued, and handles one event.
    #[inline(always)]
    pub fn poll(&mut self) -> Progress {
        self.until_tick = self.until_tick.wrapping_sub(1);
        let mut progress = Progress::Idle;
        if self.until_tick == 0 || self.has_chores || self.actives.has_in_place() {
            progress = self.do_chores();
            if let Progress::Failed(..) = progress {
                return progress;
            }
        }
        match self.transport.poll() {
            None => return progress,
            Some(Event::Frame(link, header, payload)) => {
                // SAFETY: the payload lasts until the transport's next poll, tick or arm. Only an
                // active message is left in place, and `shelve_arrival` comes before all three.
                let payload = unsafe { View::from_raw(payload.as_ptr(), payload.len()) };
                if let Err(cause) = self.on_frame(link, header, payload) {
                    self.fail(link, cause);
                }
            }
            Some(Event::Worked) => {}
            Some(Event::Opened(link, limits)) => self.on_opened(link, limits),
            Some(Event::Room(link)) => self.on_room(link),
            Some(Event::Got(index, result)) => self.on_got(index, result),
            Some(Event::Failed(link, cause)) => self.fail(link, cause),
            Some(Event::Released(link)) => self.on_released(link),
        }
        Progress::Busy
    }

    /// Prepares to sleep, and returns `false` if there is work to poll for instead. Otherwise make
    /// no call until the transport's signal fires or [`deadline_ns`](Self::deadline_ns) comes.
    pub fn arm(&mut self) -> bool {
        self.shelve_arrival();
        self.until_tick = 1;
        !self.has_chores && self.transport.arm()
    }

    /// When the next timer falls due, by the platform's clock.
    pub fn deadline_ns(&self) -> Option<u64> {
        self.credits.timers.next_deadline()
    }

    #[inline(never)]
    fn do_chores(&mut self) -> Progress {
        self.shelve_arrival();
        if self.until_tick == 0 {
            let now_ns = self.clock.now_ns();
            self.transport.tick(now_ns);
            self.grant_slowly(now_ns);
            self.until_tick = if self.credits.timers.is_empty() { POLLS_PER_TICK } else { 1 };
        }
        if let Some((peer, cause)) = self.next_failure() {
            return Progress::Failed(peer, cause);
        }
        let has_sent = self.dispatch();
        self.has_chores = !self.arbiter.is_idle();
        if has_sent { Progress::Busy } else { Progress::Idle }
    }

    #[inline(always)]
    fn on_frame(
        &mut self,
        link: Link,
        header: Header,
        payload: View<'static>,
    ) -> Result<(), Error> {
        let Some(endpoint) = self.endpoints.at(link).filter(|endpoint| endpoint.is_alive()) else {
            return Ok(());
        };
        let peer = endpoint.id;
        let is_low = match Frame::parse(header)? {
            Frame::Tag { len, tag } => {
                let is_low = self.admit(link, len)?;
                self.on_tag(Envelope { peer, tag, len }, payload)?;
                is_low
            }
            Frame::Active { header_len, id } => {
                let is_low = self.admit(link, payload.len())?;
                self.on_active(peer, id, header_len, payload)?;
                is_low
            }
            _ => self.on_rarer_frame(peer, header, payload)?,
        };
        if is_low {
            self.review_credit(link);
        }
        Ok(())
    }

    /// Returns whether the sender's credit is low.
    #[inline(never)]
    fn on_rarer_frame(
        &mut self,
        peer: EndpointId,
        header: Header,
        payload: View<'_>,
    ) -> Result<bool, Error> {
        let (link, mut is_low) = (peer.index(), false);
        match Frame::parse(header)? {
            Frame::TagOffer { len, tag } => {
                is_low = self.admit(link, 0)?;
                self.on_tag_offer(Envelope { peer, tag, len }, payload)?;
            }
            Frame::ActiveOffer { len, id } => {
                let (offer, header) = Offer::parse(payload)?;
                is_low = self.admit(link, header.len())?;
                self.on_active_offer(Envelope { peer, tag: id.into(), len }, offer, header)?;
            }
            Frame::More => self.on_more(link, payload)?,
            Frame::Ready { len, send } => self.on_ready(peer, send, len, payload)?,
            Frame::Data { offset, recv } => self.on_data(peer, recv, offset, payload)?,
            Frame::Done { is_bad_buffer, send } => self.on_done(peer, send, is_bad_buffer)?,
            Frame::Credit(credit) => self.on_credit(link, credit),
            Frame::Tag { .. } | Frame::Active { .. } => {}
        }
        Ok(is_low)
    }

    /// Charges a new message that may need `len` bytes. Returns whether the sender's credit is low.
    #[inline(always)]
    fn admit(&mut self, link: Link, len: usize) -> Result<bool, Violation> {
        let endpoint =
            self.endpoints.at(link).filter(|endpoint| endpoint.assembly == Assembly::None);
        let ledger = &mut endpoint.ok_or(Violation::Unsolicited)?.ledger;
        ledger.spend(len)?;
        Ok(ledger.is_below(self.credits.low_mark))
    }

    #[cold]
    fn on_opened(&mut self, link: Link, limits: Limits) {
        let threshold = self.tags.threshold as u32;
        let Some(endpoint) = self.occupy(link).ok().filter(|endpoint| endpoint.is_alive()) else {
            return;
        };
        if limits.payload_bytes < MIN_PAYLOAD_BYTES {
            return self.fail(link, Error::Refused(Refusal::BadHandshake));
        }
        endpoint.state = endpoint::State::Open;
        endpoint.payload_bytes = limits.payload_bytes.min(MAX_EAGER_BYTES as u32);
        endpoint.short_bytes = endpoint.payload_bytes.min(threshold);
        self.on_room(link);
    }

    #[inline(never)]
    fn on_room(&mut self, link: Link) {
        if self
            .endpoints
            .at(link)
            .is_some_and(|endpoint| core::mem::take(&mut endpoint.owes_credit))
        {
            self.review_credit(link);
        }
        self.resume(link);
    }
}

impl<P: Platform> fmt::Debug for Worker<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(&self.stats()).finish()
    }
}
