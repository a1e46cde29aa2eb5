//! What one poll does: it serves a link that was waiting, or takes one completion.

use super::links::{Duties, Need, State};
use super::wire::Datagram;
use super::{Control, Mlx5};
use crate::list::NIL;
use crate::memory::ChunkSource;
use crate::mlx5::{Failure, Payload, Remote, Request, Syndrome};
use crate::transport::{Event, Link};

const MALFORMED: Failure = Failure { syndrome: Syndrome::Malformed, vendor_code: 0 };

impl<C: Control, S: ChunkSource> Mlx5<C, S> {
    #[inline(never)]
    pub(super) fn work(&mut self) -> Event<'static> {
        if !self.links.is_idle() {
            return self.serve();
        }
        let Some(completion) = self.cq.poll_message() else { return self.take_any() };
        let (qpn, len, tag) = (completion.qpn(), completion.byte_len(), completion.immediate());
        if let Ok(slot) = self.srq.complete(&completion)
            && self.post_receive().is_some()
            && let Some(frame) = self.received(slot, len, None)
            && let Some(tag) = tag.filter(|_| qpn != self.address.door.get())
        {
            return self.on_frame(tag, frame);
        }
        self.on_queue_error(qpn, MALFORMED);
        Event::Worked
    }

    #[inline(never)]
    fn take_any(&mut self) -> Event<'static> {
        self.take_completion().unwrap_or(Event::Worked)
    }

    #[inline(never)]
    fn serve(&mut self) -> Event<'static> {
        self.serve_next().unwrap_or(Event::Worked)
    }

    fn take_completion(&mut self) -> Option<Event<'static>> {
        let completion = self.cq.poll()?;
        let (qpn, scattered) = (completion.qpn(), completion.scattered());
        let failure = if let Ok(slot) = self.srq.complete(&completion) {
            let (len, tag) = (completion.byte_len(), completion.immediate());
            self.refill();
            let bytes = scattered
                .and_then(|bytes| self.received(slot, len, bytes.as_deref()).ok_or(MALFORMED));
            match (bytes, tag) {
                (Err(failure), _) => failure,
                (Ok(frame), Some(tag)) if qpn != self.address.door.get() => {
                    return Some(self.on_frame(tag, frame));
                }
                (Ok(bytes), _) => {
                    Datagram::parse(bytes).and_then(|datagram| self.on_datagram(&datagram));
                    return Some(Event::Worked);
                }
            }
        } else {
            let index = self.lanes.find(qpn);
            let ticket =
                self.lanes.at(index).and_then(|lane| lane.queue.complete(&completion).ok());
            match (ticket, scattered) {
                (_, Err(failure)) => failure,
                (Some(ticket), Ok(reply))
                    if reply.is_none_or(|reply| self.on_reply(index, ticket, &reply).is_some()) =>
                {
                    return Some(self.on_sent(index, ticket));
                }
                _ => MALFORMED,
            }
        };
        self.on_queue_error(qpn, failure);
        Some(Event::Worked)
    }

    /// Serves the link whose turn it is, or puts its queue to sleep.
    fn serve_next(&mut self) -> Option<Event<'static>> {
        let (link, need) = self.links.next()?;
        let is_met = match need {
            Need::Poll => true,
            Need::Door => self.has_door_room(),
            Need::Initiator => self.lend_lane(link).is_some(),
            Need::Buffer => self.loans.has_buffer(),
        };
        if !is_met {
            self.links.supply(need, false);
            return None;
        }
        self.links.served();
        if !self.links.at(link)?.is_alive() {
            return self.wind_down(link);
        }
        self.do_duties(link);
        let has_credit = self.links.at(link)?.credit != 0;
        (has_credit && self.take_duty(link, Duties::REPORT_ROOM)).then_some(Event::Room(link))
    }

    pub(super) fn take_duty(&mut self, link: Link, duty: Duties) -> bool {
        self.links.at(link).is_some_and(|entry| {
            let had = entry.duties.contains(duty);
            entry.duties.remove(duty);
            had
        })
    }

    /// Posts what a link owes, in order. If it stops short, the link will be served again.
    #[inline(never)]
    pub(super) fn do_duties(&mut self, link: Link) -> Option<()> {
        let duties = self.links.at(link)?.duties;
        if duties.contains(Duties::HELLO) && self.send_hello(link).is_some() {
            self.take_duty(link, Duties::HELLO);
        }
        if duties.contains(Duties::CREDIT) {
            self.send_credit(link)?;
            self.take_duty(link, Duties::CREDIT);
        }
        if duties.contains(Duties::GOODBYE) {
            self.send_goodbye(link)?;
            self.take_duty(link, Duties::GOODBYE);
        }
        if duties.contains(Duties::PROBE) {
            // An empty write needs no key, no receive and no polling at the peer.
            let probe = Request::write(Remote { address: 0, rkey: 0 }, Payload::EMPTY);
            self.post(link, probe.signalled(), NIL)?;
            self.take_duty(link, Duties::PROBE);
        }
        if self.links.at(link)?.state == State::Open { self.post_fetches(link) } else { Some(()) }
    }
}
