//! What a worker's operations and messages are waiting for.

use crate::proto::message::{Message, Shelf};
use crate::proto::request::{Request, State};
use crate::proto::{Channel, EndpointId, Platform, Worker};

/// An operation that has not ended, or a message that has not been received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Waiting {
    /// What it is, for people to read.
    pub what: &'static str,
    /// What must happen next, likewise.
    pub waits_for: &'static str,
    /// Its peer, unless it accepts any or has none.
    pub peer: Option<EndpointId>,
    /// Its tag, id or stream, if it has one.
    pub tag: Option<u64>,
    /// The bits of the tag that count.
    pub mask: u64,
    /// Its length in bytes, or the room of a receive that has met no message.
    pub len: usize,
}

#[inline]
fn on(channel: Channel, [user, stream, collective]: [&'static str; 3]) -> &'static str {
    match channel {
        Channel::STREAM => stream,
        Channel::COLLECTIVE => collective,
        _ => user,
    }
}

impl Waiting {
    #[inline]
    fn request(request: &Request) -> Option<Self> {
        const TURN: &str = "its turn, credit or room";
        const ROOM: &str = "room on the link";
        let send = on(request.channel, ["send", "stream send", "collective's send"]);
        let recv = on(request.channel, ["receive", "stream receive", "collective's receive"]);
        let (what, waits_for, has_tag) = match request.state {
            State::Idle => return None,
            State::Custom => ("compound or custom operation", "its parts or its owner", false),
            State::Gathering => ("flush", "each endpoint's flush", false),
            State::Posted if request.is_stopped() => ("probe", "a message", true),
            State::Posted => (recv, "a message", true),
            State::Assembling | State::Filling => (recv, "the rest of its message", true),
            State::Getting => (recv, "the fetch of its message", true),
            State::Asking | State::Acking | State::Acked => (recv, ROOM, true),
            State::Tagged | State::Synchronous => (send, TURN, true),
            State::Active => ("active message", TURN, true),
            State::Writing => ("stream send", TURN, true),
            State::Offered => (send, "the peer to receive it", true),
            State::Continuing | State::Retracting | State::Streaming | State::Held => {
                (send, ROOM, true)
            }
            State::Remote => ("one-sided operation", TURN, false),
            State::Accessing => ("one-sided operation", "the device", false),
            State::Reading | State::Fetching => ("one-sided operation", "the peer's answer", false),
            State::Serving | State::Answering => ("answer to the peer", ROOM, false),
        };
        let (mask, len) = match request.state {
            State::Posted => (request.mask, request.cursor.capacity()),
            State::Custom | State::Gathering => (u64::MAX, 0),
            _ => (u64::MAX, request.len),
        };
        let peer = Some(request.peer).filter(|&peer| peer != EndpointId::NONE);
        Some(Self { what, waits_for, peer, tag: has_tag.then_some(request.tag), mask, len })
    }

    #[inline]
    fn message(message: &Message) -> Option<Self> {
        let what = match message.shelf {
            Shelf::Free => return None,
            Shelf::Unexpected(it) => on(it, ["message", "stream bytes", "collective's message"]),
            Shelf::Actives => "active message",
            Shelf::Claimed => "claimed message",
        };
        let (peer, tag) = (Some(message.envelope.peer), Some(message.envelope.tag));
        let (waits_for, len) = ("this worker to receive it", message.envelope.len);
        Some(Self { what, waits_for, peer, tag, mask: u64::MAX, len })
    }
}

impl<P: Platform> Worker<P> {
    /// The operations that have not ended, in no order.
    pub fn waiting_operations(&self) -> impl Iterator<Item = Waiting> {
        self.requests.table.iter().filter_map(Waiting::request)
    }

    /// The messages that have not been received, in no order.
    pub fn waiting_messages(&self) -> impl Iterator<Item = Waiting> {
        self.messages.table.iter().filter_map(Waiting::message)
    }
}
