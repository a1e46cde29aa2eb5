//! How lanes and links end, and the timers and notices that find out.
//!
//! A lane is stopped, and dropped when its marker has completed. A link is reported only after its last
//! lane is dropped, so every frame that arrived comes first, and no device can reach its buffers.

use std::thread;
use std::time::{Duration, Instant};

use bellwire_core::Fault;
use bellwire_core::transport::{Event, Link, Transport};
use ibverbs_sys::ibv_wc_status::*;
use ibverbs_sys::{IBV_EVENT_CQ_ERR, IBV_EVENT_DEVICE_FATAL, IBV_EVENT_SRQ_ERR, ibv_wc_status};

use super::frames::request;
use super::handshake::NO_ROUTE;
use super::lane::{State, Work};
use super::library::text;
use super::links::{Due, Entry, Links, Phase};
use super::wire::{GOODBYE, Word};
use crate::Cause;
use crate::tcp::Tcp;

/// Links are swept this often in each `peer_timeout`, which is also how long one may take to end.
const SWEEPS: u8 = 4;
/// How often a worker that is awake asks the devices for notices, and the sockets of settled links.
const NOTICE_INTERVAL_NS: u64 = 1_000_000;
/// How long a drop gives a goodbye to a peer that has died, or is closing too and would be glad of it.
const COURTESY: Duration = Duration::from_millis(20);
const LINGER_INTERVAL: Duration = Duration::from_micros(100);

fn cause(status: ibv_wc_status::Type) -> Cause {
    Cause::Queue(match status {
        IBV_WC_RETRY_EXC_ERR | IBV_WC_RNR_RETRY_EXC_ERR => return Cause::PeerSilent,
        IBV_WC_REM_ACCESS_ERR => Fault::RemoteAccess,
        IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR | IBV_WC_BAD_RESP_ERR => Fault::Remote,
        IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_ACCESS_ERR => Fault::LocalAccess,
        IBV_WC_WR_FLUSH_ERR => Fault::Stopped,
        _ => Fault::Device,
    })
}

impl Links {
    /// Ends a link for the user, who closes its socket next. Returns whether its exposed buffers may
    /// be withdrawn at once.
    pub(super) fn close(&mut self, tcp: &Tcp, link: Link) -> bool {
        self.due.retain(|due| !matches!(*due, Due::Report(Event::Failed(it, _)) if it == link));
        let Some(entry) = self.table.at(link) else { return true };
        entry.is_closed = true;
        let may_withdraw = entry.exposures.is_empty();
        let has_listener = entry.has_moved && !entry.has_heard_goodbye;
        match (entry.phase, &mut entry.lanes[0]) {
            (Phase::Closing, _) => {}
            (Phase::Live, Some(lane)) if has_listener => {
                (entry.phase, entry.was_deserted) = (Phase::Closing, tcp.is_deserted(link));
                let goodbye = request(None, entry.peer_link, GOODBYE);
                // SAFETY: it has no buffer.
                let posted = unsafe { lane.post(goodbye, Some(Work::Goodbye)) };
                self.check(link, 0, posted);
            }
            _ => self.end(link, Cause::Closed),
        }
        may_withdraw
    }

    /// Waits for the goodbyes of closed links to be acknowledged, and with them their last frames.
    pub(super) fn linger(&mut self) {
        let start = Instant::now();
        let is_awaited = |entry: &Entry| {
            entry.phase == Phase::Closing && !(entry.was_deserted && start.elapsed() > COURTESY)
        };
        while self.table.iter().any(is_awaited) {
            if self.poll_queues().is_some() {
                continue;
            }
            if start.elapsed() > self.fabric.settings.peer_timeout {
                log!(Warn, "a peer has not confirmed this worker's last sends, which may be lost");
                return;
            }
            thread::sleep(LINGER_INTERVAL);
        }
    }

    pub(super) fn on_socket_failure(&mut self, link: Link, cause: Cause) {
        let Some(entry) = self.table.at(link) else { return };
        match entry.phase {
            // Its last frames may still be on their way, and its goodbye follows them.
            Phase::Live if cause == Cause::PeerClosed && entry.peer_has_moved => {}
            // The socket knows better why the peer's queue pair has fallen silent.
            Phase::Ending(Cause::PeerSilent) => entry.phase = Phase::Ending(cause),
            // A process that dies loses its keys before its queue pairs.
            Phase::Ending(Cause::Queue(_)) if cause == Cause::PeerDied => {
                entry.phase = Phase::Ending(cause);
            }
            _ => self.end(link, cause),
        }
    }

