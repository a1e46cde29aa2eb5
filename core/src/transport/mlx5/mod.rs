//! Links over a ConnectX NIC, driven through [`crate::mlx5`].
//!
//! A frame is one send into the peer's shared receive queue, and a large buffer is read in place
//! through the [registration cache](crate::rcache). With RC each link has a queue pair. With DC all
//! share a pool of initiators, so a peer costs only an entry in a table.
//!
//! A [`Control`] makes the queues. Handshakes travel as datagrams, so it need not carry messages.
//! A [`Server`] hands one's queues over to firmware on another CPU, where it is [`Hosted`].
//! `docs/mlx5.md` has the formats and the limits. None of this has run on an adapter.

mod access;
mod config;
mod control;
mod ending;
mod fetch;
mod frames;
mod handover;
mod handshake;
mod hosted;
mod index;
mod lanes;
mod links;
mod loans;
mod mailbox;
mod progress;
mod server;
mod wire;

use core::fmt;
use core::ptr::NonNull;

pub use config::{Config, Stats};
pub use control::{Control, ControlError, Keys, Location, PeerQueue, Port, QKEY, SetupError};
pub use handover::HANDOVER_BYTES;
pub use hosted::Hosted;
pub use mailbox::MAILBOX_BYTES;
pub use server::Server;
pub use wire::{ADDRESS_BYTES, NAME_BYTES, name_in};

use self::lanes::{DOOR, Lanes};
use self::links::{Duties, Links, State};
use self::loans::Loans;
use self::wire::Address;
use super::{AccessError, Event, Full, Gather, GetError, Glance, Header, Key, Link, Transport};
use crate::memory::ChunkSource;
use crate::mlx5::{CompletionQueue, Failure, QueueKind, Region, Remote, SharedReceiveQueue, Wake};
use crate::rcache::{Access, Cache};
use crate::region::DeviceKey;
use crate::{Error, Fault, View};

/// The transport over one port. Dropping it closes every link, and waits for as long as its control
/// plane [lingers](Control::linger) for frames that are on their way.
pub struct Mlx5<C: Control, S: ChunkSource> {
    links: Links<S>,
    lanes: Lanes<C::Board, S>,
    cq: CompletionQueue<C::Board>,
    srq: SharedReceiveQueue<C::Board>,
    buffers: Region,
    receive_buffers: u32,
    loans: Loans<S>,
    board: C::Board,
    address: Address,
    config: Config,
    now_ns: u64,
    queue_errors: u64,
    last_failure: Option<Failure>,
    /// It owns the control plane, and so the queues.
    cache: Cache<C, S, C::Invalidations>,
}

impl<C: Control, S: ChunkSource> Mlx5<C, S> {
    /// Opens the port. Its tables come from `source`.
    ///
    /// # Errors
    ///
    /// If a setting is out of range, or the control plane's queues are missing or unfit.
    pub fn new(mut control: C, source: S, config: Config) -> Result<Self, SetupError> {
        config.check()?;
        let (port, board) = (control.open()?, control.board());
        // SAFETY: the control plane's descriptors are true, and it is dropped after the queues.
        let mut cq = unsafe { CompletionQueue::attach(&port.completions, board.clone()) }?;
        // SAFETY: as above.
        let srq = unsafe { SharedReceiveQueue::attach(&port.receives, &mut cq, board.clone()) }?;

        let (receive_buffers, given_bytes) = (port.receives.entries, port.buffers.len());
        let buffers = given_bytes.checked_div(config.buffer_bytes as usize).unwrap_or(0);
        let send_buffers = buffers.saturating_sub(receive_buffers as usize).min(1 << 16) as u32;
        if send_buffers == 0 {
            let needed = (receive_buffers as usize).saturating_add(1);
            let needed_bytes = needed.saturating_mul(config.buffer_bytes as usize);
            return Err(SetupError::BuffersTooSmall { needed_bytes, given_bytes });
        }
        let invalidations = control.invalidations();
        let mut this = Self {
            links: Links::new(&source),
            lanes: Lanes::new(&source),
            cq,
            srq,
            address: Address::new(&port, &config),
            buffers: port.buffers,
            receive_buffers,
            loans: Loans::new(source.clone(), send_buffers)?,
            board,
            config,
            now_ns: 0,
            queue_errors: 0,
            last_failure: None,
            cache: Cache::new(control, source, invalidations, config.cache)?,
        };
        // A dirty line could land on top of a frame. The range is the whole region.
        let _ = this.buffers.write_back(&this.board, 0, given_bytes);
        this.refill();
        this.lanes.reserve()?;
        this.add_lane(&port.datagrams, QueueKind::UdSend)?;
        this.enable_lane(DOOR).ok_or(ControlError::Refused)?;
        for _ in 0..if this.is_dc() { config.initiators } else { 0 } {
            this.create_lane()?;
        }
        Ok(this)
    }

    /// What a peer passes to `connect`. Whoever has it can connect, and so send frames and ask for
    /// exposed buffers.
    pub fn address(&self) -> [u8; ADDRESS_BYTES] {
        zerocopy::transmute!(self.address)
    }

    /// The address of the peer that a link leads to, until the link is released.
    pub fn peer(&self, link: Link) -> Option<[u8; ADDRESS_BYTES]> {
        self.links.peer(link).map(|peer| zerocopy::transmute!(peer))
    }

