//! What two workers say over their socket and their queue pairs. `docs/rdma.md` describes it.

use bellwire_core::View;
use bellwire_core::transport::{Header, Link};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::tcp::ASIDE;

/// Of everything in this file.
const VERSION: u64 = 1;

/// A frame is its [`Header`], in little-endian words, and then its payload.
pub(super) const HEADER_BYTES: usize = 16;
pub(super) const FRAME_BYTES: usize = 8256;
pub(super) const PAYLOAD_BYTES: usize = FRAME_BYTES - HEADER_BYTES;
/// How many frames a side may send ahead of the other's polling.
pub(super) const WINDOW: u16 = 64;
/// A key has room for two remote keys.
pub(super) const MAX_LANES: usize = 2;
/// In place of credit, it marks a link's last send.
pub(super) const GOODBYE: u16 = u16::MAX;
/// The most of a peer's reason that is kept.
const REASON_BYTES: usize = 256;

/// Every send names the receiver's link and returns credit to it.
#[inline(always)]
pub(super) fn immediate(link: u16, credit: u16) -> u32 {
    (u32::from(credit) << 16 | u32::from(link)).to_be()
}

#[inline(always)]
pub(super) fn parse_immediate(immediate: u32) -> (Link, u16) {
    let word = u32::from_be(immediate);
    (word & 0xffff, (word >> 16) as u16)
}

/// One queue pair of an offer.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct End {
    pub(super) gid: [u8; 16],
    pub(super) qpn: U32,
    pub(super) psn: U32,
    /// The [cost](super::cost::Cost) of its port.
    pub(super) megabits: U32,
    pub(super) latency_ns: U32,
    pub(super) lid: U16,
    pub(super) mtu: u8,
    pub(super) reads: u8,
    pub(super) is_roce: U32,
}

static_assertions::assert_eq_size!(End, [u8; 40]);

/// What is said over the socket, in this order. `Decline` may come at any point.
#[derive(Debug)]
pub(super) enum Word {
    /// The sender's number for the link, and its queue pairs.
    Offer(u16, Vec<End>),
    /// The sender's queue pairs are connected.
    Ready,
    /// The sender's later frames come by RDMA.
    Moved,
    /// The sender has given its queue pairs up.
    Decline(String),
}

impl Word {
    pub(super) fn encode(&self) -> (Header, &[u8]) {
        let (kind, number, payload) = match self {
            Self::Offer(link, ends) => (1, u64::from(*link), ends.as_bytes()),
            Self::Ready => (2, 0, &[][..]),
            Self::Moved => (3, 0, &[][..]),
            Self::Decline(why) => (4, 0, why.as_bytes()),
        };
        ([ASIDE | kind << 16 | VERSION << 24, number], payload)
    }

    pub(super) fn parse([first, number]: Header, payload: View<'_>) -> Result<Self, String> {
        let mut bytes = [0; REASON_BYTES];
        let len = payload.copy_to(&mut bytes);
        let (bytes, version) = (&bytes[..len], first >> 24);
        if version != VERSION {
            return Err(format!("we speak version {VERSION} and the peer version {version}"));
        }
        match ((first >> 16) as u8, <[End]>::ref_from_bytes(bytes)) {
            (1, Ok(ends)) => Ok(Self::Offer(number as u16, ends.to_vec())),
            (2, _) => Ok(Self::Ready),
            (3, _) => Ok(Self::Moved),
            (4, _) => {
                Ok(Self::Decline(String::from_utf8_lossy(bytes).replace(char::is_control, " ")))
            }
            _ => Err("the peer's offer makes no sense".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_word_is_refused_by_name_and_a_reason_stays_one_short_line() {
        let parse = |header, payload: &[u8]| Word::parse(header, View::new(payload));
        let (offer, _) = Word::Offer(7, Vec::new()).encode();
        assert!(matches!(parse(offer, &[0; 80]), Ok(Word::Offer(7, ends)) if ends.len() == 2));
        for len in [1, 39, 41, 9000] {
            assert!(parse(offer, &vec![0; len]).unwrap_err().contains("makes no sense"));
        }
        let newer = parse([offer[0] + (1 << 24), 7], &[]).unwrap_err();
        assert_eq!(newer, "we speak version 1 and the peer version 2");
        let (decline, _) = Word::Decline(String::new()).encode();
        let reason = parse(decline, &b"no\x1b\n".repeat(1000));
        assert!(matches!(reason, Ok(Word::Decline(why)) if why == "no  ".repeat(64)));
    }
}
