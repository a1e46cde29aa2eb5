//! What users do to windows.

use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering};

use bellwire_core::Error;
use bellwire_core::proto::{Fetched, Remote, RequestId, Signal};
use bellwire_core::region::{Atomic, Rights, Word};

use crate::buffer::{Buffer, noise};
use crate::common::Heap;
use crate::model::Role;
use crate::net::EndId;
use crate::windows::{CELLS, Effect, Entry, REGIONS, WORDS, Window, Work, event_tag};
use crate::world::{Call, World};

impl World {
    fn open_window(&mut self, node: usize, end: EndId) -> usize {
        let slot_len = self.rng.choice([0, 1, 8, 100, 1089, 5000, 20_000, 70_000]).unwrap();
        let slots = noise(0, slot_len).repeat(CELLS - WORDS);
        let memory = Buffer::copy_of(&[&[0; 8 * CELLS], &slots[..]].concat());
        let (device, is_open) = (self.net.borrow_mut().register(memory.raw()), Rc::new(1.into()));
        let (peer, word) =
            (self.model.channel(end).id.unwrap(), NonNull::<AtomicU32>::from(&*is_open));
        let key = |way: u8| {
            // SAFETY: a window's memory is only ever copied, and outlasts its regions.
            let region = unsafe { REGIONS.open(&Heap::new(), memory.raw(), Rights::all()) };
            let mut region = region.unwrap();
            match way {
                0 => region.serve_atomics(),
                2 | 3 => region.set_device(device, way == 3),
                _ => {}
            }
            let remote = Remote::new(peer, *region.key());
            // SAFETY: windows are dropped after the workers.
            let mapped = unsafe { remote.mapped(memory.raw().cast(), word) };
            (region, if way < 2 { mapped } else { remote })
        };
        let (regions, remotes) = [(); 2].map(|()| self.rng.u8(..6)).map(key).into_iter().unzip();
        let (log, fenced, signals) = Default::default();
        let window = Window {
            end,
            remotes,
            regions,
            device,
            is_open,
            memory,
            slot_len,
            log,
            fenced,
            signals,
        };
        let (index, owner) = (self.model.windows.len(), self.net.borrow().node_of(end ^ 1));
        self.model.windows.push(window);
        self.model.channel(end).windows.push(index);
        [node, owner].into_iter().for_each(|node| self.model.ledgers[node].windows.push(index));
        index
    }

    /// Closes every path to a window and wipes it, so that a late access shows.
    pub(crate) fn revoke(&mut self, index: usize) {
        let window = &mut self.model.windows[index];
        if !window.is_revoked() {
            window.is_open.store(0, Ordering::Relaxed);
            self.net.borrow_mut().registered.remove(&window.device);
            window.regions.clear();
            window.memory.wipe();
        }
    }

    fn some_atomic<W: Word>(&mut self, now: Option<u64>) -> Atomic {
        let operand = W::from_bits(self.rng.u64(..));
        let atomic = match self.rng.u8(..9) {
            0 => Atomic::and(operand),
            1 => Atomic::or(operand),
            2 => Atomic::xor(operand),
            3 | 4 => Atomic::swap(operand),
            5 => Atomic::compare_swap(W::from_bits(now.unwrap_or(0) ^ self.rng.u64(..2)), operand),
            _ => Atomic::add(operand),
        };
        atomic.erased()
    }

    /// Starts one operation, or now and then more fetches and gets than may be unanswered.
    pub(crate) fn access_something(&mut self, node: usize) -> Option<()> {
        let end = self.some_end(node)?;
        let index = match self.model.channel(end).windows.last().copied() {
            Some(last) if !self.model.windows[last].is_revoked() || self.one_in(2) => last,
            _ => self.open_window(node, end),
        };
        if self.one_in(80) {
            self.revoke(index);
        }
        let (window, cell) = (&self.model.windows[index], self.rng.usize(..CELLS));
        let (now, slot_len) = (window.value(cell, window.log.len()), window.slot_len);
        let atomic = if cell == 0 { Self::some_atomic::<u64> } else { Self::some_atomic::<u32> };
        let work = match (cell < WORDS, self.rng.u8(..6)) {
            (true, 0..3) => Work::Atomic(atomic(self, now)),
            (true, _) => Work::Fetch(atomic(self, now)),
            (false, 0) => Work::PutAndWord,
            (false, 1) => Work::PutAndEvent,
            (false, 2 | 3) => Work::Put,
            (false, _) => Work::Get(self.rng.usize(..=slot_len) * self.rng.usize(..2)),
        };
        let is_burst = work.commutes_with(work) && slot_len < 2000 && self.one_in(60);
        (0..if is_burst { 150 } else { 1 }).try_for_each(|_| self.access(node, index, cell, work))
    }

    fn fence(&mut self, node: usize, index: usize) -> Option<()> {
        let (window, worker) = (&mut self.model.windows[index], &mut self.nodes[node].worker);
        let result = match self.rng.u8(..8) {
            0 => worker.fence_all(),
            _ => worker.fence(window.remotes[0].peer()),
        };
        let (end, fenced) = (window.end, window.log.len());
        let was_refused = self.follow(node, Call::default()).was_refused;
        match result {
            Ok(()) => self.model.windows[index].fenced = fenced,
            Err(Error::OutOfMemory) if was_refused => {}
            Err(error) => self.model.check_cause(end, error),
        }
        self.count("fence");
        result.ok()
    }

