//! Any frames from two peers, into a worker that has operations under way with them and with a
//! third, honest one. Only the sender's endpoint may suffer, no buffer is written outside its
//! operation, every operation ends once, and the pools are whole afterwards. The worker serves a
//! region that may be written and one that may not, and has one-sided operations under way too.

#![no_main]

#[path = "../../core/tests/common/buffer.rs"]
mod buffer;
#[path = "../../core/tests/common/heap.rs"]
mod common;
#[path = "../../core/tests/common/script.rs"]
mod script;

use std::collections::BTreeSet;

use bellwire_core::Error;
use bellwire_core::memory::Arena;
use bellwire_core::proto::{
    Channel, Config, EndpointId, Fetched, Fill, Filter, MessageId, Progress, Remote, RequestId,
    Signal, Worker,
};
use bellwire_core::region::{Atomic, Directory, Region, Rights};
use bellwire_core::transport::{Event, GetError, Link};
use buffer::{Buffer, to_vec};
use common::Heap;
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use script::{PAYLOAD_BYTES, Script, Scripted};

/// The link of the honest peer. The others are below it.
const HONEST: Link = 2;
const THRESHOLD: usize = 5000;
const LENS: [usize; 12] = [0, 1, 8, 32, 40, 65, 1024, 1057, 2047, 2048, THRESHOLD, 6000];
const REGION_BYTES: usize = 6000;

static ARENA: Arena<4096> = Arena::new();
static REGIONS: Directory = Directory::new(0);

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut input, mut rig) = (Unstructured::new(bytes), Rig::new());
    let bystanders = rig.start();
    while !input.is_empty() && rig.step(&mut input).is_ok() {
        rig.harvest();
    }
    rig.finish(bystanders);
});

/// Usually a length near a limit, and otherwise any number.
fn number(input: &mut Unstructured) -> Result<u64> {
    Ok(match input.arbitrary::<u8>()? {
        255 => input.arbitrary()?,
        254 => input.arbitrary::<u16>()?.into(),
        253 => 64 << 10,
        choice => LENS[usize::from(choice) % LENS.len()] as u64,
    })
}

struct Rig {
    worker: Worker<Scripted>,
    script: Script,
    heap: Heap,
    peers: [EndpointId; 3],
    /// Endpoints that have been replaced, whose streams may still hold bytes.
    former: Vec<EndpointId>,
    /// Every number that a frame may have given a stream.
    streams: BTreeSet<u32>,
    /// Every request that there has been, for frames to name.
    ids: Vec<RequestId>,
    pending: Vec<(RequestId, Buffer)>,
    returned: Vec<Buffer>,
    claimed: Vec<MessageId>,
    /// The first may be revoked, and the second can only be read.
    regions: [Option<Region>; 2],
    memory: [Buffer; 2],
    /// Their tickets, for frames to name.
    tickets: [u64; 2],
}

impl Rig {
    fn new() -> Self {
        let (script, heap, mut config) = (Script::default(), Heap::new(), Config::default());
        (config.rendezvous_threshold, config.unexpected_limit) = (THRESHOLD, 1 << 20);
        (config.credit_messages, config.credit_bytes) = (0, 0);
        let mut worker = script.worker(heap.clone(), config);
        let peers = [0, 1, HONEST].map(|link| script.open(&mut worker, link));
        let (former, streams, ids, pending, returned, claimed) = Default::default();
        let memory = [(); 2].map(|()| Buffer::blank(REGION_BYTES));
        let regions = [(0, Rights::all()), (1, Rights::READ)].map(|(it, rights)| {
            // SAFETY: the memory outlasts the worker, which alone uses the regions.
            unsafe { REGIONS.open(&&ARENA, memory[it].raw(), rights) }.unwrap()
        });
        let ticket =
            |it: &Region| u64::from_le_bytes(it.key().to_bytes()[8..16].try_into().unwrap());
        let (tickets, regions) = (regions.each_ref().map(ticket), regions.map(Some));
        worker.serve(&REGIONS);
        Self {
            worker,
            script,
            heap,
            peers,
            former,
            streams,
            ids,
            pending,
            returned,
            claimed,
            regions,
            memory,
            tickets,
        }
    }

