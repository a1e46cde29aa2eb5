//! Making and freeing groups.

use std::collections::HashMap;

use bellwire_core::coll::{Derivation, GroupId, Member, Root};

use super::directory::Entry;
use super::state::Groups;
use crate::sorted::sorted;
use crate::worker::NoUnwinding;
use crate::{Address, Cause, Endpoint, Misuse, Result, Worker};

/// Workers that call collectives together, as one of them sees it. It means nothing to any other
/// worker, and its traffic matches no receive and no other group's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Group {
    id: GroupId,
    worker: u64,
    rank: u32,
    size: u32,
    remote_size: u32,
}

impl Group {
    /// Our rank, from 0.
    pub fn rank(self) -> u32 {
        self.rank
    }

    /// How many members it has, or our side of an inter-group.
    pub fn size(self) -> u32 {
        self.size
    }

    /// How many the other side has, if it is an inter-group.
    pub fn remote_size(self) -> Option<u32> {
        (self.remote_size != 0).then_some(self.remote_size)
    }

    /// What a [`Provider`](super::Provider) knows it by.
    pub fn id(self) -> GroupId {
        self.id
    }
}

impl Worker {
    /// Makes a group of these workers, ranked in this order, without a message. Each gives the same
    /// list and the same `number`, below 1024, which tells this group from the members' others.
    /// Use a number again only if its group has failed on no member.
    ///
    /// # Errors
    ///
    /// [`Cause::Misuse`] if the number is in use or this worker is not listed exactly once, or if the
    /// `providers` setting names one that has not been added.
    pub fn group(&mut self, number: u32, members: &[Address]) -> Result<Group> {
        self.group_of(number, members, 0)
    }

    /// Like [`group`](Self::group), but makes an inter-group of our side and another that has no
    /// member in common with it. The other side gives the lists the other way round.
    ///
    /// # Errors
    ///
    /// As for `group`, or if a side is empty.
    pub fn inter_group(
        &mut self,
        number: u32,
        ours: &[Address],
        theirs: &[Address],
    ) -> Result<Group> {
        let mut sides = [ours, theirs];
        if theirs.is_empty() {
            return Err(Cause::Misuse(Misuse::Size).into());
        }
        if !ours.contains(self.address()) {
            return Err(Cause::Misuse(Misuse::Members).into());
        }
        if sides[0][0].peer_id() > sides[1][0].peer_id() {
            sides.reverse();
        }
        self.group_of(number, &sides.concat(), sides[0].len() as u32)
    }

    fn group_of(&mut self, number: u32, addresses: &[Address], boundary: u32) -> Result<Group> {
        let ids: Vec<_> = addresses.iter().map(Address::peer_id).collect();
        let position = ids.iter().position(|&id| id == self.address().peer_id());
        let ids = sorted(ids);
        let position = position.filter(|_| ids.windows(2).all(|pair| pair[0] != pair[1]));
        let position = position.ok_or(Cause::Misuse(Misuse::Members))?;
        let mut nodes = HashMap::new();
        let nodes =
            (0..).zip(addresses).map(|(first, it)| *nodes.entry(it.machine()).or_insert(first));
        let entries = addresses.iter().map(|address| Entry::Address(Box::new(address.clone())));
        self.add_group(number, &mut nodes.zip(entries), boundary, position as u32)
    }

    /// Makes a group of members that are new to the directory, each with its node.
    pub(super) fn add_group(
        &mut self,
        number: u32,
        members: &mut dyn Iterator<Item = (u32, Entry)>,
        boundary: u32,
        position: u32,
    ) -> Result<Group> {
        let Groups { collectives, directory, .. } = self.groups_to_add_to()?;
        let members = members.map(|(node, entry)| Member::new(directory.enrol(entry), node));
        let (members, guard) = (members.collect::<Vec<_>>(), NoUnwinding);
        let id = guard.end(collectives.add_group(number, &members, boundary, position))?;
        self.handle_of(id)
    }

    /// Takes charge of a new group.
    fn handle_of(&mut self, id: GroupId) -> Result<Group> {
        let worker = self.orphanage.number;
        Ok(self.with_groups(|groups, _| {
            let shape = groups.collectives.group(id)?;
            groups.directory.hold(shape);
            if groups.collectives.is_idle() {
                groups.directory.tidy();
            }
            let (local, remote_size) = (shape.local(), shape.remote().map_or(0, |it| it.size()));
            Ok(Group { id, worker, rank: local.rank(), size: local.size(), remote_size })
        })?)
    }

