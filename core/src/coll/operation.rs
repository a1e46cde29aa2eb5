//! One collective on one rank: its steps, its memory, and how far it has got.

use core::ops::Range;
use core::ptr::NonNull;
use core::slice;

use zerocopy::FromBytes;

use super::call::{Needs, Task};
use super::derive::Derivation;
use super::memory::{Buffers, Memory};
use super::op::Reduction;
use super::route::Route;
use super::schedule::{Action, LINE_BYTES, Schedule, Step};
use super::sort::sort;
use super::tag::{self, Stem};
use super::team::mix;
use super::{Call, GroupId, Kind, Root, Span};
use crate::array::Array;
use crate::memory::ChunkSource;
use crate::proto::{Platform, RequestId, SendBuffer, Worker};
use crate::{Error, Misuse};

/// More scratch memory than this is given back when its collective ends.
const KEPT_SCRATCH_BYTES: usize = 64 << 20;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; LINE_BYTES]);

impl Default for Line {
    fn default() -> Self {
        Self([0; LINE_BYTES])
    }
}

/// All that the steps of a call without ranges depend on, as words. No call has the default.
#[derive(Clone, Copy, Default)]
pub(super) struct Key([u64; 5]);

impl Key {
    #[inline(always)]
    pub(super) fn new(group: GroupId, call: &Call<'_>, (input, output): Buffers) -> Self {
        let (Root::Local(root) | Root::Remote(root)) = call.root;
        let what = (call.kind as u64) << 2 | call.reduction.map_or(0, |it| it.order as u64);
        let flags = [matches!(call.root, Root::Remote(_)), call.has_ranges()];
        let manner = flags.into_iter().fold(what, |bits, it| bits << 1 | u64::from(it));
        Self([
            u64::from(group.generation) << 32 | u64::from(group.index),
            manner << 32 | u64::from(root),
            call.unit() as u64,
            input.map_or(u64::MAX, |input| input.len() as u64),
            output.len() as u64,
        ])
    }

    /// Word by word, since a wider load of words that were just stored would stall.
    #[inline(always)]
    pub(super) fn is(&self, Self([a, b, c, d, e]): Self) -> bool {
        let &Self([v, w, x, y, z]) = self;
        a == v && b == w && c == x && d == y && e == z
    }
}

/// The position of the member that a failure is put down to, and why.
pub(super) type Fault = (u32, Error);

pub(super) struct Operation<S: ChunkSource> {
    steps: Array<Step, S>,
    len: u32,
    /// The steps before `next` have started, and those before `settled` have ended.
    next: u32,
    settled: u32,
    pub(super) group: u32,
    pub(super) request: RequestId,
    pub(super) stem: Stem,
    memory: Memory,
    /// The call that the steps would serve again.
    pub(super) key: Key,
    pub(super) kind: Kind,
    pub(super) listeners: u32,
    pub(super) derivation: Option<Derivation>,
    /// Whether it has failed, and only waits for its buffers.
    pub(super) is_halted: bool,
    scratch: Array<Line, S>,
}

// SAFETY: the buffers are lent to the collective, on whichever thread that runs.
unsafe impl<S: ChunkSource + Send> Send for Operation<S> {}

impl<S: ChunkSource> Operation<S> {
    #[cold]
    pub(super) fn new(source: &S) -> Self {
        Self {
            steps: Array::new(source.clone()),
            len: 0,
            next: 0,
            settled: 0,
            group: 0,
            request: RequestId::NONE,
            stem: Stem::default(),
            memory: Memory::new((None, (&mut [][..]).into()), NonNull::dangling(), None),
            key: Key::default(),
            kind: Kind::Barrier,
            listeners: 0,
            derivation: None,
            is_halted: false,
            scratch: Array::new(source.clone()),
        }
    }

