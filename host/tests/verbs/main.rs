//! RDMA through the public API. `.ci/steps/70-verbs` runs it on two soft-RoCE devices, in a guest that
//! is too slow for the full sizes of `processes`.

#[path = "../common/mod.rs"]
mod common;
#[path = "../processes/killer.rs"]
mod killer;
#[path = "../processes/system.rs"]
#[allow(dead_code, reason = "it uses a part")]
mod system;
#[path = "../processes/verbs.rs"]
mod verbs;

mod fabric;
mod traffic;
