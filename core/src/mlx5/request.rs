//! What a send queue can be asked to do.

use core::slice;

use super::{AddressVector, Remote, Sge};
use crate::view::{Gather, View};

pub(super) mod opcode {
    pub(crate) const NOP: u8 = 0x00;
    pub(crate) const WRITE: u8 = 0x08;
    pub(crate) const WRITE_IMMEDIATE: u8 = 0x09;
    pub(crate) const SEND: u8 = 0x0a;
    pub(crate) const SEND_IMMEDIATE: u8 = 0x0b;
    pub(crate) const READ: u8 = 0x10;
    pub(crate) const COMPARE_SWAP: u8 = 0x11;
    pub(crate) const FETCH_ADD: u8 = 0x12;
    pub(crate) const MASKED_COMPARE_SWAP: u8 = 0x14;
    pub(crate) const MASKED_FETCH_ADD: u8 = 0x15;
}

pub(super) const SIGNAL: u8 = 0x08;
const SOLICIT: u8 = 0x02;
const FENCE_BITS: u8 = 0xe0;

/// What a request waits for before it starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fence {
    /// The replies to earlier reads and atomics. This is the fence of verbs.
    Replies = 0x80,
    /// The lighter fence for a NIC whose atomics go over PCI.
    PciAtomics = 0x40,
    /// Strong order, for a fabric that may reorder data.
    StrongOrder = 0x60,
}

/// The bytes of a send or a write: some copied into the WQE, then some that the NIC fetches.
#[derive(Clone, Copy, Debug)]
pub struct Payload<'a> {
    pub(super) inline: [&'a [u8]; 2],
    /// Copied after `inline`.
    pub(super) viewed: Gather<'a>,
    pub(super) gather: &'a [Sge],
}

impl<'a> Payload<'a> {
    /// No bytes.
    pub const EMPTY: Self = Self::inline(&[]);

    /// Bytes that are copied into the WQE, and are free again once it is posted.
    #[inline(always)]
    #[must_use]
    pub const fn inline(bytes: &'a [u8]) -> Self {
        Self::framed(bytes, &[])
    }

    /// A header and a body that are copied into the WQE with no gap between them.
    #[inline(always)]
    #[must_use]
    pub const fn framed(header: &'a [u8], body: &'a [u8]) -> Self {
        Self { inline: [header, body], viewed: [View::EMPTY; 2], gather: &[] }
    }

    /// As [`framed`](Self::framed), for a body that is not a slice.
    #[inline(always)]
    pub(crate) const fn viewed(header: &'a [u8], body: Gather<'a>) -> Self {
        Self { viewed: body, ..Self::inline(header) }
    }

    /// Memory that the NIC reads at some time before the request completes.
    #[inline(always)]
    #[must_use]
    pub const fn gather(list: &'a [Sge]) -> Self {
        Self::header_and_gather(&[], list)
    }

    /// An inline header in front of memory that the NIC reads.
    #[inline(always)]
    #[must_use]
    pub const fn header_and_gather(header: &'a [u8], list: &'a [Sge]) -> Self {
        Self { gather: list, ..Self::inline(header) }
    }
}

/// The width of a masked atomic: `u32` or `u64`.
pub trait Operand: Copy + Into<u64> + sealed::Sealed {}

mod sealed {
    pub trait Sealed {}
    impl Sealed for u32 {}
    impl Sealed for u64 {}
}

impl Operand for u32 {}
impl Operand for u64 {}

/// A value of which only the bits in `mask` count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Masked<T> {
    /// The value.
    pub value: T,
    /// The bits that count.
    pub mask: T,
}

/// The operands of an atomic, as the big-endian words of its one or two segments.
#[derive(Clone, Copy, Debug)]
pub(super) struct Atomic {
    pub(super) first: [u64; 2],
    pub(super) second: Option<[u64; 2]>,
    pub(super) bytes: u32,
}

/// One operation for a send queue.
///
/// Build it where it is posted. The compiler then sees its shape, and leaves only the stores of
/// that one kind of WQE.
#[derive(Clone, Copy, Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<'a> {
    pub(super) opcode: u8,
    pub(super) modifier: u8,
    pub(super) flags: u8,
    pub(super) immediate: u32,
    pub(super) to: Option<&'a AddressVector>,
    pub(super) remote: Option<Remote>,
    pub(super) atomic: Option<Atomic>,
    pub(super) payload: Payload<'a>,
}

impl<'a> Request<'a> {
    #[inline(always)]
    const fn new(opcode: u8, remote: Option<Remote>, payload: Payload<'a>) -> Self {
        Self {
            opcode,
            modifier: 0,
            flags: 0,
            immediate: 0,
            to: None,
            remote,
            atomic: None,
            payload,
        }
    }

    /// Does nothing. Signalled, it tells when everything before it is complete.
    #[inline(always)]
    pub const fn nop() -> Self {
        Self::new(opcode::NOP, None, Payload::EMPTY)
    }

