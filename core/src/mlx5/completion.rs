//! Reading one completion.

use core::ops::Deref;

use bellwire_hal::Window;

use super::request::opcode;
use super::{Failure, Syndrome};

/// Where the fields of a 64-byte CQE lie. All are big-endian.
pub(super) mod at {
    pub(crate) const PATH_BITS: usize = 17;
    pub(crate) const LID: usize = 22;
    pub(crate) const SOURCE: usize = 24;
    pub(crate) const USER_INDEX: usize = 32;
    pub(crate) const IMMEDIATE: usize = 36;
    pub(crate) const BYTE_COUNT: usize = 44;
    pub(crate) const VENDOR_SYNDROME: usize = 54;
    pub(crate) const SYNDROME: usize = 55;
    /// The WQE's opcode, then 24 bits of queue pair number.
    pub(crate) const QPN: usize = 56;
    /// See [`Trailer`](super::Trailer).
    pub(crate) const TRAILER: usize = 60;
}

const SENT: u32 = 0;
const WRITTEN_WITH_IMMEDIATE: u32 = 1;
const RECEIVED: u32 = 2;
const RECEIVED_WITH_IMMEDIATE: u32 = 3;
const RECEIVED_WITH_INVALIDATE: u32 = 4;
/// An opcode that no NIC uses.
pub(super) const UNASSIGNED: u32 = 11;
const SEND_FAILED: u32 = 13;
const RECEIVE_FAILED: u32 = 14;
pub(super) const INVALID: u32 = 15;

/// The last four bytes of a CQE, read as little-endian. From the lowest bit: 16 of big-endian WQE
/// counter, 8 of lap count, the owner, 1 unused, 2 of format, and 4 of opcode.
#[derive(Clone, Copy, Debug)]
pub(super) struct Trailer(pub(super) u32);

impl Trailer {
    pub(super) const LAP: u32 = 0xff << 16;
    pub(super) const OWNER: u32 = 1 << 24;
    const SCATTER_32: u32 = 1 << 26;
    const SCATTER_64: u32 = 2 << 26;
    const COMPRESSED: u32 = 3 << 26;

    #[inline(always)]
    pub(super) fn load(cqe: Window<'_, 64>) -> Self {
        Self(u32::from_le(cqe.load(at::TRAILER)))
    }

    pub(super) fn new(opcode: u32, counter: u16) -> Self {
        Self(opcode << 28 | u32::from(counter.swap_bytes()))
    }

    #[inline(always)]
    pub(super) fn counter(self) -> u16 {
        (self.0 as u16).swap_bytes()
    }

    #[inline(always)]
    pub(super) fn opcode(self) -> u32 {
        self.0 >> 28
    }

    #[inline(always)]
    fn format(self) -> u32 {
        self.0 & Self::COMPRESSED
    }

    #[inline(always)]
    pub(super) fn is_compressed(self) -> bool {
        self.format() == Self::COMPRESSED
    }

    /// One test that passes nearly every entry, and none that is invalid or compressed.
    #[inline(always)]
    pub(super) fn is_plain(self) -> bool {
        self.0 & (8 << 28 | Self::SCATTER_64) == 0
    }

    /// The same with a constant opcode, if it is of a send with an immediate that is in its buffer.
    #[inline(always)]
    pub(super) fn as_message(self) -> Option<Self> {
        let kind = RECEIVED_WITH_IMMEDIATE << 28;
        (self.0 & (15 << 28 | Self::COMPRESSED) == kind).then_some(Self(kind | self.0 & 0xffff))
    }

    #[inline(always)]
    pub(super) fn is_sent(self) -> bool {
        self.0 < (SENT + 1) << 28
    }
}

/// A queue pair's number as it lies in a CQE, so that matching one swaps no bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Qpn(u32);

impl Qpn {
    pub(super) fn new(number: u32) -> Self {
        Self(number.to_be())
    }

    #[inline(always)]
    pub(super) fn get(self) -> u32 {
        u32::from_be(self.0)
    }
}

/// A completion names nothing that the queue has outstanding, and the queue has ignored it. Either
/// it belongs to another queue, or the NIC is at fault and the queue needs a reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the completion names nothing that this queue has outstanding")]
pub struct Stray;

