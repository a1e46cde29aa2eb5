//! A peer that sends back what it gets.

use bellwire::{Endpoint, Filter, Worker};

use super::{Scene, assert_pattern, pattern};

const ECHO: u64 = 100;

/// Answers until its parent closes.
pub(crate) fn echo(_: &mut Scene, worker: &mut Worker, parent: Endpoint) {
    while let Ok((_, bytes)) = worker.recv_vec(Filter::tag(ECHO).sent_by(parent)) {
        worker.send(parent, ECHO, &bytes).unwrap();
    }
}

#[track_caller]
pub(crate) fn assert_echoes(worker: &mut Worker, peer: Endpoint) {
    for len in [8; 20].into_iter().chain([12_000, 1 << 20]) {
        worker.send(peer, ECHO, &pattern(7, len)).unwrap();
        assert_pattern(7, len, &worker.recv_vec(Filter::tag(ECHO).sent_by(peer)).unwrap().1);
    }
}
