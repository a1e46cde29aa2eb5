//! The suites over shared memory, with every worker in one thread and a model of the system.

#[path = "../common/collectives.rs"]
mod collectives;
mod relay;
#[path = "../suite/mod.rs"]
mod suite;
mod system;
mod taking;

use system::Machine;

mod roomy {
    use super::Machine;

    crate::suite::tests!(Machine<false>: frames, fetches, messages, data, memory, peers, chaos);
}

#[test]
fn every_collective_matches_its_definition() {
    collectives::run_every_case::<Machine<false>>();
}

mod cramped {
    use super::Machine;

    crate::suite::tests!(Machine<true>: frames, messages, data, memory, peers, chaos);
}
