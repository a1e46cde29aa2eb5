//! How a link ends.
//!
//! A goodbye follows a link's frames, so the peer sees all of them first. It also precedes the
//! completion of any read that the peer ends after our release, so no fetch succeeds with bytes from
//! a buffer that the user has had back. For that reason a failed DC link says goodbye too: resetting
//! an initiator does not stop reads through the target.

use super::links::{Duties, Entry, Need, State};
use super::wire::{self, GOODBYE, word};
use super::{Control, Mlx5};
use crate::Error;
use crate::list::NIL;
use crate::memory::ChunkSource;
use crate::mlx5::{Fence, Payload, Request};
use crate::transport::{Event, Link};

/// How many goodbyes a failed DC link tries. Each has all the NIC's own retries.
const GOODBYES: u8 = 3;

impl<C: Control, S: ChunkSource> Mlx5<C, S> {
    /// Ends a link for the user.
    pub(super) fn begin_close(&mut self, link: Link) -> Option<()> {
        let entry = self.links.at(link)?;
        if entry.state == State::Open {
            self.say_goodbye(link, Duties::empty());
        } else if entry.is_alive() {
            if entry.is_bound {
                self.tell(link, word::CLOSED);
            }
            self.end(link, Error::Closed);
        }
        self.links.at(link)?.duties.remove(Duties::REPORT_FAILURE);
        Some(())
    }

    /// Ends a link for a fault on this side, and tells the peer if it can.
    #[cold]
    pub(super) fn fail(&mut self, link: Link, cause: Error) {
        let Some(entry) = self.links.at(link) else { return };
        match entry.state {
            State::Open if entry.target.is_some() => {
                (entry.cause, entry.goodbyes) = (cause, GOODBYES);
                self.say_goodbye(link, Duties::STOP | Duties::REPORT_FAILURE);
            }
            State::Closing if entry.goodbyes > 1 => {
                entry.goodbyes = entry.goodbyes.wrapping_sub(1);
                self.links.assign(link, Duties::STOP | Duties::GOODBYE);
            }
            State::Closing => self.give_up(link),
            State::Ended | State::Vacant => {}
            _ => {
                if entry.is_bound {
                    self.tell(link, word::GONE);
                }
                self.end(link, cause);
            }
        }
    }

    fn say_goodbye(&mut self, link: Link, duties: Duties) {
        let Some(entry) = self.links.at(link) else { return };
        (entry.state, entry.credit) = (State::Closing, 0);
        // A first grant that is still owed opens the peer's link, which then sees it end.
        entry.duties &= Duties::CREDIT;
        self.links.assign(link, duties | Duties::GOODBYE);
        self.wait_longer(link);
        // The peer must not depend on our polling again.
        if duties.is_empty() {
            self.do_duties(link);
        }
    }

    pub(super) fn send_goodbye(&mut self, link: Link) -> Option<()> {
        let entry = self.links.at(link)?;
        let frame = wire::encode([GOODBYE, u64::from(entry.cause != Error::Closed)]);
        let request = Request::send_with_immediate(Payload::inline(&frame), entry.peer_tag);
        self.post(link, request.fenced(Fence::Replies).signalled(), NIL)
    }

    /// Ends a closing link whose goodbye cannot be delivered.
    pub(super) fn give_up(&mut self, link: Link) {
        if let Some(&mut Entry { tag, target: Some(_), .. }) = self.links.at(link) {
            self.revoke_exposures(tag);
        }
        self.tell(link, word::GONE);
        self.end(link, Error::Closed);
    }

    /// Ends a link with no more to say to the peer. The next poll stops its lane.
    pub(super) fn end(&mut self, link: Link, cause: Error) {
        let Some(entry) = self.links.at(link).filter(|entry| entry.state < State::Ended) else {
            return;
        };
        entry.duties &= Duties::REPORT_FAILURE;
        if entry.is_alive() {
            entry.cause = cause;
            entry.duties.set(Duties::REPORT_FAILURE, entry.is_known);
        }
        (entry.state, entry.credit) = (State::Ended, 0);
        self.links.assign(link, Duties::STOP);
    }

    /// Takes an ended link one step towards its release.
    pub(super) fn wind_down(&mut self, link: Link) -> Option<Event<'static>> {
        if self.take_duty(link, Duties::STOP) {
            self.stop_lane(link);
        }
        let is_unreported = self.take_duty(link, Duties::REPORT_FAILURE);
        let entry = self.links.at(link)?;
        let event = if is_unreported {
            Some(Event::Failed(link, entry.cause))
        } else if let Some(loan) = self.loans.pop(&mut entry.fetches) {
            let cause = entry.cause;
            self.end_transfer(loan, Err(cause))
        } else if entry.state == State::Closing {
            self.do_duties(link)?;
            // Its initiator is taken only once it has drained.
            let lane = self.lanes.at(self.links.at(link)?.lane);
            if lane.is_none_or(|lane| lane.queue.is_idle()) {
                self.end(link, Error::Closed);
            }
            return None;
        } else {
            let Entry { peer, is_known, .. } = *entry;
            self.links.vacate(link);
            if let Some(successor) = self.links.to(&peer, &Entry::is_alive) {
                self.links.wait(successor, Need::Poll);
            }
            return is_known.then_some(Event::Released(link));
        };
        self.links.wait(link, Need::Poll);
        event
    }
}
