//! Decoding a send WQE, with every check that the requester's NIC makes.

use crate::bus::{Buffers, be};
use crate::keys::{Keyed, Keys};
use crate::ring::Ring;
use crate::table::Name;
use crate::{Access, Address, Cause, Features, NicConfig, QpConfig, Transport};

const UNIT: usize = 16;
const MAX_MESSAGE_BYTES: usize = 1 << 31;

#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Nop,
    Send,
    Write(Keyed),
    Read(Keyed),
    Atomic(Keyed, Atomic),
}

#[derive(Clone, Copy)]
pub(crate) struct Atomic {
    pub(crate) width: usize,
    pub(crate) masked: bool,
    change: Change,
}

#[derive(Clone, Copy)]
enum Change {
    Swap {
        swap: u64,
        compare: u64,
        swap_mask: u64,
        compare_mask: u64,
    },
    /// No carry leaves a bit that is set in `boundary`.
    Add {
        addend: u64,
        boundary: u64,
    },
}

impl Atomic {
    pub(crate) fn apply(self, old: u64) -> u64 {
        match self.change {
            Change::Swap { swap, compare, swap_mask, compare_mask } => {
                let equal = (old ^ compare) & compare_mask == 0;
                if equal { old & !swap_mask | swap & swap_mask } else { old }
            }
            Change::Add { addend, boundary } => {
                (old & !boundary).wrapping_add(addend & !boundary) ^ (old ^ addend) & boundary
            }
        }
    }
}

/// An address vector.
#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub(crate) address: Address,
    pub(crate) queue: u32,
    /// A DC key, or a qkey in the upper half.
    pub(crate) key: u64,
    pub(crate) service_level: u8,
    /// Traffic class, hop limit, flow label and destination GID, when there is a routing header.
    pub(crate) route: Option<[u8; 22]>,
}

pub(crate) struct Wqe {
    pub(crate) operation: Operation,
    pub(crate) signalled: bool,
    pub(crate) solicited: bool,
    pub(crate) immediate: Option<[u8; 4]>,
    pub(crate) path: Option<Path>,
    /// The payload, or where the reply goes.
    pub(crate) local: Buffers,
}

/// Hands out a WQE's 16-byte units in order, going on at the ring's start.
struct Units<'a> {
    ring: &'a Ring,
    offset: usize,
    left: usize,
    size: u8,
}

impl Units<'_> {
    fn skip(&mut self, units: usize) -> Result<usize, Cause> {
        self.left = self.left.checked_sub(units).ok_or(Cause::BadSize(self.size))?;
        let start = self.offset;
        self.offset = (start + units * UNIT) % self.ring.memory.len();
        Ok(start)
    }

    fn next(&mut self) -> Result<[u8; UNIT], Cause> {
        Ok(self.ring.memory.bytes(self.skip(1)?))
    }

    fn path(&mut self, own: Address) -> Result<Path, Cause> {
        let base = self.next()?;
        let mut rest = [0; 2 * UNIT];
        let extended = base[8] & 0x80 != 0;
        if extended {
            rest[..UNIT].copy_from_slice(&self.next()?);
            rest[UNIT..].copy_from_slice(&self.next()?);
        }
        let (address, service_level, routed) = match own {
            Address::Lid(_) => {
                (Address::Lid(be(&base[14..]) as u16), base[12] & 15, rest[12] & 0x40 != 0)
            }
            Address::Mac(_) if extended => {
                (Address::Mac(core::array::from_fn(|at| rest[4 + at])), base[12] >> 1 & 7, true)
            }
            Address::Mac(_) => return Err(Cause::BadSegment("RoCE needs the long address vector")),
        };
        let route = routed.then(|| core::array::from_fn(|at| rest[10 + at]));
        Ok(Path {
            address,
            queue: be(&base[9..12]) as u32,
            key: be(&base[..8]),
            service_level,
            route,
        })
    }

    fn remote(&mut self) -> Result<Keyed, Cause> {
        let segment = self.next()?;
        Ok(Keyed { address: be(&segment[..8]), key: be(&segment[8..12]) as u32 })
    }

    fn atomic(&mut self, swaps: bool, masked: bool, width: usize) -> Result<Operation, Cause> {
        let remote = self.remote()?;
        let mut operands = [0; 2 * UNIT];
        operands[..UNIT].copy_from_slice(&self.next()?);
        if swaps && masked && width == 8 {
            operands[UNIT..].copy_from_slice(&self.next()?);
        }
        let operand = |index: usize| be(&operands[index * width..][..width]);
        let mask = |index, plain| if masked { operand(index) } else { plain };
        let change = if swaps {
            let (swap_mask, compare_mask) = (mask(2, u64::MAX), mask(3, u64::MAX));
            Change::Swap { swap: operand(0), compare: operand(1), swap_mask, compare_mask }
        } else {
            Change::Add { addend: operand(0), boundary: mask(1, 0) }
        };
        Ok(Operation::Atomic(remote, Atomic { width, masked, change }))
    }

    /// Takes the remaining units as data segments, whose keys must give `access`.
    fn data(&mut self, keys: &Keys, nic: u8, access: Access) -> Result<Buffers, Cause> {
        let mut buffers = Buffers::default();
        while self.left != 0 {
            let (start, segment) = (self.offset + 4, self.next()?);
            if segment[0] & 0x80 == 0 {
                let (place, len) = Keyed::from_data_segment(&segment)?;
                buffers.push(place.resolve(keys, nic, len, access)?);
            } else if access.is_empty() {
                let (memory, len) = (self.ring.memory, be(&segment[..4]) as usize & 0x7fff_ffff);
                self.skip((len + 4).div_ceil(UNIT) - 1)?;
                let before_wrap = len.min(memory.len() - start);
                buffers.push(memory.part(start, before_wrap));
                if before_wrap < len {
                    buffers.push(memory.part(0, len - before_wrap));
                }
            } else {
                return Err(Cause::BadSegment("a reply cannot land in an inline segment"));
            }
        }
        Ok(buffers)
    }
}