/// What has completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// A NOP.
    Nop,
    /// A send, with or without an immediate.
    Send,
    /// A write, with or without an immediate.
    Write,
    /// A read.
    Read,
    /// A compare-swap, masked or not.
    CompareSwap,
    /// A fetch-add, masked or not.
    FetchAdd,
    /// A receive, filled by a peer's send.
    Receive,
    /// A receive, used up by a peer's write with an immediate.
    ReceiveOfWrite,
}

/// Who sent a received message. It matters on UD, where any peer can.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Source {
    /// The sender's queue pair.
    pub qpn: u32,
    /// The sender's LID, on InfiniBand.
    pub lid: u16,
    /// The service level.
    pub service_level: u8,
    /// The path bits of the LID that the message was sent to.
    pub path_bits: u8,
    /// Whether the first 40 bytes of a UD buffer hold a global route header.
    pub has_route_header: bool,
}

/// A payload that came in its completion, and so is not in the buffer. Derefs to its bytes.
#[derive(Clone, Copy, Debug)]
pub struct Scattered {
    bytes: [u8; 64],
    len: usize,
}

impl Deref for Scattered {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        self.bytes.get(..self.len).unwrap_or_default()
    }
}

impl Scattered {
    /// Copies the payload to the start of `buffer` and returns its length.
    ///
    /// # Errors
    ///
    /// [`Syndrome::LocalLength`] if it does not fit, as the NIC would have reported.
    #[inline]
    pub fn copy_to(&self, buffer: &mut [u8]) -> Result<usize, Failure> {
        let bytes = &**self;
        buffer.get_mut(..bytes.len()).ok_or(Syndrome::LocalLength)?.copy_from_slice(bytes);
        Ok(bytes.len())
    }
}

/// One entry of a completion queue, read in place and only as far as it is asked about.
///
/// Hand it to the `complete` of the queue that it belongs to, whatever its status.
#[derive(Debug)]
#[must_use = "a queue gets its room back only from its completions"]
pub struct Completion<'a> {
    pub(super) cqe: Window<'a, 64>,
    /// The first half of a 128-byte slot.
    pub(super) front: Option<Window<'a, 64>>,
    pub(super) trailer: Trailer,
}