    /// The oldest signalled request of a lane, or one before it, has failed.
    #[cold]
    pub(super) fn on_error(&mut self, link: Link, index: usize, status: ibv_wc_status::Type) {
        let Some(entry) = self.table.at(link) else { return };
        if index == 0 && entry.phase == Phase::Live {
            // A peer that has sent its frames and gone must not be given up before they are read.
            if !entry.is_suspect && !entry.peer_has_moved && cause(status) == Cause::PeerSilent {
                entry.is_suspect = true;
                self.suspects.push(link);
                self.due.push_back(Due::Review(link));
            }
            if entry.is_suspect {
                return;
            }
        }
        if (index, status) == (0, IBV_WC_REM_ACCESS_ERR)
            && let Some((_, Work::Piece(piece))) =
                entry.lanes[0].as_ref().and_then(|it| it.pending.front())
            && let Some(transfer) = entry.transfers.get_mut(&piece.token)
        {
            transfer.error = Some(Cause::StaleKey);
        }
        let library = self.fabric.ports[index].pd.device.library;
        // SAFETY: it gives a static string for any status.
        let why = unsafe { text((library.ibv_wc_status_str)(status)) };
        self.fail_lane(link, index, cause(status), &why);
    }

    /// Gives the suspect links up, now that their sockets have been read.
    #[cold]
    pub(super) fn fail_suspects(&mut self) {
        while let Some(link) = self.suspects.pop() {
            if self.table.at(link).is_some_and(|entry| std::mem::take(&mut entry.is_suspect)) {
                self.fail_lane(link, 0, Cause::PeerSilent, "the peer's device does not answer");
            }
        }
    }

    /// The first lane takes its link along. Another leaves its pieces to the first.
    #[cold]
    pub(super) fn fail_lane(&mut self, link: Link, index: usize, cause: Cause, why: &str) {
        let why = format!("on {}, {why}", self.fabric.ports[index]);
        if index == 0 {
            return self.give_up(link, cause, why);
        }
        let lane = self.table.at(link).and_then(|entry| entry.lanes[index].as_ref());
        let was_up = lane.is_some_and(|lane| lane.state == State::Up);
        let level = if was_up { log::Level::Warn } else { log::Level::Info };
        log!(at level, "a peer's long messages use one lane: {why}");
        self.stop_lane(link, index);
    }

    /// Takes a link off the fabric, and tells the peer. It lives on if no frame has left its socket.
    #[cold]
    pub(super) fn give_up(&mut self, link: Link, cause: Cause, why: String) {
        let Some(entry) = self.table.at(link) else { return };
        if entry.phase != Phase::Live {
            return if entry.phase == Phase::Closing {
                self.end(link, cause)
            };
        }
        entry.unsaid.retain(|word| !matches!(word, Word::Moved));
        entry.unsaid.push_back(Word::Decline(why.clone()));
        if entry.has_moved || entry.peer_has_moved {
            log!(Info, "a link has failed: {why}");
            self.end(link, cause);
        } else if self.fabric.fall(&why) {
            entry.phase = Phase::Falling;
            self.reasons.insert(link, why);
            self.stop_lanes(link);
        } else {
            self.end(link, NO_ROUTE);
        }
    }

    pub(super) fn end(&mut self, link: Link, cause: Cause) {
        if let Some(entry) = self.table.at(link).filter(|it| !matches!(it.phase, Phase::Ending(_)))
        {
            entry.phase = Phase::Ending(cause);
            entry.unsaid.retain(|word| matches!(word, Word::Decline(_)));
            self.stop_lanes(link);
        }
    }

    fn stop_lanes(&mut self, link: Link) {
        (0..self.rails.len()).for_each(|index| self.stop_lane(link, index));
        self.review_later(link);
    }

    pub(super) fn stop_lane(&mut self, link: Link, index: usize) {
        let Some(lane) = self.table.at(link).and_then(|it| it.lanes[index].as_mut()) else {
            return;
        };
        if self.rails[index].is_broken || (lane.state != State::Stopped && !lane.stop()) {
            self.drop_lane(link, index);
        }
    }

    /// Destroys a stopped lane's queue pair, and takes back what was pending on it.
    pub(super) fn drop_lane(&mut self, link: Link, index: usize) -> Option<()> {
        let lane = self.table.at(link)?.lanes[index].take()?;
        drop(lane.qp);
        self.rails[index].lanes -= 1;
        for (_, work) in lane.pending.into_iter().rev() {
            match work {
                Work::Frame(buffer) => self.free_buffer(buffer),
                Work::Piece(piece) => self.table.at(link)?.pieces.push_front(piece),
                Work::Plain | Work::Goodbye => {}
            }
        }
        self.review_later(link);
        self.post_pieces(link)
    }