/// The queue pair that a WQE was posted to.
pub(crate) struct Requester<'a> {
    pub(crate) name: Name,
    pub(crate) config: &'a QpConfig,
    pub(crate) nic: &'a NicConfig,
    pub(crate) keys: &'a Keys,
}

impl Requester<'_> {
    /// Decodes the WQE at `counter`, which must end within `posted_blocks`.
    pub(crate) fn decode(
        &self,
        ring: &Ring,
        counter: u16,
        posted_blocks: u16,
    ) -> Result<Wqe, Cause> {
        let mut units = Units { ring, offset: ring.offset(counter.into()), left: 1, size: 0 };
        let control = units.next()?;
        let (modifier, opcode, size, flags) = (control[0], control[3], control[7], control[11]);
        if be(&control[1..3]) != counter.into() || be(&control[4..7]) != self.name.number.into() {
            return Err(Cause::StaleWqe(counter));
        }
        if !(1..=63).contains(&size) || u16::from(size.div_ceil(4)) > posted_blocks {
            return Err(Cause::BadSize(size));
        }
        (units.left, units.size) = (usize::from(size) - 1, size);

        let datagram = matches!(self.config.transport, Transport::Ud { .. });
        let addressed = self.config.transport != Transport::Rc && opcode != 0x00;
        let path = addressed.then(|| units.path(self.nic.address)).transpose()?;
        let operation = match (opcode, modifier) {
            (0x00, 0) => Operation::Nop,
            (0x0a | 0x0b, 0) => Operation::Send,
            _ if datagram => return Err(Cause::BadOpcode(opcode)),
            (0x08 | 0x09, 0) => Operation::Write(units.remote()?),
            (0x10, 0) => Operation::Read(units.remote()?),
            (0x11 | 0x12, 0) => units.atomic(opcode == 0x11, false, 8)?,
            (0x14 | 0x15, _) if !self.config.features.contains(Features::MASKED_ATOMICS) => {
                return Err(Cause::NotGranted);
            }
            (0x14 | 0x15, 8 | 9) => units.atomic(opcode == 0x14, true, 4 << (modifier & 1))?,
            _ => return Err(Cause::BadOpcode(opcode)),
        };
        let mut data = |access| units.data(self.keys, self.name.nic, access);
        let local = match operation {
            Operation::Nop => Buffers::default(),
            Operation::Send | Operation::Write(_) => data(Access::empty())?,
            Operation::Read(_) | Operation::Atomic(..) => data(Access::LOCAL_WRITE)?,
        };
        let (len, (least, limit)) = match operation {
            Operation::Atomic(_, atomic) => (local.len(), (atomic.width, atomic.width)),
            _ => (local.len(), (0, if datagram { self.nic.mtu_bytes } else { MAX_MESSAGE_BYTES })),
        };
        if len < least || len > limit {
            return Err(Cause::BadLength { len, limit });
        }
        let immediate =
            matches!(opcode, 0x09 | 0x0b).then(|| core::array::from_fn(|at| control[12 + at]));
        let (signalled, solicited) = (flags & 0x08 != 0, flags & 0x02 != 0);
        Ok(Wqe { operation, signalled, solicited, immediate, path, local })
    }
}
