//! Cancels, interruptions and deadlines, and the count of the states that they and deaths meet.

use std::sync::LazyLock;

use bellwire_core::Error;
use bellwire_core::proto::{Completion, EndpointId, RequestId};

use crate::model::{Model, Operation, Role};
use crate::net::EndId;
use crate::windows::Effect;
use crate::world::{Call, World};

pub(crate) const CUT: &str = "interrupted in";
pub(crate) const DEATH: &str = "met a death in";

/// Deadlines are multiples of the timers' resolution, so that the model knows which tick meets them.
const RESOLUTION_NS: u64 = 1 << 16;

/// The error if no peer knows of the operation, and the error if one may.
type Causes = [Error; 2];
const CANCEL: Causes = [Error::Cancelled, Error::CancelledMidway];
const TIME_OUT: Causes = [Error::TimedOut, Error::TimedOutMidway];

/// A request's entry: its handle, its state and its endpoint.
pub(crate) type Busy = (RequestId, &'static str, EndpointId);

/// The states in which the protocol has work. They come from the engine's source, so that a new one
/// cannot be overlooked.
pub(crate) fn all_states() -> impl Iterator<Item = &'static str> {
    static STATES: LazyLock<Vec<&str>> = LazyLock::new(|| {
        let source = include_str!("../../src/proto/request.rs");
        let body = source.split_once("enum State {").unwrap().1.split_once('}').unwrap().0;
        let lines = body.lines().map(str::trim).filter(|line| !line.starts_with('/'));
        lines.filter_map(|line| line.strip_suffix(',')).filter(|&name| name != "Idle").collect()
    });
    STATES.iter().copied()
}

/// Reads a handle as `Debug` shows it.
fn bits(text: &str) -> Option<u64> {
    let (index, generation) = text.split_once('(')?.1.split_once(')')?.0.split_once('.')?;
    Some(u64::from_str_radix(generation, 16).ok()? << 32 | index.parse::<u64>().ok()?)
}

impl Operation {
    /// Returns whether it ended with an interruption's error, which needs an interruption.
    pub(crate) fn check_cut(&self, completion: Completion) -> bool {
        let cut = completion.result.err().filter(|it| CANCEL.contains(it) || TIME_OUT.contains(it));
        cut.inspect(|it| assert!(self.cuts.contains(it), "{it}, yet {:?}", self.role)).is_some()
    }
}

impl Model {
    /// Whether a cancel must end an operation, if the model can tell.
    fn is_unseen(&self, role: Role) -> Option<bool> {
        match role {
            Role::Posted(_) | Role::Probing(_) | Role::Reading(..) => Some(true),
            Role::Send(index) => {
                let message = &self.messages[index];
                let channel = &self.channels[&(message.to ^ 1)];
                let is_queued = channel.cause.is_none() && channel.unsent.contains(&index);
                Some(is_queued && message.fate.moved == 0)
            }
            Role::Remote(..) | Role::Flush(Some(_), _) => None,
            _ => Some(false),
        }
    }

    /// Notes an interruption of an operation, which may have ended.
    fn cut(&mut self, node: usize, id: RequestId, causes @ [unseen, midway]: Causes) {
        let role = self.ledgers[node].operations[&id].role;
        let is_unseen = self.is_unseen(role);
        match role {
            Role::Send(index) => self.withdraw(index),
            Role::Recv(index) => self.messages[index].fate.is_abandoned = true,
            Role::Reading(end, _) => self.channel(end).reads.retain(|&other| other != id),
            Role::Remote(index, place) => self.windows[index].log[place].effect = Effect::Unknown,
            _ => self.ledgers[node].posted.retain(|&other| other != id),
        }
        let operation = self.ledgers[node].operations.get_mut(&id).unwrap();
        operation.cuts.extend(causes);
        operation.role = match role {
            Role::Reading(end, _) => Role::Read(end, Err(unseen)),
            Role::Custom => Role::Settled(Err(midway)),
            _ if is_unseen != Some(true) => return,
            _ => Role::Settled(Err(unseen)),
        };
        if let Role::Send(_) = role {
            operation.buffer.wipe();
        }
    }
}

impl World {
    /// The entries that a worker lists when it is printed in full.
    pub(crate) fn states(&self, node: usize) -> Vec<Busy> {
        let entry = |line: &str| {
            let [id, state, peer] = line.split_whitespace().collect::<Vec<_>>().try_into().ok()?;
            let (id, peer) = (RequestId::from_bits(bits(id)?), EndpointId::from_bits(bits(peer)?));
            Some((id, all_states().find(|&name| name == state).unwrap(), peer))
        };
        format!("{:#?}", self.nodes[node].worker).lines().filter_map(entry).collect()
    }

    fn count_in(&mut self, blow: &'static str, state: &'static str) {
        *self.counts.entry((blow, state)).or_default() += 1;
    }

    /// Counts the entries that were bound to a peer when its death was reported.
    pub(crate) fn count_death(&mut self, end: EndId, entries: &[Busy]) {
        let dead = self.model.channel(end).id;
        for &(_, state, _) in entries.iter().filter(|&&(.., peer)| Some(peer) == dead) {
            self.count_in(DEATH, state);
        }
    }

