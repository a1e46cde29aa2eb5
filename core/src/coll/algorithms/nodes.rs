//! Collectives in two levels: through shared memory on each node, and among one leader from each.

use super::reduce::{self, Operands};
use super::{exchange, rooted};
use crate::coll::{Beneath, Kind, Provider, Root, Schedule, Shape, Span, Task};

/// The provider `node`, at priority 20. It serves groups that lie on several nodes and have more
/// than one member on some, with barrier, broadcast, and reduce and allreduce if they commute.
#[derive(Clone, Copy, Debug)]
pub struct NodeAware;

impl Provider for NodeAware {
    fn name(&self) -> &'static str {
        "node"
    }

    fn version(&self) -> u32 {
        1
    }

    fn priority(&self, group: &Shape<'_>) -> Option<i32> {
        group.nodes().filter(|(_, leaders)| leaders.size() < group.local().size()).map(|_| 20)
    }

    fn plan(&self, task: &Task<'_>, schedule: &mut Schedule<'_>, beneath: Beneath<'_>) {
        let (Some((mates, leaders)), Root::Local(root)) = (task.group.nodes(), task.root) else {
            return beneath.plan(task, schedule);
        };
        let (Task { input, output, .. }, operands) = (*task, Operands::of(task));
        let (is_leader, roots_leader) = (mates.rank() == 0, task.group.leader_of(root));
        // The root's own node comes first on the way out, and last on the way in.
        let root_among_mates = mates.rank_of(root);
        match task.kind {
            Kind::Barrier => {
                rooted::fan_in(schedule, mates);
                if is_leader {
                    exchange::barrier(schedule, leaders, 2);
                }
                rooted::broadcast(schedule, mates, Span::EMPTY);
            }
            Kind::Broadcast => {
                if let Some(root) = root_among_mates {
                    rooted::broadcast(schedule, mates.rooted_at(root), output);
                }
                if is_leader {
                    rooted::broadcast(schedule, leaders.rooted_at(roots_leader), output);
                }
                if root_among_mates.is_none() {
                    rooted::broadcast(schedule, mates, output);
                }
            }
            Kind::Reduce if task.commutes => {
                let partial = schedule.scratch(if is_leader { input.len() } else { 0 });
                let mut ours = input;
                if root_among_mates.is_none() {
                    reduce::reduce(schedule, mates, 0, operands.between(ours, partial));
                    ours = partial;
                }
                if is_leader {
                    reduce::reduce(
                        schedule,
                        leaders,
                        roots_leader,
                        operands.between(ours, partial),
                    );
                    ours = partial;
                }
                if let Some(root) = root_among_mates {
                    reduce::reduce(schedule, mates, root, operands.between(ours, output));
                }
            }
            Kind::Allreduce if task.commutes => {
                reduce::reduce(schedule, mates, 0, operands);
                if is_leader {
                    reduce::allreduce(schedule, leaders, operands.between(output, output));
                }
                rooted::broadcast(schedule, mates, output);
            }
            _ => beneath.plan(task, schedule),
        }
    }
}
