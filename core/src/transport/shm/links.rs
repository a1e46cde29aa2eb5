//! Links opening and ending. None of this is on the fast path.

use super::peers::Listed;
use super::wire::Grant;
use super::{Identity, Inbox, News, Os, Outbox, Shm};
use crate::memory::ChunkSource;
use crate::sync::Ordering::Relaxed;
use crate::transport::{Event, Limits, Link};
use crate::{Error, Refusal};

impl<O: Os, S: ChunkSource> Shm<O, S> {
    #[cold]
    pub(super) fn read_news(&mut self) -> Option<Event<'static>> {
        let event = match self.os.next_news()? {
            News::Up { peer, known_as, inbox } => self.open(peer, known_as, inbox),
            News::Broken(link, cause) => self.fail(link, cause),
            News::Down(link, cause) => {
                if let Some(peer) = self.peers.get_mut(link) {
                    peer.outbox = None;
                    self.peers.list(link, Listed::Ending { cause, since: self.shared.position() });
                } else {
                    self.os.release(link);
                }
                None
            }
        };
        Some(event.unwrap_or(Event::Worked))
    }

    fn open(
        &mut self,
        identity: Identity,
        known_as: Identity,
        inbox: Inbox,
    ) -> Option<Event<'static>> {
        let link = identity.link();
        let Ok(peer) = self.peers.admit(identity) else {
            self.os.hang_up(link);
            return None;
        };
        if peer.is_written_off {
            return None;
        }
        let limits = Limits::new(inbox.geometry().payload_bytes);
        peer.outbox = Outbox::new(inbox, known_as);
        if peer.outbox.is_none() {
            return self.fail(link, Error::Refused(Refusal::BadHandshake));
        }
        // The peer may have filled the ring and gone to sleep before we could wake it.
        if self.has_had_waiters {
            self.wake_if_waiting_for_room(link);
        }
        Some(Event::Opened(link, limits))
    }

    /// Stops using a link. Returns whether the worker still thought it alive.
    pub(super) fn write_off(&mut self, link: Link) -> bool {
        let Some(peer) = self.peers.get_mut(link).filter(|peer| !peer.is_written_off) else {
            return false;
        };
        (peer.is_written_off, peer.outbox) = (true, None);
        if peer.listed == Listed::Blocked {
            self.peers.list(link, Listed::No);
        }
        self.os.hang_up(link);
        true
    }

    #[cold]
    pub(super) fn fail(&mut self, link: Link, cause: Error) -> Option<Event<'static>> {
        self.write_off(link).then_some(Event::Failed(link, cause))
    }

    /// Takes the next step with one peer that is down: waits for its last frames to be read, reports
    /// it, waits for our fetches from it to be reported, and reclaims what it held.
    #[cold]
    pub(super) fn wind_up(&mut self) -> Option<Event<'static>> {
        let link = self.peers.first_ending();
        let peer = self.peers.get(link)?;
        let (listed @ Listed::Ending { cause, since }, lane, pulls) =
            (peer.listed, peer.lane, peer.pulls)
        else {
            return None;
        };
        self.peers.list(link, listed);
        let has_lapped =
            self.shared.position().wrapping_sub(since) >= self.inbox.geometry().shared_slots;
        if (self.shared.is_ready() && !has_lapped)
            || lane.is_some_and(|lane| self.lanes.is_ready(lane.into()))
        {
            return None;
        }
        if let Some(failed) = self.fail(link, cause) {
            return Some(failed);
        }
        if pulls != 0 {
            return None;
        }
        if let Some(lane) = lane {
            self.lanes.retire(lane.into());
            self.unsettle();
        }
        if let Some(cell) = self.inbox.cell(link) {
            cell.grant().store(Grant::NONE.0, Relaxed);
            cell.busy().store(0, Relaxed);
            cell.wants_room().store(0, Relaxed);
        }
        let identity = self.peers.remove(link)?;
        // SAFETY: the peer is down, and since then the ring has been empty or has lapped.
        unsafe { self.shared.reclaim(identity.name()) };
        self.wake_those_waiting_for_room();
        self.os.release(link);
        Some(Event::Released(link))
    }

    /// Looks for room in the inbox of one peer that had none.
    pub(super) fn unblock(&mut self) -> Option<Event<'static>> {
        let link = self.peers.first_blocked();
        let has_room = self.peers.outbox(link)?.has_room();
        self.peers.list(link, if has_room { Listed::No } else { Listed::Blocked });
        has_room.then_some(Event::Room(link))
    }
}
