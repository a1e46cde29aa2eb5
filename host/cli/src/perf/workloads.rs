//! What each test does. A stream keeps two windows in flight, each of 64 messages or 2 MiB.

use std::mem;
use std::ops::DerefMut;

use anyhow::{Result, bail, ensure};
use bellwire::{Buffer, Context, Envelope, Fill, Payload, Request, Room, View, Worker};

use super::pair::{Link, Workload};
use super::stamp;

const WINDOW: usize = 64;
const WINDOW_BYTES: usize = 2 << 20;

// Tags are laid out as MPI libraries do it: a kind above, and a source below.
const DATA: u64 = (1 << 56) | 1;
const CREDIT: u64 = (2 << 56) | 1;
const ACTIVE_ID: u16 = 0;

pub(super) fn window(size: usize) -> usize {
    (WINDOW_BYTES / size.max(1)).clamp(1, WINDOW)
}

/// Where tagged messages lie.
pub(super) trait Memory: Sized + Payload + Room + DerefMut<Target = [u8]> {
    /// Its pages have been touched.
    fn new(context: &Context, size: usize) -> Result<Self>;
}

impl Memory for Vec<u8> {
    fn new(_: &Context, size: usize) -> Result<Self> {
        Ok(vec![0xa5; size])
    }
}

impl Memory for Buffer {
    fn new(context: &Context, size: usize) -> Result<Self> {
        let mut buffer = context.buffer(size)?;
        buffer.fill(0xa5);
        Ok(buffer)
    }
}

/// A buffer to send from, which is here unless a send has it.
struct Slot<B: Memory = Vec<u8>> {
    buffer: Option<B>,
    sending: Option<Request<B>>,
}

impl Slot {
    fn new(size: usize) -> Self {
        Self::holding(vec![0xa5; size])
    }
}

impl<B: Memory> Slot<B> {
    fn holding(buffer: B) -> Self {
        Self { buffer: Some(buffer), sending: None }
    }

    /// Waits for the last send.
    #[inline(always)]
    fn reclaim(&mut self, worker: &mut Worker) -> Result<&mut B> {
        match &mut self.buffer {
            Some(buffer) => Ok(buffer),
            absent => {
                let Some(request) = self.sending.take() else { bail!("the last send failed") };
                let (result, buffer) = worker.wait(request);
                result?;
                Ok(absent.insert(buffer))
            }
        }
    }

    #[inline(always)]
    fn send(&mut self, link: &mut Link, tag: u64, serial: u64, thorough: bool) -> Result<()> {
        let message = &mut self.reclaim(&mut link.worker)?[..];
        stamp::write(message, serial, thorough);
        if !link.worker.try_send(link.peer, tag, message) {
            self.sending = self.buffer.take().map(|it| link.worker.start_send(link.peer, tag, it));
        }
        Ok(())
    }

    #[inline(always)]
    fn send_active(&mut self, link: &mut Link, serial: u64, thorough: bool) -> Result<()> {
        let message = &mut self.reclaim(&mut link.worker)?[..];
        stamp::write(message, serial, thorough);
        if !link.worker.try_send_active(link.peer, ACTIVE_ID, &[], message) {
            let start = |buffer| link.worker.start_send_active(link.peer, ACTIVE_ID, &[], buffer);
            self.sending = self.buffer.take().map(start);
        }
        Ok(())
    }

    fn finish(&mut self, link: &mut Link) -> Result<()> {
        self.reclaim(&mut link.worker).map(drop)
    }
}

/// Waits for a receive, checks its message, and returns its buffer.
#[inline(always)]
fn finish<B: Memory>(
    worker: &mut Worker,
    request: Request<B, Envelope>,
    (tag, serial): (u64, u64),
    thorough: bool,
) -> Result<B> {
    let (envelope, buffer) = worker.wait(request);
    let envelope = envelope?;
    let is_right = envelope.len == buffer.len() && envelope.tag == tag;
    ensure!(is_right, "message {serial} has the wrong envelope");
    stamp::check(View::new(&buffer), serial, thorough)?;
    Ok(buffer)
}

