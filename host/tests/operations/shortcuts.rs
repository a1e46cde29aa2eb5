//! The shortcuts of a receive keep MPI's order, whatever frame they meet. Only a lane offers them, so
//! both workers are in one thread, and every frame is there before its receiver looks.

use bellwire::{Endpoint, Error, Filter, TransportKind, Worker};

use crate::assert_nothing_is_held;
use crate::common::on;

/// A sender with a lane, and plenty of credit.
struct Sender(Worker, Endpoint);

impl Sender {
    fn to(receiver: &mut Worker, mut worker: Worker) -> (Self, Endpoint) {
        let peer = worker.connect(receiver.address()).unwrap();
        let (lanes, mut sender) = (receiver.stats().shm_lanes, Self(worker, peer));
        let mut exchange = |receiver: &mut Worker| {
            let (send, receive) =
                (sender.0.start_send(peer, 0, vec![0u8]), receiver.start_recv(0, vec![0u8]));
            while !(sender.0.test(&send) & receiver.test(&receive)) {}
            sender.0.wait(send).0.unwrap();
            receiver.wait(receive).0.unwrap().peer
        };
        while receiver.stats().shm_lanes == lanes {
            exchange(receiver);
        }
        let known_as = [(); 4].map(|()| exchange(receiver))[0];
        (sender, known_as)
    }

    fn send(&mut self, tag: u64, len: usize, value: u8) {
        self.0.send(self.1, tag, &vec![value; len]).unwrap();
    }
}

fn with_lane(test: fn(&mut Sender, &mut Worker, &dyn Fn() -> Worker)) {
    on(TransportKind::Shm, move |scene| {
        let mut receiver = scene.worker();
        let (mut sender, _) = Sender::to(&mut receiver, scene.worker());
        test(&mut sender, &mut receiver, &|| scene.worker());
        assert_nothing_is_held(&mut receiver);
    });
}

#[track_caller]
fn expect(receiver: &mut Worker, filter: impl Into<Filter>, len: usize, value: u8) {
    let mut buffer = vec![!value; len + 1];
    assert_eq!(receiver.recv(filter, &mut buffer).unwrap().len, len);
    assert_eq!(buffer.pop(), Some(!value));
    assert_eq!(buffer, vec![value; len]);
}

#[test]
fn a_blocking_receive_takes_the_next_frame_only_if_it_is_its_own() {
    with_lane(|sender, receiver, new_worker| {
        for len in [0, 8, 32, 33, 300, 8192, 8193] {
            // Another tag, and then an active message.
            sender.send(1, len, 1);
            sender.0.send_active(sender.1, 5, &[], &[2u8]).unwrap();
            sender.send(2, len, 3);
            expect(receiver, 2, len, 3);
            expect(receiver, 1, len, 1);
            assert_eq!(receiver.recv_active().unwrap().payload().unwrap().read(), Some(2u8));

            // An earlier receive.
            let earlier = receiver.start_recv(Filter::ANY, vec![0u8; len]);
            (4..=5).for_each(|value| sender.send(1, len, value));
            expect(receiver, 1, len, 5);
            assert_eq!(receiver.wait(earlier).1, vec![4; len]);

            // Too little room, for a frame and for a stored message.
            for is_stored in [false, true] {
                sender.send(1, len + 1, 6);
                while is_stored && receiver.try_probe(1).unwrap().is_none() {}
                let mut buffer = vec![0u8; len];
                let result = receiver.recv(1, &mut buffer);
                assert!(matches!(result, Err(Error::Truncated(it)) if it.len == len + 1));
                assert_eq!(buffer, vec![6; len]);
            }
        }

        let (mut other, known_as) = Sender::to(receiver, new_worker());
        sender.send(1, 8, 7);
        expect(receiver, 1, 8, 7);
        sender.send(1, 8, 8);
        other.send(1, 8, 9);
        expect(receiver, Filter::tag(1).sent_by(known_as), 8, 9);
        expect(receiver, 1, 8, 8);
    });
}

#[test]
fn a_wait_for_an_active_message_gives_other_frames_to_their_receives() {
    with_lane(|sender, receiver, _| {
        let (done, results) = std::sync::mpsc::channel();
        let watched = receiver.start_recv(1, vec![0u8]);
        receiver.then(watched, move |_, (_, buffer)| done.send(buffer).unwrap());
        sender.send(1, 1, 1);
        sender.send(2, 1, 2);
        sender.0.send_active(sender.1, 5, b"header", &[3u8]).unwrap();
        sender.0.send_active(sender.1, 6, &[], &[4u8]).unwrap();
        assert_eq!([(); 2].map(|()| receiver.recv_active().unwrap().id()), [5, 6]);
        expect(receiver, 2, 1, 2);
        while receiver.progress() {}
        assert_eq!(results.try_recv().unwrap(), [1]);
    });
}

#[test]
fn runs_of_messages_keep_their_order_whether_they_are_expected_or_not() {
    with_lane(|sender, receiver, _| {
        let (tag, len) =
            (|value: u8| u64::from(value % 50 == 49), |value: u8| usize::from(value % 40));
        for _ in 0..3 {
            let (done, results) = std::sync::mpsc::channel();
            for _ in 0..100 {
                let (watched, done) = (receiver.start_recv(0, vec![0u8; 40]), done.clone());
                receiver.then(watched, move |_, (envelope, mut buffer)| {
                    buffer.truncate(envelope.unwrap().len);
                    done.send(buffer).unwrap();
                });
            }
            (0..200).for_each(|value| sender.send(tag(value), len(value), value));
            while receiver.progress() | sender.0.progress() {}

            let mut values = (0..200).filter(|&value| tag(value) == 0);
            let expected = values.by_ref().take(100).map(|value| vec![value; len(value)]);
            assert_eq!(results.try_iter().collect::<Vec<_>>(), expected.collect::<Vec<_>>());
            values.for_each(|value| expect(receiver, 0, len(value), value));
            [49, 99, 149, 199].into_iter().for_each(|value| expect(receiver, 1, len(value), value));
        }
    });
}
