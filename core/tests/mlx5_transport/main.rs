//! The suites over the mlx5 transport on the model NIC, and what only a NIC can do to a link.

mod access;
mod chaos;
#[path = "../common/collectives.rs"]
mod collectives;
mod hosted;
mod network;
mod recovery;
mod registration;
mod scale;
mod setup;
#[path = "../suite/mod.rs"]
mod suite;

/// Makes tests for RC and for DC of functions that take `<const IS_DC: bool>`.
macro_rules! for_both {
    ($($test:ident,)+) => {
        mod rc {
            $(#[test]
            fn $test() {
                super::$test::<false>();
            })+
        }
        mod dc {
            $(#[test]
            fn $test() {
                super::$test::<true>();
            })+
        }
    };
}

use for_both;

#[test]
fn every_collective_matches_its_definition() {
    collectives::run_every_case::<network::Dc>();
}

macro_rules! suites {
    ($($module:ident: $fixture:ident: $($group:ident),+;)+) => {$(
        mod $module {
            use crate::network::$fixture;

            crate::suite::tests!($fixture: $($group),+);
        }
    )+};
}

suites! {
    rc: Rc: frames, fetches, messages, peers;
    dc: Dc: frames, fetches, messages, peers;
    harsh_rc: HarshRc: frames, fetches, messages, data, memory, peers;
    harsh_dc: HarshDc: frames, fetches, messages, data, memory, peers;
    atomic_rc: AtomicRc: memory;
    atomic_dc: AtomicDc: memory;
}
