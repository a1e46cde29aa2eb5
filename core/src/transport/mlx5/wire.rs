//! Addresses, datagrams and the transport's own frames. `docs/mlx5.md` describes them.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Config, Location, Port};
use crate::transport::Header;
use crate::{Refusal, View};

const MAGIC: [u8; 4] = *b"BWM5";
/// Of everything in this file.
const VERSION: u8 = 1;

/// 2⁶⁴ over the golden ratio. The top bits of its multiples lie far apart.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// The length of an address.
pub const ADDRESS_BYTES: usize = 64;
/// The length of the [name](super::Config::name) in an address.
pub const NAME_BYTES: usize = 12;

/// Every frame starts with its [`Header`], in little-endian words.
pub(super) const HEADER_BYTES: usize = 16;
/// A datagram is received behind room for a routing header.
const ROUTING_BYTES: usize = 40;

/// The first word of a frame that grants as many more frames as its second says.
pub(super) const CREDIT: u64 = 1 << 8;
/// The first word of a link's last frame. The second is zero if the user closed the link.
pub(super) const GOODBYE: u64 = 2 << 8;

#[inline(always)]
pub(super) fn encode(header: Header) -> [u8; HEADER_BYTES] {
    zerocopy::transmute!(header.map(u64::to_le))
}

/// Names one transport, for as long as it lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Address {
    magic: [u8; 4],
    version: u8,
    protocol: u8,
    lid: U16,
    mac: [u8; 6],
    has_target: U16,
    gid: [u8; 16],
    /// The datagram queue pair.
    pub(super) door: U32,
    target: U32,
    pub(super) secret: U64,
    mtu_bytes: U16,
    unused: U16,
    name: [u8; NAME_BYTES],
}

static_assertions::assert_eq_size!(Address, [u8; ADDRESS_BYTES]);

/// The [name](super::Config::name) in an address.
#[must_use]
pub fn name_in(address: &[u8; ADDRESS_BYTES]) -> [u8; NAME_BYTES] {
    let address: Address = zerocopy::transmute!(*address);
    address.name
}

impl Address {
    pub(super) fn new(port: &Port, &Config { protocol, name, .. }: &Config) -> Self {
        Self {
            magic: MAGIC,
            version: VERSION,
            protocol,
            lid: port.location.lid.into(),
            mac: port.location.mac,
            has_target: u16::from(port.target.is_some()).into(),
            gid: port.location.gid,
            door: port.datagrams.number.into(),
            target: port.target.unwrap_or(0).into(),
            secret: port.secret.into(),
            mtu_bytes: port.location.mtu_bytes.into(),
            unused: U16::ZERO,
            name,
        }
    }

    /// Reads the address of a peer that we can talk to.
    pub(super) fn parse_peer(&self, bytes: &[u8]) -> Result<Self, Refusal> {
        // The versions are judged first, since others may have another size.
        let versions = bytes.strip_prefix(&MAGIC).and_then(<[u8]>::first_chunk);
        let &[version, protocol] = versions.ok_or(Refusal::BadAddress)?;
        for (ours, theirs) in [(VERSION, version), (self.protocol, protocol)] {
            if ours != theirs {
                return Err(Refusal::Version { ours, theirs });
            }
        }
        let peer = Self::read_from_bytes(bytes).map_err(|_| Refusal::BadAddress)?;
        if peer.has_target == self.has_target { Ok(peer) } else { Err(Refusal::NoRoute) }
    }

    pub(super) fn location(&self) -> Location {
        let (lid, mtu_bytes) = (self.lid.get(), self.mtu_bytes.get());
        Location { lid, mac: self.mac, gid: self.gid, mtu_bytes }
    }

    pub(super) fn target(&self) -> Option<u32> {
        (self.has_target != 0).then_some(self.target.get())
    }

    /// The first sequence number that this side sends, between its link and the peer's with these
    /// [serial numbers](Datagram::serial).
    pub(super) fn first_psn(&self, [ours, theirs]: [u32; 2]) -> u32 {
        let mixed = (self.secret.get() ^ u64::from(ours)).wrapping_mul(GOLDEN) ^ u64::from(theirs);
        (mixed.wrapping_mul(GOLDEN) >> 40) as u32
    }

    pub(super) fn hash(&self) -> u32 {
        self.secret.get() as u32 ^ self.door.get()
    }
}

/// What a [`Datagram`] says.
pub(super) mod word {
    /// The sender has a link for the receiver. If it names the receiver's, it is connected to it.
    pub(crate) const HELLO: u32 = 1;
    /// The user closed the sender's link.
    pub(crate) const CLOSED: u32 = 2;
    /// The sender's link has failed, or is long gone.
    pub(crate) const GONE: u32 = 3;
    pub(crate) const WRONG_SECRET: u32 = 4;
    pub(crate) const TOO_MANY_LINKS: u32 = 5;
    pub(crate) const NO_RESOURCES: u32 = 6;
}

/// The one message of the handshake. It may be lost, or come twice.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Datagram {
    pub(super) sender: Address,
    /// The receiver's.
    pub(super) secret: U64,
    pub(super) word: U32,
    /// The tag of the receiver's link, or all ones.
    pub(super) to: U32,
    /// The tag of the sender's.
    pub(super) from: U32,
    /// Counts the sender's links, so that a late datagram is not taken for a new link.
    pub(super) serial: U32,
    /// The sender's RC queue pair.
    pub(super) qpn: U32,
    /// The longest payload that the sender can receive.
    pub(super) payload_bytes: U32,
}

static_assertions::assert_eq_size!(Datagram, [u8; 96]);

impl Datagram {
    pub(super) fn new(sender: Address, word: u32, to: u32, from: u32) -> Self {
        Self { sender, word: word.into(), to: to.into(), from: from.into(), ..Self::new_zeroed() }
    }

    pub(super) fn parse(received: View<'_>) -> Option<Self> {
        received.split_at(ROUTING_BYTES).1.read()
    }
}
