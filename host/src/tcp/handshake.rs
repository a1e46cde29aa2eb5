//! The three messages that open a connection. `docs/network.md` describes them.
//!
//! The side that was called speaks first, so a caller that has reached the wrong machine leaves
//! without a word. Each side then proves that it knows the key, which is never sent.

use bellwire_core::Refusal;
use hmac_sha256::HMAC;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::address::WorkerId;
use crate::os::{Stop, Stream};

const MAGIC: [u8; 3] = *b"BWT";
/// Covers these messages, the connection's frames and the protocols' frames.
const VERSION: u8 = 1;
static_assertions::const_assert_eq!(bellwire_core::proto::WIRE_VERSION, 1);

/// The most private data in a message. A whole message always fits a new socket's buffer.
pub(crate) const MAX_DATA_BYTES: usize = 4096;

pub(super) type Nonce = [u8; 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// `from` names the context that takes calls here, or is zero at a listener.
    Challenge,
    Hello,
    Welcome,
    /// Our own call to you stands.
    Crossed,
    Refuse(Refusal),
}

/// The kinds by number. Another version shows in the message itself.
const KINDS: [Kind; 10] = [
    Kind::Refuse(Refusal::BadHandshake),
    Kind::Challenge,
    Kind::Hello,
    Kind::Welcome,
    Kind::Crossed,
    Kind::Refuse(Refusal::NoSuchWorker),
    Kind::Refuse(Refusal::TooManyPeers),
    Kind::Refuse(Refusal::OutOfResources),
    Kind::Refuse(Refusal::WrongKey),
    Kind::Refuse(Refusal::Rejected),
];

#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Fields {
    magic: [u8; 3],
    version: u8,
    kind: u8,
    /// Not zero in the hello or the welcome of a worker that will offer queue pairs.
    pub(super) has_rdma: u8,
    data_len: U16,
    pub(super) from: WorkerId,
    pub(super) to: WorkerId,
    /// How many hellos the sender's worker has sent. Once this connection stands, they are void.
    pub(super) hellos: U64,
    /// What the answer's proof must cover.
    pub(super) nonce: Nonce,
    proof: [u8; 32],
}

static_assertions::assert_eq_size!(Fields, [u8; 88]);

#[derive(Clone, Debug)]
pub(super) struct Message {
    pub(super) kind: Kind,
    pub(super) fields: Fields,
    pub(super) data: Vec<u8>,
}

impl Message {
    /// `data` is at most [`MAX_DATA_BYTES`] long.
    pub(super) fn new(kind: Kind, data: &[u8]) -> Self {
        let number = KINDS.iter().position(|&known| known == kind).unwrap_or(0);
        let fields = Fields {
            magic: MAGIC,
            version: VERSION,
            kind: number as u8,
            data_len: U16::new(data.len() as u16),
            ..Fields::new_zeroed()
        };
        Self { kind, fields, data: data.to_vec() }
    }

    fn mac(&self, key: &[u8], asked: Nonce) -> HMAC {
        let mut mac = HMAC::new(key);
        mac.update(asked);
        mac.update(Fields { proof: [0; 32], ..self.fields }.as_bytes());
        mac.update(&self.data);
        mac
    }

    /// Signs it as the answer to the message that had the nonce `asked`.
    pub(super) fn signed(mut self, key: &[u8], asked: Nonce) -> Self {
        self.fields.proof = self.mac(key, asked).finalize();
        self
    }

    pub(super) fn is_signed(&self, key: &[u8], asked: Nonce) -> bool {
        self.mac(key, asked).finalize_verify(&self.fields.proof)
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        [self.fields.as_bytes(), &self.data].concat()
    }

    /// Returns whether it was sent.
    pub(super) fn send(&self, stream: &Stream) -> bool {
        let bytes = self.to_bytes();
        stream.write(&bytes) == Ok(bytes.len())
    }

    /// Reads a message from all its bytes, or says how many more are needed to tell.
    pub(super) fn parse(bytes: &[u8]) -> Result<Result<Self, usize>, Refusal> {
        match bytes.strip_prefix(&MAGIC) {
            None if !MAGIC.starts_with(bytes) => return Err(Refusal::BadHandshake),
            Some(&[theirs, ..]) if theirs != VERSION => {
                return Err(Refusal::Version { ours: VERSION, theirs });
            }
            _ => {}
        }
        let Ok((fields, data)) = Fields::read_from_prefix(bytes) else {
            return Ok(Err(size_of::<Fields>() - bytes.len()));
        };
        let len = usize::from(fields.data_len.get());
        let kind = KINDS.get(usize::from(fields.kind)).filter(|_| len <= MAX_DATA_BYTES);
        let kind = *kind.ok_or(Refusal::BadHandshake)?;
        Ok(match data.get(..len) {
            Some(data) => Ok(Self { kind, fields, data: data.to_vec() }),
            None => Err(len - data.len()),
        })
    }
}

/// Collects a message, and reads nothing past it.
#[derive(Debug, Default)]
pub(super) struct Ear(Vec<u8>);

impl Ear {
    /// The message, once all of it has come.
    pub(super) fn hear(&mut self, stream: &Stream) -> Result<Option<Message>, Refusal> {
        loop {
            let mut room = match Message::parse(&self.0)? {
                Ok(message) => {
                    self.0.clear();
                    return Ok(Some(message));
                }
                Err(missing) => vec![0; missing],
            };
            match stream.read(&mut room) {
                Ok(len) => self.0.extend(&room[..len]),
                Err(Stop::NotNow) => return Ok(None),
                Err(Stop::Silent) => return Err(Refusal::NoRoute),
                Err(_) if self.0.is_empty() => return Err(Refusal::NoListener),
                Err(_) => return Err(Refusal::BadHandshake),
            }
        }
    }
}