    /// Starts an offer and a receive with each peer, and returns the honest one's.
    fn start(&mut self) -> [RequestId; 2] {
        for link in 0..=HONEST {
            self.send(link, 0, 6000);
            self.recv(Filter::tag(1).sent_by(self.peers[link as usize]), THRESHOLD);
        }
        *self.ids.last_chunk().unwrap()
    }

    fn enter(&mut self, started: Result<Option<RequestId>, Error>, buffer: Buffer) {
        match started {
            Ok(Some(id)) => {
                self.worker.watch(id).unwrap();
                self.ids.push(id);
                self.pending.push((id, buffer));
            }
            _ => self.take_back(buffer),
        }
    }

    fn take_back(&mut self, buffer: Buffer) {
        let state = self.script.state();
        assert!(state.exposed.iter().all(|key| key[1] != buffer.address() as u64));
        assert!(state.gets.iter().all(|get| get.2.addr().get() != buffer.address()));
        buffer.wipe();
        self.returned.push(buffer);
    }

    fn send(&mut self, link: Link, way: u8, len: usize) {
        let (buffer, peer) = (Buffer::blank(len), self.peers[link as usize]);
        // SAFETY: the rig drops its buffers after its worker.
        let bytes = unsafe { buffer.to_send() };
        let started = match way % 3 {
            0 => self.worker.send(peer, 0, bytes),
            1 => self.worker.send_sync(peer, 0, bytes),
            _ => self.worker.send_active(peer, 0, &[7; 100], bytes),
        };
        self.enter(started, buffer);
    }

    fn recv(&mut self, filter: Filter, len: usize) {
        let buffer = Buffer::blank(len);
        // SAFETY: as in `send`.
        let started = self.worker.recv(filter, unsafe { buffer.to_recv() });
        self.enter(started.map(Some), buffer);
    }

    fn recv_claimed(&mut self, message: MessageId, len: usize) {
        let buffer = Buffer::blank(len);
        // SAFETY: as in `send`.
        let started = self.worker.recv_claimed(message, unsafe { buffer.to_recv() });
        self.enter(Ok(Some(started.unwrap())), buffer);
    }

    fn recv_stream(&mut self, (peer, stream): (EndpointId, u32), len: usize, fill: Fill) {
        let buffer = Buffer::blank(len);
        // SAFETY: as in `send`.
        let started = self.worker.recv_stream_on(peer, stream, unsafe { buffer.to_recv() }, fill);
        self.enter(started.map(Some), buffer);
    }

    /// Starts a one-sided operation. The peer is not there to check the key, so any will do.
    fn access(&mut self, peer: EndpointId, way: u8, len: usize) {
        let Some(region) = &self.regions[0] else { return };
        let (remote, buffer, one) =
            (Remote::new(peer, *region.key()), Buffer::blank(len), Atomic::add(1u64));
        // SAFETY: as in `send`.
        let (worker, bytes, room) =
            unsafe { (&mut self.worker, buffer.to_send(), buffer.to_recv()) };
        let started = match way % 9 {
            0 => worker.put(&remote, 0, bytes),
            1 => worker.put_signal(&remote, 0, bytes, Signal::Word(0, one)),
            2 => worker.put_signal(&remote, 0, bytes, Signal::Event(0)),
            3 => worker.get(&remote, 0, room),
            4 => worker.atomic(&remote, 0, one),
            5 => worker.fetch(&remote, 0, one).map(|fetched| match fetched {
                Fetched::Later(id) => Some(id),
                Fetched::Now(_) => panic!("a fetch ended with no answer"),
            }),
            6 => worker.fence(peer).map(|()| None),
            7 => worker.flush(peer),
            _ => worker.flush_all(),
        };
        self.enter(started, buffer);
    }

