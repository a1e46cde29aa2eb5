//! The members of all a worker's groups, by their numbers.

use bellwire_core::coll::{Root, Shape};

use crate::launch::Job;
use crate::transports::{Destination, Engine};
use crate::{Address, Cause, Endpoint, Error, Refusal, Result};

#[derive(Default)]
pub(super) struct Directory {
    slots: Vec<Slot>,
    vacant: Vec<u32>,
    /// A number for each hold that has been given up. Running collectives may still need the member.
    released: Vec<u32>,
    pub(super) job: Option<Job>,
}

#[derive(Default)]
struct Slot {
    entry: Option<Entry>,
    holds: u32,
}

pub(super) enum Entry {
    /// A rank of the job, whose launcher has its address.
    Rank(u32),
    Address(Box<Address>),
    /// It is kept when it ends, so that its cause is not mistaken for a refusal.
    Endpoint(Endpoint),
}

fn members(group: Shape<'_>) -> impl Iterator<Item = u32> {
    let local = (0..group.local().size()).map(Root::Local);
    let remote = (0..group.remote().map_or(0, |it| it.size())).map(Root::Remote);
    local.chain(remote).filter_map(move |rank| group.member(rank))
}

impl Directory {
    /// Gives a member a number. It lasts until the next [`tidy`](Self::tidy), unless a group holds it.
    pub(super) fn enrol(&mut self, entry: Entry) -> u32 {
        let member = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() as u32 - 1
        });
        self.slots[member as usize] = Slot { entry: Some(entry), holds: 1 };
        self.released.push(member);
        member
    }

    pub(super) fn hold(&mut self, group: Shape<'_>) {
        members(group).for_each(|member| self.slots[member as usize].holds += 1);
    }

    pub(super) fn release(&mut self, group: Shape<'_>) {
        self.released.extend(members(group));
    }

    /// Forgets the members that no group holds. No collective may be running.
    pub(super) fn tidy(&mut self) {
        for member in self.released.drain(..) {
            let slot = &mut self.slots[member as usize];
            slot.holds -= 1;
            if slot.holds == 0 && slot.entry.take().is_some() {
                self.vacant.push(member);
            }
        }
    }

    /// The endpoint of a member, which is connected on first use.
    pub(super) fn connect(&mut self, engine: &mut Engine, member: u32) -> Result<Endpoint> {
        let entry = self.slots.get_mut(member as usize).and_then(|slot| slot.entry.as_mut());
        let entry = entry.ok_or(Cause::StaleHandle)?;
        let address = match &*entry {
            &Entry::Endpoint(endpoint) => return Ok(endpoint),
            Entry::Address(address) => Address::clone(address),
            &Entry::Rank(rank) => self.job.as_mut().ok_or(Cause::StaleHandle)?.address(rank)?,
        };
        let endpoint = engine.connect(&Destination::Worker(address))?;
        *entry = Entry::Endpoint(endpoint);
        Ok(endpoint)
    }

    /// [`connect`](Self::connect) as the engine's collectives want it.
    #[inline(always)]
    pub(super) fn connector(&mut self) -> impl FnMut(&mut Engine, u32) -> Result<Endpoint, Cause> {
        |engine, member| self.connect(engine, member).map_err(cause_of)
    }
}

/// A collective can carry only a cause, so the details go to the log.
#[cold]
fn cause_of(error: Error) -> Cause {
    error.cause().unwrap_or_else(|| {
        log!(Warn, "a member of a group is out of reach: {error}");
        Cause::Refused(if error.is_lack() {
            Refusal::OutOfResources
        } else {
            Refusal::NoSuchWorker
        })
    })
}
