//! Moving a link from its socket to queue pairs.
//!
//! Each side offers its queue pairs, connects them to the other's and says so, and then tries them.
//! When the first has worked, it says that its frames have moved.

use bellwire_core::transport::{Event, Header, Limits, Link, Transport};
use bellwire_core::{Fault, Refusal, View};

use super::cost::Cost;
use super::lane::{Lane, State};
use super::links::{Due, Entry, Links, Phase};
use super::port::Remote;
use super::wire::{End, PAYLOAD_BYTES, Word};
use crate::Cause;
use crate::tcp::Tcp;

/// How a link fails that may use neither RDMA nor its socket.
pub(super) const NO_ROUTE: Cause = Cause::Refused(Refusal::NoRoute);

/// Returns whether there was room.
pub(super) fn say(tcp: &mut Tcp, link: Link, word: &Word) -> bool {
    let (header, payload) = word.encode();
    tcp.send(link, header, [View::new(payload), View::EMPTY]).is_ok()
}

impl Links {
    /// Starts on a socket that has just opened, or says why it cannot.
    pub(super) fn offer(&mut self, tcp: &mut Tcp, link: Link) -> Result<(), String> {
        let (mut lanes, mut ends) = ([None, None], Vec::new());
        for (index, (port, rail)) in self.fabric.ports.iter().zip(&mut self.rails).enumerate() {
            let lane = match Lane::new(link, port, rail) {
                Ok(lane) => lanes[index].insert(lane),
                Err(error) if index == 0 => {
                    return Err(format!("cannot make a queue pair on {port}: {error}"));
                }
                Err(error) => {
                    log!(Info, "a peer gets no lane on {port}: {error}");
                    break;
                }
            };
            ends.push(End {
                gid: port.gid,
                qpn: lane.qp.number.into(),
                psn: lane.psn.into(),
                megabits: port.cost.megabits.into(),
                latency_ns: port.cost.latency_ns.into(),
                lid: port.lid.into(),
                mtu: port.mtu as u8,
                reads: port.reads(),
                is_roce: u32::from(port.is_roce).into(),
            });
        }
        let mut entry = Entry::new(lanes);
        entry.unsaid.push_back(Word::Offer(link as u16, ends));
        self.table.insert(link, entry);
        tcp.keep(link);
        if self.fabric.may_use_tcp() {
            self.open(link);
        }
        self.speak(tcp, link);
        Ok(())
    }

    /// Tells the user that a link is open, unless that has been done.
    pub(super) fn open(&mut self, link: Link) {
        if self.table.at(link).is_some_and(|it| !std::mem::replace(&mut it.is_reported, true)) {
            let mut limits = Limits::new(PAYLOAD_BYTES as u32);
            limits.holds_frames = true;
            self.report(Event::Opened(link, limits));
        }
    }

    /// Says as much of what a link has to say as its socket takes.
    pub(super) fn speak(&mut self, tcp: &mut Tcp, link: Link) -> Option<()> {
        loop {
            let entry = self.table.at(link)?;
            if let Word::Moved = entry.unsaid.pop_front_if(|word| say(tcp, link, word))? {
                entry.has_moved = true;
                self.table.settled += usize::from(entry.peer_has_moved);
                self.open(link);
                self.serve(link);
            }
        }
    }

    #[cold]
    pub(super) fn hear(&mut self, tcp: &mut Tcp, link: Link, header: Header, payload: View<'_>) {
        let word = Word::parse(header, payload);
        let Some(entry) = self.table.at(link) else { return };
        match word {
            Ok(Word::Offer(peer_link, ends)) => {
                entry.peer_link = peer_link;
                self.connect(link, &ends);
            }
            Ok(Word::Ready) => self.probe(link),
            Ok(Word::Moved) if entry.peer_has_moved => {}
            Ok(Word::Moved) => self.on_moved(link),
            Ok(Word::Decline(why)) => {
                self.give_up(link, Fault::PeerFailed.into(), format!("the peer says: {why}"));
            }
            Err(why) => self.give_up(link, Cause::Refused(Refusal::BadHandshake), why),
        }
        self.speak(tcp, link);
    }

    fn connect(&mut self, link: Link, ends: &[End]) {
        for index in 0..self.rails.len() {
            let (port, Some(entry)) = (&self.fabric.ports[index], self.table.at(link)) else {
                return;
            };
            let Some(lane) = entry.lanes[index].as_mut().filter(|it| it.state == State::Offered)
            else {
                continue;
            };
            let connected = match ends.get(index) {
                None => Err("the peer has no such lane".into()),
                Some(end) if (end.is_roce != 0) != port.is_roce => {
                    Err("one side has InfiniBand and the other RoCE".into())
                }
                Some(end) => {
                    let (latency_ns, megabits) = (end.latency_ns.get(), end.megabits.get());
                    lane.cost = port.cost.to(Cost { latency_ns, megabits });
                    let remote = Remote {
                        lid: end.lid.get(),
                        gid: end.gid,
                        qpn: end.qpn.get(),
                        mtu: end.mtu.into(),
                        reads: end.reads.max(1),
                        psns: [lane.psn, end.psn.get()],
                    };
                    port.connect(&lane.qp, &remote)
                        .map_err(|error| format!("cannot connect: {error}"))
                }
            };
            match connected {
                Ok(()) => {
                    lane.state = State::Connected;
                    let cost = lane.cost;
                    match &entry.lanes[..index] {
                        [] => {
                            entry.eager_bytes = self.fabric.eager_bytes(cost);
                            entry.unsaid.push_back(Word::Ready);
                        }
                        [Some(first)] => entry.stripe_bytes = first.cost.stripe_bytes(cost),
                        _ => {}
                    }
                }
                Err(why) => self.fail_lane(link, index, Fault::ControlPlane.into(), &why),
            }
        }
    }

    /// A request has got through on a lane, one way or the other.
    pub(super) fn on_lane_up(&mut self, link: Link, index: usize) -> Option<()> {
        let entry = self.table.at(link)?;
        entry.lanes[index].as_mut().filter(|lane| lane.state == State::Connected)?.state =
            State::Up;
        if index == 0 {
            entry.unsaid.push_back(Word::Moved);
            self.review_later(link);
        }
        Some(())
    }

    fn on_moved(&mut self, link: Link) {
        let Some(entry) = self.table.at(link) else { return };
        entry.peer_has_moved = true;
        if entry.phase == Phase::Falling {
            entry.phase = Phase::Ending(Fault::Stopped.into());
        }
        let (early, has_heard_goodbye) =
            (std::mem::take(&mut entry.early), entry.has_heard_goodbye);
        self.table.settled += usize::from(entry.has_moved);
        self.open(link);
        self.due.extend(early.into_iter().map(|arrival| Due::Deliver(link, arrival)));
        if has_heard_goodbye {
            self.end(link, Cause::PeerClosed);
        }
        self.on_lane_up(link, 0);
    }
}
