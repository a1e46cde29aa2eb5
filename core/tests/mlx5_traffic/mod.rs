//! Random requests through the driver and the model NIC, each checked at both ends.

use std::collections::{BTreeMap, VecDeque};

use bellwire_core::mlx5::{
    AddressVector, Capabilities, Completion, CompletionQueue, Fence, Masked, Operation, Payload,
    PostError, ReceiveQueue, Region, Remote, Request, SendQueue, Sge, SharedReceiveQueue, Syndrome,
    Ticket,
};
use bellwire_nic_model::{Fabric, QpState, Transport};
use fastrand::Rng;

use crate::nic::{Machine, Port, Setup};

/// How many requests are in flight at most. Each has a slot of memory at both ends.
const WINDOW: usize = 24;
const SLOT_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Rc,
    RcShared,
    Dc,
    DcCompact,
    Ud,
}

pub(crate) const KINDS: [Kind; 5] = [Kind::Rc, Kind::RcShared, Kind::Dc, Kind::DcCompact, Kind::Ud];

enum Receives<'f> {
    Own(ReceiveQueue<Port<'f>>),
    Shared(SharedReceiveQueue<Port<'f>>),
}

pub(crate) struct Side<'f> {
    pub(crate) machine: Machine<'f>,
    qp: u32,
    pub(crate) cq: CompletionQueue<Port<'f>>,
    region: Region,
}

impl Side<'_> {
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.region.write(offset, bytes).unwrap();
        self.region.write_back(&self.machine.board, offset, bytes.len()).unwrap();
    }

    fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.region.invalidate(&self.machine.board, offset, len).unwrap();
        self.region.read(offset, &mut bytes).unwrap();
        bytes
    }

    /// A range in two parts, of which either may be empty.
    fn list(&self, offset: usize, len: usize, random: &mut Rng) -> [Sge; 2] {
        let cut = random.usize(..=len);
        [(offset, cut), (offset + cut, len - cut)]
            .map(|(at, len)| self.region.sge(at, len).unwrap())
    }
}

/// A request in flight, and what must be true once it ends.
struct Flight {
    ticket: Ticket,
    offset: usize,
    operation: Operation,
    /// The requester's slot afterwards.
    local: Vec<u8>,
    /// The responder's slot afterwards.
    remote: Vec<u8>,
    /// The reply, if it comes in the completion.
    scattered: Vec<u8>,
}

/// What a receive must bring.
struct Message {
    operation: Operation,
    bytes: Vec<u8>,
    immediate: Option<u32>,
}

/// Requests go from `near` to `far`.
pub(crate) struct Traffic<'f> {
    kind: Kind,
    pub(crate) near: Side<'f>,
    pub(crate) far: Side<'f>,
    pub(crate) sq: SendQueue<Port<'f>>,
    /// An RC responder sends nothing, but a reset must zero its send record too.
    far_sq: Option<SendQueue<Port<'f>>>,
    receives: Receives<'f>,
    to: Option<AddressVector>,
    pub(crate) remote: Remote,
    random: Rng,
    posted: usize,
    flights: VecDeque<Flight>,
    messages: VecDeque<Message>,
    free_buffers: Vec<usize>,
    buffer_of_slot: BTreeMap<u16, usize>,
    pub(crate) failures: Vec<Syndrome>,
}

