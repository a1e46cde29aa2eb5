//! Tag matching against two plain lists, each searched from the front.

#[path = "common/buffer.rs"]
mod buffer;
mod common;
#[path = "common/script.rs"]
mod script;

use bellwire_core::Error;
use bellwire_core::proto::{Config, EndpointId, Envelope, Filter, RequestId, Worker};
use bellwire_core::transport::{Event, Link};
use buffer::Buffer;
use common::Heap;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use script::{Script, Scripted};

const PEERS: Link = 3;

#[derive(Clone, Copy, Debug)]
struct Wish {
    tag: u64,
    mask: u64,
    from: Option<Link>,
}

#[derive(Clone, Copy, Debug)]
struct Message {
    from: Link,
    tag: u64,
    /// Its place in the order of arrival, which is also its payload.
    number: u64,
}

impl Wish {
    fn accepts(self, message: Message) -> bool {
        message.tag & self.mask == self.tag & self.mask
            && self.from.is_none_or(|link| link == message.from)
    }
}

#[derive(Clone, Debug)]
enum Step {
    Arrive(Link, u64),
    Recv(Wish),
    Probe(Wish),
    Claim(Wish),
    Cancel(Index),
    Die(Link),
}

/// Spreads five bits over a word, so that tags often meet and every part of the hash counts.
fn spread(bits: u64) -> u64 {
    [0, 1, 31, 32, 63].iter().enumerate().map(|(from, to)| (bits >> from & 1) << to).sum()
}

fn wishes(masks: Vec<u64>) -> impl Strategy<Value = Wish> + Clone {
    let from = prop_oneof![2 => Just(None), 1 => (0..PEERS).prop_map(Some)];
    (0..32u64, prop::sample::select(masks), from).prop_map(|(bits, mask, from)| Wish {
        tag: spread(bits),
        mask,
        from,
    })
}

/// Phases in which one of the two lists grows long, with one mask or with more than have a table.
fn steps() -> impl Strategy<Value = Vec<Step>> {
    let mask = prop_oneof![3 => Just(u64::MAX), 1 => Just(0), 6 => (0..32u64).prop_map(spread)];
    let masks = prop_oneof![vec(mask.clone(), 1..3), vec(mask, 3..24)];
    let phase = (masks, 1..40u32, 1..40u32).prop_flat_map(|(masks, arrivals, receives)| {
        let wish = wishes(masks);
        let step = prop_oneof![
            arrivals * arrivals => (0..PEERS, 0..32u64).prop_map(|(link, bits)| Step::Arrive(link, spread(bits))),
            receives * receives => wish.clone().prop_map(Step::Recv),
            100 => wish.clone().prop_map(Step::Probe),
            30 => wish.prop_map(Step::Claim),
            50 => any::<Index>().prop_map(Step::Cancel),
            1 => (0..PEERS).prop_map(Step::Die),
        ];
        vec(step, 0..150)
    });
    vec(phase, 1..5).prop_map(|phases| phases.concat())
}

struct Posted {
    wish: Wish,
    id: RequestId,
    buffer: Buffer,
}

struct Both {
    worker: Worker<Scripted>,
    script: Script,
    peers: Vec<EndpointId>,
    is_dead: [bool; PEERS as usize],
    posted: Vec<Posted>,
    unexpected: Vec<Message>,
}

impl Both {
    fn new() -> Self {
        let script = Script::default();
        let mut worker = script.worker(Heap::new(), Config::default());
        let peers = (0..PEERS).map(|link| script.open(&mut worker, link)).collect();
        let (posted, unexpected) = (Vec::new(), Vec::new());
        Self { worker, script, peers, is_dead: Default::default(), posted, unexpected }
    }

    fn filter(&self, Wish { tag, mask, from }: Wish) -> Filter {
        let filter = Filter::masked(tag, mask);
        from.map_or(filter, |link| filter.sent_by(self.peers[link as usize]))
    }

    /// Where the message is that a wish meets.
    fn look_up(&self, wish: Wish) -> Result<Option<usize>, Error> {
        match self.unexpected.iter().position(|&message| wish.accepts(message)) {
            None if wish.from.is_some_and(|link| self.is_dead[link as usize]) => {
                Err(Error::PeerDied)
            }
            place => Ok(place),
        }
    }

    fn check_envelope(&self, envelope: Envelope, message: Message) {
        assert_eq!((envelope.peer, envelope.tag), (self.peers[message.from as usize], message.tag));
    }

