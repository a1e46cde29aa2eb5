//! The reference: plain lists, searched from the front, and the results that they allow.

use std::collections::{BTreeMap, VecDeque};

use bellwire_core::Error;
use bellwire_core::proto::{Completion, Config, EndpointId, Envelope, MessageId, RequestId};

use crate::buffer::{Buffer, noise};
use crate::net::{EndId, Net};
use crate::trace::Seen;

/// What a sender starts with, and the most that a slow grant leaves it: messages and bytes.
const FIRST_CREDIT: [usize; 2] = [256, 128 << 10];
const SLOW_CREDIT: [usize; 2] = [256, 64 << 10];
const SLOW_GRANT_NS: u64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Tagged,
    Synchronous,
    Active,
}

#[derive(Debug)]
pub(crate) struct Message {
    pub(crate) kind: Kind,
    /// The receiver's end.
    pub(crate) to: EndId,
    pub(crate) tag: u64,
    pub(crate) header_len: usize,
    pub(crate) len: usize,
    pub(crate) address: usize,
    pub(crate) fate: Fate,
}

#[derive(Debug, Default)]
pub(crate) struct Fate {
    pub(crate) has_left: bool,
    pub(crate) is_offered: bool,
    /// Bytes of an eager message that have not arrived.
    missing: usize,
    /// Whether a receive has met it, or it has been dropped.
    pub(crate) is_taken: bool,
    is_sent: bool,
    /// Whether the receiver lost it because the sender went away.
    is_lost: bool,
}

impl Message {
    fn is_whole(&self) -> bool {
        !self.fate.is_offered && self.fate.missing == 0
    }

