//! What each test does. A stream keeps two windows in flight, each of 64 messages or 2 MiB.

use std::mem;

use anyhow::{Result, bail, ensure};
use bellwire::{RecvRequest, Request, View, Worker};

use super::pair::{Link, Workload};
use super::stamp;

const WINDOW: usize = 64;
const WINDOW_BYTES: usize = 2 << 20;

// Tags are laid out as MPI libraries do it: a kind above, and a source below.
const DATA: u64 = (1 << 56) | 1;
const CREDIT: u64 = (2 << 56) | 1;
const ACTIVE_ID: u16 = 0;

fn window(size: usize) -> usize {
    (WINDOW_BYTES / size.max(1)).clamp(1, WINDOW)
}

/// A buffer, which is here unless an operation has it.
struct Slot {
    buffer: Vec<u8>,
    sending: Option<Request<Vec<u8>>>,
    receiving: Option<RecvRequest<u8>>,
}

impl Slot {
    fn new(size: usize) -> Self {
        Self { buffer: vec![0xa5; size], sending: None, receiving: None }
    }

    fn several(count: usize, size: usize) -> Vec<Self> {
        (0..count).map(|_| Self::new(size)).collect()
    }

    /// Waits for the last send.
    #[inline(always)]
    fn reclaim(&mut self, worker: &mut Worker) -> Result<()> {
        if let Some(request) = self.sending.take_if(|_| true) {
            let result;
            (result, self.buffer) = worker.wait(request);
            result?;
        }
        Ok(())
    }

    #[inline(always)]
    fn send(&mut self, link: &mut Link, tag: u64, serial: u64, thorough: bool) -> Result<()> {
        self.reclaim(&mut link.worker)?;
        stamp::write(&mut self.buffer, serial, thorough);
        if !link.worker.try_send(link.peer, tag, &self.buffer) {
            self.sending =
                Some(link.worker.start_send(link.peer, tag, mem::take(&mut self.buffer)));
        }
        Ok(())
    }

    #[inline(always)]
    fn send_active(&mut self, link: &mut Link, serial: u64, thorough: bool) -> Result<()> {
        self.reclaim(&mut link.worker)?;
        stamp::write(&mut self.buffer, serial, thorough);
        if !link.worker.try_send_active(link.peer, ACTIVE_ID, &[], &self.buffer) {
            let buffer = mem::take(&mut self.buffer);
            self.sending = Some(link.worker.start_send_active(link.peer, ACTIVE_ID, &[], buffer));
        }
        Ok(())
    }

    #[inline(always)]
    fn post(&mut self, link: &mut Link, tag: u64) -> Result<()> {
        ensure!(self.receiving.is_none(), "a buffer was reused before its receive was finished");
        self.receiving = Some(link.worker.start_recv(tag, mem::take(&mut self.buffer)));
        Ok(())
    }

    #[inline(always)]
    fn finish(&mut self, link: &mut Link, tag: u64, serial: u64, thorough: bool) -> Result<()> {
        let Some(request) = self.receiving.take() else { bail!("no receive was posted") };
        let envelope;
        (envelope, self.buffer) = link.worker.wait(request);
        let envelope = envelope?;
        ensure!(
            envelope.len == self.buffer.len() && envelope.tag == tag,
            "message {serial} has the wrong envelope"
        );
        stamp::check(View::new(&self.buffer), serial, thorough)
    }

    /// Ends whatever is under way. A receive that has met no message is cancelled.
    fn settle(&mut self, link: &mut Link) -> Result<()> {
        if let Some(request) = &self.receiving {
            ensure!(link.worker.cancel(request), "a message came after the last step");
        }
        self.reclaim(&mut link.worker)
    }
}

/// Takes an active message, in place if it is short and into `buffer` if not, and checks it.
#[inline(always)]
fn recv_active(worker: &mut Worker, buffer: &mut [u8], serial: u64, thorough: bool) -> Result<()> {
    let message = worker.recv_active();
    let is_right = message.id() == ACTIVE_ID
        && message.header().is_empty()
        && message.envelope().len == buffer.len();
    ensure!(is_right, "message {serial} has the wrong envelope");
    if let Some(payload) = message.payload() {
        return stamp::check(payload, serial, thorough);
    }
    let claimed = message.claim()?;
    worker.recv_claimed(claimed, buffer)?;
    stamp::check(View::new(buffer), serial, thorough)
}

/// `tag_lat`.
pub(super) struct PingPong {
    incoming: Slot,
    outgoing: Slot,
}

impl PingPong {
    pub(super) fn new(size: usize) -> Self {
        Self { incoming: Slot::new(size), outgoing: Slot::new(size) }
    }
}

impl Workload for PingPong {
    fn messages(&self) -> usize {
        2
    }

    #[inline]
    fn step(&mut self, link: &mut Link, step: u64, thorough: bool) -> Result<()> {
        self.incoming.post(link, DATA)?;
        if link.is_leader {
            self.outgoing.send(link, DATA, 2 * step, thorough)?;
            self.incoming.finish(link, DATA, 2 * step + 1, thorough)
        } else {
            self.incoming.finish(link, DATA, 2 * step, thorough)?;
            self.outgoing.send(link, DATA, 2 * step + 1, thorough)
        }
    }