    fn harvest(&mut self) {
        while let Some((id, completion)) = self.worker.next_completion() {
            let place = self.pending.iter().position(|it| it.0 == id).expect("ended twice");
            let (_, buffer) = self.pending.swap_remove(place);
            let len = completion.envelope.len.min(buffer.len());
            assert!(buffer.is_blank_from(len), "written past the message");
            self.take_back(buffer);
        }
    }

    fn frame(&mut self, link: Link, input: &mut Unstructured) -> Result<()> {
        let kind = match input.arbitrary::<u8>()? {
            255 => input.int_in_range(1..=255)?,
            // On the channel of the collectives.
            choice @ 240.. => (choice % 12 + 1) | 1 << 6,
            choice => choice % 24 + 1,
        };
        let first = number(input)?;
        let word = match input.arbitrary::<u8>()? {
            255 => input.arbitrary()?,
            choice @ ..128 => self.ids[usize::from(choice) % self.ids.len()].to_bits(),
            254 => RequestId::NONE.to_bits(),
            choice @ 192.. => self.tickets[usize::from(choice % 2)],
            choice => u64::from(choice % 4),
        };
        self.streams.extend([first as u32, word as u32]);
        let mut payload = vec![0; number(input)? as usize % (PAYLOAD_BYTES + 1)];
        // No frame has more than four words of its payload looked at.
        for word in payload.chunks_mut(8).take(4) {
            let value = match input.arbitrary::<u8>()? {
                255 => RequestId::NONE.to_bits(),
                254 => number(input)?,
                // The operation and the width of an atomic.
                choice @ 224.. => u64::from(choice % 8) | 4 << (8 + choice / 8 % 2),
                choice => choice.into(),
            };
            word.copy_from_slice(&value.to_le_bytes()[..word.len()]);
        }
        let repeats = if input.arbitrary::<u8>()? == 77 { 300 } else { 1 };
        for _ in 0..repeats {
            self.script.feed(&mut self.worker, link, script::header(kind, first, word), &payload);
        }
        Ok(())
    }

    fn end_get(&mut self, result: Result<(), GetError>) -> Option<()> {
        let (_, token, buffer) = self.script.state().gets.pop()?;
        // SAFETY: the worker lent the buffer until this event.
        unsafe { buffer.cast::<u8>().write_bytes(0xBD, buffer.len()) };
        self.script.report(&mut self.worker, Event::Got(token, result));
        Some(())
    }

    fn release(&mut self, link: Link) {
        while self.end_get(Err(GetError::Unavailable)).is_some() {}
        self.script.report(&mut self.worker, Event::Released(link));
        self.script.state().closed.remove(&link);
    }

    fn take_active(&mut self, is_claimed: bool) -> Option<()> {
        let mut active = self.worker.active()?;
        let seen = active.payload().map(|payload| (to_vec(active.header()), to_vec(payload)));
        let kept = active.keep().ok();
        assert_eq!(seen, kept.map(|kept| (kept.header().to_vec(), kept.payload().to_vec())));
        self.claimed.extend(is_claimed.then(|| active.claim().unwrap()));
        Some(())
    }