impl<'f> Traffic<'f> {
    pub(crate) fn new(fabric: &'f Fabric, kind: Kind, setup: Setup, seed: u64) -> Self {
        let [near, far] = [1, 2].map(|id| Machine::new(fabric, id, setup));
        let (near_cq, far_cq) = (near.cq(2 * setup.entries), far.cq(4 * setup.entries));
        let srq = (!matches!(kind, Kind::Rc | Kind::Ud)).then(|| far.srq(&far_cq));
        let (sender, receiver) = match kind {
            Kind::Rc | Kind::RcShared => (Transport::Rc, Transport::Rc),
            Kind::Dc | Kind::DcCompact => (Transport::DcInitiator, Transport::DcTarget { key: 77 }),
            Kind::Ud => (Transport::Ud { qkey: 1 }, Transport::Ud { qkey: 55 }),
        };
        let (sender, receiver) =
            (near.qp(sender, &near_cq, None), far.qp(receiver, &far_cq, srq.as_ref()));
        let to = match kind {
            Kind::Rc | Kind::RcShared => None,
            Kind::Dc => far.path().dc_target(receiver.number, 77).ok(),
            Kind::DcCompact => far.path().compact_dc_target(receiver.number, 77).ok(),
            Kind::Ud => far.path().datagram(receiver.number, 55).ok(),
        };

        let buffers = WINDOW..WINDOW + setup.entries as usize - 1;
        let side = |machine: Machine<'f>, qp, cq| {
            // SAFETY: the machine's descriptors are true.
            let cq = unsafe { CompletionQueue::attach(cq, machine.board) }.unwrap();
            let (region, remote) = machine.region(buffers.end * SLOT_BYTES);
            (Side { machine, qp, cq, region }, remote)
        };
        let (mut near, _) = side(near, sender.number, &near_cq);
        let (mut far, remote) = side(far, receiver.number, &far_cq);
        // SAFETY: as above.
        let (sq, receives) = unsafe {
            let (cq, board) = (&mut far.cq, far.machine.board);
            let receives = match srq {
                Some(srq) => SharedReceiveQueue::attach(&srq, cq, board).map(Receives::Shared),
                None => {
                    ReceiveQueue::attach(&receiver.receive.unwrap(), cq, board).map(Receives::Own)
                }
            };
            (SendQueue::attach(&sender.send.unwrap(), &mut near.cq, near.machine.board), receives)
        };
        let far_sq = receiver.send.map(|send| {
            // SAFETY: as above.
            unsafe { SendQueue::attach(&send, &mut far.cq, far.machine.board) }.unwrap()
        });
        let mut traffic = Self {
            far_sq,
            kind,
            near,
            far,
            sq: sq.unwrap(),
            receives: receives.unwrap(),
            to,
            remote,
            random: Rng::with_seed(seed),
            posted: 0,
            flights: VecDeque::new(),
            messages: VecDeque::new(),
            free_buffers: buffers.map(|slot| slot * SLOT_BYTES).collect(),
            buffer_of_slot: BTreeMap::new(),
            failures: Vec::new(),
        };
        traffic.connect();
        traffic
    }

    fn connect(&mut self) {
        self.refill();
        if self.to.is_none() {
            return self.near.machine.connect(self.near.qp, &self.far.machine, self.far.qp);
        }
        for Side { machine, qp, .. } in [&self.near, &self.far] {
            if machine.nic.state(*qp) == Ok(QpState::Reset) {
                machine.nic.enable(*qp).unwrap();
            }
        }
    }

    fn refill(&mut self) {
        while let Some(buffer) = self.free_buffers.pop() {
            let list = self.far.list(buffer, SLOT_BYTES, &mut self.random);
            let slot = match &mut self.receives {
                Receives::Own(queue) => queue.post(&list),
                Receives::Shared(queue) => queue.post(&list),
            };
            assert_eq!(self.buffer_of_slot.insert(slot.unwrap(), buffer), None);
        }
    }

    fn post(&mut self, choice: u8) {
        let random = &mut self.random.fork();
        let offset = self.posted % WINDOW * SLOT_BYTES;
        let len = random.usize(..=300) >> random.u8(..4);
        let mut noise =
            || std::iter::repeat_with(|| random.u8(..)).take(len + 8).collect::<Vec<_>>();
        let (mut local, mut remote) = (noise(), noise());
        self.near.write(offset, &local);
        self.far.write(offset, &remote);

        let (bytes, cut) = (local[..len].to_vec(), random.usize(..=len));
        let (whole, rest) =
            (self.near.list(offset, len, random), self.near.list(offset + cut, len - cut, random));
        let payload = match random.u8(..4) {
            0 => Payload::inline(&bytes),
            1 => Payload::framed(&bytes[..cut], &bytes[cut..]),
            2 => Payload::gather(&whole),
            _ => Payload::header_and_gather(&bytes[..cut], &rest),
        };
        let at = Remote { address: self.remote.address + offset as u64, ..self.remote };
        let immediate = matches!(choice, 2 | 4).then(|| random.u32(..));
        let width = if choice >= 10 { 4 } else { 8 };
        let reply = self.near.region.sge(offset, width).unwrap();
        let mut scattered = Vec::new();
        let (mut request, operation) = match (choice, immediate) {
            (0, _) => (Request::nop(), Operation::Nop),
            (1, _) => (Request::send(payload), Operation::Send),
            (2, Some(value)) => (Request::send_with_immediate(payload, value), Operation::Send),
            (3, _) => (Request::write(at, payload), Operation::Write),
            (4, Some(value)) => {
                (Request::write_with_immediate(at, payload, value), Operation::Write)
            }
            (5, _) => (Request::read(at, &whole), Operation::Read),
            _ => {
                let old = match width {
                    4 => u32::from_ne_bytes(*remote.first_chunk().unwrap()).into(),
                    _ => u64::from_ne_bytes(*remote.first_chunk().unwrap()),
                };
                let (request, new) = atomic(choice, at, &reply, old, random);
                scattered = old.to_be_bytes()[8 - width..].to_vec();
                local[..width].copy_from_slice(&scattered);
                if width == 4 {
                    remote[..4].copy_from_slice(&(new as u32).to_ne_bytes());
                } else {
                    remote[..8].copy_from_slice(&new.to_ne_bytes());
                    if self.sq.capabilities().contains(Capabilities::HOST_ORDER_REPLIES) {
                        local[..8].copy_from_slice(&old.to_ne_bytes());
                    }
                }
                (request, [Operation::CompareSwap, Operation::FetchAdd][usize::from(choice % 2)])
            }
        };
        if operation == Operation::Write {
            remote[..len].copy_from_slice(&bytes);
        } else if operation == Operation::Read {
            scattered = remote[..len].to_vec();
            local[..len].copy_from_slice(&scattered);
        }

        if let Some(to) = self.to.as_ref().filter(|_| operation != Operation::Nop) {
            request = request.to(to);
        }
        request = match random.u8(..8) {
            0..4 => request.signalled(),
            4 => request.solicited(),
            5 => request.fenced(Fence::Replies),
            _ => request,
        };
        let ticket =
            match if random.bool() { self.sq.post(request) } else { self.sq.enqueue(request) } {
                Err(PostError::Full | PostError::Failed) => return,
                posted => posted.unwrap(),
            };
        self.posted += 1;
        self.flights.push_back(Flight { ticket, offset, operation, local, remote, scattered });
        if operation == Operation::Send || immediate.is_some() {
            let operation = if operation == Operation::Send {
                Operation::Receive
            } else {
                Operation::ReceiveOfWrite
            };
            self.messages.push_back(Message { operation, bytes, immediate });
        }
    }

    fn poll_sends(&mut self) {
        while let Some(completion) = self.near.cq.poll() {
            let ticket = self.sq.complete(&completion).unwrap();
            let (operation, scattered) = (completion.operation(), completion.scattered());
            let ended = self.flights.iter().position(|flight| flight.ticket == ticket).unwrap();
            for mut flight in self.flights.drain(..=ended) {
                assert!(!self.sq.is_outstanding(flight.ticket));
                if flight.ticket == ticket {
                    if let Err(failure) = operation {
                        self.failures.push(failure.syndrome);
                        continue;
                    }
                    assert_eq!(operation, Ok(flight.operation));
                    if let Some(scattered) = scattered.unwrap() {
                        assert_eq!(*scattered, flight.scattered);
                        flight.local.clear();
                    }
                }
                assert_eq!(self.near.read(flight.offset, flight.local.len()), flight.local);
                assert_eq!(self.far.read(flight.offset, flight.remote.len()), flight.remote);
            }
        }
    }

    fn poll_receives(&mut self) {
        while let Some(completion) = self.far.cq.poll() {
            let slot = self.receives.complete(&completion);
            let buffer = self.buffer_of_slot.remove(&slot).unwrap();
            self.free_buffers.push(buffer);
            let Message { operation, bytes, immediate } = self.messages.pop_front().unwrap();
            let gap = if self.kind == Kind::Ud { 40 } else { 0 };
            assert_eq!(
                (completion.operation(), completion.immediate()),
                (Ok(operation), immediate)
            );
            assert_eq!(
                (completion.qpn(), completion.byte_len() as usize),
                (self.far.qp, gap + bytes.len())
            );
            if let Some(scattered) = completion.scattered().unwrap() {
                assert_eq!(*scattered, bytes);
            } else if operation == Operation::Receive {
                assert_eq!(completion.source().qpn, self.near.qp);
                assert_eq!(self.far.read(buffer + gap, bytes.len()), bytes);
            }
        }
    }

    /// Posts `requests` more and sees them end, or stops once a failure has been flushed.
    pub(crate) fn run(&mut self, requests: usize, step: impl Fn()) {
        let (goal, choices) = (self.posted + requests, if self.kind == Kind::Ud { 3 } else { 12 });
        loop {
            // Runs of one kind of request are what the NIC can compress.
            let choice = self.random.u8(..choices);
            for _ in 0..self.random.u8(..12) {
                if self.flights.len().max(self.messages.len()) < WINDOW {
                    // Past the goal, NOPs bring the completion that ends unsignalled requests.
                    match self.posted < goal {
                        true => self.post(choice),
                        false if !self.flights.is_empty() && self.random.u8(..8) == 0 => {
                            self.post(0)
                        }
                        false => {}
                    }
                }
            }
            self.sq.ring();
            step();
            self.poll_sends();
            self.poll_receives();
            // A reliable sender has to wait now and then. A datagram would be lost.
            if self.kind == Kind::Ud || self.random.u8(..16) == 0 {
                self.refill();
            }
            let all_arrived = self.posted >= goal && self.messages.is_empty();
            if self.flights.is_empty() && (all_arrived || self.sq.has_failed()) {
                return;
            }
        }
    }

    /// Resets and reconnects after a failure. A DC target carries on as it is.
    pub(crate) fn recover(&mut self) {
        self.near.machine.nic.reset(self.near.qp).unwrap();
        self.sq.reset(&mut self.near.cq).unwrap();
        self.messages.clear();
        if let Some(far_sq) = &mut self.far_sq {
            self.far.machine.nic.reset(self.far.qp).unwrap();
            far_sq.reset(&mut self.far.cq).unwrap();
        }
        if let Receives::Own(queue) = &mut self.receives {
            queue.reset(&mut self.far.cq).unwrap();
            self.free_buffers.extend(std::mem::take(&mut self.buffer_of_slot).into_values());
        }
        self.connect();
    }
}

