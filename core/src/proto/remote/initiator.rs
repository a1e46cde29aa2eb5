//! Carrying out a one-sided operation when its turn comes, by whichever path it has.

use core::mem;

use super::{Path, Remote, Signal};
use crate::arbiter::Verdict;
use crate::array::Array;
use crate::list::List;
use crate::memory::ChunkSource;
use crate::proto::buffer::Cursor;
use crate::proto::outgoing::{Queue, send_frame, send_words};
use crate::proto::request::{Flags, State};
use crate::proto::wire::{Frame, MAX_QUESTIONS, Operands, words};
use crate::proto::{EndpointId, Envelope, Platform, RequestId, Worker};
use crate::region::{Atomic, Directory, RegionKey};
use crate::transport::{Access, AccessError, Link, Transport};
use crate::{Error, View, Violation};

/// The most that one step copies to or from a mapping, in one piece and through a datatype.
const STEP_BYTES: usize = 1 << 20;
const FRAGMENT_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Work {
    Put(Option<Signal>),
    Get,
    Atomic { atomic: Atomic, fetches: bool },
    Event(u64),
    Flush,
    Fence,
}

/// What a one-sided request has beyond its entry in the table of requests.
#[derive(Clone, Copy, Debug)]
pub(super) struct Job {
    remote: Remote,
    offset: usize,
    pub(super) work: Work,
    /// The path that the bytes took, once the work is their signal.
    after: Option<Path>,
}

impl Job {
    pub(super) fn new(remote: &Remote, offset: usize, work: Work) -> Self {
        Self { remote: *remote, offset, work, after: None }
    }

    pub(super) fn marker(peer: EndpointId, work: Work) -> Self {
        Self::new(&Remote::new(peer, RegionKey::NONE), 0, work)
    }

    #[inline]
    fn path(&self) -> Path {
        match self.work {
            Work::Put(_) | Work::Get => self.remote.copy_path(),
            Work::Atomic { .. } => self.remote.atomic_path(),
            Work::Event(_) | Work::Flush | Work::Fence => Path::Progress,
        }
    }

    /// Whether no step of it needs the endpoint's queue.
    #[inline]
    fn is_local(&self) -> bool {
        self.path() == Path::Cpu
            && match self.work {
                Work::Put(Some(Signal::Word(..))) => self.remote.atomic_path() == Path::Cpu,
                Work::Put(Some(Signal::Event(_))) => false,
                _ => true,
            }
    }
}

impl Default for Job {
    fn default() -> Self {
        Self::marker(EndpointId::NONE, Work::Flush)
    }
}

#[derive(Debug)]
pub(in crate::proto) struct Remotes<S: ChunkSource> {
    /// By the index of the request. It takes no memory until the first one-sided request.
    jobs: Array<Job, S>,
    pub(super) directory: Option<&'static Directory>,
    /// Endpoints that may have something to flush.
    pub(super) busy: List,
    /// Why an endpoint ended with something unflushed, since the worker was last flushed.
    pub(super) lost: Option<Error>,
}

impl<S: ChunkSource> Remotes<S> {
    pub(in crate::proto) fn new(source: S) -> Self {
        Self { jobs: Array::new(source), directory: None, busy: List::EMPTY, lost: None }
    }

    /// Keeps an error that its flush of the worker can no longer report, for the next.
    pub(in crate::proto) fn postpone(&mut self, result: Result<(), Error>) {
        self.lost = self.lost.or(result.err());
    }

    /// Whether a queued request has got as far as its signal.
    pub(in crate::proto) fn has_begun(&self, index: u32) -> bool {
        self.jobs.at(index).is_some_and(|job| job.after.is_some())
    }
}

impl<P: Platform> Worker<P> {
    /// Whether a queued operation may yet use the mapping of a [`Remote`] at `peer`.
    #[doc(hidden)]
    pub fn holds_mappings(&self, peer: EndpointId) -> bool {
        let mut place = self.requests.bound.first(peer.index());
        core::iter::from_fn(|| self.requests.bound.next(&mut place)).any(|index| {
            self.requests.table.at(index).is_some_and(|it| it.state == State::Remote)
                && self.remotes.jobs.at(index).is_some_and(|job| job.remote.is_mapped)
        })
    }

    /// Makes a request of a job that has been checked, and takes it as far as it will go.
    #[inline(never)]
    pub(super) fn launch(&mut self, job: Job, cursor: Cursor) -> Result<RequestId, Error> {
        let len = cursor.capacity();
        let id = self.enter(job, cursor)?;
        if !matches!(job.work, Work::Flush | Work::Fence) {
            self.observer.note_remote(len);
        }
        let (link, index) = (job.remote.peer.index(), id.index());
        if job.is_local() && self.endpoints.at(link).is_some_and(|it| it.traffic.is_direct) {
            while self.send_next_frame(link, index) == Verdict::More {}
        } else {
            self.note_busy(link);
            self.run_in_order(Queue::Remote, link, index);
        }
        Ok(id)
    }

