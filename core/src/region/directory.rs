//! The table of open regions, which any number of workers read at once.
//!
//! A worker pins a slot for the length of one copy. Revoking closes the slot and waits for the pins
//! to go, so afterwards no worker touches the memory. Only opening and revoking take the lock.

use core::alloc::Layout;
use core::fmt;
use core::ptr::{self, NonNull};

use spin::Mutex;

use super::owner::Lease;
use super::{Region, RegionKey, Rights, Ticket, check_range};
use crate::Error;
use crate::list::NIL;
use crate::memory::{ChunkSource, OutOfMemory};
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicPtr, AtomicU32, UnsafeCell, spin_loop};

/// Each segment has twice the slots of the one before.
const FIRST_SLOTS: u32 = if cfg!(loom) { 1 } else { 8 };
const SEGMENTS: usize = (Ticket::SLOT_BITS - FIRST_SLOTS.ilog2()) as usize;

/// How many regions a directory can have open at once.
pub const MAX_REGIONS: u32 = (1 << Ticket::SLOT_BITS) - FIRST_SLOTS;

/// In a slot's state, above the count of pins.
const OPEN: u32 = 1 << 31;

#[derive(Clone, Copy)]
struct Record {
    ticket: Ticket,
    bytes: NonNull<[u8]>,
    rights: Rights,
    is_open: Lease,
}

/// A line each, so that workers that serve different regions share nothing.
#[repr(align(64))]
struct Slot {
    state: AtomicU32,
    /// Under the lock.
    next_free: AtomicU32,
    record: UnsafeCell<Option<Record>>,
}

// SAFETY: the record is written only while the slot is closed and has no pin that found it open, and
// read only under such a pin. The memory that it names was given up for any thread to use.
unsafe impl Sync for Slot {}
// SAFETY: as above.
unsafe impl Send for Slot {}

struct Vacancies {
    free: u32,
    /// How many slots have ever been used.
    used: u32,
    serial: u64,
}

/// The regions of a process or a firmware. It never gives its slots, of 64 bytes each, back.
pub struct Directory {
    segments: [AtomicPtr<Slot>; SEGMENTS],
    vacancies: Mutex<Vacancies>,
}

/// The segment of a slot, and its place there.
#[inline(always)]
fn locate(slot: u32) -> Option<(u32, usize)> {
    let number = slot.checked_add(FIRST_SLOTS)?;
    let top = number.checked_ilog2()?;
    Some((top.wrapping_sub(FIRST_SLOTS.ilog2()), (number ^ 1u32.wrapping_shl(top)) as usize))
}

impl Directory {
    /// An empty directory. With a random `seed`, the keys of an earlier run are all but sure to be
    /// stale in this one.
    #[cfg(not(loom))]
    pub const fn new(seed: u64) -> Self {
        Self {
            segments: [const { AtomicPtr::new(ptr::null_mut()) }; SEGMENTS],
            vacancies: Mutex::new(Vacancies { free: NIL, used: 0, serial: seed }),
        }
    }

    /// The same for loom, whose atomics have no `const` constructor.
    #[cfg(loom)]
    pub fn new(seed: u64) -> Self {
        Self {
            segments: core::array::from_fn(|_| AtomicPtr::new(ptr::null_mut())),
            vacancies: Mutex::new(Vacancies { free: NIL, used: 0, serial: seed }),
        }
    }

    /// Opens `bytes` to peers while `scope` runs. Do not call this from an interrupt.
    ///
    /// # Errors
    ///
    /// If the source is exhausted, or [`MAX_REGIONS`] are open.
    pub fn lend<T>(
        &'static self,
        source: &impl ChunkSource,
        bytes: &mut [u8],
        rights: Rights,
        scope: impl FnOnce(&Region) -> T,
    ) -> Result<T, OutOfMemory> {
        // SAFETY: the borrow outlasts the region, which `scope` cannot keep or forget.
        Ok(scope(&unsafe { self.open(source, bytes.into(), rights) }?))
    }

    /// Opens `bytes` to peers until the region is dropped. Do neither from an interrupt.
    ///
    /// # Errors
    ///
    /// As for [`lend`](Self::lend).
    ///
    /// # Safety
    ///
    /// Until then the bytes are initialised, valid on every thread and not borrowed. They are
    /// writable, unless the rights are only to read and the region's own methods only read.
    pub unsafe fn open(
        &'static self,
        source: &impl ChunkSource,
        bytes: NonNull<[u8]>,
        rights: Rights,
    ) -> Result<Region, OutOfMemory> {
        // SAFETY: the caller's promise.
        unsafe { self.open_while(source, bytes, rights, None) }
    }

