//! The polls that hand over watched receives as they succeed, which only a lane makes use of.

use bellwire_core::Error;
use bellwire_core::proto::{Config, Envelope, RequestId};

use crate::suite::rig::{Rig, payload};
use crate::system::Machine;

const BURST: u64 = 90;

fn len_of(tag: u64) -> usize {
    tag as usize * 7 % 100
}

/// One receive in 13 is not watched. Returns how many came from `poll_for_success`, and the most that
/// one `poll_taking` gave.
fn take_bursts(most: u32) -> (usize, usize) {
    let (mut rig, a, b) = Rig::<Machine<false>>::pair(Config::default());
    let (mut singles, mut longest, mut heap_calls) = (0, 0, Vec::new());
    for _ in 0..20 {
        let recvs = (0..BURST).map(|tag| (tag, rig.recv(b, tag, len_of(tag))));
        let (plain, watched): (Vec<_>, Vec<_>) = recvs.partition(|(tag, _)| tag % 13 == 12);
        watched.iter().for_each(|(_, recv)| rig.worker(b.node).watch(recv.id.unwrap()).unwrap());
        let sends: Vec<_> = (0..BURST).map(|tag| rig.send(a, tag, len_of(tag))).collect();

        let mut ended: Vec<(RequestId, Envelope)> = Vec::new();
        for _ in 0..10 * BURST {
            rig.worker(a.node).poll();
            let worker = rig.worker(b.node);
            ended.extend(worker.poll_for_success().inspect(|_| singles += 1));
            let before = ended.len();
            worker.poll_taking(most, |id, envelope| ended.push((id, envelope)));
            longest = longest.max(ended.len() - before);
            ended.extend(std::iter::from_fn(|| worker.next_success()));
        }

        assert_eq!(ended.len(), watched.len());
        for ((id, envelope), (tag, recv)) in ended.into_iter().zip(watched) {
            assert_eq!((Some(id), envelope.peer), (recv.id, b.peer));
            assert_eq!((envelope.tag, envelope.len), (tag, len_of(tag)));
            assert!(recv.buffer.holds(payload(tag, envelope.len)));
            assert_eq!(rig.worker(b.node).watch(id), Err(Error::StaleHandle));
        }
        plain.into_iter().for_each(|(tag, recv)| _ = rig.expect(recv, tag, len_of(tag)));
        sends.into_iter().for_each(|send| rig.sent(send));
        heap_calls.push(rig.nodes[b.node].heap.calls());
    }
    assert_eq!(heap_calls[1], heap_calls[19], "entries were not used again");
    (singles, longest)
}

#[test]
fn each_receive_ends_once_and_in_order_and_no_poll_gives_more_than_it_may() {
    // Twelve in a row are watched, and `poll_for_success` takes the first.
    for (most, longest) in [(0, 0), (1, 1), (2, 2), (5, 5), (u32::MAX, 11)] {
        let (singles, seen) = take_bursts(most);
        assert!(singles > 0);
        assert_eq!(seen, longest);
    }
}
