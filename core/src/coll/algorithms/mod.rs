//! The providers that come with the crate.
//!
//! Each algorithm works on any [`Team`](super::Team), so the node-aware forms and those between
//! two groups are made of the plain ones. Each ends with a wait.
//!
//! Where a length chooses the algorithm, every choice starts with messages between the same ranks.
//! So a rank that has chosen otherwise is found out by its first message.

mod between;
mod exchange;
mod nodes;
mod reduce;
mod rooted;

pub(super) use self::exchange::{allgather, barrier};
pub use self::nodes::NodeAware;
use self::reduce::Operands;
pub(super) use self::reduce::doubling;
use super::{Beneath, Kind, Provider, Root, Schedule, Shape, Task};

/// How many peers a rank has messages under way with, where it talks to all.
const WINDOW: u32 = 32;

/// Waits after each [`WINDOW`] of turns.
fn pace(schedule: &mut Schedule<'_>, turn: u32) {
    if turn % WINDOW == WINDOW - 1 {
        schedule.wait();
    }
}

/// The provider `standard`, which offers every collective for every group, at priority 10.
#[derive(Clone, Copy, Debug)]
pub struct Standard;

impl Provider for Standard {
    fn name(&self) -> &'static str {
        "standard"
    }

    fn version(&self) -> u32 {
        1
    }

    fn priority(&self, _: &Shape<'_>) -> Option<i32> {
        Some(10)
    }

    fn plan(&self, task: &Task<'_>, schedule: &mut Schedule<'_>, _: Beneath<'_>) {
        let Task { input, output, ref inputs, ref outputs, .. } = *task;
        let (team, operands) = (task.group.local(), Operands::of(task));
        let (Root::Local(root) | Root::Remote(root)) = task.root;
        if let Some(remote) = task.group.remote() {
            return between::plan(schedule, task, team, remote);
        }
        let is_on_one_node = task.group.nodes().is_none();
        match task.kind {
            // On one node a message costs less than a round, above all where ranks take turns on a core.
            Kind::Barrier => barrier(schedule, team, if is_on_one_node { 4 } else { 2 }),
            Kind::Broadcast => rooted::broadcast(schedule, team.rooted_at(root), output),
            Kind::Gather => rooted::gather(schedule, team, root, input, outputs),
            Kind::Gatherv => rooted::gather_directly(schedule, team, root, input, outputs),
            Kind::Scatter => rooted::scatter(schedule, team, root, inputs, output),
            Kind::Scatterv => rooted::scatter_directly(schedule, team, root, inputs, output),
            Kind::Allgather | Kind::Allgatherv => allgather(schedule, team, input, outputs),
            Kind::Alltoall => exchange::alltoall(schedule, team, inputs, outputs),
            Kind::Alltoallv => exchange::pairwise(schedule, team, team, inputs, outputs),
            Kind::Reduce => reduce::reduce(schedule, team, root, operands),
            Kind::Allreduce if is_on_one_node => {
                reduce::allreduce_in_pieces(schedule, team, operands);
            }
            Kind::Allreduce => reduce::allreduce(schedule, team, operands),
            Kind::ReduceScatter | Kind::ReduceScatterv => {
                reduce::reduce_scatter(schedule, team, inputs, operands);
            }
            Kind::Scan => reduce::scan(schedule, team, 0, input, output),
            Kind::Exscan => reduce::exscan(schedule, team, input, output),
        }
    }
}
