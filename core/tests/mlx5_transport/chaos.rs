//! The suite's random traffic, and proof that the harsh networks were harsh to it.

use bellwire_nic_model::Faults;

use crate::network::Network;
use crate::suite::chaos;

fn on_a_kind_network<const IS_DC: bool>() {
    chaos::what_is_sent_arrives_in_order::<Network<IS_DC, false>>();
}

fn with_faults_and_across_every_wrap<const IS_DC: bool>() {
    chaos::run::<Network<IS_DC, true>>(
        |network, seed| {
            network.fabric.set_faults(Faults::lossless(seed));
            // A worker that is dropped loses the frames for which a stopped peer has no receive.
            network.plan.setup.receives = 64;
        },
        |network| {
            let met = network.fabric.counters();
            let wraps = [met.send_wraps, met.receive_wraps, met.completion_wraps];
            assert!(wraps.iter().all(|&times| times >= 4), "fewer wraps than workers: {met:?}");
            let faults = [met.delays, met.not_ready, met.compressed, met.scattered];
            assert!(!faults.contains(&0), "{met:?}");
        },
    );
}

crate::for_both! {
    on_a_kind_network,
    with_faults_and_across_every_wrap,
}