    pub(super) fn enter(&mut self, job: Job, cursor: Cursor) -> Result<RequestId, Error> {
        let peer = job.remote.peer;
        self.endpoints.check(peer)?;
        let envelope = Envelope { peer, tag: 0, len: cursor.capacity() };
        let (index, request) =
            self.requests.open_for(&mut self.arbiter, envelope, Flags::empty())?;
        request.cursor = cursor;
        let id = request.id(index);
        let reserved = self.remotes.jobs.reserve(self.requests.table.len());
        let Some(entry) = reserved.ok().and(self.remotes.jobs.at_mut(index)) else {
            self.end(index, Ok(()));
            self.take(id);
            return Err(Error::OutOfMemory);
        };
        *entry = job;
        self.bind(peer.index(), index, State::Remote);
        Ok(id)
    }

    pub(in crate::proto) fn step_remote(&mut self, link: Link, index: u32) -> Option<Verdict> {
        let job = *self.remotes.jobs.at(index)?;
        let path = job.path();
        if let Work::Flush | Work::Fence = job.work {
            return self.step_marker(link, index, job.work);
        }
        // Frames keep their order, so only what takes another path can overtake them.
        if path != Path::Progress
            && (job.after == Some(Path::Progress) || self.endpoints.at(link)?.traffic.is_fenced)
        {
            self.settle(link)?;
            if job.after == Some(Path::Progress)
                && let Some(cause) = self.endpoints.at(link)?.traffic.fault
            {
                return self.done(index, Err(cause));
            }
        }
        match path {
            Path::Cpu => self.step_by_cpu(index, &job),
            Path::Nic => self.step_by_device(link, index, &job),
            Path::Progress => self.step_by_frames(link, index, &job),
        }
    }

    fn step_by_cpu(&mut self, index: u32, job: &Job) -> Option<Verdict> {
        let (request, mapping) = (self.requests.at(index)?, job.remote.mapping);
        let address = mapping.at(job.offset.wrapping_add(request.cursor.moved()));
        let most = if request.cursor.contiguous().is_some() { STEP_BYTES } else { FRAGMENT_BYTES };
        let pools = &mut self.messages.pools;
        // SAFETY: the job's range and right were checked against its key, the worker holds the
        // mapping while the request is queued, and the request is running.
        let result = unsafe {
            match job.work {
                _ if !mapping.is_open() => Err(Error::StaleKey),
                Work::Atomic { atomic, .. } => atomic.apply(address).map(|word| request.tag = word),
                Work::Get => {
                    request.absorb(View::from_raw(address, request.cursor.left().min(most)));
                    request.result
                }
                _ => request.piece(pools, most).map(|piece| {
                    piece.publish_to(address);
                    request.sent(pools, piece.len());
                }),
            }
        };
        match result {
            Ok(()) if !mapping.was_open() => self.done(index, Err(Error::StaleKey)),
            Ok(()) => self.after_step(index, Path::Cpu),
            Err(cause) => self.done(index, Err(cause)),
        }
    }

    fn step_by_device(&mut self, link: Link, index: u32, job: &Job) -> Option<Verdict> {
        let (endpoint, request) = (self.endpoints.open(link)?, self.requests.at(index)?);
        let whole = request.cursor.contiguous().filter(|_| request.cursor.moved() == 0);
        let access = match (job.work, whole.filter(|bytes| !bytes.is_empty())) {
            (Work::Atomic { atomic, .. }, _) => Access::Atomic(atomic),
            (Work::Get, Some(bytes)) => Access::Get(bytes),
            (_, Some(bytes)) => Access::Put(bytes),
            (_, None) => return self.step_by_frames(link, index, job),
        };
        let key = &job.remote.key;
        let address = key.address().wrapping_add(job.offset as u64);
        // SAFETY: a request that is `Accessing` is ended only by the event.
        let started = key.device().map_or(Err(AccessError::Unavailable), |device| unsafe {
            self.transport.access(link, device, address, access, index)
        });
        match (started, job.work) {
            (Ok(()), _) => {}
            (Err(AccessError::Full), _) => return None,
            (Err(_), Work::Atomic { .. }) => return self.done(index, Err(Error::Unsupported)),
            (Err(_), _) => return self.step_by_frames(link, index, job),
        }
        request.state = State::Accessing;
        endpoint.traffic.accesses = endpoint.traffic.accesses.wrapping_add(1);
        // A signal keeps the request's place in the queue, so that no flush can pass it.
        if let Work::Put(Some(_)) = job.work { None } else { Some(Verdict::Done) }
    }

