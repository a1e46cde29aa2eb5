//! The life of a region: registered, found, leased, retired, deregistered.
//!
//! A hit does not touch the LRU list. A region moves to the young end when its last lease comes
//! back, and eviction unlinks any that it finds leased. Idle regions are therefore in exact order
//! of release, and one region that is used again and again is never moved at all.

use core::ops::Range;

use super::table::{MAX_REGIONS, PageTable};
use super::{Access, Config, Counters, Error, Refusal, Registrar, SetupError};
use crate::array::Array;
use crate::list::{List, NIL, Node};
use crate::memory::{ChunkSource, OutOfMemory};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    /// In the table and on the LRU list.
    Listed,
    /// In the table and leased; off the list until it is idle.
    Unlisted,
    /// Leased and out of the table. The last release deregisters it.
    Retired,
    /// In the table for good.
    Preloaded,
    /// On the free list.
    #[default]
    Free,
}

#[derive(Default)]
struct Region<K> {
    range: Range<usize>,
    leases: u64,
    key: K,
    link: Node,
    /// The bits of the rights that it lacks, so that one test checks a request.
    denied: u8,
    state: State,
}

impl<K> Region<K> {
    fn new(range: Range<usize>, access: Access, key: K, state: State) -> Self {
        let leases = u64::from(state != State::Preloaded);
        Self { range, leases, key, link: Node::default(), denied: !access.bits(), state }
    }
}

fn link<K>(region: &mut Region<K>) -> &mut Node {
    &mut region.link
}

pub(super) struct Regions<R: Registrar, S: ChunkSource> {
    entries: Array<Region<R::Key>, S>,
    table: PageTable<S>,
    lru: List,
    free: List,
    /// The young end of `lru`, or [`NIL`] when unknown.
    youngest: u32,
    pub(super) registrar: R,
    pub(super) config: Config,
    pub(super) counters: Counters,
}

/// A region's index and key, with one lease counted.
pub(super) type Leased<R> = (u32, <R as Registrar>::Key);

impl<R: Registrar, S: ChunkSource> Regions<R, S> {
    pub(super) fn new(registrar: R, source: S, config: Config) -> Self {
        Self {
            entries: Array::new(source.clone()),
            table: PageTable::new(source),
            lru: List::EMPTY,
            free: List::EMPTY,
            youngest: NIL,
            registrar,
            config,
            counters: Counters::default(),
        }
    }

    /// Leases the region that covers a request, if one does.
    #[inline(always)]
    pub(super) fn find(&mut self, start: usize, len: usize, access: Access) -> Option<Leased<R>> {
        let end = start.wrapping_add(len);
        let index = self.table.candidate(start);
        let region = self.entries.at_mut(index)?;
        let covers = region.range.start <= start && start < end && end <= region.range.end;
        if !covers || region.denied & access.bits() != 0 {
            return None;
        }
        region.leases = region.leases.wrapping_add(1);
        count(&mut self.counters.hits);
        Some((index, region.key))
    }

    #[inline(always)]
    pub(super) fn release(&mut self, index: u32) {
        let Some(region) = self.entries.at_mut(index) else { return };
        region.leases = region.leases.wrapping_sub(1);
        if region.leases != 0 || index == self.youngest {
            return;
        }
        if region.state == State::Listed {
            self.lru.remove(&mut self.entries, index, link);
            self.list(index);
        } else if region.state != State::Preloaded {
            self.release_unlisted(index);
        }
    }

    #[cold]
    #[inline(never)]
    fn release_unlisted(&mut self, index: u32) {
        match self.entries.at_mut(index) {
            Some(Region { state: state @ State::Unlisted, .. }) => {
                *state = State::Listed;
                self.list(index);
            }
            _ => self.destroy(index),
        }
    }

    #[inline(always)]
    fn list(&mut self, index: u32) {
        self.lru.push(&mut self.entries, index, link);
        self.youngest = index;
    }