    /// Fails every link, because the NIC has failed as a whole and will complete nothing more. The
    /// next polls reset their queues and report them.
    pub fn abandon_links(&mut self) {
        self.links.numbers().for_each(|link| self.end(link, Fault::Device.into()));
    }

    /// Adds keys that a loader has made, for large buffers within `len` bytes at `start`.
    ///
    /// # Errors
    ///
    /// As for [`Cache::preload`].
    ///
    /// # Safety
    ///
    /// While the transport lives, the keys reach that memory at those addresses. They let the NIC
    /// write it, and peers read it.
    pub unsafe fn preload(
        &mut self,
        start: usize,
        len: usize,
        keys: Keys,
    ) -> Result<(), SetupError> {
        Ok(self.cache.preload(start, len, Access::LOCAL_WRITE | Access::REMOTE_READ, keys)?)
    }

    /// The control plane, to ask about.
    pub fn control_plane(&self) -> &C {
        self.cache.registrar()
    }

    /// What the transport holds and has met.
    pub fn stats(&self) -> Stats {
        Stats {
            links: self.links.count,
            queues: self.lanes.count.wrapping_sub(1),
            loans: self.loans.count,
            queue_errors: self.queue_errors,
            last_failure: self.last_failure,
            cache: self.cache.counters(),
        }
    }

    fn control(&mut self) -> &mut C {
        self.cache.registrar_mut()
    }

    fn is_dc(&self) -> bool {
        self.address.target().is_some()
    }

    #[inline(always)]
    fn is_idle(&self) -> bool {
        self.links.is_idle() && self.cq.is_empty()
    }
}

// SAFETY: a frame lies in the port's buffers, in the one slot that the receive queue keeps back, and
// only `poll` completes another. A transfer is reported only after its last request has completed or its
// lane has been reset. Exposed buffers are registered for reading, and `close` asks to keep them.
unsafe impl<C: Control, S: ChunkSource> Transport for Mlx5<C, S> {
    type Address = [u8];
    type ConnectError = Error;

    fn connect(&mut self, address: &[u8]) -> Result<Link, Error> {
        let peer = self.address.parse_peer(address).map_err(Error::Refused)?;
        let link = self.link_to(&peer)?;
        let entry = self.links.at(link).ok_or(Error::StaleHandle)?;
        if !core::mem::replace(&mut entry.is_known, true) && entry.state == State::Calling {
            entry.duties |= Duties::HELLO;
            self.do_duties(link);
        }
        Ok(link)
    }

    fn send(&mut self, link: Link, header: Header, payload: Gather<'_>) -> Result<(), Full> {
        self.send_any(link, header, payload)
    }

    #[inline(always)]
    fn send_short(&mut self, link: Link, header: Header, payload: View<'_>) -> bool {
        self.post_short(link, header, [payload, View::EMPTY])
    }

    #[inline(always)]
    fn glance(&mut self) -> Glance<'_> {
        if self.is_idle() { Glance::Nothing } else { Glance::Unsure }
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<Event<'_>> {
        if self.is_idle() { None } else { Some(self.work()) }
    }

    fn close(&mut self, link: Link) -> bool {
        self.begin_close(link);
        self.links.at(link).is_none_or(|entry| entry.state == State::Vacant || entry.loans == 0)
    }

    fn arm(&mut self) -> bool {
        if !self.is_idle() {
            return false;
        }
        // The NIC counts events modulo four.
        for _ in 0..self.control().take_events() % 4 {
            self.cq.acknowledge_event();
        }
        self.cq.arm(Wake::Always);
        true
    }

    fn tick(&mut self, now_ns: u64) {
        self.now_ns = now_ns;
        self.cache.apply_invalidations();
        while let Some(link) = self.links.timers.expire(now_ns) {
            self.on_timer(link);
        }
    }

    fn deadline_ns(&self) -> Option<u64> {
        self.links.timers.next_deadline()
    }

    unsafe fn expose(&mut self, link: Link, buffer: View<'_>) -> Option<Key> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.begin_exposure(link, buffer) }
    }

    fn withdraw(&mut self, _: Link, key: Key) {
        self.end_exposure(key);
    }

    unsafe fn access(
        &mut self,
        link: Link,
        [rkey, shift]: DeviceKey,
        address: u64,
        access: super::Access,
        token: u32,
    ) -> Result<(), AccessError> {
        let remote = Remote { address: address.wrapping_add(shift), rkey: rkey as u32 };
        // SAFETY: the caller's promise is passed on.
        unsafe { self.begin_access(link, remote, access, token) }
    }

    unsafe fn get(
        &mut self,
        link: Link,
        key: Key,
        buffer: NonNull<[u8]>,
        token: u32,
    ) -> Result<(), GetError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.begin_fetch(link, key, buffer, token) }.ok_or(GetError::Unavailable)
    }
}

impl<C: Control, S: ChunkSource> Drop for Mlx5<C, S> {
    fn drop(&mut self) {
        self.config.max_links = 0;
        self.links.numbers().for_each(|link| _ = self.begin_close(link));
        while (self.links.count != 0
            || self.lanes.at(DOOR).is_some_and(|door| !door.queue.is_idle()))
            && (self.poll().is_some() || self.control().linger())
        {}
        (0..self.lanes.count).for_each(|lane| self.reset_lane(lane));
    }
}

impl<C: Control, S: ChunkSource> fmt::Debug for Mlx5<C, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mlx5").field(&self.stats()).finish()
    }
}
