//! Many deaths, on each transport.

use bellwire::TransportKind;

use crate::common::{on, on_each_transport};
use crate::killer::kill;
use crate::regions::restart_a_peer;

#[test]
fn no_survivor_of_20_kills_hangs_leaks_or_takes_wrong_bytes() {
    on_each_transport(|scene| kill(scene, scene.sized(20, 4)));
}

#[test]
#[ignore = "takes half a minute; .ci/steps/25-network runs it"]
fn no_survivor_of_1000_kills_hangs_leaks_or_takes_wrong_bytes() {
    on_each_transport(|scene| kill(scene, 1000));
}

#[test]
#[ignore = "slow; .ci/steps/25-network runs it"]
fn a_thousand_restarts_over_tcp_revive_no_key_or_handle() {
    on(TransportKind::Tcp, |scene| scene.alone(|scene| restart_a_peer(scene, 1000)));
}
