//! An algorithm from outside the crate: a broadcast down a chain of ranks, in pieces, so that every
//! link is busy at once. Four threads try it, or the ranks of any launcher can use it the same way.
//!
//! `BELLWIRE_PROVIDERS=trace cargo run --example provider` shows what it plans.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bellwire::coll::{Beneath, Kind, Parts, Provider, Root, Schedule, Shape, Span, Task};
use bellwire::{Address, Context, Result, Worker};

const PIECE_BYTES: usize = 32 << 10;

struct Chain {
    broadcasts: AtomicU32,
}

static CHAIN: Chain = Chain { broadcasts: AtomicU32::new(0) };

impl Provider for Chain {
    fn name(&self) -> &'static str {
        "chain"
    }

    fn version(&self) -> u32 {
        1
    }

    fn priority(&self, group: &Shape<'_>) -> Option<i32> {
        (group.remote().is_none() && (3..=8).contains(&group.local().size())).then_some(30)
    }

    fn plan(&self, task: &Task<'_>, schedule: &mut Schedule<'_>, beneath: Beneath<'_>) {
        let (Kind::Broadcast, Root::Local(root)) = (task.kind, task.root) else {
            return beneath.plan(task, schedule);
        };
        self.broadcasts.fetch_add(1, Relaxed);
        let chain = task.group.local().rooted_at(root).agreeing_on(task.output.len());
        let count = task.output.len().div_ceil(PIECE_BYTES).max(1) as u32;
        let pieces = Parts::even(task.output, count, 1);
        let piece = |number: u32| (number < count).then(|| pieces.of(number));
        // Each piece goes on while the next comes in.
        let mut held: Option<Span> = None;
        for number in 0..=count {
            if let Some(span) = held.filter(|_| chain.rank() + 1 < chain.size()) {
                schedule.send(chain.peer(chain.rank() + 1), span);
            }
            held = piece(number);
            if let Some(span) = held.filter(|_| chain.rank() > 0) {
                schedule.recv(chain.peer(chain.rank() - 1), span);
            }
            schedule.wait();
        }
    }
}

fn member(mut worker: Worker, addresses: &[Address]) -> Result<()> {
    worker.add_provider(&CHAIN)?;
    let group = worker.group(1, addresses)?;
    let message: Vec<u32> = (0..100_000).collect();
    let mut items = if group.rank() == 2 { message.clone() } else { vec![0; message.len()] };
    worker.broadcast(group, 2, &mut items)?;
    assert!(items == message);
    worker.barrier(group)
}

fn main() -> Result<()> {
    let context = Context::new()?;
    let workers = (0..4).map(|_| context.worker()).collect::<Result<Vec<_>>>()?;
    let addresses: Vec<_> = workers.iter().map(|worker| worker.address().clone()).collect();
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            workers.into_iter().map(|worker| scope.spawn(|| member(worker, &addresses))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a member got wrong items"))
    })?;
    assert_eq!(CHAIN.broadcasts.load(Relaxed), 4, "another provider did the broadcast");
    println!("4 ranks have broadcast down a chain");
    Ok(())
}