    fn cost(&self) -> [usize; 2] {
        let stored = self.header_len + if self.fate.is_offered { 0 } else { self.len };
        [1, if stored <= 64 { 0 } else { stored.next_power_of_two() }]
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Wanted {
    pub(crate) tag: u64,
    pub(crate) mask: u64,
    pub(crate) from: Option<EndId>,
}

impl Wanted {
    fn accepts(self, message: &Message) -> bool {
        message.tag & self.mask == self.tag & self.mask
            && self.from.is_none_or(|end| end == message.to)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Role {
    Send(usize),
    Posted(Wanted),
    Recv(usize),
    /// It must end with this error and an untouched buffer.
    Doomed(Error),
}

#[derive(Debug)]
pub(crate) struct Operation {
    pub(crate) role: Role,
    pub(crate) buffer: Buffer,
    pub(crate) is_watched: bool,
}

/// One end of a connection.
#[derive(Debug, Default)]
pub(crate) struct Channel {
    pub(crate) id: Option<EndpointId>,
    pub(crate) cause: Option<Error>,
    pub(crate) unsent: VecDeque<usize>,
    inbound: VecDeque<usize>,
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
    pub(crate) claimed: Vec<(MessageId, usize)>,
    pub(crate) ends: Vec<EndId>,
    pub(crate) unreported: VecDeque<(EndpointId, Error)>,
    /// Whether it has looked for a message in vain since its last slow grant.
    pub(crate) has_missed: bool,
}

impl Ledger {
    pub(crate) fn stored(&self) -> impl Iterator<Item = usize> {
        let claimed = self.claimed.iter().map(|(_, message)| message);
        let all = self.unexpected.iter().chain(&self.actives).chain(claimed);
        all.copied().filter(|&message| Some(message) != self.in_place)
    }

    pub(crate) fn stored_count(&self) -> usize {
        self.unexpected.len() + self.actives.len() + self.claimed.len()
            - usize::from(self.in_place.is_some())
    }

    pub(crate) fn forget(&mut self, message: usize) {
        self.unexpected.retain(|&other| other != message);
        self.actives.retain(|&other| other != message);
    }
}

#[derive(Debug, Default)]
pub(crate) struct Model {
    pub(crate) messages: Vec<Message>,
    pub(crate) channels: BTreeMap<EndId, Channel>,
    pub(crate) ledgers: Vec<Ledger>,
}

impl Model {
    pub(crate) fn channel(&mut self, end: EndId) -> &mut Channel {
        self.channels.entry(end).or_default()
    }

    pub(crate) fn header(&self, message: usize) -> &'static [u8] {
        noise(!message, self.messages[message].header_len)
    }

    pub(crate) fn payload(&self, message: usize) -> &'static [u8] {
        noise(message, self.messages[message].len)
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

    pub(crate) fn on_start_sent(&mut self, end: EndId, is_offered: bool) {
        let message = self.channel(end).unsent.pop_front().expect("a message from nowhere");
        self.channel(end ^ 1).inbound.push_back(message);
        let fate = &mut self.messages[message].fate;
        (fate.has_left, fate.is_offered) = (true, is_offered);
    }

    /// Returns the message, if the worker now needs memory for it.
    pub(crate) fn on_arrival(&mut self, node: usize, end: EndId, seen: Seen) -> Option<usize> {
        let channel = self.channels.get_mut(&end).filter(|channel| channel.cause.is_none())?;
        let bytes = match seen {
            Seen::Eager(bytes) => Some(bytes),
            Seen::Offer => None,
            Seen::More(bytes) => {
                self.messages[channel.assembling].fate.missing -= bytes;
                return None;
            }
            Seen::Credit(_) | Seen::Other => return None,
        };
        let index = channel.inbound.pop_front().unwrap();
        let (message, ledger) = (&mut self.messages[index], &mut self.ledgers[node]);
        channel.assembling = index;
        message.fate.missing = bytes.map_or(0, |bytes| message.header_len + message.len - bytes);
        for (unit, cost) in message.cost().into_iter().enumerate() {
            channel.spent[unit] += cost;
            assert!(channel.spent[unit] <= FIRST_CREDIT[unit] + channel.granted[unit], "overdrawn");
        }
        if message.kind == Kind::Active {
            ledger.actives.push_back(index);
            ledger.in_place = bytes.map(|_| index);
            return Some(index);
        }
        let accepts = |id: &RequestId| matches!(ledger.operations[id].role, Role::Posted(wanted) if wanted.accepts(message));
        let Some(place) = ledger.posted.iter().position(accepts) else {
            ledger.unexpected.push(index);
            return Some(index);
        };
        message.fate.is_taken = true;
        ledger.operations.get_mut(&ledger.posted.remove(place))?.role = Role::Recv(index);
        None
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
        ledger.unreported.extend(id.filter(|_| cause != Error::Closed).map(|id| (id, cause)));
        let stays = |&index: &usize| messages[index].to != end || messages[index].is_whole();
        ledger.unexpected.retain(stays);
        ledger.actives.retain(stays);
        ledger.posted.retain(|id| {
            let role = &mut ledger.operations.get_mut(id).unwrap().role;
            let stays = !matches!(role, Role::Posted(wanted) if wanted.from == Some(end));
            if !stays {
                *role = Role::Doomed(cause);
            }
            stays
        });
    }

    pub(crate) fn check_sent(&mut self, net: &Net, index: usize, result: Result<(), Error>) {
        let message = &mut self.messages[index];
        let (is_bad, end) = (net.bad_buffers.contains(&message.address), message.to ^ 1);
        match result {
            Ok(()) => {
                let must_be_met = message.kind == Kind::Synchronous || message.fate.is_offered;
                assert!(message.fate.has_left && !is_bad && !message.fate.is_lost, "{message:?}");
                assert!(message.fate.is_taken || !must_be_met, "ended early: {message:?}");
                message.fate.is_sent = true;
            }
            Err(Error::BadBuffer) => assert!(is_bad),
            Err(error) => assert_eq!(Some(error), self.channels[&end].cause, "{message:?}"),
        }
    }

    pub(crate) fn check_end(&mut self, net: &Net, operation: &Operation, completion: Completion) {
        let (buffer, result) = (&operation.buffer, completion.result);
        assert!(!net.lent.contains(&buffer.address()), "the transport still has the buffer");
        match operation.role {
            Role::Send(index) => {
                assert!(buffer.holds(self.payload(index)), "a send's buffer was written");
                self.check_sent(net, index, result);
            }
            Role::Posted(wanted) => panic!("{wanted:?} met no message, yet {completion:?}"),
            Role::Doomed(error) => assert!(result == Err(error) && buffer.holds(&[]), "{result:?}"),
            Role::Recv(index) => {
                self.check_envelope(index, completion.envelope);
                let (payload, message) = (self.payload(index), &mut self.messages[index]);
                let (len, end) = (payload.len().min(buffer.len()), message.to);
                assert!(buffer.is_blank_from(len), "written past the message: {message:?}");
                let is_bad = net.bad_buffers.contains(&message.address);
                match result {
                    Ok(()) | Err(Error::Truncated) => {
                        assert_eq!(result.is_ok(), len == payload.len());
                        assert!(!is_bad && buffer.holds(&payload[..len]), "wrong bytes");
                    }
                    Err(Error::BadBuffer) => assert!(is_bad),
                    Err(error) => {
                        let cause = self.channels[&end].cause;
                        message.fate.is_lost =
                            matches!(cause, Some(Error::PeerClosed | Error::PeerDied));
                        let is_owed = message.fate.is_lost && message.fate.is_sent;
                        assert!(!message.is_whole() && !is_owed, "{error}, yet {message:?}");
                        self.check_cause(end, error);
                    }
                }
            }
        }
    }
}