    fn finish(&mut self, link: &mut Link, _: u64) -> Result<()> {
        self.outgoing.settle(link)
    }
}

/// `tag_rate` and `tag_bw`. The receiver opens the next window before it reads this one, so the
/// stream need not pause, and every message finds its receive posted.
pub(super) struct TagStream {
    windows: [Vec<Slot>; 2],
    credits: [Slot; 2],
}

impl TagStream {
    pub(super) fn new(size: usize) -> Self {
        Self {
            windows: [(); 2].map(|()| Slot::several(window(size), size)),
            credits: [(); 2].map(|()| Slot::new(8)),
        }
    }

    fn open_window(&mut self, link: &mut Link, step: u64) -> Result<()> {
        self.windows[step as usize % 2].iter_mut().try_for_each(|slot| slot.post(link, DATA))?;
        self.credits[step as usize % 2].send(link, CREDIT, step, false)
    }

    fn await_window(&mut self, link: &mut Link, step: u64) -> Result<()> {
        self.credits[0].post(link, CREDIT)?;
        self.credits[0].finish(link, CREDIT, step, false)
    }
}

impl Workload for TagStream {
    fn messages(&self) -> usize {
        self.windows[0].len()
    }

    fn step(&mut self, link: &mut Link, step: u64, thorough: bool) -> Result<()> {
        let serials = step * self.messages() as u64..;
        if link.is_leader {
            self.await_window(link, step)?;
            let mut slots = self.windows[step as usize % 2].iter_mut().zip(serials);
            return slots.try_for_each(|(slot, serial)| slot.send(link, DATA, serial, thorough));
        }
        if step == 1 {
            self.open_window(link, step)?;
        }
        self.open_window(link, step + 1)?;
        let mut slots = self.windows[step as usize % 2].iter_mut().zip(serials);
        slots.try_for_each(|(slot, serial)| slot.finish(link, DATA, serial, thorough))
    }

    fn finish(&mut self, link: &mut Link, last_step: u64) -> Result<()> {
        if link.is_leader {
            self.await_window(link, last_step + 1)?;
        }
        self.windows
            .iter_mut()
            .flatten()
            .chain(&mut self.credits)
            .try_for_each(|slot| slot.settle(link))
    }
}

/// `am_lat`.
pub(super) struct ActiveCalls {
    incoming: Vec<u8>,
    outgoing: Slot,
}

impl ActiveCalls {
    pub(super) fn new(size: usize) -> Self {
        Self { incoming: vec![0xa5; size], outgoing: Slot::new(size) }
    }
}

impl Workload for ActiveCalls {
    fn messages(&self) -> usize {
        2
    }

    #[inline]
    fn step(&mut self, link: &mut Link, step: u64, thorough: bool) -> Result<()> {
        if link.is_leader {
            self.outgoing.send_active(link, 2 * step, thorough)?;
            recv_active(&mut link.worker, &mut self.incoming, 2 * step + 1, thorough)
        } else {
            recv_active(&mut link.worker, &mut self.incoming, 2 * step, thorough)?;
            self.outgoing.send_active(link, 2 * step + 1, thorough)
        }
    }

    fn finish(&mut self, link: &mut Link, _: u64) -> Result<()> {
        self.outgoing.settle(link)
    }
}

/// `am_rate`. One reply for each window keeps at most two in flight.
pub(super) struct ActiveStream {
    windows: [Vec<Slot>; 2],
    incoming: Vec<u8>,
    reply: Slot,
}

impl ActiveStream {
    pub(super) fn new(size: usize) -> Self {
        let windows = [(); 2].map(|()| Slot::several(window(size), size));
        Self { windows, incoming: vec![0xa5; size], reply: Slot::new(8) }
    }

    fn await_reply(link: &mut Link, step: u64) -> Result<()> {
        if step == 0 { Ok(()) } else { recv_active(&mut link.worker, &mut [0; 8], step, false) }
    }
}

impl Workload for ActiveStream {
    fn messages(&self) -> usize {
        self.windows[0].len()
    }

    fn step(&mut self, link: &mut Link, step: u64, thorough: bool) -> Result<()> {
        let mut serials = step * self.messages() as u64..(step + 1) * self.messages() as u64;
        if link.is_leader {
            Self::await_reply(link, step.saturating_sub(2))?;
            let mut slots = self.windows[step as usize % 2].iter_mut().zip(serials);
            return slots.try_for_each(|(slot, serial)| slot.send_active(link, serial, thorough));
        }
        serials.try_for_each(|serial| {
            recv_active(&mut link.worker, &mut self.incoming, serial, thorough)
        })?;
        self.reply.send_active(link, step, false)
    }

    fn finish(&mut self, link: &mut Link, last_step: u64) -> Result<()> {
        if link.is_leader {
            (last_step - 1..=last_step).try_for_each(|step| Self::await_reply(link, step))?;
        }
        self.windows
            .iter_mut()
            .flatten()
            .chain([&mut self.reply])
            .try_for_each(|slot| slot.settle(link))
    }
}
