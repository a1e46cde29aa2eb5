//! The tests of puts, gets and atomics, on allocated regions. The follower only serves, except in
//! `put_lat`.

use anyhow::{Result, ensure};
use bellwire::{Allocated, Atomic, Filter, Key, Remote, Request, Rights, Signal, View, Word};

use super::pair::{Link, Workload};
use super::stamp;
use super::workloads::window;

const KEY: u64 = (3 << 56) | 1;
/// The least that a stream goes round.
const LAP_BYTES: usize = 32 << 10;

/// The bytes of a put or a get. A program that moves a word knows that when it is compiled.
pub(super) trait Message: AsRef<[u8]> + AsMut<[u8]> + Clone {
    fn new(size: usize) -> Self;
}

impl Message for Vec<u8> {
    fn new(size: usize) -> Self {
        vec![0xa5; size]
    }
}

impl Message for [u8; 8] {
    fn new(_: usize) -> Self {
        [0xa5; 8]
    }
}

/// A region on each side, made of equal slots and then a word.
struct Regions {
    ours: Allocated,
    theirs: Remote,
    size: usize,
    /// A power of two.
    slots: usize,
}

impl Regions {
    /// Each slot starts out stamped with its number.
    fn new(link: &mut Link, size: usize, least_slots: usize) -> Result<Self> {
        let slots = least_slots.max(LAP_BYTES / size.max(8)).next_power_of_two();
        let ours = link.context.allocate((slots * size).next_multiple_of(8) + 8, Rights::all())?;
        let mut message = vec![0; size];
        for slot in 0..slots {
            stamp::write(&mut message, slot as u64, true);
            ours.write(slot * size, &message)?;
        }
        let sent = link.worker.start_send(link.peer, KEY, ours.key().as_bytes().to_vec());
        let key = Key::from_bytes(&link.worker.recv_vec(Filter::tag(KEY).sent_by(link.peer))?.1)?;
        link.worker.wait(sent).0?;
        Ok(Self { theirs: link.worker.unpack(link.peer, &key)?, ours, size, slots })
    }

    #[inline(always)]
    fn slot(&self, serial: u64) -> usize {
        serial as usize & (self.slots - 1)
    }

    #[inline(always)]
    fn offset(&self, serial: u64) -> usize {
        self.slot(serial) * self.size
    }

    fn word_offset(&self) -> usize {
        self.ours.len() - 8
    }

    fn view(&self, offset: usize) -> View<'_> {
        self.ours.view().split_at(offset).1.split_at(self.size).0
    }
}

/// `put_lat`. A message of one word is its own signal, and any other needs a word beside it.
pub(super) struct PutPingPong<M> {
    regions: Regions,
    message: M,
}

impl<M: Message> PutPingPong<M> {
    pub(super) fn new(link: &mut Link, size: usize) -> Result<Self> {
        Ok(Self { regions: Regions::new(link, size, 1)?, message: M::new(size) })
    }

    #[inline(always)]
    fn put(&mut self, link: &mut Link, step: u64, thorough: bool) -> Result<()> {
        let (regions, message) = (&self.regions, self.message.as_mut());
        stamp::write(message, step, thorough);
        if message.len() == 8 {
            return Ok(link.worker.put(&regions.theirs, 0, message)?);
        }
        let signal = Signal::word(regions.word_offset(), Atomic::swap(step));
        Ok(link.worker.put_signal(&regions.theirs, 0, message, signal)?)
    }

    #[inline(always)]
    fn wait(&self, link: &mut Link, step: u64, thorough: bool) -> Result<()> {
        let (offset, wanted) = match self.message.as_ref().len() {
            8 => (0, u64::from_ne_bytes(stamp::pattern(step, 0))),
            _ => (self.regions.word_offset(), step),
        };
        link.worker.wait_until(&self.regions.ours, offset, None, |word: u64| word == wanted)?;
        if self.message.as_ref().len() == 8 {
            Ok(())
        } else {
            stamp::check(self.regions.view(0), step, thorough)
        }
    }
}

impl<M: Message> Workload for PutPingPong<M> {
    fn messages(&self) -> usize {
        2
    }

    #[inline]
    fn step(&mut self, link: &mut Link, step: u64, thorough: bool) -> Result<()> {
        if link.is_leader {
            self.put(link, step, thorough)?;
            self.wait(link, step, thorough)
        } else {
            self.wait(link, step, thorough)?;
            self.put(link, step, thorough)
        }
    }

    fn finish(&mut self, _: &mut Link, _: u64) -> Result<()> {
        Ok(())
    }
}

/// `put_rate` and `put_bw`: a window of puts and a flush. They lap the region, and the follower
/// checks the last lap.
pub(super) struct PutStream<M> {
    regions: Regions,
    messages: Vec<M>,
}

impl<M: Message> PutStream<M> {
    pub(super) fn new(link: &mut Link, size: usize) -> Result<Self> {
        let messages = vec![M::new(size); window(size)];
        Ok(Self { regions: Regions::new(link, size, messages.len())?, messages })
    }
}