    /// Sends a message into the peer's next receive.
    #[inline(always)]
    pub const fn send(payload: Payload<'a>) -> Self {
        Self::new(opcode::SEND, None, payload)
    }

    /// A send whose receive completion also carries `immediate`.
    #[inline(always)]
    pub const fn send_with_immediate(payload: Payload<'a>, immediate: u32) -> Self {
        Self { immediate, ..Self::new(opcode::SEND_IMMEDIATE, None, payload) }
    }

    /// Writes to the peer's memory.
    #[inline(always)]
    pub const fn write(to: Remote, payload: Payload<'a>) -> Self {
        Self::new(opcode::WRITE, Some(to), payload)
    }

    /// A write that also uses up a receive, whose completion carries `immediate`.
    #[inline(always)]
    pub const fn write_with_immediate(to: Remote, payload: Payload<'a>, immediate: u32) -> Self {
        Self { immediate, ..Self::new(opcode::WRITE_IMMEDIATE, Some(to), payload) }
    }

    /// Reads enough of the peer's memory to fill `into`.
    #[inline(always)]
    pub const fn read(from: Remote, into: &'a [Sge]) -> Self {
        Self::new(opcode::READ, Some(from), Payload::gather(into))
    }

    /// Stores `swap` in a 64-bit word if it equals `compare`. The old value lands in `reply`.
    #[inline(always)]
    pub fn compare_swap(at: Remote, compare: u64, swap: u64, reply: &'a Sge) -> Self {
        let operands = Atomic { first: [swap, compare], second: None, bytes: 8 };
        Self::atomic(opcode::COMPARE_SWAP, 0, at, operands, reply)
    }

    /// Adds to a 64-bit word. The old value lands in `reply`.
    #[inline(always)]
    pub fn fetch_add(at: Remote, add: u64, reply: &'a Sge) -> Self {
        let operands = Atomic { first: [add, 0], second: None, bytes: 8 };
        Self::atomic(opcode::FETCH_ADD, 0, at, operands, reply)
    }

    /// Stores the masked bits of `swap` if the masked bits of `compare` match. The old value lands
    /// in `reply`.
    ///
    /// With an empty compare mask this is a swap (full mask), an OR of `v` (value and mask `v`), or
    /// an AND with `v` (value `v`, mask `!v`).
    #[inline(always)]
    pub fn masked_compare_swap<T: Operand>(
        at: Remote,
        compare: Masked<T>,
        swap: Masked<T>,
        reply: &'a Sge,
    ) -> Self {
        let (values, masks) = ([swap.value, compare.value], [swap.mask, compare.mask]);
        Self::masked(opcode::MASKED_COMPARE_SWAP, at, values, Some(masks), reply)
    }

    /// Adds, but drops the carry out of each bit in `boundaries`. The old value lands in `reply`.
    ///
    /// With no boundary this is a plain addition, and with all of them an XOR.
    #[inline(always)]
    pub fn masked_fetch_add<T: Operand>(at: Remote, add: T, boundaries: T, reply: &'a Sge) -> Self {
        Self::masked(opcode::MASKED_FETCH_ADD, at, [add, boundaries], None, reply)
    }

    #[inline(always)]
    fn masked<T: Operand>(
        opcode: u8,
        at: Remote,
        values: [T; 2],
        masks: Option<[T; 2]>,
        reply: &'a Sge,
    ) -> Self {
        let wide = |[a, b]: [T; 2]| [a.into(), b.into()];
        let packed = |[a, b]: [T; 2]| a.into() << 32 | b.into();
        let (modifier, operands) = if size_of::<T>() == 8 {
            (0x09, Atomic { first: wide(values), second: masks.map(wide), bytes: 8 })
        } else {
            (
                0x08,
                Atomic { first: [packed(values), masks.map_or(0, packed)], second: None, bytes: 4 },
            )
        };
        Self::atomic(opcode, modifier, at, operands, reply)
    }

    #[inline(always)]
    fn atomic(opcode: u8, modifier: u8, at: Remote, operands: Atomic, reply: &'a Sge) -> Self {
        let payload = Payload::gather(slice::from_ref(reply));
        Self { modifier, atomic: Some(operands), ..Self::new(opcode, Some(at), payload) }
    }

    /// Names the destination, which every UD and DC request needs, except a NOP.
    #[inline(always)]
    pub const fn to(self, address: &'a AddressVector) -> Self {
        Self { to: Some(address), ..self }
    }

    /// Asks for a completion.
    #[inline(always)]
    pub const fn signalled(self) -> Self {
        Self { flags: self.flags | SIGNAL, ..self }
    }

    /// Wakes a receiver that is armed for solicited completions only.
    #[inline(always)]
    pub const fn solicited(self) -> Self {
        Self { flags: self.flags | SOLICIT, ..self }
    }

    /// Holds the request back behind earlier ones.
    #[inline(always)]
    pub const fn fenced(self, fence: Fence) -> Self {
        Self { flags: self.flags & !FENCE_BITS | fence as u8, ..self }
    }
}
