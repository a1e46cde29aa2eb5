//! The provider for ranks that outnumber their cores.

use std::ops::RangeInclusive;

use super::{Beneath, Kind, Provider, Schedule, Shape, Span, Task};

/// Fewer meet in one round anyway, and more would keep one rank busy for too long.
const RANKS: RangeInclusive<u32> = 5..=64;

/// Has a barrier go through rank 0, so that each rank needs one turn on a core and not one for each round.
pub(super) struct Crowd;

impl Provider for Crowd {
    fn name(&self) -> &'static str {
        "crowd"
    }

    fn version(&self) -> u32 {
        1
    }

    fn priority(&self, group: &Shape<'_>) -> Option<i32> {
        let is_on_one_node = group.nodes().is_none() && group.remote().is_none();
        (is_on_one_node && RANKS.contains(&group.local().size())).then_some(15)
    }

    fn plan(&self, task: &Task<'_>, schedule: &mut Schedule<'_>, beneath: Beneath<'_>) {
        if task.kind != Kind::Barrier {
            return beneath.plan(task, schedule);
        }
        // A member that lacks this provider then gets an error, if its messages meet ours.
        let team = task.group.local().agreeing_on(usize::MAX);
        if team.rank() == 0 {
            (1..team.size()).for_each(|rank| schedule.recv(team.peer(rank), Span::EMPTY));
            schedule.wait();
            (1..team.size()).for_each(|rank| schedule.send(team.peer(rank), Span::EMPTY));
        } else {
            schedule.send(team.peer(0), Span::EMPTY);
            schedule.recv(team.peer(0), Span::EMPTY);
        }
        schedule.wait();
    }
}
