//! The messages on a link's socket. `docs/wire.md` describes them.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use bellwire_core::Refusal;
use bellwire_core::transport::shm::Identity;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::address::{Secret, WorkerId};
use crate::os::{Received, Socket};

const MAGIC: [u8; 3] = *b"BWH";
/// Covers these messages, the inbox and the protocols' frames.
const VERSION: u8 = 1;
static_assertions::const_assert_eq!(bellwire_core::proto::WIRE_VERSION, 1);

const HELLO: u8 = 1;
const WELCOME: u8 = 2;
const REFUSE: u8 = 3;
const BYE: u8 = 4;
const SEGMENT: u8 = 5;
const BORROW: u8 = 6;
const LEND: u8 = 7;

/// The reasons that a refusal carries, by number. Another version shows in the message itself.
const REFUSALS: [Refusal; 4] =
    [Refusal::BadHandshake, Refusal::NoSuchWorker, Refusal::TooManyPeers, Refusal::OutOfResources];

/// `identity` is what the sender calls the receiver. `Hello` and `Welcome` carry the sender's inbox,
/// its bell and, if it has one, its pidfd.
#[derive(Clone, Copy, Debug)]
pub(super) enum Message {
    Hello {
        identity: Identity,
        from: WorkerId,
        to: WorkerId,
        secret: Secret,
    },
    Welcome {
        identity: Identity,
    },
    Refuse(Refusal),
    /// The hang-up that follows is no accident.
    Bye,
    /// Carries the segment of this number in the sender's heap. It precedes any frame that names it.
    Segment(u8),
    /// Asks for a region's memory, on a connection of its own.
    Borrow {
        secret: Secret,
    },
    /// Carries that memory, or nothing if there is no such region.
    Lend,
}

#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Fields {
    magic: [u8; 3],
    version: u8,
    kind: u8,
    refusal: u8,
    may_copy: u8,
    segment: u8,
    identity: U32,
    from: WorkerId,
    to: WorkerId,
    secret: Secret,
}

static_assertions::assert_eq_size!(Fields, [u8; 52]);

/// What comes with a message.
#[derive(Debug)]
pub(super) struct Enclosure {
    pub(super) fds: Vec<OwnedFd>,
    /// Whether its sender would copy straight to and from our memory. It takes both sides.
    pub(super) may_copy: bool,
}

#[derive(Debug)]
pub(super) enum Heard {
    Nothing,
    End,
    Message(Message, Enclosure),
    /// A message that we cannot act on.
    Unusable(Refusal),
}

impl Message {
    pub(super) fn send(self, socket: &Socket) -> io::Result<()> {
        self.send_with(socket, &[], false)
    }

    /// Sends it with what the peer reads as an [`Enclosure`].
    pub(super) fn send_with(
        self,
        socket: &Socket,
        fds: &[BorrowedFd<'_>],
        may_copy: bool,
    ) -> io::Result<()> {
        let may_copy = may_copy.into();
        let mut fields =
            Fields { magic: MAGIC, version: VERSION, may_copy, ..Fields::new_zeroed() };
        match self {
            Self::Hello { identity, from, to, secret } => {
                fields = Fields {
                    kind: HELLO,
                    identity: identity.bits().into(),
                    from,
                    to,
                    secret,
                    ..fields
                };
            }
            Self::Welcome { identity } => {
                (fields.kind, fields.identity) = (WELCOME, identity.bits().into())
            }
            Self::Refuse(refusal) => {
                let number = REFUSALS.iter().position(|&known| known == refusal);
                (fields.kind, fields.refusal) = (REFUSE, number.unwrap_or(0) as u8);
            }
            Self::Bye => fields.kind = BYE,
            Self::Segment(number) => (fields.kind, fields.segment) = (SEGMENT, number),
            Self::Borrow { secret } => (fields.kind, fields.secret) = (BORROW, secret),
            Self::Lend => fields.kind = LEND,
        }
        socket.send(fields.as_bytes(), fds)
    }

    pub(super) fn receive(socket: &Socket) -> Heard {
        match socket.receive(size_of::<Fields>() + 1) {
            Received::Nothing => Heard::Nothing,
            Received::End => Heard::End,
            Received::Message { bytes, fds, has_lost_fds } => match Self::parse(&bytes) {
                Ok(_) if has_lost_fds => Heard::Unusable(Refusal::OutOfResources),
                Ok((message, may_copy)) => Heard::Message(message, Enclosure { fds, may_copy }),
                Err(refusal) => Heard::Unusable(refusal),
            },
        }
    }

    fn parse(bytes: &[u8]) -> Result<(Self, bool), Refusal> {
        match bytes.strip_prefix(&MAGIC) {
            Some(&[VERSION, ..]) => {}
            Some(&[theirs, ..]) => return Err(Refusal::Version { ours: VERSION, theirs }),
            _ => return Err(Refusal::BadHandshake),
        }
        let Fields { kind, refusal, may_copy, segment, identity, from, to, secret, .. } =
            Fields::read_from_bytes(bytes).map_err(|_| Refusal::BadHandshake)?;
        let identity = Identity::from_bits(identity.get());
        let message = match kind {
            HELLO => Ok(Self::Hello { identity, from, to, secret }),
            WELCOME => Ok(Self::Welcome { identity }),
            REFUSE => REFUSALS
                .get(usize::from(refusal))
                .copied()
                .map(Self::Refuse)
                .ok_or(Refusal::BadHandshake),
            BYE => Ok(Self::Bye),
            SEGMENT => Ok(Self::Segment(segment)),
            BORROW => Ok(Self::Borrow { secret }),
            LEND => Ok(Self::Lend),
            _ => Err(Refusal::BadHandshake),
        };
        Ok((message?, may_copy != 0))
    }
}