    /// Says what a link has to say, and lets it go if it has no lanes left.
    #[cold]
    pub(super) fn review(&mut self, tcp: &mut Tcp, link: Link) -> Option<()> {
        self.speak(tcp, link);
        let entry = self.table.at(link).filter(|entry| entry.lanes.iter().all(Option::is_none))?;
        let cause = match entry.phase {
            Phase::Ending(cause) => Some(cause),
            Phase::Falling if entry.unsaid.is_empty() => None,
            _ => return None,
        };
        if !entry.is_closed {
            self.open(link);
        }
        let entry = self.table.remove(link)?;
        if let Some(cause) = cause {
            tcp.close(link);
            self.due.extend((!entry.is_closed).then_some(Due::Report(Event::Failed(link, cause))));
        }
        if cause.is_none() && entry.owes_room {
            self.due.extend([Due::Report(Event::Room(link))]);
        }
        for (token, mut transfer) in entry.transfers {
            transfer.error.get_or_insert(cause.unwrap_or(Fault::Stopped.into()));
            self.finish(token, transfer);
        }
        entry.exposures.into_values().for_each(|(_, leases)| self.release(leases));
        entry.early.into_iter().for_each(|(buffer, _)| self.post_receive(buffer));
        tcp.let_go(link);
        Some(())
    }

    pub(super) fn probe(&mut self, link: Link) {
        for index in 0..self.rails.len() {
            let entry = self.table.at(link).filter(|entry| entry.phase == Phase::Live);
            if let Some(probed) = entry.and_then(|it| it.lanes[index].as_mut()).map(|it| it.probe())
            {
                self.check(link, index, probed);
            }
        }
    }

    /// Probes the links whose peers are known to be ready for it.
    fn probe_all(&mut self) {
        for link in self.table.numbers() {
            if self.table.at(link).is_some_and(|it| it.has_moved || it.peer_has_moved) {
                self.probe(link);
            }
        }
    }

    /// Returns whether it is time to ask the system for news.
    pub(super) fn tick(&mut self, now_ns: u64) -> bool {
        self.rails.iter_mut().for_each(|rail| rail.cache.apply_invalidations());
        let is_time_to_ask = now_ns >= self.notices_ns;
        if is_time_to_ask {
            self.notices_ns = now_ns + NOTICE_INTERVAL_NS;
            self.fabric.read_notices();
        }
        if self.inbox.has_any() {
            self.on_notices();
        }
        if self.sweep_ns.take_if(|due_ns| now_ns >= *due_ns).is_some() {
            self.sweep();
        }
        let period = self.fabric.settings.peer_timeout / SWEEPS.into();
        let next_ns = self.sweep_ns.unwrap_or(now_ns + period.as_nanos() as u64);
        self.sweep_ns = (self.table.count != 0).then_some(next_ns);
        is_time_to_ask
    }

    #[cold]
    fn sweep(&mut self) {
        self.fail_suspects();
        self.probe_all();
        for link in self.table.numbers() {
            let Some(entry) = self.table.at(link).filter(|it| it.phase != Phase::Live) else {
                continue;
            };
            entry.sweeps = entry.sweeps.saturating_add(1);
            match entry.phase {
                _ if entry.sweeps <= SWEEPS => {}
                // The peer's receive queue is empty. Its frames can wait, unless a user's buffer does.
                Phase::Closing if !entry.has_loans() => {}
                Phase::Closing => {
                    entry.sweeps = 0;
                    self.end(link, Cause::Closed);
                }
                _ => (0..self.rails.len()).for_each(|index| _ = self.drop_lane(link, index)),
            }
        }
    }

    /// A notice about a queue pair or a port needs only a probe, which fails if that has.
    #[cold]
    fn on_notices(&mut self) {
        for (index, notice) in self.inbox.take() {
            let rail = &mut self.rails[index];
            let is_ours = [rail.cq.raw().addr(), rail.srq.raw().addr()].contains(&notice.subject);
            if notice.kind == IBV_EVENT_DEVICE_FATAL
                || (is_ours && matches!(notice.kind, IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR))
            {
                rail.is_broken = true;
                for link in self.table.numbers() {
                    if self.table.at(link).is_some_and(|entry| entry.lanes[index].is_some()) {
                        self.fail_lane(link, index, Fault::Device.into(), &notice.text);
                        self.stop_lane(link, index);
                    }
                }
            }
        }
        self.probe_all();
    }
}
