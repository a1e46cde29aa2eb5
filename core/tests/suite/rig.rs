//! Workers over a fixture's transports. Dropping a rig checks that the test left nothing in them,
//! and that they give back all their memory.

use std::any::Any;
use std::borrow::Borrow;
use std::marker::PhantomData;
use std::rc::Rc;

use bellwire_core::Error;
use bellwire_core::proto::{
    Completion, Config, EndpointId, Envelope, Filter, MAX_EAGER_BYTES, MessageId, Platform,
    Progress, RecvBuffer, RequestId, SendBuffer, Stats, Worker,
};
use bellwire_hal::Clock;

use super::Fixture;
use super::bench::Bench;
use super::buffer::{Buffer, noise};
use super::heap::Heap;
use super::time::Time;

pub(crate) struct On<F>(PhantomData<F>);

impl<F: Fixture> Platform for On<F> {
    type Source = Heap;
    type Clock = Time;
    type Transport = F::Transport;
}

/// A worker, and its endpoint to the other side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Side {
    pub(crate) node: usize,
    pub(crate) peer: EndpointId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    Tagged,
    Synchronous,
    /// With a header of this many bytes.
    Active(usize),
}

impl Way {
    pub(crate) fn send<P: Platform>(
        self,
        worker: &mut Worker<P>,
        peer: EndpointId,
        tag: u64,
        bytes: SendBuffer,
    ) -> Started {
        match self {
            Self::Tagged => worker.send(peer, tag, bytes),
            Self::Synchronous => worker.send_sync(peer, tag, bytes),
            Self::Active(len) => worker.send_active(peer, tag as u16, payload(!tag, len), bytes),
        }
    }
}

pub(crate) type Started = Result<Option<RequestId>, Error>;

/// An operation that has been accepted. It has no request if it ended at once.
#[derive(Debug)]
#[must_use]
pub(crate) struct Op {
    pub(crate) node: usize,
    pub(crate) id: Option<RequestId>,
    pub(crate) buffer: Rc<Buffer>,
}

pub(crate) struct Node<F: Fixture> {
    pub(super) worker: Option<Worker<On<F>>>,
    address: F::Address,
    pub(crate) heap: Heap,
    pub(crate) failures: Vec<(EndpointId, Error)>,
    pub(crate) is_stopped: bool,
    asleep_until_ns: Option<u64>,
}

pub(crate) struct Rig<F: Fixture> {
    pub(crate) nodes: Vec<Node<F>>,
    /// Whether an idle worker arms, and is not polled until its signal, its deadline or a call.
    pub(crate) sleeps: bool,
    pub(crate) fixture: F,
    config: Config,
    buffers: Vec<Rc<Buffer>>,
    /// Buffers that have been handed back and wiped.
    returned: Vec<Rc<Buffer>>,
    /// Whatever else must outlast the workers.
    pub(crate) kept: Vec<Rc<dyn Any>>,
    pub(crate) time: Time,
}

/// The payload of the test's message with this tag.
pub(crate) fn payload(tag: u64, len: usize) -> &'static [u8] {
    noise(tag as usize, len)
}

/// The longest payload of a frame that a worker sends.
pub(crate) fn frame_bytes<F: Fixture>() -> usize {
    let (bench, end, _) = Bench::<F>::pair();
    bench.limit(end).min(MAX_EAGER_BYTES)
}