impl Receives<'_> {
    fn complete(&mut self, completion: &Completion) -> u16 {
        match self {
            Self::Own(queue) => queue.complete(completion).unwrap(),
            Self::Shared(queue) => queue.complete(completion).unwrap(),
        }
    }
}

/// An atomic on a word that holds `old`, and the word afterwards. Even choices swap, odd ones add.
fn atomic<'a>(
    choice: u8,
    at: Remote,
    reply: &'a Sge,
    old: u64,
    random: &mut Rng,
) -> (Request<'a>, u64) {
    let mut mask = || if choice < 8 { u64::MAX } else { random.u64(..) | random.u64(..) };
    let (compare_mask, swap_mask, boundaries) = (mask(), mask(), !mask());
    let (value, compare) = (random.u64(..), old ^ u64::from(random.bool()) << random.u8(..32));
    let (compare, swap) =
        (Masked { value: compare, mask: compare_mask }, Masked { value, mask: swap_mask });
    let narrow = |wide: Masked<u64>| Masked { value: wide.value as u32, mask: wide.mask as u32 };
    let request = match choice {
        6 => Request::compare_swap(at, compare.value, value, reply),
        7 => Request::fetch_add(at, value, reply),
        8 => Request::masked_compare_swap(at, compare, swap, reply),
        9 => Request::masked_fetch_add(at, value, boundaries, reply),
        10 => Request::masked_compare_swap(at, narrow(compare), narrow(swap), reply),
        _ => Request::masked_fetch_add(at, value as u32, boundaries as u32, reply),
    };
    let (mut sum, mut carry) = (0, 0);
    for bit in 0..64 {
        let total = (old >> bit & 1) + (value >> bit & 1) + carry;
        sum |= (total & 1) << bit;
        carry = total >> 1 & !boundaries >> bit & 1;
    }
    let swapped = if compare.value & compare_mask == old & compare_mask {
        old ^ (old ^ value) & swap_mask
    } else {
        old
    };
    (request, if choice.is_multiple_of(2) { swapped } else { sum })
}