    fn check_received(&mut self, id: RequestId, buffer: &Buffer, message: Message) {
        let completion = self.worker.take(id).expect("the receive has not met its message");
        self.check_envelope(completion.into_result().unwrap(), message);
        assert!(buffer.holds(&message.number.to_le_bytes()), "not {message:?}");
    }

    fn check_failed(&mut self, Posted { id, buffer, .. }: Posted, cause: Error) {
        assert_eq!(self.worker.take(id).map(|completion| completion.result), Some(Err(cause)));
        assert!(buffer.holds(&[]));
    }

    fn arrive(&mut self, message: Message) {
        let header = script::header(script::TAG, 8, message.tag);
        self.script.feed(&mut self.worker, message.from, header, &message.number.to_le_bytes());
        match self.posted.iter().position(|posted| posted.wish.accepts(message)) {
            Some(place) => {
                let Posted { id, buffer, .. } = self.posted.remove(place);
                self.check_received(id, &buffer, message);
            }
            None => self.unexpected.push(message),
        }
    }

    fn recv(&mut self, wish: Wish) {
        let buffer = Buffer::blank(8);
        // SAFETY: the buffer is kept until the receive has ended, or the worker has been dropped.
        let started = self.worker.recv(self.filter(wish), unsafe { buffer.to_recv() });
        match self.look_up(wish) {
            Ok(Some(place)) => {
                let message = self.unexpected.remove(place);
                self.check_received(started.unwrap(), &buffer, message);
            }
            Ok(None) => self.posted.push(Posted { wish, id: started.unwrap(), buffer }),
            Err(cause) => assert_eq!(started, Err(cause)),
        }
    }

    fn probe(&mut self, wish: Wish) {
        let (found, place) = (self.worker.probe(self.filter(wish)), self.look_up(wish));
        assert_eq!(found.map(|it| it.is_some()), place.map(|it| it.is_some()));
        if let (Ok(Some(envelope)), Ok(Some(place))) = (found, place) {
            self.check_envelope(envelope, self.unexpected[place]);
        }
    }

    fn claim(&mut self, wish: Wish) {
        let (found, place) = (self.worker.claim(self.filter(wish)), self.look_up(wish));
        assert_eq!(found.map(|it| it.is_some()), place.map(|it| it.is_some()));
        if let (Ok(Some((claimed, _))), Ok(Some(place))) = (found, place) {
            let (message, buffer) = (self.unexpected.remove(place), Buffer::blank(8));
            // SAFETY: the message is whole, so the receive ends at once.
            let id = self.worker.recv_claimed(claimed, unsafe { buffer.to_recv() }).unwrap();
            self.check_received(id, &buffer, message);
        }
    }

    fn die(&mut self, link: Link) {
        self.is_dead[link as usize] = true;
        self.script.report(&mut self.worker, Event::Failed(link, Error::PeerDied));
        let doomed = self.posted.extract_if(.., |posted| posted.wish.from == Some(link));
        for posted in doomed.collect::<Vec<_>>() {
            self.check_failed(posted, Error::PeerDied);
        }
    }

    fn apply(&mut self, number: u64, step: Step) {
        match step {
            Step::Arrive(link, _) | Step::Die(link) if self.is_dead[link as usize] => {}
            Step::Arrive(from, tag) => self.arrive(Message { from, tag, number }),
            Step::Recv(wish) => self.recv(wish),
            Step::Probe(wish) => self.probe(wish),
            Step::Claim(wish) => self.claim(wish),
            Step::Cancel(_) if self.posted.is_empty() => {}
            Step::Cancel(index) => {
                let posted = self.posted.remove(index.index(self.posted.len()));
                assert!(self.worker.cancel(posted.id));
                self.check_failed(posted, Error::Cancelled);
            }
            Step::Die(link) => self.die(link),
        }
        let stats = self.worker.stats();
        assert_eq!(stats.pending_requests, self.posted.len());
        assert_eq!(stats.unexpected_messages, self.unexpected.len());
    }
}

proptest! {
    #![proptest_config(common::seeded())]

    #[test]
    fn matches_like_two_plain_lists(steps in steps()) {
        let mut both = Both::new();
        (0..).zip(steps).for_each(|(number, step)| both.apply(number, step));
        while !both.unexpected.is_empty() {
            both.apply(0, Step::Recv(Wish { tag: 0, mask: 0, from: None }));
        }
        assert_eq!(both.worker.stats().pool_elements, 0);
    }
}