    /// Has a transport die under its worker. That is the only death that concerns a request with no
    /// peer.
    pub(crate) fn lose_transport(&mut self, node: usize) {
        let (entries, storing) = (self.states(node), self.model.ledgers[node].in_place.take());
        self.net.borrow_mut().losing = Some(node);
        let worker = &mut self.nodes[node].worker;
        (0..self.model.ledgers[node].ends.len() + 2).for_each(|_| _ = worker.poll());
        assert!(self.model.ledgers[node].operations.keys().all(|&id| worker.has_ended(id)));
        assert_eq!(self.states(node), [], "an entry outlived its transport");
        self.follow(node, Call { storing, is_close: false });
        for (_, state, _) in entries.into_iter().filter(|&(.., peer)| peer == EndpointId::NONE) {
            self.count_in(DEATH, state);
        }
        self.net.borrow_mut().losing = None;
        self.kill(node);
    }

    /// A running request, in the state that has been interrupted least.
    pub(crate) fn rarest_request(&mut self, node: usize) -> Option<RequestId> {
        let (mut entries, operations) = (self.states(node), &self.model.ledgers[node].operations);
        entries.retain(|(id, ..)| operations.contains_key(id));
        self.rng.shuffle(&mut entries);
        let rarest = entries.iter().min_by_key(|&&(_, state, _)| self.counts.get(&(CUT, state)));
        rarest.map(|&(id, ..)| id)
    }

    /// Interrupts a request, or kills its peer, if its state has seldom met that. Some states are
    /// too brief for chance alone.
    pub(crate) fn hunt(&mut self, node: usize) -> Option<()> {
        let is_rare = |blow, state| self.counts.get(&(blow, state)).is_none_or(|&count| count < 5);
        all_states().find(|&state| is_rare(CUT, state) || is_rare(DEATH, state))?;
        let (entries, ledger) = (self.states(node), &self.model.ledgers[node]);
        let can_cut =
            |(id, state, _): &&Busy| is_rare(CUT, state) && ledger.operations.contains_key(id);
        if let Some(&(id, ..)) = entries.iter().find(can_cut) {
            self.interrupt(node, id);
            return Some(());
        }
        let &(.., peer) = entries.iter().find(|&&(_, state, _)| is_rare(DEATH, state))?;
        if peer == EndpointId::NONE {
            self.lose_transport(node);
            return Some(());
        }
        let end = ledger.ends.iter().find(|&end| self.model.channels[end].id == Some(peer))?;
        let victim = self.net.borrow().node_of(end ^ 1);
        self.kill(victim);
        Some(())
    }

    pub(crate) fn cancel(&mut self, node: usize, id: RequestId) {
        let expected = self.model.is_unseen(self.model.ledgers[node].operations[&id].role);
        let is_cancelled = self.nodes[node].worker.cancel(id);
        assert_eq!(is_cancelled, expected.unwrap_or(is_cancelled));
        if is_cancelled {
            assert!(self.nodes[node].worker.has_ended(id));
            self.model.cut(node, id, [Error::Cancelled; 2]);
        }
        self.follow(node, Call::default());
    }

    pub(crate) fn interrupt(&mut self, node: usize, id: RequestId) {
        let was_running = !self.nodes[node].worker.has_ended(id);
        let entry = self.states(node).into_iter().find(|entry| entry.0 == id);
        assert_eq!(self.nodes[node].worker.interrupt(id), was_running);
        self.model.cut(node, id, CANCEL);
        self.follow(node, Call::default());
        let Some((_, state, _)) = entry.filter(|_| was_running) else { return };
        let operation = &self.model.ledgers[node].operations[&id];
        let is_lent = self.net.borrow().lent.contains(&operation.buffer.address());
        let has_ended = self.nodes[node].worker.has_ended(id);
        assert!(has_ended || is_lent || state == "Accessing", "it goes on in {state}");
        if let (Role::Remote(index, _), "Reading" | "Fetching") = (operation.role, state) {
            self.count_reply(self.model.windows[index].end, state);
        }
        self.count_in(CUT, state);
        if self.rng.bool() {
            self.take(node, id);
        }
    }

    /// Nobody can interrupt a reply. It meets the interruption of a question on its connection.
    fn count_reply(&mut self, end: EndId, question: &str) {
        let reply = if question == "Reading" { "Serving" } else { "Answering" };
        let (owner, asker) = (self.net.borrow().node_of(end ^ 1), self.model.channel(end ^ 1).id);
        if self.states(owner).iter().any(|&(_, state, peer)| (state, Some(peer)) == (reply, asker))
        {
            self.count_in(CUT, reply);
        }
    }

    pub(crate) fn set_deadline(&mut self, node: usize, id: RequestId) {
        let deadline_ns = (self.now_ns() / RESOLUTION_NS + self.rng.u64(..8)) * RESOLUTION_NS;
        let result = self.nodes[node].worker.set_deadline(id, deadline_ns);
        assert_eq!(result.is_err(), self.follow(node, Call::default()).was_refused);
        if result.is_ok() {
            self.model.ledgers[node].operations.get_mut(&id).unwrap().deadline_ns =
                Some(deadline_ns);
        }
    }

    /// Returns whether any deadline has come.
    pub(crate) fn on_tick(&mut self, node: usize, now_ns: u64) -> bool {
        let due = self.model.ledgers[node].operations.iter_mut().filter_map(|(&id, operation)| {
            operation.deadline_ns.take_if(|deadline_ns| *deadline_ns <= now_ns).map(|_| id)
        });
        let due: Vec<_> = due.collect();
        due.iter().for_each(|&id| self.model.cut(node, id, TIME_OUT));
        !due.is_empty()
    }
}
