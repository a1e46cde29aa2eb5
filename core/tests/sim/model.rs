//! The reference: plain lists, searched from the front, and the results that they allow.

use std::collections::{BTreeMap, VecDeque};

use bellwire_core::Error;
use bellwire_core::proto::{Config, EndpointId, Envelope, Fill, MessageId, RequestId};

use crate::buffer::{Buffer, noise};
use crate::net::{EndId, Net};
use crate::trace::Seen;
use crate::windows::Window;

/// What a sender starts with, and the most that a slow grant leaves it: messages and bytes.
const FIRST_CREDIT: [usize; 2] = [256, 128 << 10];
const SLOW_CREDIT: [usize; 2] = [256, 64 << 10];
const SLOW_GRANT_NS: u64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Tagged,
    Synchronous,
    Active,
    /// A send on a stream, or one frame of it.
    Stream,
}

#[derive(Debug)]
pub(crate) struct Message {
    pub(crate) kind: Kind,
    /// The receiver's end.
    pub(crate) to: EndId,
    pub(crate) tag: u64,
    pub(crate) is_collective: bool,
    pub(crate) header_len: usize,
    pub(crate) len: usize,
    /// The payload, less what has been read of a stream's frame.
    pub(crate) bytes: Bytes,
    pub(crate) address: usize,
    /// The message itself, or the send that a stream's frame is part of.
    pub(crate) origin: usize,
    pub(crate) fate: Fate,
}