    /// Like [`open`](Self::open). If the bytes are another owner's, the region is stale as soon as
    /// that clears `is_open`.
    ///
    /// # Errors
    ///
    /// As for [`lend`](Self::lend).
    ///
    /// # Safety
    ///
    /// As for `open`, and the word is valid for as long as the bytes.
    pub unsafe fn open_while(
        &'static self,
        source: &impl ChunkSource,
        bytes: NonNull<[u8]>,
        rights: Rights,
        is_open: Option<NonNull<core::sync::atomic::AtomicU32>>,
    ) -> Result<Region, OutOfMemory> {
        let ((ticket, slot), is_open) = (self.occupy(source)?, Lease(is_open));
        let new = Record { ticket, bytes, rights, is_open };
        // SAFETY: the slot is ours, and closed since before its last pin went.
        slot.record.with_mut(|record| unsafe { *record = Some(new) });
        // ORDERING: pairs with the addition in `pin`, and follows the record.
        slot.state.fetch_or(OPEN, Release);
        let address = bytes.cast::<u8>().as_ptr().expose_provenance() as u64;
        let key = RegionKey::new(ticket, address, bytes.len(), rights);
        Ok(Region { directory: self, start: bytes.cast(), is_open, key })
    }

    #[inline(always)]
    fn slot(&self, slot: u32) -> Option<&'static Slot> {
        let (segment, index) = locate(slot)?;
        // ORDERING: pairs with the store in `grow`.
        let slots = NonNull::new(self.segments.get(segment as usize)?.load(Acquire))?;
        // SAFETY: `locate` gives an index within the segment, which `grow` has initialised for good.
        Some(unsafe { slots.add(index).as_ref() })
    }

    fn occupy(&self, source: &impl ChunkSource) -> Result<(Ticket, &'static Slot), OutOfMemory> {
        let mut vacancies = self.vacancies.lock();
        let number = if vacancies.free == NIL { vacancies.used } else { vacancies.free };
        let slot = self.slot(number).or_else(|| self.grow(source, number)).ok_or(OutOfMemory)?;
        match vacancies.free {
            NIL => vacancies.used = number.wrapping_add(1),
            _ => vacancies.free = slot.next_free.load(Relaxed),
        }
        vacancies.serial = vacancies.serial.wrapping_add(1);
        Ok((Ticket::new(number, vacancies.serial), slot))
    }

    /// Adds the segment that starts with slot `number`.
    #[cold]
    fn grow(&self, source: &impl ChunkSource, number: u32) -> Option<&'static Slot> {
        let (segment, _) = locate(number)?;
        let len = FIRST_SLOTS.wrapping_shl(segment) as usize;
        let segment = self.segments.get(segment as usize)?;
        let slots = source.allocate(Layout::array::<Slot>(len).ok()?).ok()?.cast::<Slot>();
        for index in 0..len {
            let (state, next_free) = (AtomicU32::new(0), AtomicU32::new(NIL));
            // SAFETY: the chunk has room for `len` slots.
            unsafe {
                slots.add(index).write(Slot { state, next_free, record: UnsafeCell::new(None) })
            };
        }
        // ORDERING: pairs with the load in `slot`. The lock keeps other writers out.
        segment.store(slots.as_ptr(), Release);
        self.slot(number)
    }

    /// Calls `access` with the address of `len` bytes at `offset` in a region, which stay valid for
    /// what `right` allows until it returns. It runs no user code.
    #[inline]
    pub(crate) fn pin<T>(
        &self,
        ticket: Ticket,
        right: Rights,
        offset: usize,
        len: usize,
        access: impl FnOnce(*mut u8) -> T,
    ) -> Result<T, Error> {
        let slot = self.slot(ticket.slot()).ok_or(Error::StaleKey)?;
        // ORDERING: pairs with the `fetch_or` in `open`.
        let is_open = slot.state.fetch_add(1, Acquire) & OPEN != 0;
        // SAFETY: this pin found the slot open, so the record stays until it goes.
        let record = is_open.then(|| slot.record.with(|record| unsafe { *record })).flatten();
        // SAFETY: the pin holds up the region's drop.
        let is_live =
            |record: &Record| record.ticket == ticket && unsafe { record.is_open.holds() };
        let result = match record.filter(is_live) {
            None => Err(Error::StaleKey),
            Some(record) if !record.rights.contains(right) => Err(Error::AccessDenied),
            Some(Record { bytes, .. }) => check_range(bytes.len(), offset, len)
                .map(|()| access(bytes.cast::<u8>().as_ptr().wrapping_add(offset))),
        };
        // ORDERING: pairs with the load in `revoke`, and follows the access.
        slot.state.fetch_sub(1, Release);
        result
    }

    /// Pins a whole region as a worker does, for loom's models.
    #[cfg(loom)]
    pub fn modelled_pin<T>(
        &self,
        key: &RegionKey,
        right: Rights,
        access: impl FnOnce(*mut u8) -> T,
    ) -> Result<T, Error> {
        self.pin(key.ticket, right, 0, key.len(), access)
    }

    pub(super) fn revoke(&self, number: u32) {
        let Some(slot) = self.slot(number) else { return };
        slot.state.fetch_and(!OPEN, Relaxed);
        // ORDERING: pairs with the subtraction in `pin`.
        while slot.state.load(Acquire) != 0 {
            spin_loop();
        }
        let mut vacancies = self.vacancies.lock();
        slot.next_free.store(core::mem::replace(&mut vacancies.free, number), Relaxed);
    }
}

impl fmt::Debug for Directory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Directory").finish_non_exhaustive()
    }
}