    /// Replaces the steps by those that `write` gives. After an error there are none.
    pub(super) fn plan(
        &mut self,
        task: &Task<'_>,
        [input_len, output_len]: [usize; 2],
        write: &mut dyn FnMut(&mut Schedule<'_>),
    ) -> Result<(), Error> {
        self.require_apart(task.outputs.ranges())?;
        let root = task.group.position_of(task.root).filter(|_| task.kind.needs(Needs::ROOT));
        let mut schedule = Schedule {
            steps: &mut self.steps,
            len: 0,
            limits: [input_len, output_len, 0],
            scratch_start: 0,
            is_receiving: false,
            item_bytes: if task.kind.needs(Needs::REDUCTION) { task.item_bytes } else { 0 },
            position: task.group.position,
            members: task.group.members.len() as u32,
            terms: mix(task.kind as u32, root.unwrap_or(0).into()),
            planner: 0,
            listeners: 0,
            error: None,
        };
        write(&mut schedule);
        schedule.drop_wait();
        let Schedule { len, limits: [.., scratch_len], listeners, error, .. } = schedule;
        self.listeners = listeners;
        error.map_or(Ok(()), Err)?;
        self.scratch.reserve(scratch_len / LINE_BYTES)?;
        self.len = len;
        Ok(())
    }

    /// Refuses ranges that share an item. Those that are out of order are sorted in scratch memory.
    fn require_apart(&mut self, ranges: &[Range<usize>]) -> Result<(), Error> {
        fn are_in_order(mut ranges: impl Iterator<Item = [usize; 2]>) -> bool {
            ranges.try_fold(0, |free, [start, end]| (start >= free).then_some(end)).is_some()
        }
        let filled = || ranges.iter().filter(|it| !it.is_empty()).map(|it| [it.start, it.end]);
        if are_in_order(filled()) {
            return Ok(());
        }
        self.scratch.reserve(size_of_val(ranges).div_ceil(LINE_BYTES))?;
        let len = filled().fold(0, |len: usize, _| len.wrapping_add(1));
        let sorted = <[[usize; 2]]>::mut_from_prefix_with_elems(self.scratch(), len);
        let (sorted, _) = sorted.map_err(|_| Error::OutOfMemory)?;
        sorted.iter_mut().zip(filled()).for_each(|(room, range)| *room = range);
        sort(sorted);
        if are_in_order(sorted.iter().copied()) { Ok(()) } else { Err(Misuse::Overlap.into()) }
    }

    pub(super) fn forget_plan(&mut self) {
        (self.len, self.key, self.listeners, self.derivation) = (0, Key::default(), 0, None);
    }

    /// Goes back to the first step, with these buffers.
    #[inline(always)]
    pub(super) fn rewind(&mut self, buffers: Buffers, reduction: Option<Reduction>) {
        self.memory = Memory::new(buffers, NonNull::from(&mut *self.scratch).cast(), reduction);
        (self.next, self.settled, self.is_halted) = (0, 0, false);
    }

    /// The scratch memory, while no message is under way.
    pub(super) fn scratch(&mut self) -> &mut [u8] {
        let len = size_of_val(&*self.scratch);
        // SAFETY: lines are initialised bytes.
        unsafe { slice::from_raw_parts_mut(self.scratch.as_mut_ptr().cast(), len) }
    }

    #[inline]
    pub(super) fn trim(&mut self) {
        if size_of_val(&*self.scratch) > KEPT_SCRATCH_BYTES {
            self.scratch = Array::new(self.scratch.source().clone());
            self.key = Key::default();
        }
    }

    #[inline]
    pub(super) fn is_over(&self) -> bool {
        self.settled == self.len
    }

    pub(super) fn has_started(&self, step: u32) -> bool {
        step < self.next
    }

    /// A shortcut to [`rewind`](Self::rewind) and [`go_on`](Self::go_on) while no other collective is
    /// running, which takes steps for as long as each ends at once or its message can be caught.
    /// Returns how many it has started, unless it has ended them all.
    ///
    /// # Safety
    ///
    /// As for `go_on`, with these buffers.
    #[inline(always)]
    pub(super) unsafe fn dash<P: Platform>(
        &mut self,
        worker: &mut Worker<P>,
        (stem, position): (Stem, u32),
        buffers: Buffers,
        reduction: Option<Reduction>,
    ) -> Option<u32> {
        let memory = Memory::new(buffers, NonNull::from(&mut *self.scratch).cast(), reduction);
        for (index, step) in (0..self.len).zip(&mut *self.steps) {
            // SAFETY: the schedule has checked the spans, and each step ends before the next starts.
            unsafe {
                match step.action {
                    Action::Send => {
                        let (tag, bytes) =
                            (stem.data(position, step.check), memory.bytes(step.span));
                        match worker.send_on(
                            tag::CHANNEL,
                            step.endpoint,
                            tag,
                            SendBuffer::from_raw(bytes),
                        ) {
                            Ok(None) => {}
                            Ok(Some(request)) => {
                                step.request = request;
                                return Some(index.wrapping_add(1));
                            }
                            Err(_) => return Some(index),
                        }
                    }
                    Action::Recv => {
                        let tag = stem.data(step.position, step.check);
                        if !(step.is_awaited
                            && worker.catch(step.endpoint, tag, memory.bytes(step.span)))
                        {
                            return Some(index);
                        }
                    }
                    _ => memory.work(step),
                }
            }
        }
        None
    }

    /// Goes past the steps that a [`dash`](Self::dash) has started. Only the last may not have ended.
    pub(super) fn skip(&mut self, started: u32) {
        (self.next, self.settled) = (started, started.saturating_sub(1));
    }

    /// Takes steps until one must wait and `poll` says to stop. Returns whether it took any.
    ///
    /// # Safety
    ///
    /// The buffers of the last [`rewind`](Self::rewind) are lent to it, and are as long as it was
    /// planned for.
    #[inline(always)]
    pub(super) unsafe fn go_on<P: Platform>(
        &mut self,
        mut route: Route<'_, '_, P, S>,
        mut poll: impl FnMut(&mut Worker<P>) -> bool,
    ) -> Result<bool, Fault> {
        let (mut next, mut settled) = (self.next, self.settled);
        let steps = self.steps.get_mut(..self.len as usize).unwrap_or_default();
        // SAFETY: the schedule has checked that each span lies inside its buffer.
        let bytes = |span: Span| unsafe { self.memory.bytes(span) };
        let mut fault = None;
        'steps: loop {
            while let Some(step) = steps.get_mut(next as usize).filter(|it| it.is_message()) {
                // SAFETY: the buffer is lent, and the step ends before a local one is taken.
                if !unsafe { route.start(step, bytes(step.span), &mut fault) } {
                    break 'steps;
                }
                next = next.wrapping_add(1);
            }
            while let Some(step) = steps.get_mut(settled as usize).filter(|_| settled < next) {
                while step.request != RequestId::NONE {
                    let goes_on = match route.worker.has_ended(step.request) {
                        // SAFETY: as for its start.
                        true => unsafe { route.settle(step, bytes, &mut fault) },
                        false => poll(route.worker),
                    };
                    if !goes_on {
                        break 'steps;
                    }
                }
                settled = settled.wrapping_add(1);
            }
            let Some(step) = steps.get(next as usize) else { break };
            // SAFETY: no message is under way, and the caller vouches for the buffers.
            unsafe { self.memory.work(step) };
            next = next.wrapping_add(1);
            settled = next;
        }
        let has_moved = (next, settled) != (self.next, self.settled);
        (self.next, self.settled) = (next, settled);
        fault.map_or(Ok(has_moved), Err)
    }

    /// Drops the steps that have not started, and interrupts the messages that have.
    #[cold]
    pub(super) fn halt<P: Platform>(&mut self, worker: &mut Worker<P>) {
        (self.len, self.key, self.is_halted) = (self.next, Key::default(), true);
        let started = self.steps.get(self.settled as usize..self.next as usize);
        started.unwrap_or_default().iter().for_each(|step| _ = worker.interrupt(step.request));
    }

    /// Takes the ends of those messages. Returns whether there were any.
    #[cold]
    pub(super) fn wind_down<P: Platform>(&mut self, worker: &mut Worker<P>) -> bool {
        let before = self.settled;
        while self.settled < self.next
            && let Some(step) = self.steps.at(self.settled)
            && (step.request == RequestId::NONE || worker.take(step.request).is_some())
        {
            self.settled = self.settled.wrapping_add(1);
        }
        self.settled != before
    }
}