#[derive(Clone, Copy)]
pub(crate) struct Bytes(pub(crate) &'static [u8]);

impl std::fmt::Debug for Bytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

#[derive(Debug, Default)]
pub(crate) struct Fate {
    /// Whether its first frame has been sent, or the last of a stream's send.
    pub(crate) has_left: bool,
    /// The sender's request, if it was offered.
    pub(crate) offer: Option<u64>,
    /// Bytes of an eager message that have not arrived.
    missing: usize,
    /// Bytes of a stream's send that have been sent.
    pub(crate) moved: usize,
    /// Whether a receive has met it, or it has been dropped.
    pub(crate) is_taken: bool,
    pub(crate) is_sent: bool,
    /// Whether the receiver lost it because of the sender.
    pub(crate) is_lost: bool,
    /// Whether its send was interrupted or failed, and whether its receive was interrupted.
    pub(crate) is_withdrawn: bool,
    pub(crate) is_abandoned: bool,
}

impl Message {
    pub(crate) fn new(origin: usize, kind: Kind, to: EndId, bytes: &'static [u8]) -> Self {
        let (len, bytes, fate) = (bytes.len(), Bytes(bytes), Fate::default());
        let (tag, is_collective, header_len, address) = Default::default();
        Self { kind, to, tag, is_collective, header_len, len, bytes, address, origin, fate }
    }

    pub(crate) fn is_offered(&self) -> bool {
        self.fate.offer.is_some()
    }

    pub(crate) fn is_whole(&self) -> bool {
        !self.is_offered() && self.fate.missing == 0
    }

    fn cost(&self) -> [usize; 2] {
        let stored = self.header_len + if self.is_offered() { 0 } else { self.len };
        [1, if stored <= 64 { 0 } else { stored.next_power_of_two() }]
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Wanted {
    pub(crate) tag: u64,
    pub(crate) mask: u64,
    pub(crate) from: Option<EndId>,
    pub(crate) is_collective: bool,
}

impl Wanted {
    fn accepts(self, message: &Message) -> bool {
        message.tag & self.mask == self.tag & self.mask
            && self.is_collective == message.is_collective
            && self.from.is_none_or(|end| end == message.to)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Role {
    Send(usize),
    Posted(Wanted),
    Recv(usize),
    /// A posted probe, and then one that has seen a message.
    Probing(Wanted),
    Probed(usize),
    /// A stream receive, or a probe if it has no `Fill`, and then one that has its result.
    Reading(EndId, Option<Fill>),
    Read(EndId, Result<(), Error>),
    /// A one-sided operation: its window, and its place in the log there.
    Remote(usize, usize),
    /// Of one connection or of all, after this many one-sided operations in the whole run.
    Flush(Option<EndId>, u64),
    Custom,
    /// It must end with this result and an untouched buffer.
    Settled(Result<(), Error>),
}

#[derive(Debug)]
pub(crate) struct Operation {
    pub(crate) role: Role,
    pub(crate) buffer: Buffer,
    pub(crate) is_watched: bool,
    pub(crate) deadline_ns: Option<u64>,
    /// The errors that its interruptions allow.
    pub(crate) cuts: Vec<Error>,
    /// What a stream receive has been given.
    pub(crate) read: Vec<u8>,
}

/// One end of a connection.
#[derive(Debug, Default)]
pub(crate) struct Channel {
    pub(crate) id: Option<EndpointId>,
    pub(crate) cause: Option<Error>,
    pub(crate) unsent: VecDeque<usize>,
    pub(crate) inbound: VecDeque<usize>,
    /// Stream receives that wait.
    pub(crate) reads: VecDeque<RequestId>,
    /// Whether stream bytes have been stored since it was last reported.
    pub(crate) is_readable: bool,
    /// Its windows, of which only the last may be open.
    pub(crate) windows: Vec<usize>,
    assembling: usize,
    spent: [usize; 2],
    granted: [usize; 2],
    last_slow_grant_ns: Option<u64>,
}

/// What one worker should hold.
#[derive(Debug, Default)]
pub(crate) struct Ledger {
    pub(crate) config: Config,
    pub(crate) operations: BTreeMap<RequestId, Operation>,
    pub(crate) posted: Vec<RequestId>,
    pub(crate) unexpected: Vec<usize>,
    pub(crate) actives: VecDeque<usize>,
    /// The last of `actives`, if the worker has not copied it yet.
    pub(crate) in_place: Option<usize>,
    /// Frames of streams.
    pub(crate) bytes: Vec<usize>,
    /// The windows that it owns or uses.
    pub(crate) windows: Vec<usize>,
    /// Custom requests that it has yet to end, whether or not they have been interrupted.
    pub(crate) customs: Vec<RequestId>,
    pub(crate) claimed: Vec<(MessageId, usize)>,
    pub(crate) ends: Vec<EndId>,
    pub(crate) unreported: VecDeque<(EndpointId, Error)>,
    /// Whether it has looked for a message in vain since its last slow grant.
    pub(crate) has_missed: bool,
}

impl Ledger {
    pub(crate) fn stored(&self) -> impl Iterator<Item = usize> {
        let claimed = self.claimed.iter().map(|(_, message)| message);
        let all = self.unexpected.iter().chain(&self.actives).chain(&self.bytes).chain(claimed);
        all.copied().filter(|&message| Some(message) != self.in_place)
    }

    pub(crate) fn stored_count(&self) -> usize {
        self.unexpected.len() + self.actives.len() + self.bytes.len() + self.claimed.len()
            - usize::from(self.in_place.is_some())
    }

    pub(crate) fn forget(&mut self, message: usize) {
        self.unexpected.retain(|&other| other != message);
        self.actives.retain(|&other| other != message);
        self.bytes.retain(|&other| other != message);
    }
}

#[derive(Debug, Default)]
pub(crate) struct Model {
    pub(crate) messages: Vec<Message>,
    pub(crate) channels: BTreeMap<EndId, Channel>,
    pub(crate) ledgers: Vec<Ledger>,
    pub(crate) windows: Vec<Window>,
    /// How many one-sided operations there have been.
    pub(crate) serial: u64,
    /// Whether memory runs out now and then.
    pub(crate) may_refuse: bool,
}

impl Model {
    pub(crate) fn channel(&mut self, end: EndId) -> &mut Channel {
        self.channels.entry(end).or_default()
    }

    pub(crate) fn header(&self, message: usize) -> &'static [u8] {
        noise(!message, self.messages[message].header_len)
    }

    pub(crate) fn payload(&self, message: usize) -> &'static [u8] {
        self.messages[message].bytes.0
    }

    pub(crate) fn oldest(&self, node: usize, wanted: Wanted) -> Option<usize> {
        let mut unexpected = self.ledgers[node].unexpected.iter().copied();
        unexpected.find(|&message| wanted.accepts(&self.messages[message]))
    }

    #[track_caller]
    pub(crate) fn check_envelope(&self, message: usize, envelope: Envelope) {
        let Message { to, tag, len, .. } = self.messages[message];
        let expected = (self.channels[&to].id, tag, len);
        assert_eq!((Some(envelope.peer), envelope.tag, envelope.len), expected, "wrong message");
    }

    /// Checks that `error` is why `end` ended. Its handle goes stale when its link is used again.
    #[track_caller]
    pub(crate) fn check_cause(&self, end: EndId, error: Error) {
        let cause = self.channels[&end].cause;
        assert!(cause.is_some_and(|cause| [cause, Error::StaleHandle].contains(&error)), "{error}");
    }

    /// Sends a message that the model makes up for a frame.
    pub(crate) fn launch(&mut self, message: Message) {
        let index = self.messages.len();
        self.channel(message.to).inbound.push_back(index);
        self.messages.push(message);
    }

    pub(crate) fn on_start_sent(&mut self, end: EndId, offer: Option<u64>) {
        let index = self.channel(end).unsent.pop_front().expect("a message from nowhere");
        self.channel(end ^ 1).inbound.push_back(index);
        let message = &mut self.messages[index];
        assert_ne!(message.kind, Kind::Stream, "a message overtook a stream's bytes");
        (message.fate.has_left, message.fate.offer) = (true, offer);
    }

    /// Notes that nothing more of a message need be sent.
    pub(crate) fn withdraw(&mut self, index: usize) {
        self.messages[index].fate.is_withdrawn = true;
        self.channel(self.messages[index].to ^ 1).unsent.retain(|&other| other != index);
    }

    /// Returns the message, if the worker now needs memory for it.
    pub(crate) fn on_arrival(&mut self, node: usize, end: EndId, seen: Seen) -> Option<usize> {
        let channel = self.channels.get_mut(&end).filter(|channel| channel.cause.is_none())?;
        let ledger = &mut self.ledgers[node];
        match seen {
            Seen::Eager(_) | Seen::Offer(_) | Seen::Bytes(_) | Seen::Event(_) => {
                return self.on_start(node, end, seen);
            }
            Seen::More(bytes) => self.messages[channel.assembling].fate.missing -= bytes,
            Seen::Cut => ledger.forget(channel.assembling),
            Seen::Retract(send) => {
                let index =
                    ledger.unexpected.iter().chain(&ledger.actives).copied().find(|&it| {
                        (self.messages[it].to, self.messages[it].fate.offer) == (end, Some(send))
                    })?;
                ledger.forget(index);
                self.messages[index].fate.is_taken = true;
            }
            Seen::Credit(_) | Seen::Other => {}
        }
        None
    }

    fn on_start(&mut self, node: usize, end: EndId, seen: Seen) -> Option<usize> {
        let (channel, ledger) = (self.channels.get_mut(&end)?, &mut self.ledgers[node]);
        let index = channel.inbound.pop_front().unwrap();
        let message = &mut self.messages[index];
        if let Seen::Eager(bytes) = seen {
            channel.assembling = index;
            message.fate.missing = message.header_len + message.len - bytes;
        }
        for (unit, cost) in message.cost().into_iter().enumerate() {
            channel.spent[unit] += cost;
            assert!(channel.spent[unit] <= FIRST_CREDIT[unit] + channel.granted[unit], "overdrawn");
        }
        match (message.kind, seen) {
            (Kind::Stream, _) => self.on_bytes(node, index),
            (Kind::Active, _) => {
                ledger.actives.push_back(index);
                ledger.in_place = (!message.is_offered()).then_some(index);
                Some(index)
            }
            (_, Seen::Event(tag)) => self.on_event(tag).then(|| self.on_tagged(node, index))?,
            _ => self.on_tagged(node, index),
        }
    }

    fn on_tagged(&mut self, node: usize, index: usize) -> Option<usize> {
        let (message, ledger) = (&mut self.messages[index], &mut self.ledgers[node]);
        loop {
            let accepts = |id: &RequestId| match ledger.operations[id].role {
                Role::Posted(wanted) | Role::Probing(wanted) => wanted.accepts(message),
                role => unreachable!("{role:?}"),
            };
            let Some(place) = ledger.posted.iter().position(accepts) else {
                ledger.unexpected.push(index);
                return Some(index);
            };
            let role = &mut ledger.operations.get_mut(&ledger.posted.remove(place))?.role;
            if let Role::Posted(_) = role {
                (*role, message.fate.is_taken) = (Role::Recv(index), true);
                return None;
            }
            *role = Role::Probed(index);
        }
    }

    /// Checks a grant, and returns whether it goes past the window.
    pub(crate) fn on_grant(&mut self, net: &Net, end: EndId, credit: [usize; 2]) -> bool {
        let ledger = &self.ledgers[net.node_of(end)];
        let window = [ledger.config.credit_messages as usize, ledger.config.credit_bytes];
        let channel = self.channels.get_mut(&end).unwrap();
        let mut is_slow = false;
        for unit in (0..2).filter(|&unit| credit[unit] != 0) {
            channel.granted[unit] += credit[unit];
            let allowed = FIRST_CREDIT[unit] + channel.granted[unit] - channel.spent[unit];
            let held = ledger.stored().map(|index| &self.messages[index]).filter(|it| it.to == end);
            let held: usize = held.map(|message| message.cost()[unit]).sum();
            if allowed + held > window[unit].max(FIRST_CREDIT[unit]) {
                assert!(allowed <= SLOW_CREDIT[unit], "granted too far past the window");
                is_slow = true;
            }
        }
        if is_slow && let Some(last_ns) = channel.last_slow_grant_ns.replace(net.now_ns) {
            assert!(net.now_ns >= last_ns + SLOW_GRANT_NS, "granted past the window too often");
        }
        is_slow
    }

    pub(crate) fn on_end(&mut self, node: usize, end: EndId, cause: Error) {
        let channel = self.channel(end);
        let (None, id) = (channel.cause.replace(cause), channel.id) else {
            panic!("the worker closed a link twice");
        };
        let (ledger, messages) = (&mut self.ledgers[node], &mut self.messages);
        let channel = self.channels.get_mut(&end).unwrap();
        for id in channel.reads.drain(..) {
            ledger.operations.get_mut(&id).unwrap().role = Role::Read(end, Err(cause));
        }
        for &index in
            channel.inbound.iter().filter(|_| matches!(cause, Error::PeerClosed | Error::PeerDied))
        {
            let message = &messages[messages[index].origin];
            assert!(!message.fate.is_sent, "it was sent, and never came: {message:?}");
        }
        ledger.unreported.extend(id.filter(|_| cause != Error::Closed).map(|id| (id, cause)));
        let stays = |&index: &usize| messages[index].to != end || messages[index].is_whole();
        ledger.unexpected.retain(stays);
        ledger.actives.retain(stays);
        ledger.posted.retain(|id| {
            let role = &mut ledger.operations.get_mut(id).unwrap().role;
            let stays = !matches!(role, Role::Posted(wanted) | Role::Probing(wanted) if wanted.from == Some(end));
            if !stays {
                *role = Role::Settled(Err(cause));
            }
            stays
        });
    }
}