    /// Registers whole pages, together with the regions that they overlap if it can.
    pub(super) fn create(
        &mut self,
        pages: Range<usize>,
        access: Access,
        may_cache: bool,
    ) -> Result<Leased<R>, Error<R::Error>> {
        let (needed_bytes, max_bytes) = (pages.len(), self.config.max_bytes);
        if needed_bytes > max_bytes {
            return Err(Error::TooLarge { needed_bytes, max_bytes });
        }
        let is_cached = may_cache
            && self.config.caching
            && self.preloaded_in(pages.clone()).is_none()
            && self.registrar.watch(pages.clone());
        if !is_cached {
            return self.register(pages, access, false);
        }
        let (mut union, mut rights) = (pages.clone(), access);
        let merged = self.retire_all_in(pages.clone(), |range, access| {
            union = union.start.min(range.start)..union.end.max(range.end);
            rights |= access;
        });
        self.counters.merges = self.counters.merges.wrapping_add(merged);
        // A neighbour may be read-only, or unmapped with its report still on the way.
        if (&union, rights) != (&pages, access)
            && union.len() <= max_bytes
            && let Ok(leased) = self.register(union, rights, true)
        {
            return Ok(leased);
        }
        self.register(pages, access, true)
    }

    fn register(
        &mut self,
        range: Range<usize>,
        access: Access,
        cached: bool,
    ) -> Result<Leased<R>, Error<R::Error>> {
        while self.counters.regions >= self.config.max_regions
            || range.len() > self.config.max_bytes.saturating_sub(self.counters.bytes)
        {
            let Counters { regions, bytes, .. } = self.counters;
            self.evict_oldest().ok_or(Error::Busy { regions, bytes })?;
        }
        self.reserve_entry().map_err(|_| Error::OutOfMemory)?;
        let key = loop {
            match self.registrar.register(range.clone(), access) {
                Ok(key) => break key,
                Err(Refusal::Full(why)) => self.evict_oldest().ok_or(Error::DeviceFull(why))?,
                Err(Refusal::Invalid(why)) => return Err(Error::Refused(why)),
            }
        };
        count(&mut self.counters.registrations);
        self.counters.regions = self.counters.regions.wrapping_add(1);
        self.counters.bytes = self.counters.bytes.wrapping_add(range.len());
        let index = self.free.pop(&mut self.entries, link).unwrap_or(NIL);
        // A region that the table has no room for still serves this one request.
        let indexed = cached && self.index(index, &range).is_ok();
        let state = if indexed { State::Unlisted } else { State::Retired };
        if let Some(region) = self.entries.at_mut(index) {
            *region = Region::new(range, access, key, state);
        }
        Ok((index, key))
    }

    pub(super) fn preload(
        &mut self,
        range: Range<usize>,
        access: Access,
        key: R::Key,
    ) -> Result<(), SetupError> {
        if let Some(Range { start, end }) = self.preloaded_in(range.clone()) {
            return Err(SetupError::Overlap { start, end });
        }
        let merged = self.retire_all_in(range.clone(), |_, _| {});
        self.counters.merges = self.counters.merges.wrapping_add(merged);
        self.reserve_entry().map_err(|_| SetupError::OutOfMemory)?;
        let index = self.free.pop(&mut self.entries, link).unwrap_or(NIL);
        if self.index(index, &range).is_err() {
            self.free.push(&mut self.entries, index, link);
            return Err(SetupError::OutOfMemory);
        }
        if let Some(region) = self.entries.at_mut(index) {
            *region = Region::new(range, access, key, State::Preloaded);
        }
        Ok(())
    }

    /// Sees that the free list is not empty.
    fn reserve_entry(&mut self) -> Result<(), OutOfMemory> {
        if !self.free.is_empty() {
            return Ok(());
        }
        let len = self.entries.len();
        if len >= MAX_REGIONS || self.entries.reserve(len.wrapping_add(1)).is_err() {
            return self.evict_oldest().ok_or(OutOfMemory);
        }
        for index in len..self.entries.len() {
            self.free.push(&mut self.entries, index as u32, link);
        }
        Ok(())
    }