impl Completion<'_> {
    #[inline(always)]
    fn word(&self, at: usize) -> u32 {
        u32::from_be(self.cqe.load(at))
    }

    /// The queue pair or DC target that it belongs to.
    #[inline(always)]
    #[must_use]
    pub fn qpn(&self) -> u32 {
        self.word(at::QPN) & 0xff_ffff
    }

    #[inline(always)]
    pub(super) fn is_for(&self, qpn: Qpn) -> bool {
        self.cqe.load::<u32>(at::QPN) & 0xff_ffff_u32.to_be() == qpn.0
    }

    /// The 24 bits that the control plane gave the queue pair, as a key for a table.
    #[inline(always)]
    #[must_use]
    pub fn user_index(&self) -> u32 {
        self.word(at::USER_INDEX) & 0xff_ffff
    }

    /// The counter of the request or receive, unchecked.
    #[inline(always)]
    #[must_use]
    pub fn counter(&self) -> u16 {
        self.trailer.counter()
    }

    /// Whether it belongs to a send queue.
    #[inline(always)]
    #[must_use]
    pub fn is_send(&self) -> bool {
        self.send_failed().is_ok()
    }

    #[inline(always)]
    pub(super) fn send_failed(&self) -> Result<bool, Stray> {
        if self.trailer.is_sent() {
            return Ok(false);
        }
        core::hint::cold_path();
        if self.trailer.opcode() == SEND_FAILED { Ok(true) } else { Err(Stray) }
    }

    /// Whether it belongs to a receive queue. A malformed entry belongs to neither kind.
    #[inline(always)]
    #[must_use]
    pub fn is_receive(&self) -> bool {
        self.is_received() || self.trailer.opcode() == RECEIVE_FAILED
    }

    #[inline(always)]
    fn is_received(&self) -> bool {
        matches!(self.trailer.opcode(), WRITTEN_WITH_IMMEDIATE..=RECEIVED_WITH_INVALIDATE)
    }

    /// Whether the request or receive succeeded.
    ///
    /// # Errors
    ///
    /// The cause. Only the queue pair, user index and counter of a failed completion mean anything.
    #[inline(always)]
    pub fn status(&self) -> Result<(), Failure> {
        if self.trailer.is_sent() || self.is_received() {
            return Ok(());
        }
        core::hint::cold_path();
        Err(match self.trailer.opcode() {
            SEND_FAILED | RECEIVE_FAILED => Failure {
                syndrome: Syndrome::from_code(self.cqe.load(at::SYNDROME)),
                vendor_code: self.cqe.load(at::VENDOR_SYNDROME),
            },
            _ => Syndrome::Malformed.into(),
        })
    }

    /// What has succeeded.
    ///
    /// # Errors
    ///
    /// As for [`status`](Self::status).
    #[inline]
    pub fn operation(&self) -> Result<Operation, Failure> {
        self.status()?;
        Ok(match (self.trailer.opcode(), self.cqe.load(at::QPN)) {
            (WRITTEN_WITH_IMMEDIATE, _) => Operation::ReceiveOfWrite,
            (RECEIVED..=RECEIVED_WITH_INVALIDATE, _) => Operation::Receive,
            (_, opcode::NOP) => Operation::Nop,
            (_, opcode::SEND | opcode::SEND_IMMEDIATE) => Operation::Send,
            (_, opcode::WRITE | opcode::WRITE_IMMEDIATE) => Operation::Write,
            (_, opcode::READ) => Operation::Read,
            (_, opcode::COMPARE_SWAP | opcode::MASKED_COMPARE_SWAP) => Operation::CompareSwap,
            (_, opcode::FETCH_ADD | opcode::MASKED_FETCH_ADD) => Operation::FetchAdd,
            _ => return Err(Syndrome::Malformed.into()),
        })
    }

    /// How many bytes a receive, read or atomic brought, as the NIC claims. Check it against the
    /// buffer before using it.
    #[inline(always)]
    #[must_use]
    pub fn byte_len(&self) -> u32 {
        let plain_atomic = self.trailer.is_sent()
            && matches!(self.cqe.load(at::QPN), opcode::COMPARE_SWAP | opcode::FETCH_ADD);
        if plain_atomic { 8 } else { self.word(at::BYTE_COUNT) }
    }

    /// The immediate that came with a receive.
    #[inline(always)]
    #[must_use]
    pub fn immediate(&self) -> Option<u32> {
        matches!(self.trailer.opcode(), WRITTEN_WITH_IMMEDIATE | RECEIVED_WITH_IMMEDIATE)
            .then(|| self.word(at::IMMEDIATE))
    }

    /// The remote key that the sender of a received message had this NIC invalidate.
    #[must_use]
    pub fn invalidated_key(&self) -> Option<u32> {
        (self.trailer.opcode() == RECEIVED_WITH_INVALIDATE).then(|| self.word(at::IMMEDIATE))
    }

    /// Who sent a received message.
    #[inline]
    #[must_use]
    pub fn source(&self) -> Source {
        let word = self.word(at::SOURCE);
        Source {
            qpn: word & 0xff_ffff,
            lid: u16::from_be(self.cqe.load(at::LID)),
            service_level: (word >> 24) as u8 & 0xf,
            path_bits: self.cqe.load::<u8>(at::PATH_BITS) & 0x7f,
            has_route_header: word >> 28 & 3 != 0,
        }
    }

    /// The payload, if the NIC put it here and not in the buffer. Ask after every receive and read
    /// on a queue with [`SCATTER_TO_CQE`](super::Capabilities::SCATTER_TO_CQE).
    ///
    /// # Errors
    ///
    /// As for [`status`](Self::status), and if the entry claims more than it can hold.
    #[inline(always)]
    pub fn scattered(&self) -> Result<Option<Scattered>, Failure> {
        self.status()?;
        let (place, room) = match self.trailer.format() {
            Trailer::SCATTER_32 => (Some(self.cqe), 32),
            Trailer::SCATTER_64 => (self.front, 64),
            _ => return Ok(None),
        };
        let len = self.byte_len() as usize;
        let place = place.filter(|_| len <= room).ok_or(Syndrome::Malformed)?;
        Ok(Some(Scattered { bytes: place.read(), len }))
    }
}