/// Takes an active message, in place if it is short and into `buffer` if not, and checks it.
#[inline(always)]
fn recv_active(worker: &mut Worker, buffer: &mut [u8], serial: u64, thorough: bool) -> Result<()> {
    let message = worker.recv_active()?;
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
pub(super) struct PingPong<B: Memory> {
    incoming: Option<B>,
    outgoing: Slot<B>,
}

impl<B: Memory> PingPong<B> {
    pub(super) fn new(link: &mut Link, size: usize) -> Result<Self> {
        let new = || B::new(&link.context, size);
        Ok(Self { incoming: Some(new()?), outgoing: Slot::holding(new()?) })
    }
}

impl<B: Memory> Workload for PingPong<B> {
    fn messages(&self) -> usize {
        2
    }

    #[inline]
    fn step(&mut self, link: &mut Link, step: u64, thorough: bool) -> Result<()> {
        let Some(buffer) = self.incoming.take() else { bail!("the last receive failed") };
        let request = link.worker.start_recv(DATA, buffer);
        if link.is_leader {
            self.outgoing.send(link, DATA, 2 * step, thorough)?;
        }
        let serial = 2 * step + u64::from(link.is_leader);
        self.incoming = Some(finish(&mut link.worker, request, (DATA, serial), thorough)?);
        if !link.is_leader {
            self.outgoing.send(link, DATA, 2 * step + 1, thorough)?;
        }
        Ok(())
    }

    fn finish(&mut self, link: &mut Link, _: u64) -> Result<()> {
        self.outgoing.finish(link)
    }
}

/// One window's buffers: the sender's, or the receiver's in their receives.
struct Window<B: Memory> {
    slots: Vec<Slot<B>>,
    posted: Vec<Option<Request<B, Envelope>>>,
    credit: Slot,
}

/// `tag_rate` and `tag_bw`. The receiver has opened the next window before it reads this one, so the
/// stream need not pause, and every message finds its receive posted.
pub(super) struct TagStream<B: Memory> {
    windows: [Window<B>; 2],
    size: usize,
}

impl<B: Memory> TagStream<B> {
    pub(super) fn new(link: &mut Link, size: usize) -> Result<Self> {
        let new = || -> Result<_> {
            let count = if link.is_leader { window(size) } else { 0 };
            let slots = (0..count).map(|_| B::new(&link.context, size).map(Slot::holding));
            let slots = slots.collect::<Result<_>>()?;
            Ok(Window { slots, posted: Vec::new(), credit: Slot::new(8) })
        };
        Ok(Self { windows: [new()?, new()?], size })
    }

    #[cold]
    fn open_window(&mut self, link: &mut Link, step: u64) -> Result<()> {
        let Window { posted, credit, .. } = &mut self.windows[step as usize % 2];
        for _ in 0..window(self.size) {
            posted.push(Some(link.worker.start_recv(DATA, B::new(&link.context, self.size)?)));
        }
        credit.send(link, CREDIT, step, false)
    }

    /// Checks each message of a window, and posts its buffer again for the window after the next.
    #[inline(never)]
    fn renew_window<const THOROUGH: bool>(&mut self, link: &mut Link, step: u64) -> Result<()> {
        let Window { posted, credit, .. } = &mut self.windows[step as usize % 2];
        for (serial, slot) in (step * posted.len() as u64..).zip(posted) {
            let Some(request) = slot.take() else { bail!("no receive was posted") };
            let buffer = finish(&mut link.worker, request, (DATA, serial), THOROUGH)?;
            // What it replaces is `None`.
            mem::forget(slot.replace(link.worker.start_recv(DATA, buffer)));
        }
        credit.send(link, CREDIT, step + 2, false)
    }

    fn await_window(link: &mut Link, step: u64) -> Result<()> {
        let mut credit = [0; 8];
        let envelope = link.worker.recv(CREDIT, &mut credit)?;
        ensure!(envelope.len == credit.len(), "credit {step} has the wrong envelope");
        stamp::check(View::new(&credit), step, false)
    }
}

impl<B: Memory> Workload for TagStream<B> {
    fn messages(&self) -> usize {
        window(self.size)
    }

    fn step(&mut self, link: &mut Link, step: u64, thorough: bool) -> Result<()> {
        if link.is_leader {
            let serials = step * self.messages() as u64..;
            Self::await_window(link, step)?;
            let mut slots = self.windows[step as usize % 2].slots.iter_mut().zip(serials);
            return slots.try_for_each(|(slot, serial)| slot.send(link, DATA, serial, thorough));
        }
        if step == 1 {
            self.open_window(link, 1)?;
            self.open_window(link, 2)?;
        }
        match thorough {
            true => self.renew_window::<true>(link, step),
            false => self.renew_window::<false>(link, step),
        }
    }

    fn finish(&mut self, link: &mut Link, last_step: u64) -> Result<()> {
        if link.is_leader {
            (1..=2).try_for_each(|ahead| Self::await_window(link, last_step + ahead))?;
        }
        for Window { slots, posted, credit, .. } in &mut self.windows {
            let is_unmet = posted.iter().flatten().all(|request| link.worker.cancel(request));
            ensure!(is_unmet, "a message came after the last step");
            slots.iter_mut().try_for_each(|slot| slot.finish(link))?;
            credit.finish(link)?;
        }
        Ok(())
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
        self.outgoing.finish(link)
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
        let windows = [(); 2].map(|()| (0..window(size)).map(|_| Slot::new(size)).collect());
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
            .try_for_each(|slot| slot.finish(link))
    }
}

/// `stream_lat`.
pub(super) struct StreamPingPong {
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
}

impl StreamPingPong {
    pub(super) fn new(size: usize) -> Self {
        Self { incoming: vec![0xa5; size], outgoing: vec![0xa5; size] }
    }
}

impl Workload for StreamPingPong {
    fn messages(&self) -> usize {
        2
    }

    fn step(&mut self, link: &mut Link, step: u64, thorough: bool) -> Result<()> {
        for (serial, is_ours) in [(2 * step, link.is_leader), (2 * step + 1, !link.is_leader)] {
            if is_ours {
                stamp::write(&mut self.outgoing, serial, thorough);
                link.worker.send_stream(link.peer, &self.outgoing)?;
            } else {
                link.worker.recv_stream(link.peer, &mut self.incoming, Fill::All)?;
                stamp::check(View::new(&self.incoming), serial, thorough)?;
            }
        }
        Ok(())
    }

    fn finish(&mut self, _: &mut Link, _: u64) -> Result<()> {
        Ok(())
    }
}
