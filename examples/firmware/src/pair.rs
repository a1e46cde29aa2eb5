//! Two workers that share a core, and the traffic between them.

use core::ptr::NonNull;
use core::slice;

use bellwire_core::Error;
use bellwire_core::proto::{
    Completion, EndpointId, Filter, Progress, RecvBuffer, RequestId, SendBuffer,
};

use crate::board;
use crate::node::{MESSAGE_BYTES, Node};

const SIDES: [usize; 2] = [0, 1];

pub struct Pair {
    pub nodes: [Node; 2],
    peers: [EndpointId; 2],
    /// Why each side's endpoint has ended.
    failures: [Option<Error>; 2],
    /// The next message's. No two have the same tag, or the same bytes.
    tag: u64,
    pub verified_messages: u32,
    pub verified_bytes: usize,
    pub naps: u32,
}

/// Word `index` of the message with `tag`.
fn word(tag: u64, index: usize) -> u64 {
    (tag << 32 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Pair {
    pub fn new(nodes: [Node; 2]) -> Self {
        let (peers, failures) = ([EndpointId::NONE; 2], [None; 2]);
        Self { nodes, peers, failures, tag: 1, verified_messages: 0, verified_bytes: 0, naps: 0 }
    }

    /// Both sides connect at once, and the handshake is over when a message has gone each way.
    pub fn connect(&mut self) {
        for side in SIDES {
            let address = self.nodes[1 - side].worker.transport().address();
            self.peers[side] = self.nodes[side].worker.connect(&address).unwrap();
        }
        self.failures = [None; 2];
        self.exchange(8, false);
    }

    /// Sends every power of two from 8 B to 1 MiB each way, ahead of its receive and behind it.
    pub fn exchange_all_sizes(&mut self) {
        for len in (3..=MESSAGE_BYTES.ilog2()).map(|power| 1 << power) {
            self.exchange(len, false);
            self.exchange(len, true);
        }
    }

    /// Stops a queue pair under a transfer, and returns what the sender is told. Both of the
    /// transfer's requests must end, and both endpoints.
    pub fn break_a_queue(&mut self) -> Error {
        let send =
            self.send(0, self.tag, MESSAGE_BYTES).expect("a long send waits for its receiver");
        self.wait_for_arrival(1, self.tag);
        let loader = self.nodes[0].worker.transport().control_plane();
        loader.queues().iter().for_each(|&qp| loader.nic().fail(qp).unwrap());
        let recv = self.recv(1, self.tag, MESSAGE_BYTES);
        self.tag += 1;

        let (sent, received) = (self.finish(0, send).result, self.finish(1, recv).result);
        self.wait(|pair| pair.failures[0].and(pair.failures[1]));
        // A stopped queue pair does not answer the receiver's read.
        assert!(matches!(received, Err(Error::PeerSilent | Error::Queue(_))), "{received:?}");
        assert!(matches!(sent, Err(Error::Queue(_))), "{sent:?}");
        self.wait(|pair| {
            pair.nodes.iter().all(|it| it.worker.stats().endpoints == 0).then_some(())
        });
        sent.unwrap_err()
    }

    /// Moves `len` bytes each way at once, and checks them all.
    fn exchange(&mut self, len: usize, is_unexpected: bool) {
        let first = self.tag;
        self.tag += 2;
        let (outgoing, incoming) = (|side| first + side as u64, |side| first + 1 - side as u64);
        let post = |pair: &mut Self| SIDES.map(|side| pair.recv(side, incoming(side), len));

        let early = (!is_unexpected).then(|| post(self));
        let sends = SIDES.map(|side| self.send(side, outgoing(side), len));
        let receives = early.unwrap_or_else(|| {
            SIDES.into_iter().for_each(|side| self.wait_for_arrival(side, incoming(side)));
            post(self)
        });
        for side in SIDES {
            if let Some(send) = sends[side] {
                self.finish(side, send).result.unwrap();
            }
            let envelope = self.finish(side, receives[side]).into_result().unwrap();
            assert_eq!(
                (envelope.peer, envelope.tag, envelope.len),
                (self.peers[side], incoming(side), len)
            );
            // SAFETY: the receive has ended.
            let bytes = unsafe { slice::from_raw_parts(self.nodes[side].inbox.as_ptr(), len) };
            for (index, &got) in bytes.as_chunks().0.iter().enumerate() {
                assert!(
                    got == word(envelope.tag, index).to_ne_bytes(),
                    "word {index} of {len} bytes"
                );
            }
            self.verified_messages += 1;
            self.verified_bytes += len;
        }
    }

    fn send(&mut self, side: usize, tag: u64, len: usize) -> Option<RequestId> {
        let Node { worker, outbox, .. } = &mut self.nodes[side];
        let mut message = NonNull::slice_from_raw_parts(*outbox, len);
        // SAFETY: the last send has ended.
        for (index, bytes) in unsafe { message.as_mut() }.as_chunks_mut().0.iter_mut().enumerate() {
            *bytes = word(tag, index).to_ne_bytes();
        }
        // SAFETY: the caller finishes this send before the next.
        worker.send(self.peers[side], tag, unsafe { SendBuffer::from_raw(message) }).unwrap()
    }

    fn recv(&mut self, side: usize, tag: u64, len: usize) -> RequestId {
        let Node { worker, inbox, .. } = &mut self.nodes[side];
        // SAFETY: the caller finishes this receive before it reads the inbox, or starts another.
        let buffer = unsafe { RecvBuffer::from_raw(NonNull::slice_from_raw_parts(*inbox, len)) };
        worker.recv(Filter::tag(tag).sent_by(self.peers[side]), buffer).unwrap()
    }

    fn wait_for_arrival(&mut self, side: usize, tag: u64) {
        let filter = Filter::tag(tag).sent_by(self.peers[side]);
        self.wait(|pair| pair.nodes[side].worker.probe(filter).unwrap());
    }

    fn finish(&mut self, side: usize, request: RequestId) -> Completion {
        self.wait(|pair| pair.nodes[side].worker.take(request))
    }

    fn wait<T>(&mut self, mut outcome: impl FnMut(&mut Self) -> Option<T>) -> T {
        let mut is_idle = false;
        loop {
            if let Some(outcome) = outcome(self) {
                return outcome;
            }
            if is_idle && board::HAS_INTERRUPT {
                self.nap();
            }
            is_idle = self.poll();
        }
    }

    /// Returns whether both workers were idle.
    fn poll(&mut self) -> bool {
        let mut is_idle = true;
        for (node, failure) in self.nodes.iter_mut().zip(&mut self.failures) {
            let progress = node.worker.poll();
            if let Progress::Failed(_, cause) = progress {
                *failure = Some(cause);
            }
            is_idle &= progress == Progress::Idle;
        }
        is_idle
    }

    fn nap(&mut self) {
        if self.nodes.iter_mut().all(|node| node.worker.arm()) {
            board::sleep(self.nodes.iter().filter_map(|node| node.worker.deadline_ns()).min());
            self.naps += 1;
        }
    }
}