    fn access(&mut self, node: usize, index: usize, cell: usize, work: Work) -> Option<()> {
        let window = &self.model.windows[index];
        let mut unfenced = window.log[window.fenced..].iter().filter(|entry| entry.cell == cell);
        if unfenced.any(|entry| !entry.work.commutes_with(work)) {
            self.fence(node, index)?;
        }
        self.model.serial += 1;
        let (window, serial) = (&self.model.windows[index], self.model.serial);
        let (place, contents) = (window.log.len(), window.contents(serial));
        let (remote, was_revoked) = (window.remotes[self.rng.usize(..2)], window.is_revoked());
        let offset = if cell < WORDS { 8 * cell } else { window.slot_offset(cell) };
        let buffer = match work {
            Work::Get(from) => self.in_some_layout(Buffer::blank(contents.len() - from), true),
            Work::Atomic(_) | Work::Fetch(_) => Buffer::blank(0),
            _ => self.some_source(contents),
        };
        // Until it ends, the model cannot tell whether a datatype or a stale key will stop it.
        let is_sure =
            !buffer.may_fail() && !self.model.has_stale_key(self.model.windows[index].end);
        let effect = if is_sure { Effect::Whole } else { Effect::Unknown };
        self.model.windows[index].log.push(Entry { serial, cell, work, effect, event: [false; 2] });

        let (worker, mut found) = (&mut self.nodes[node].worker, 0);
        // SAFETY: buffers last as long as the world.
        let (bytes, room) = unsafe { (buffer.to_send(), buffer.to_recv()) };
        let mut signalled = |signal| worker.put_signal(&remote, offset, bytes, signal);
        let started = match work {
            Work::PutAndWord => signalled(Signal::Word(8 * cell, Atomic::swap(serial))),
            Work::PutAndEvent => signalled(Signal::Event(event_tag(index, place))),
            Work::Put => worker.put(&remote, offset, bytes),
            Work::Get(from) => worker.get(&remote, offset + from, room),
            Work::Atomic(atomic) => worker.atomic(&remote, offset, atomic),
            Work::Fetch(atomic) => worker.fetch(&remote, offset, atomic).map(|it| match it {
                Fetched::Later(id) => Some(id),
                Fetched::Now(word) => {
                    found = word;
                    None
                }
            }),
        };
        self.follow(node, Call::default());
        self.model.check_signals(node);
        if let Ok(Some(id)) = started {
            self.enter(node, id, Role::Remote(index, place), buffer);
            return Some(());
        }
        let reads = matches!(work, Work::Get(_) | Work::Fetch(_));
        assert!(!(reads && was_revoked && started.is_ok()), "read through a stale key");
        self.end_remote((index, place), &buffer, started.map(|_| found));
        self.retire(buffer);
        started.ok().map(drop)
    }

    pub(crate) fn end_remote(
        &mut self,
        at: (usize, usize),
        buffer: &Buffer,
        end: Result<u64, Error>,
    ) {
        self.model.check_remote(at, buffer, end.map(drop));
        let (window, place) = (&self.model.windows[at.0], at.1);
        if end.is_ok_and(|word| window.check_found(place, buffer, word)) {
            let is_get = matches!(window.log[place].work, Work::Get(_));
            self.count(if is_get { "get checked" } else { "fetch checked" });
        }
    }

    pub(crate) fn flush(&mut self, node: usize) -> Option<()> {
        let end = if self.one_in(3) { None } else { Some(self.some_end(node)?) };
        let worker = &mut self.nodes[node].worker;
        let started = match end {
            Some(end) => worker.flush(self.model.channel(end).id?),
            None => worker.flush_all(),
        };
        self.follow(node, Call::default());
        match started {
            Ok(Some(id)) => {
                self.enter(node, id, Role::Flush(end, self.model.serial), Buffer::blank(0))
            }
            Ok(None) => self.check_flushed(node, end, self.model.serial),
            Err(error) => self.model.check_flush_error(node, end, error),
        }
        Some(())
    }

    /// Checks a flush that has succeeded. It cannot speak for connections that have ended.
    pub(crate) fn check_flushed(&mut self, node: usize, only: Option<EndId>, serial: u64) {
        let model = &self.model;
        let is_covered = |index: usize| {
            let (end, is_revoked) = (model.windows[index].end, model.windows[index].is_revoked());
            let is_live = || model.channels[&end].cause.is_none();
            let is_ours = self.net.borrow().node_of(end) == node;
            is_ours && !is_revoked && only.map_or_else(is_live, |only| only == end)
        };
        let windows = model.ledgers[node].windows.iter().copied().filter(|&it| is_covered(it));
        let windows: Vec<_> = windows.collect();
        let earlier = model.ledgers[node].operations.iter().filter_map(|(&id, operation)| {
            let Role::Remote(index, place) = operation.role else { return None };
            let entry = model.windows[index].log[place];
            (windows.contains(&index) && entry.serial <= serial).then_some((id, entry.work))
        });
        for (id, work) in earlier.collect::<Vec<(RequestId, _)>>() {
            let reads = matches!(work, Work::Get(_) | Work::Fetch(_));
            assert!(!reads || self.nodes[node].worker.has_ended(id), "a flush passed {work:?}");
            self.take(node, id);
        }
        for index in windows {
            (0..self.model.windows[index].check_flushed(serial))
                .for_each(|_| self.count("put checked"));
        }
    }
}