    #[inline(always)]
    pub(super) fn id_of_group(&self, group: Group) -> Result<GroupId, Cause> {
        if group.worker == self.orphanage.number { Ok(group.id) } else { Err(Cause::StaleHandle) }
    }

    /// The endpoint of a member, for other messages than collectives. It is connected on first use.
    ///
    /// # Errors
    ///
    /// As for [`connect`](Self::connect), or if the group has no such rank.
    pub fn endpoint(&mut self, group: Group, rank: impl Into<Root>) -> Result<Endpoint> {
        let (id, rank) = (self.id_of_group(group)?, rank.into());
        self.with_groups(|groups, engine| {
            let member = groups.collectives.group(id)?.member(rank).ok_or(Misuse::Rank)?;
            Ok(groups.directory.connect(engine, member))
        })?
    }

    /// A group of the same members, with traffic of its own. Like the next three, it is one of the
    /// old group's collectives.
    ///
    /// # Errors
    ///
    /// As for any collective, or [`Misuse::TooManyGroups`].
    pub fn duplicate(&mut self, group: Group) -> Result<Group> {
        Ok(self.derive(group, Derivation::Duplicate)?.ok_or(Cause::Mismatch)?)
    }

    /// The group of those that give the same colour, ranked by key and then as before. Without a
    /// colour there is none. An inter-group keeps its sides, so a colour needs members on both.
    ///
    /// # Errors
    ///
    /// As for [`duplicate`](Self::duplicate).
    pub fn split(&mut self, group: Group, color: Option<u32>, key: i32) -> Result<Option<Group>> {
        self.derive(group, Derivation::Split { color, key })
    }

    /// A [`split`](Self::split) into inter-groups, in which each member also chooses its side.
    ///
    /// # Errors
    ///
    /// As for [`duplicate`](Self::duplicate).
    pub fn bridge(
        &mut self,
        group: Group,
        color: Option<u32>,
        side: bool,
        key: i32,
    ) -> Result<Option<Group>> {
        self.derive(group, Derivation::Bridge { color, side, key })
    }

    /// Both sides of an inter-group as one group, ranked by key. Those with equal keys keep their
    /// order, one side after the other.
    ///
    /// # Errors
    ///
    /// As for [`duplicate`](Self::duplicate).
    pub fn merge(&mut self, group: Group, key: i32) -> Result<Group> {
        Ok(self.derive(group, Derivation::Merge { key })?.ok_or(Cause::Mismatch)?)
    }

    fn derive(&mut self, parent: Group, derivation: Derivation) -> Result<Option<Group>> {
        let parent = self.id_of_group(parent)?;
        let request = self.with_groups(|groups, engine| {
            let connect = groups.directory.connector();
            // SAFETY: a worker keeps its groups for its one engine, and leaks them if that does not shut down.
            unsafe { groups.collectives.start_derive(engine, connect, parent, derivation) }
        })?;
        self.duties.is_busy = true;
        let id = Derivation::outcome(self.completion(request).ok_or(Cause::Forked)?)?;
        id.map(|id| self.handle_of(id)).transpose()
    }

    /// Fails a group on every member, so that none goes on waiting for this one. Their collectives
    /// end with [`Cause::Abandoned`], once this worker has made enough progress to tell them.
    ///
    /// # Errors
    ///
    /// [`Cause::StaleHandle`].
    pub fn revoke(&mut self, group: Group) -> Result<()> {
        Ok(self.revoke_for(group, Cause::Abandoned)?)
    }

    pub(super) fn revoke_for(&mut self, group: Group, cause: Cause) -> Result<(), Cause> {
        let id = self.id_of_group(group)?;
        self.duties.is_busy = true;
        self.with_groups(|groups, engine| {
            groups.collectives.revoke(engine, groups.directory.connector(), id, cause)
        })
    }

    /// Frees a group, without a message. Its collectives that are running go on.
    ///
    /// # Errors
    ///
    /// [`Cause::StaleHandle`].
    pub fn free_group(&mut self, group: Group) -> Result<()> {
        let id = self.id_of_group(group)?;
        Ok(self.with_groups(|groups, _| {
            groups.directory.release(groups.collectives.group(id)?);
            groups.collectives.free_group(id)
        })?)
    }
}