    fn step_by_frames(&mut self, link: Link, index: u32, job: &Job) -> Option<Verdict> {
        let (endpoint, request) = (self.endpoints.open(link)?, self.requests.at(index)?);
        let (transport, traffic) = (&mut self.transport, &mut endpoint.traffic);
        let (ticket, id) = (job.remote.key.ticket, request.id(index));
        let offset = job.offset.wrapping_add(request.cursor.moved());
        let asks = matches!(job.work, Work::Get | Work::Atomic { fetches: true, .. });
        if asks && traffic.questions == MAX_QUESTIONS {
            return None;
        }
        match job.work {
            Work::Get => {
                let payload = [request.len as u64, id.to_bits()];
                send_words(transport, link, Frame::Get { offset, ticket }, payload)?;
                request.state = State::Reading;
            }
            Work::Atomic { atomic, fetches } => {
                let operands = Operands(atomic, if fetches { id } else { RequestId::NONE });
                send_words(transport, link, Frame::Atomic { offset, ticket }, operands.words())?;
                request.state = if fetches { State::Fetching } else { State::Remote };
            }
            Work::Event(tag) => {
                let credit = endpoint.credit.less(0)?;
                send_words(transport, link, Frame::Event { ticket }, [tag])?;
                endpoint.credit = credit;
            }
            _ => {
                let pools = &mut self.messages.pools;
                // SAFETY: it is a put, and is running.
                let piece = match unsafe { request.piece(pools, endpoint.payload_bytes as usize) } {
                    Ok(piece) => piece,
                    Err(cause) => return self.done(index, Err(cause)),
                };
                send_frame(transport, link, Frame::Put { offset, ticket }, [piece, View::EMPTY])?;
                request.sent(pools, piece.len());
            }
        }
        if asks {
            traffic.questions = traffic.questions.wrapping_add(1);
            return Some(Verdict::Done);
        }
        traffic.is_dirty = true;
        self.after_step(index, Path::Progress)
    }

    /// Goes on to the next piece, or to the signal, or ends the request.
    fn after_step(&mut self, index: u32, path: Path) -> Option<Verdict> {
        let (job, request) = (self.remotes.jobs.at_mut(index)?, self.requests.at(index)?);
        if let (Work::Put(Some(signal)), 0) = (job.work, request.cursor.left()) {
            (job.offset, job.work) = match signal {
                Signal::Word(offset, atomic) => (offset, Work::Atomic { atomic, fetches: false }),
                Signal::Event(tag) => (0, Work::Event(tag)),
            };
            (job.after, request.cursor) = (Some(path), Cursor::default());
            return Some(Verdict::More);
        }
        match (path, request.cursor.left(), request.peer.index()) {
            (Path::Progress, _, link) => self.after_piece(link, index),
            (_, 0, _) => self.done(index, Ok(())),
            _ => Some(Verdict::More),
        }
    }

    pub(in crate::proto) fn on_accessed(&mut self, index: u32, result: Result<u64, Error>) {
        let Some(request) = self.requests.at(index).filter(|it| it.state == State::Accessing)
        else {
            return;
        };
        let (peer, stopped) = (request.peer, request.result);
        let has_signal =
            matches!(self.remotes.jobs.at(index), Some(Job { work: Work::Put(Some(_)), .. }));
        request.tag = result.unwrap_or(0);
        request.cursor.advance(request.len);
        let alive = self.endpoints.check(peer).map(drop);
        if let Some(endpoint) = self.endpoints.find(peer) {
            endpoint.traffic.accesses = endpoint.traffic.accesses.wrapping_sub(1);
            if request.flags.contains(Flags::DETACHED) {
                endpoint.traffic.fault = endpoint.traffic.fault.or(result.err());
            }
        }
        match result.map(drop) {
            Ok(()) if has_signal && stopped.and(alive).is_ok() => {
                request.state = State::Remote;
                self.after_step(index, Path::Nic);
            }
            result => {
                self.unqueue(index);
                self.end(index, if has_signal { result.and(stopped).and(alive) } else { result });
            }
        }
        self.resume(peer.index());
    }

    pub(in crate::proto) fn on_answer(
        &mut self,
        peer: EndpointId,
        asker: RequestId,
        result: Result<(), Error>,
        payload: View<'_>,
    ) -> Result<(), Violation> {
        let [word] = words(payload)?;
        if asker == RequestId::NONE {
            let traffic = &mut self.endpoints.find(peer).ok_or(Violation::Unsolicited)?.traffic;
            mem::take(&mut traffic.is_confirming).then_some(()).ok_or(Violation::Unsolicited)?;
            traffic.fault = traffic.fault.or(result.err());
        } else {
            self.named_by(peer, asker, [State::Fetching])?.tag = word;
            self.end(asker.index(), result);
        }
        self.on_answered(peer.index());
        Ok(())
    }
}
