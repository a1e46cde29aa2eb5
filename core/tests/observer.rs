//! Counters and trace events against what a worker was made to do.

#[path = "common/heap.rs"]
mod heap;

use std::cell::Cell;

use bellwire_core::Error;
use bellwire_core::proto::{
    Config, EndpointId, Filter, Platform, Progress, RecvBuffer, RequestId, SendBuffer, Worker,
};
use bellwire_core::trace::{Dump, Event, Ring};
use bellwire_core::transport::Loopback;
use heap::Heap;

/// Its clock advances by a nanosecond whenever it is read.
#[derive(Default)]
struct Board(Cell<u64>);

impl bellwire_hal::Clock for Board {
    fn now_ns(&self) -> u64 {
        self.0.replace(self.0.get() + 1)
    }
}

impl Platform for Board {
    type Source = Heap;
    type Clock = Self;
    type Transport = Loopback<Heap>;
}

static BYTES: [u8; 100_000] = [0; _];

fn worker() -> Worker<Board> {
    let mut config = Config::default();
    (config.credit_messages, config.credit_bytes) = (256, 128 << 10);
    Worker::new(Heap::new(), Board::default(), Loopback::new(Heap::new()), config)
}

fn settle(worker: &mut Worker<Board>) {
    while worker.poll() != Progress::Idle {}
}

fn send(worker: &mut Worker<Board>, peer: EndpointId, tag: u64, len: usize) {
    if let Some(request) = worker.send(peer, tag, SendBuffer::new(&BYTES[..len])).unwrap() {
        worker.detach(request).unwrap();
    }
}

/// A receive with no room, which truncates all but an empty message.
fn post(worker: &mut Worker<Board>, tag: u64) -> RequestId {
    // SAFETY: there are no bytes to write.
    worker.recv(Filter::tag(tag), unsafe { RecvBuffer::from_raw((&mut [][..]).into()) }).unwrap()
}

#[test]
fn messages_and_bytes_are_counted_across_grants_and_connections() {
    let (mut worker, mut messages, mut bytes) = (worker(), 0, 0);
    for _ in 0..3 {
        let itself = worker.connect(&()).unwrap();
        for len in [0, 8, 65, 16_000, BYTES.len()].repeat(200) {
            send(&mut worker, itself, 1, len);
            let request = post(&mut worker, 1);
            settle(&mut worker);
            assert_eq!(worker.take(request).unwrap().envelope.len, len);
            (messages, bytes) = (messages + 1, bytes + len as u64);
        }
        let endpoints: Vec<_> = worker.endpoint_counters().collect();
        let [it] = endpoints[..] else { panic!("{endpoints:?}") };
        assert_eq!((it.peer, it.sent_messages, it.received_messages), (itself, 1000, 1000));
        worker.close(itself);
        settle(&mut worker);

        let totals = worker.totals();
        assert_eq!([totals.sent_messages, totals.received_messages], [messages; 2]);
        assert_eq!([totals.sent_bytes, totals.received_bytes], [bytes; 2]);
        assert_eq!(worker.endpoint_counters().count(), 0);
    }
}

#[test]
fn a_sender_without_credit_shows_in_queues_pools_and_what_waits() {
    let mut worker = worker();
    let itself = worker.connect(&()).unwrap();
    settle(&mut worker);
    (0..300).for_each(|_| send(&mut worker, itself, 1, 100));
    post(&mut worker, 2);
    settle(&mut worker);

    let it = worker.endpoint_counters().next().unwrap();
    assert_eq!((it.sent_messages, it.credit_messages, it.unexpected_messages), (256, 0, 256));
    assert_eq!((it.queued_requests, it.pending_requests), (44, 44));
    assert!(it.stalls > 0 && it.stalls == worker.totals().stalls);
    let pools: Vec<_> = worker.pool_counters().map(|it| (it.element_bytes, it.used)).collect();
    assert_eq!(pools, [(128, 256)]);

    let count = |what, tag, peer| {
        let all = worker.waiting_operations().chain(worker.waiting_messages());
        all.filter(|it| (it.what, it.tag, it.peer) == (what, Some(tag), peer)).count()
    };
    let peer = Some(itself);
    assert_eq!(
        [count("send", 1, peer), count("message", 1, peer), count("receive", 2, None)],
        [44, 256, 1]
    );
}

#[test]
fn a_trace_tells_what_happened_in_order() {
    let mut worker = worker();
    worker.trace_into(Ring::new(vec![0xA5; 4096].leak()));
    let itself = worker.connect(&()).unwrap();
    settle(&mut worker);
    let (expected, left_over) = (post(&mut worker, 1), post(&mut worker, 3));
    send(&mut worker, itself, 1, 0);
    send(&mut worker, itself, 2, 9);
    settle(&mut worker);
    worker.interrupt(left_over);
    worker.close(itself);

    let [link, request, other] =
        [itself.to_bits(), expected.to_bits(), left_over.to_bits()].map(|bits| bits as u32);
    let dump = Dump::parse(worker.trace().unwrap()).unwrap();
    let (times, events): (Vec<_>, Vec<_>) = dump.records().map(Result::unwrap).unzip();
    assert!(times.is_sorted_by(|earlier, later| earlier < later), "{times:?}");
    let story = [
        Event::Opened { link },
        Event::Posted { request, tag: 1, mask: u64::MAX },
        Event::Posted { request: other, tag: 3, mask: u64::MAX },
        Event::Sent { link, tag: 1, len: 0 },
        Event::Sent { link, tag: 2, len: 9 },
        Event::Arrived { link, tag: 1, len: 0 },
        Event::Succeeded { request },
        Event::Arrived { link, tag: 2, len: 9 },
        Event::Stored { link, tag: 2, len: 9 },
        Event::Failed { request: other, cause: Some(Error::Cancelled) },
        Event::Closed { link, cause: Some(Error::Closed) },
    ];
    assert_eq!(events, story);
}
