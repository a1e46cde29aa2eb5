//! The steps of one rank in one collective.

use core::fmt;

use super::span::Place;
use super::team::mix;
use super::{Peer, Span, tag};
use crate::array::Array;
use crate::memory::ChunkSource;
use crate::proto::{EndpointId, RequestId};
use crate::transport::MIN_PAYLOAD_BYTES;
use crate::{Error, Misuse};

/// Scratch spans start on lines of this size.
pub(super) const LINE_BYTES: usize = 64;
/// A message of up to this length is one frame on every link.
const ONE_FRAME_BYTES: usize = MIN_PAYLOAD_BYTES as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Send,
    Recv,
    Wait,
    Copy,
    Combine,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    pub(super) action: Action,
    /// Whether it is a short receive, and the only one that the next step waits for.
    pub(super) is_awaited: bool,
    /// What a message's two ends must agree on.
    pub(super) check: u16,
    /// The peer's place in the group, and its endpoint from the first use on.
    pub(super) position: u32,
    pub(super) endpoint: EndpointId,
    /// The message's request while that is under way.
    pub(super) request: RequestId,
    pub(super) span: Span,
    /// What is copied to `span` or combined with it.
    pub(super) source: Span,
}

impl Step {
    #[inline(always)]
    pub(super) fn is_message(&self) -> bool {
        matches!(self.action, Action::Send | Action::Recv)
    }
}

impl Default for Step {
    fn default() -> Self {
        Self {
            action: Action::Wait,
            is_awaited: false,
            check: 0,
            position: 0,
            endpoint: EndpointId::NONE,
            request: RequestId::NONE,
            span: Span::EMPTY,
            source: Span::EMPTY,
        }
    }
}

/// A growing table of steps, whatever its source of memory.
pub(super) trait Steps {
    fn step(&mut self, index: u32) -> Option<&mut Step>;
}

impl<S: ChunkSource> Steps for Array<Step, S> {
    fn step(&mut self, index: u32) -> Option<&mut Step> {
        self.reserve((index as usize).saturating_add(1).max(16)).ok()?;
        self.at_mut(index)
    }
}

/// What a [`Provider`](super::Provider) writes a collective's steps to.
///
/// Sends and receives start in the order given. They overlap until the next step of another kind or
/// the end. That waits for them all. Two members' messages meet in order, so each send needs a
/// receive of the same length, and there is at most one send to a peer between two waits.
///
/// A step that cannot be taken fails the collective with [`Misuse::BadStep`] before any is.
pub struct Schedule<'a> {
    pub(super) steps: &'a mut dyn Steps,
    pub(super) len: u32,
    /// The length of the input, the output and the scratch memory.
    pub(super) limits: [usize; 3],
    /// Where the next scratch span starts.
    pub(super) scratch_start: usize,
    /// Whether a receive has started since the last wait.
    pub(super) is_receiving: bool,
    /// The unit of its reduction, or 0 if it has none.
    pub(super) item_bytes: usize,
    pub(super) position: u32,
    pub(super) members: u32,
    /// A digest of the kind and the root.
    pub(super) terms: u32,
    /// A bit for the provider that is planning, and one for each that wants to hear of the end.
    pub(super) planner: u32,
    pub(super) listeners: u32,
    pub(super) error: Option<Error>,
}