impl<M: Message> Workload for PutStream<M> {
    fn messages(&self) -> usize {
        self.messages.len()
    }

    #[inline]
    fn step(&mut self, link: &mut Link, step: u64, thorough: bool) -> Result<()> {
        if link.is_leader {
            let serials = (step - 1) * self.messages() as u64..;
            let Self { regions, messages } = self;
            for (message, serial) in messages.iter_mut().map(M::as_mut).zip(serials) {
                stamp::write(message, serial, thorough);
                link.worker.put(&regions.theirs, regions.slot(serial) * message.len(), message)?;
            }
            link.worker.flush(link.peer)?;
        }
        Ok(())
    }

    fn finish(&mut self, link: &mut Link, last_step: u64) -> Result<()> {
        let (regions, window) = (&self.regions, self.messages() as u64);
        let end = if link.is_leader { 0 } else { last_step * window };
        (end.saturating_sub(regions.slots as u64)..end).try_for_each(|serial| {
            stamp::check(regions.view(regions.offset(serial)), serial, serial + window >= end)
        })
    }
}

/// `get_lat`.
pub(super) struct Gets<M> {
    regions: Regions,
    buffer: M,
}

impl<M: Message> Gets<M> {
    pub(super) fn new(link: &mut Link, size: usize) -> Result<Self> {
        Ok(Self { regions: Regions::new(link, size, 2)?, buffer: M::new(size) })
    }
}

impl<M: Message> Workload for Gets<M> {
    fn messages(&self) -> usize {
        1
    }

    #[inline(always)]
    fn step(&mut self, link: &mut Link, step: u64, thorough: bool) -> Result<()> {
        if !link.is_leader {
            return Ok(());
        }
        let (slot, buffer) = (self.regions.slot(step), self.buffer.as_mut());
        link.worker.get(&self.regions.theirs, slot * buffer.len(), buffer)?;
        stamp::check(View::new(buffer), slot as u64, thorough)
    }

    fn finish(&mut self, _: &mut Link, _: u64) -> Result<()> {
        Ok(())
    }
}

/// `get_bw`: a window of gets at once.
pub(super) struct GetStream {
    regions: Regions,
    buffers: Vec<Vec<u8>>,
    requests: Vec<Request<Vec<u8>, bellwire::Envelope>>,
}

impl GetStream {
    pub(super) fn new(link: &mut Link, size: usize) -> Result<Self> {
        let buffers = vec![vec![0xa5; size]; window(size)];
        // Two windows, so that no buffer gets the bytes that it has already.
        let regions = Regions::new(link, size, 2 * buffers.len())?;
        Ok(Self { regions, buffers, requests: Vec::new() })
    }
}

impl Workload for GetStream {
    fn messages(&self) -> usize {
        self.buffers.len()
    }

    fn step(&mut self, link: &mut Link, step: u64, thorough: bool) -> Result<()> {
        let Self { regions, buffers, requests } = self;
        if !link.is_leader {
            return Ok(());
        }
        let serials = step * buffers.len() as u64..;
        requests.extend(buffers.drain(..).zip(serials.clone()).map(|(buffer, serial)| {
            link.worker.start_get(&regions.theirs, regions.offset(serial), buffer)
        }));
        for (request, serial) in requests.drain(..).zip(serials) {
            let (result, buffer) = link.worker.wait(request);
            result?;
            stamp::check(View::new(&buffer), regions.slot(serial) as u64, thorough)?;
            buffers.push(buffer);
        }
        Ok(())
    }

    fn finish(&mut self, _: &mut Link, _: u64) -> Result<()> {
        Ok(())
    }
}

/// `fadd_lat`.
pub(super) struct FetchAdds<W> {
    regions: Regions,
    offset: usize,
    one: W,
}

impl<W: Word> FetchAdds<W> {
    pub(super) fn new(link: &mut Link, size: usize) -> Result<Self> {
        let regions = Regions::new(link, size, 1)?;
        Ok(Self { offset: regions.word_offset(), regions, one: W::from_bits(1) })
    }
}

impl<W: Word> Workload for FetchAdds<W> {
    fn messages(&self) -> usize {
        1
    }

    #[inline(always)]
    fn step(&mut self, link: &mut Link, step: u64, _: bool) -> Result<()> {
        if link.is_leader {
            let found =
                link.worker.fetch(&self.regions.theirs, self.offset, Atomic::add(self.one))?;
            ensure!(found == W::from_bits(step - 1), "an addition found the wrong sum");
        }
        Ok(())
    }

    fn finish(&mut self, link: &mut Link, last_step: u64) -> Result<()> {
        let sum: W = self.regions.ours.load(self.offset)?;
        ensure!(link.is_leader || sum == W::from_bits(last_step), "an addition was lost");
        Ok(())
    }
}
