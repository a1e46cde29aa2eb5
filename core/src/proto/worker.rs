//! The worker, which owns the tables and routes the transport's events.

use core::fmt;

use bellwire_hal::Clock;

use super::active::Actives;
use super::credit::{Credits, TIMER_RESOLUTION_NS};
use super::endpoint::{self, Endpoint, Endpoints};
use super::matching::Mailboxes;
use super::message::Messages;
use super::observer::Observer;
use super::outgoing::{QUOTA, Queue};
use super::remote::Remotes;
use super::request::{Requests, State};
use super::wire::MAX_EAGER_BYTES;
use super::{Config, EndpointId, Envelope, Platform, RequestId};
use crate::arbiter::Arbiter;
use crate::list::List;
use crate::timer::Wheel;
use crate::transport::{Event, Glance, Limits, Link, MIN_PAYLOAD_BYTES, Transport};
use crate::{Error, Refusal, View, trace};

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
    pub(super) mailboxes: Mailboxes<P::Source>,
    /// The longest tagged message that is sent before its receive is posted.
    pub(super) threshold: usize,
    pub(super) remotes: Remotes<P::Source>,
    /// A timer for each request that has a deadline.
    pub(super) deadlines: Wheel<P::Source>,
    pub(super) actives: Actives,
    pub(super) messages: Messages<P::Source>,
    pub(super) credits: Credits<P::Source>,
    pub(super) arbiter: Arbiter<P::Source>,
    /// Endpoints whose failure has not been reported.
    pub(super) failed: List,
    /// Why the transport is of no more use, if it is not.
    pub(super) lost: Option<Error>,
    pub(super) stats: Stats,
    pub(super) observer: Observer<P::Source>,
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
            requests: Requests::new(source.clone(), config.seed),
            transport,
            mailboxes: Mailboxes::new(&source),
            threshold: config.rendezvous_threshold.min(MAX_EAGER_BYTES),
            remotes: Remotes::new(source.clone()),
            deadlines: Wheel::new(source.clone(), TIMER_RESOLUTION_NS),
            actives: Actives::default(),
            messages: Messages::new(source.clone(), config.seed),
            credits: Credits::new(source.clone(), &config),
            observer: Observer::new(&source),
            arbiter: Arbiter::new(source, QUOTA),
            failed: List::EMPTY,
            lost: None,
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
                .fold(0, |count, _| count.wrapping_add(1)),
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
            .and_then(|()| Ok(self.requests.bound.reserve(links, 0)?))
            .and_then(|()| Ok(self.observer.reserve(link, self.endpoints.table.at(link))?))
            .and_then(|()| self.endpoints.occupy(link))
            .inspect_err(|_| _ = self.transport.close(link))
    }

    /// Does a bounded amount of work: sends some of what is queued, and handles one event, or a run
    /// of messages that meet their receives in order.
    #[inline(always)]
    pub fn poll(&mut self) -> Progress {
        self.poll_with(None::<(u32, fn(RequestId, Envelope))>)
    }

    /// A [`poll`](Self::poll) that may also do up to `most` of the [`next_success`](Self::next_success)
    /// calls after it, and so spare receives their way through the completion queue. `take` gets each.
    #[doc(hidden)]
    #[inline(always)]
    pub fn poll_taking(&mut self, most: u32, take: impl FnMut(RequestId, Envelope)) -> Progress {
        self.poll_with(Some((most, take)))
    }

    #[inline(always)]
    fn poll_with(&mut self, taker: Option<(u32, impl FnMut(RequestId, Envelope))>) -> Progress {
        match self.glance() {
            Glance::Frame(link, header, payload) => {
                if let Some(met) = self.on_frame(link, header, payload) {
                    self.after(met, taker);
                }
                return Progress::Busy;
            }
            Glance::Nothing => return Progress::Idle,
            Glance::Unsure => {}
        }
        // Only a flag comes back from the call, so the common results stay in registers.
        let mut failure = None;
        match (self.poll_in_full(&mut failure), failure) {
            (false, _) => Progress::Idle,
            (true, None) => Progress::Busy,
            (true, Some((peer, cause))) => Progress::Failed(peer, cause),
        }
    }

    /// Returns whether there was anything to do.
    #[inline(never)]
    fn poll_in_full(&mut self, failure: &mut Option<(EndpointId, Error)>) -> bool {
        let mut has_worked = false;
        self.until_tick = self.until_tick.wrapping_sub(1);
        if self.until_tick == 0 || self.has_chores || self.actives.has_in_place() {
            has_worked = self.do_chores(failure);
            if failure.is_some() {
                return true;
            }
        }
        match self.transport.poll() {
            None => return has_worked,
            Some(Event::Frame(link, header, payload)) => {
                // SAFETY: it lasts until the transport next looks for frames, ticks or arms. Only an
                // active message is left in place, and `shelve_arrival` comes before all three.
                let payload = unsafe { View::from_raw(payload.as_ptr(), payload.len()) };
                if let Some(met) = self.on_frame(link, header, payload) {
                    self.tell_of(&met);
                }
            }
            Some(Event::Worked) => {}
            #[cfg(feature = "counters")]
            Some(Event::Asked) => P::inspect(self),
            Some(Event::Opened(link, limits)) => self.on_opened(link, limits),
            Some(Event::Room(link)) => self.on_room(link),
            Some(Event::Got(index, result)) => self.on_got(index, result),
            Some(Event::Accessed(index, result)) => self.on_accessed(index, result),
            Some(Event::Failed(link, cause)) => self.fail(link, cause),
            Some(Event::Released(link)) => self.on_released(link),
            Some(Event::Lost(cause)) => return self.on_lost(cause) == Progress::Busy,
        }
        true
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
        let own = [&self.credits.timers, &self.deadlines].map(Wheel::next_deadline);
        own.into_iter().chain([self.transport.deadline_ns()]).flatten().min()
    }

    #[inline(never)]
    fn do_chores(&mut self, failure: &mut Option<(EndpointId, Error)>) -> bool {
        self.shelve_arrival();
        let mut has_worked = false;
        if self.until_tick == 0 {
            let now_ns = self.clock.now_ns();
            self.transport.tick(now_ns);
            self.grant_slowly(now_ns);
            has_worked = self.enforce_deadlines(now_ns);
            let has_timers = !self.credits.timers.is_empty() || !self.deadlines.is_empty();
            self.until_tick = if has_timers { 1 } else { POLLS_PER_TICK };
        }
        *failure = self.next_failure();
        if failure.is_none() {
            has_worked |= !self.transport.is_disowned() && self.dispatch();
            self.has_chores = !self.arbiter.is_idle() || !self.failed.is_empty();
        }
        has_worked
    }

    #[cold]
    fn on_opened(&mut self, link: Link, limits: Limits) {
        let threshold = self.threshold as u32;
        let Some(endpoint) = self.occupy(link).ok().filter(|endpoint| endpoint.is_alive()) else {
            return;
        };
        if limits.payload_bytes < MIN_PAYLOAD_BYTES {
            return self.fail(link, Error::Refused(Refusal::BadHandshake));
        }
        (endpoint.state, endpoint.holds_frames) = (endpoint::State::Open, limits.holds_frames);
        endpoint.payload_bytes = limits.payload_bytes.min(MAX_EAGER_BYTES as u32);
        endpoint.short_bytes = endpoint.payload_bytes.min(threshold);
        self.observer.note(&self.clock, trace::Event::Opened { link });
        self.on_room(link);
    }

    #[inline(never)]
    fn on_room(&mut self, link: Link) {
        self.end_held(link);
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

/// `{:#?}` also lists the requests that the protocols are working on, to show what a hang waits for.
impl<P: Platform> fmt::Debug for Worker<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = if f.alternate() { &*self.requests.table } else { &[] };
        let mut worker = f.debug_tuple("Worker");
        worker.field(&self.stats());
        for (index, entry) in (0..u32::MAX).zip(entries).filter(|(_, it)| it.state != State::Idle) {
            worker.field(&format_args!("{:?} {:?} {:?}", entry.id(index), entry.state, entry.peer));
        }
        worker.finish()
    }
}