    fn index(&mut self, index: u32, range: &Range<usize>) -> Result<(), OutOfMemory> {
        while self.table.insert(index, range, |at| extent(&self.entries, at)).is_err() {
            self.evict_oldest().ok_or(OutOfMemory)?;
        }
        Ok(())
    }

    /// Finds the lowest region in `range`, and moves the start of `range` past it.
    fn next_in(&self, range: &mut Range<usize>) -> Option<(u32, &Region<R::Key>)> {
        let index = self.table.first_in(range.clone(), |at| extent(&self.entries, at))?;
        let region = self.entries.at(index)?;
        range.start = region.range.end;
        Some((index, region))
    }

    fn preloaded_in(&self, mut range: Range<usize>) -> Option<Range<usize>> {
        core::iter::from_fn(|| self.next_in(&mut range))
            .find(|(_, region)| region.state == State::Preloaded)
            .map(|(_, region)| region.range.clone())
    }

    /// Retires what overlaps `range` and is not preloaded, shows each to `seen`, and counts them.
    fn retire_all_in(
        &mut self,
        mut range: Range<usize>,
        mut seen: impl FnMut(&Range<usize>, Access),
    ) -> u64 {
        let mut retired = 0;
        while let Some((index, region)) = self.next_in(&mut range) {
            if region.state != State::Preloaded {
                seen(&region.range, Access::from_bits_retain(!region.denied));
                self.retire(index);
                count(&mut retired);
            }
        }
        retired
    }

    pub(super) fn invalidate(&mut self, range: Range<usize>) {
        let dropped = self.retire_all_in(range, |_, _| {});
        self.counters.invalidations = self.counters.invalidations.wrapping_add(dropped);
    }

    /// Deregisters the region that has been idle longest, if any is idle.
    pub(super) fn evict_oldest(&mut self) -> Option<()> {
        loop {
            let index = self.lru.head();
            let idle = self.entries.at(index)?.leases == 0;
            self.unlist(index);
            if idle {
                count(&mut self.counters.evictions);
                self.retire(index);
                return Some(());
            }
        }
    }

    fn unlist(&mut self, index: u32) {
        if let Some(Region { state: state @ State::Listed, .. }) = self.entries.at_mut(index) {
            *state = State::Unlisted;
            self.lru.remove(&mut self.entries, index, link);
            self.youngest = NIL;
        }
    }

    fn retire(&mut self, index: u32) {
        self.unlist(index);
        let Some(region) = self.entries.at_mut(index) else { return };
        region.state = State::Retired;
        self.table.remove(index, &region.range);
        if region.leases == 0 {
            self.destroy(index);
        }
    }

    fn destroy(&mut self, index: u32) {
        let Some(Region { range, key, .. }) = self.entries.at_mut(index).map(core::mem::take)
        else {
            return;
        };
        self.free.push(&mut self.entries, index, link);
        self.counters.regions = self.counters.regions.wrapping_sub(1);
        self.counters.bytes = self.counters.bytes.wrapping_sub(range.len());
        self.registrar.deregister(range, key);
    }
}

impl<R: Registrar, S: ChunkSource> Drop for Regions<R, S> {
    fn drop(&mut self) {
        for region in self.entries.iter() {
            if !matches!(region.state, State::Preloaded | State::Free) {
                self.registrar.deregister(region.range.clone(), region.key);
            }
        }
    }
}

fn extent<K>(entries: &[Region<K>], index: u32) -> Option<Range<usize>> {
    entries.get(index as usize).map(|region| region.range.clone())
}

#[inline(always)]
pub(super) fn count(counter: &mut u64) {
    *counter = counter.wrapping_add(1);
}