    fn step(&mut self, input: &mut Unstructured) -> Result<()> {
        let (action, link) = (input.int_in_range(0..=31)?, input.int_in_range(0..=HONEST - 1)?);
        if action >= 18 {
            return self.frame(link, input);
        }
        let (choice, peer) = (input.arbitrary::<u8>()?, self.peers[link as usize]);
        let len = LENS[usize::from(choice / 4) % LENS.len()];
        let filter = [Filter::ANY, Filter::tag(0), Filter::masked(2, 2), Filter::ANY.sent_by(peer)]
            [usize::from(choice % 4)];
        match action {
            0 => self.send(link, choice, len),
            1 if choice >= 128 => {
                self.recv_stream((peer, 0), len, [Fill::Some, Fill::All][link as usize])
            }
            1 | 2 => self.recv(filter, len),
            3 => self.claimed.extend(self.worker.claim(filter).ok().flatten().map(|it| it.0)),
            4 => _ = self.claimed.pop().map(|message| self.recv_claimed(message, len)),
            5 => _ = self.claimed.pop().map(|message| self.worker.discard(message).unwrap()),
            6 => _ = self.take_active(choice % 2 == 0),
            7 | 17 if self.ids.len() > 6 => {
                let id = self.ids[6 + usize::from(choice / 2) % (self.ids.len() - 6)];
                match (action, choice % 2) {
                    (7, _) => _ = self.worker.cancel(id),
                    (_, 0) => _ = self.worker.interrupt(id),
                    _ => _ = self.worker.set_deadline(id, 0),
                }
            }
            14 | 15 => self.access(peer, input.arbitrary()?, len),
            16 if choice >= 240 => {
                self.regions[0] = None;
                self.memory[0].wipe();
            }
            16 => {
                let buffer = Buffer::blank(len);
                // SAFETY: as in `send`.
                let started = self.worker.send_stream(peer, unsafe { buffer.to_send() });
                self.enter(started, buffer);
            }
            8 => {
                let results = [Ok(()), Err(GetError::Unavailable), Err(GetError::BadBuffer)];
                self.end_get(results[usize::from(choice % 3)]);
            }
            9 => _ = self.script.state().full.insert(link),
            10 if self.script.state().full.remove(&link) => {
                self.script.report(&mut self.worker, Event::Room(link));
            }
            11 => self.worker.close(peer),
            12 if self.script.state().closed.contains(&link) => {
                self.release(link);
                self.former.push(peer);
                self.peers[link as usize] = self.script.open(&mut self.worker, link);
            }
            _ => {
                self.script.state().now_ns += u64::from(choice) * 100_000;
                self.worker.arm();
                self.script.poll(&mut self.worker);
            }
        }
        Ok(())
    }

    fn finish(mut self, [send, recv]: [RequestId; 2]) {
        let honest = self.peers[HONEST as usize];
        assert_eq!(self.worker.pending(honest), Ok(1), "the honest peer suffered");
        assert!([send, recv].iter().all(|id| self.pending.iter().any(|it| it.0 == *id)));
        let done = script::header(script::DONE, 0, send.to_bits());
        self.script.feed(&mut self.worker, HONEST, done, &[]);
        self.script.feed(&mut self.worker, HONEST, script::header(script::TAG, 2, 1), b"hi");
        let ended = [send, recv].map(|id| self.worker.has_ended(id));
        assert_eq!(ended, [true; 2], "the honest peer's operations are stuck");

        self.worker.shut_down();
        (0..=HONEST).for_each(|link| self.release(link));
        assert_eq!(self.script.poll(&mut self.worker), Progress::Idle);
        while self.take_active(false).is_some() {}
        for peer in [&self.former[..], &self.peers].concat() {
            for stream in self.streams.clone() {
                while self.worker.stream_piece_on(peer, stream) != 0 {
                    self.recv_stream((peer, stream), 64 << 10, Fill::Some);
                }
            }
        }
        for channel in [Channel::USER, Channel::COLLECTIVE] {
            while let Some((message, _)) = self.worker.claim(Filter::ANY.on(channel)).unwrap() {
                self.claimed.push(message);
            }
        }
        self.claimed.drain(..).for_each(|message| self.worker.discard(message).unwrap());
        self.pending.iter().for_each(|(id, _)| _ = self.worker.cancel(*id));
        self.harvest();
        assert!(self.pending.is_empty(), "an operation never ended");
        let mut stats = self.worker.stats();
        (stats.fetched_bytes, stats.streamed_bytes) = (0, 0);
        assert_eq!(stats, Default::default());
        drop(self.worker);
        assert_eq!(self.heap.live_chunks(), 0);
        assert!(self.returned.iter().all(|buffer| buffer.holds(&[])), "written out of turn");
        let [open, read_only] = &self.memory;
        let writable = if self.regions[0].is_some() { REGION_BYTES } else { 0 };
        assert!(open.is_blank_from(writable) && read_only.holds(&[]), "written without the right");
    }
}