impl Schedule<'_> {
    /// Memory of the collective's own. What it starts with is left over from earlier ones.
    pub fn scratch(&mut self, len: usize) -> Span {
        let start = self.scratch_start;
        let end = start.checked_add(len).and_then(|end| end.checked_next_multiple_of(LINE_BYTES));
        match (end, &mut self.limits) {
            (Some(end), [.., limit]) => (*limit, self.scratch_start) = (end.max(*limit), end),
            (None, _) => self.refuse(Error::OutOfMemory),
        }
        Span { place: Place::Scratch, start, len }
    }

    /// Has `write` add steps and waits for them, after which their scratch memory is used again.
    pub(super) fn apart(&mut self, write: impl FnOnce(&mut Self)) {
        let start = self.scratch_start;
        write(self);
        self.wait();
        self.scratch_start = start;
    }

    /// Starts to send a span.
    pub fn send(&mut self, to: Peer, span: Span) {
        self.transfer(Action::Send, to, span, self.can_read(span));
    }

    /// Starts to receive a message that fills a span.
    pub fn recv(&mut self, from: Peer, span: Span) {
        self.transfer(Action::Recv, from, span, self.can_write(span));
    }

    /// Waits for the sends and receives so far.
    pub fn wait(&mut self) {
        if self.last().is_some_and(|last| last.is_message()) {
            self.push(Step::default(), true);
        }
    }

    /// Waits, and copies a span to another of the same length.
    pub fn copy(&mut self, from: Span, to: Span) {
        let is_possible = from.len == to.len && self.can_read(from) && self.can_write(to);
        if is_possible && (from == to || to.is_empty()) {
            return self.wait();
        }
        if is_possible
            && from.place != to.place
            && let Some(last) = self.last().filter(|last| last.action == Action::Copy)
            && let Some(joined) = last.source.join(from).zip(last.span.join(to))
        {
            (last.source, last.span) = joined;
            return;
        }
        let step = Step { action: Action::Copy, span: to, source: from, ..Step::default() };
        self.push(step, is_possible);
    }

    /// Waits, and replaces each item of `left` by its reduction with that of `right`, which is as
    /// long and apart from it. Only a collective that reduces has this step.
    pub fn combine(&mut self, left: Span, right: Span) {
        if left.is_empty() && right.is_empty() {
            return self.wait();
        }
        let is_possible = left.len == right.len
            && left.len.checked_rem(self.item_bytes) == Some(0)
            && !left.overlaps(right)
            && self.can_write(left)
            && self.can_read(right);
        let step = Step { action: Action::Combine, span: left, source: right, ..Step::default() };
        self.push(step, is_possible);
    }

    /// Has the provider told of [the end](super::Event::Ended), and asked to plan the next call
    /// anew. Otherwise a call that is just like the last may reuse its steps.
    pub fn report_end(&mut self) {
        self.listeners |= self.planner;
    }

    /// How many steps it has so far.
    pub fn steps(&self) -> u32 {
        self.len
    }

    pub(super) fn refuse(&mut self, error: Error) {
        self.error.get_or_insert(error);
    }

    fn can_read(&self, span: Span) -> bool {
        self.limits.get(span.place as usize).is_some_and(|&limit| span.end() <= limit)
    }

    fn can_write(&self, span: Span) -> bool {
        span.place != Place::Input && self.can_read(span)
    }

    fn last(&mut self) -> Option<&mut Step> {
        self.steps.step(self.len.checked_sub(1)?)
    }

    fn transfer(&mut self, action: Action, Peer { position, terms }: Peer, span: Span, fits: bool) {
        let check = tag::check(mix(self.terms, terms.into()));
        let is_other_member = position < self.members && position != self.position;
        self.push(
            Step { action, check, position, span, ..Step::default() },
            fits && is_other_member,
        );
    }

    /// Drops a wait at the end, before something that waits anyway.
    pub(super) fn drop_wait(&mut self) {
        if self.last().is_some_and(|last| last.action == Action::Wait) {
            self.len = self.len.wrapping_sub(1);
        }
    }

    fn push(&mut self, mut step: Step, is_possible: bool) {
        if matches!(step.action, Action::Copy | Action::Combine) {
            self.drop_wait();
        }
        if let Some(last) = self.last().filter(|_| step.is_message()) {
            last.is_awaited = false;
        }
        let is_recv = step.action == Action::Recv;
        step.is_awaited = is_recv && !self.is_receiving && step.span.len <= ONE_FRAME_BYTES;
        self.is_receiving = is_recv || (self.is_receiving && step.is_message());
        match self.steps.step(self.len) {
            _ if !is_possible => self.refuse(Misuse::BadStep.into()),
            Some(room) => (*room, self.len) = (step, self.len.wrapping_add(1)),
            None => self.refuse(Error::OutOfMemory),
        }
    }
}

impl fmt::Debug for Schedule<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Schedule").field("steps", &self.len).finish_non_exhaustive()
    }
}