/// The sizes on each side of every limit at which a message changes its way.
pub(crate) fn sizes<F: Fixture>() -> Vec<usize> {
    let (frame, threshold) = (frame_bytes::<F>(), Config::default().rendezvous_threshold);
    let limits = [1, 8, 16, 32, 48, 64, 4096, frame, 2 * frame, threshold, MAX_EAGER_BYTES];
    let near = limits.into_iter().flat_map(|limit| limit - 1..=limit + 1);
    let mut sizes: Vec<_> = near.chain([17 * frame.min(8192) + 1, F::LONG_BYTES]).collect();
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

pub(crate) fn with_threshold(rendezvous_threshold: usize) -> Config {
    let mut config = Config::default();
    config.rendezvous_threshold = rendezvous_threshold;
    config
}

impl<F: Fixture> Rig<F> {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            nodes: Vec::new(),
            sleeps: false,
            fixture: F::new(),
            config,
            buffers: Vec::new(),
            returned: Vec::new(),
            kept: Vec::new(),
            time: Time::new(F::IS_REAL_TIME),
        }
    }

    /// A rig with both sides of an open connection.
    pub(crate) fn pair(config: Config) -> (Self, Side, Side) {
        let mut rig = Self::new(config);
        let (a, b) = (rig.add(), rig.add());
        let (a, b) = rig.join(a, b);
        (rig, a, b)
    }

    pub(crate) fn add(&mut self) -> usize {
        if !F::IS_LOOPBACK || self.nodes.is_empty() {
            let ((transport, address), heap) = (self.fixture.transport(), Heap::new());
            self.config.seed += 1 << 20;
            self.nodes.push(Node {
                worker: Some(Worker::new(heap.clone(), self.time.clone(), transport, self.config)),
                address,
                heap,
                failures: Vec::new(),
                is_stopped: false,
                asleep_until_ns: None,
            });
        }
        self.nodes.len() - 1
    }

    pub(crate) fn worker(&mut self, node: usize) -> &mut Worker<On<F>> {
        self.nodes[node].asleep_until_ns = None;
        self.nodes[node].worker.as_mut().unwrap()
    }

    pub(crate) fn stats(&self, side: Side) -> Stats {
        self.nodes[side.node].worker.as_ref().unwrap().stats()
    }

    pub(crate) fn connect(&mut self, node: usize, to: usize) -> Side {
        let mut worker = self.nodes[node].worker.take().unwrap();
        let peer = worker.connect(self.nodes[to].address.borrow()).unwrap();
        (self.nodes[node].worker, self.nodes[node].asleep_until_ns) = (Some(worker), None);
        Side { node, peer }
    }

    /// Connects, and has the other side learn its endpoint from a first message.
    pub(crate) fn join(&mut self, a: usize, b: usize) -> (Side, Side) {
        const HELLO: u64 = 0x4e11_0000;
        let a = self.connect(a, b);
        let (send, recv) = (self.send(a, HELLO, 0), self.try_recv(b, HELLO.into(), 0).unwrap());
        let b = Side { node: b, peer: self.expect(recv, HELLO, 0).peer };
        self.sent(send);
        let (send, recv) = (self.send(b, HELLO, 0), self.recv(a, HELLO, 0));
        assert_eq!(self.expect(recv, HELLO, 0).peer, a.peer);
        self.sent(send);
        (a, b)
    }

    /// Drops a worker in the middle of whatever it is doing.
    pub(crate) fn kill(&mut self, node: usize) {
        self.nodes[node].worker = None;
        assert_eq!(self.nodes[node].heap.live_chunks(), 0, "a dropped worker kept memory");
    }

    pub(super) fn lend(&mut self, buffer: Buffer) -> Rc<Buffer> {
        self.buffers.push(Rc::new(buffer));
        self.buffers.last().unwrap().clone()
    }

    /// Starts any operation that reads a buffer.
    pub(crate) fn reading(
        &mut self,
        node: usize,
        buffer: Buffer,
        start: impl FnOnce(&mut Worker<On<F>>, SendBuffer) -> Started,
    ) -> Result<Op, Error> {
        let buffer = self.lend(buffer);
        // SAFETY: the rig drops its buffers after its workers.
        let id = start(self.worker(node), unsafe { buffer.to_send() })?;
        if id.is_none() {
            buffer.wipe();
        }
        Ok(Op { node, id, buffer })
    }

    /// Starts any operation that writes one.
    pub(crate) fn writing(
        &mut self,
        node: usize,
        buffer: Buffer,
        start: impl FnOnce(&mut Worker<On<F>>, RecvBuffer) -> Started,
    ) -> Result<Op, Error> {
        let buffer = self.lend(buffer);
        // SAFETY: as in `reading`.
        let id = start(self.worker(node), unsafe { buffer.to_recv() })?;
        Ok(Op { node, id, buffer })
    }

    /// Starts any operation that has none.
    pub(crate) fn start(
        &mut self,
        node: usize,
        start: impl FnOnce(&mut Worker<On<F>>) -> Started,
    ) -> Result<Op, Error> {
        self.writing(node, Buffer::blank(0), |worker, _| start(worker))
    }

    pub(crate) fn try_send(
        &mut self,
        side: Side,
        way: Way,
        tag: u64,
        len: usize,
    ) -> Result<Op, Error> {
        self.send_from(side, way, tag, Buffer::copy_of(payload(tag, len)))
    }

    pub(crate) fn send_from(
        &mut self,
        Side { node, peer }: Side,
        way: Way,
        tag: u64,
        buffer: Buffer,
    ) -> Result<Op, Error> {
        self.reading(node, buffer, |worker, bytes| way.send(worker, peer, tag, bytes))
    }

    pub(crate) fn send(&mut self, side: Side, tag: u64, len: usize) -> Op {
        self.try_send(side, Way::Tagged, tag, len).unwrap()
    }

    /// A send that costs the test no memory.
    pub(crate) fn send_static(&mut self, side: Side, tag: u64, len: usize) -> Option<RequestId> {
        self.worker(side.node).send(side.peer, tag, SendBuffer::new(payload(tag, len))).unwrap()
    }

    pub(crate) fn try_recv(
        &mut self,
        node: usize,
        filter: Filter,
        len: usize,
    ) -> Result<Op, Error> {
        self.writing(node, Buffer::blank(len), |worker, room| worker.recv(filter, room).map(Some))
    }

    pub(crate) fn recv(&mut self, side: Side, filter: impl Into<Filter>, len: usize) -> Op {
        self.try_recv(side.node, filter.into(), len).unwrap()
    }

    pub(crate) fn recv_claimed(
        &mut self,
        Side { node, .. }: Side,
        message: MessageId,
        len: usize,
    ) -> Result<Op, Error> {
        let buffer = Buffer::blank(len);
        self.writing(node, buffer, |worker, room| worker.recv_claimed(message, room).map(Some))
    }

    pub(crate) fn cancel(&mut self, op: &Op) -> bool {
        op.id.is_some_and(|id| self.worker(op.node).cancel(id))
    }

    pub(crate) fn has_ended(&self, op: &Op) -> bool {
        op.id.is_none_or(|id| self.nodes[op.node].worker.as_ref().unwrap().has_ended(id))
    }

    #[track_caller]
    pub(crate) fn wait_for(&mut self, node: usize, id: RequestId) -> Completion {
        self.until(&mut |rig| rig.nodes[node].worker.as_ref().unwrap().has_ended(id));
        let completion = self.worker(node).take(id).unwrap();
        assert_eq!(self.worker(node).take(id), None, "ended twice");
        completion
    }

    /// Waits for an operation's end. Its buffer is wiped, and must stay so.
    #[track_caller]
    pub(crate) fn end(&mut self, op: Op) -> Result<(), Error> {
        let result = op.id.map_or(Ok(()), |id| self.wait_for(op.node, id).result);
        self.take_back(op.buffer);
        result
    }

    pub(super) fn take_back(&mut self, buffer: Rc<Buffer>) {
        buffer.wipe();
        self.returned.push(buffer);
    }

    #[track_caller]
    pub(crate) fn sent(&mut self, send: Op) {
        assert_eq!(self.end(send), Ok(()));
    }

    /// Waits for a receive's end. Unless it fails, it must have as much of the message as fits.
    #[track_caller]
    pub(crate) fn received(&mut self, recv: Op, tag: u64, len: usize) -> Result<Envelope, Error> {
        let Completion { envelope, result, .. } = self.wait_for(recv.node, recv.id.unwrap());
        let fitting = len.min(recv.buffer.len());
        assert!(recv.buffer.is_blank_from(fitting), "written past the message");
        if let Ok(()) | Err(Error::Truncated) = result {
            assert_eq!((envelope.tag, envelope.len, result.is_ok()), (tag, len, fitting == len));
            assert!(recv.buffer.holds(payload(tag, fitting)), "wrong bytes in {envelope:?}");
        }
        self.take_back(recv.buffer);
        result.map(|()| envelope)
    }

    #[track_caller]
    pub(crate) fn expect(&mut self, recv: Op, tag: u64, len: usize) -> Envelope {
        self.received(recv, tag, len).unwrap()
    }

    #[track_caller]
    pub(crate) fn exchange(&mut self, from: Side, to: Side, tag: u64, len: usize) {
        let (recv, send) = (self.recv(to, tag, len), self.send(from, tag, len));
        assert_eq!(self.expect(recv, tag, len).peer, to.peer);
        self.sent(send);
    }

    /// Waits until a message with this tag has begun to arrive.
    #[track_caller]
    pub(crate) fn arrival(&mut self, side: Side, tag: u64) -> Envelope {
        self.until(&mut |rig| rig.worker(side.node).probe(tag.into()).unwrap().is_some());
        self.worker(side.node).probe(tag.into()).unwrap().unwrap()
    }

    /// Waits for the report that the side's endpoint has ended.
    #[track_caller]
    pub(crate) fn failure(&mut self, side: Side) -> Error {
        self.until(&mut |rig| !rig.nodes[side.node].failures.is_empty());
        let (peer, cause) = self.nodes[side.node].failures.remove(0);
        assert_eq!(peer, side.peer);
        cause
    }

    /// Gives the fixture and each worker a turn. Returns whether anything happened.
    pub(crate) fn step(&mut self) -> bool {
        let mut was_busy = self.fixture.drive();
        for node in self.nodes.iter_mut().filter(|node| !node.is_stopped) {
            let Some(worker) = &mut node.worker else { continue };
            if node.asleep_until_ns.is_some_and(|until_ns| {
                self.time.now_ns() < until_ns
                    && !self.fixture.is_signalled(&node.address, worker.transport())
            }) {
                continue;
            }
            let progress = worker.poll();
            if let Progress::Failed(peer, cause) = progress {
                node.failures.push((peer, cause));
            }
            was_busy |= progress != Progress::Idle;
            node.asleep_until_ns = (self.sleeps && progress == Progress::Idle && worker.arm())
                .then(|| worker.deadline_ns().unwrap_or(u64::MAX));
        }
        was_busy
    }

    #[track_caller]
    pub(crate) fn until(&mut self, is_done: &mut dyn FnMut(&mut Self) -> bool) {
        self.time.clone().run(&mut || (!is_done(self)).then(|| self.step()));
    }

    #[track_caller]
    pub(crate) fn settle(&mut self) {
        self.time.clone().run_until_quiet(&mut || self.step());
    }

    fn all_workers(&mut self, test: impl FnMut(&mut Worker<On<F>>) -> bool) -> bool {
        self.nodes.iter_mut().filter_map(|node| node.worker.as_mut()).all(test)
    }
}

impl<F: Fixture> Drop for Rig<F> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        self.sleeps = false;
        for node in &mut self.nodes {
            assert_eq!(node.failures, [], "an endpoint failed");
            (node.is_stopped, node.asleep_until_ns) = (false, None);
        }
        self.until(&mut |rig| rig.all_workers(|worker| worker.stats().pending_requests == 0));
        self.all_workers(|worker| {
            let Stats { unexpected_messages, unexpected_bytes, pool_elements, .. } = worker.stats();
            assert_eq!([unexpected_messages, unexpected_bytes, pool_elements], [0; 3]);
            assert!(worker.shut_down(), "a worker with no operations still has a buffer");
            true
        });
        self.until(&mut |rig| rig.all_workers(|worker| worker.stats().endpoints == 0));
        (0..self.nodes.len()).for_each(|node| self.kill(node));
        assert!(self.returned.iter().all(|buffer| buffer.holds(&[])), "written after its end");
    }
}
