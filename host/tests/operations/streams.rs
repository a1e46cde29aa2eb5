//! Streams: every byte arrives once and in order, however the operations end.

use std::collections::HashMap;

use bellwire::{Cause, Error, Fill};

use crate::common::{assert_pattern, cause, drive, failure, on_each_transport, pattern};
use crate::{LONG, after_ms, assert_nothing_is_held, on_itself};

#[test]
fn bytes_arrive_in_order_however_they_are_cut() {
    const LEN: usize = 6 << 20;
    on_each_transport(|scene| {
        let (mut worker, peer, child) = scene.pair(|_, worker, parent| {
            let (bytes, mut random) = (pattern(1, LEN), fastrand::Rng::with_seed(1));
            let (mut rest, mut sends) = (&bytes[..], Vec::new());
            while !rest.is_empty() {
                let most = 1 << random.u32(..19);
                let piece = rest.split_off(..random.usize(..=most).min(rest.len())).unwrap();
                match random.bool() {
                    true => worker.send_stream(parent, piece).unwrap(),
                    false => sends.push(worker.start_send_stream(parent, piece.to_vec())),
                }
            }
            sends.into_iter().for_each(|send| worker.wait(send).0.unwrap());
            worker.close(parent);
        });
        let (mut bytes, mut random) = (Vec::new(), fastrand::Rng::with_seed(2));
        let end = loop {
            let most = 1 << random.u32(..19);
            let mut buffer = vec![0u8; random.usize(1..=most)];
            let fill = if random.bool() { Fill::All } else { Fill::Some };
            match worker.recv_stream(peer, &mut buffer, fill) {
                Ok(len) => {
                    assert!(len == buffer.len() || (fill == Fill::Some && len != 0));
                    bytes.extend(&buffer[..len]);
                }
                Err(error) => {
                    bytes.extend(&buffer[..error.moved()]);
                    break error.cause();
                }
            }
        };
        assert_eq!(end, Some(Cause::PeerClosed));
        assert_pattern(1, LEN, &bytes);
        assert_nothing_is_held(&mut worker);
        child.finish();
    });
}

#[test]
fn receives_are_filled_in_turn_and_apart_from_tags() {
    on_itself(|mut worker, peer| {
        let tagged = worker.start_recv(bellwire::Filter::ANY, vec![0u8; 8]);
        let fills = [Fill::All, Fill::Some, Fill::All];
        let [first, second, third] =
            fills.map(|it| worker.start_recv_stream(peer, vec![0u8; 4], it));
        worker.send_stream::<u8>(peer, &[]).unwrap();
        assert_eq!(worker.recv_stream::<u8>(peer, &mut [], Fill::Some).unwrap(), 0);
        for piece in [&b"abc"[..], b"def", b"gh"] {
            worker.send_stream(peer, piece).unwrap();
        }
        assert!(matches!(worker.wait(first), (Ok(4), bytes) if bytes == b"abcd"));
        assert!(matches!(worker.wait(second), (Ok(2), bytes) if bytes == b"ef\0\0"));
        while worker.progress() {}
        assert!(worker.cancel(&third) && worker.cancel(&tagged));
        let (result, bytes) = worker.wait(third);
        assert!(matches!(result, Err(Error::Partial { moved: 2, cause: Cause::Cancelled, .. })));
        assert_eq!(bytes, b"gh\0\0");
        assert_eq!(worker.try_recv_stream(peer, &mut [0; 4]).unwrap(), 0);
    });
}

#[test]
fn a_send_that_is_cut_short_can_be_taken_up_where_it_stopped() {
    on_each_transport(|scene| {
        let (mut worker, peer, child) = scene.pair(|scene, worker, parent| {
            scene.parent().expect("receive");
            let (mut bytes, mut filled) = (vec![0u8; LONG], 0);
            while let Err(error) = worker.with_deadline(after_ms(1), |it| {
                it.recv_stream(parent, &mut bytes[filled..], Fill::All)
            }) {
                assert_eq!(error.cause(), Some(Cause::TimedOut));
                filled += error.moved();
            }
            assert_pattern(1, LONG, &bytes);
        });
        let bytes = pattern(1, LONG);
        let error =
            worker.with_deadline(after_ms(20), |it| it.send_stream(peer, &bytes)).unwrap_err();
        assert_eq!(error.cause(), Some(Cause::TimedOutMidway));
        let mut sent = error.moved();
        assert!(0 < sent && sent < LONG);

        let send = worker.start_send_stream(peer, bytes[sent..].to_vec());
        assert!(worker.interrupt(&send));
        sent += worker.wait(send).0.unwrap_err().moved();
        child.tell("receive");
        worker.send_stream(peer, &bytes[sent..]).unwrap();
        drive(&mut worker, |worker| worker.next_failure().is_some());
        child.finish();
    });
}

#[test]
fn bytes_outlive_their_sender() {
    on_each_transport(|scene| {
        let (mut worker, peer, child) = scene.pair(|scene, worker, parent| {
            worker.send_stream(parent, b"last words").unwrap();
            scene.parent().serve_until(worker, "never");
        });
        assert_eq!(worker.next_readable().unwrap(), peer);
        child.kill();
        assert_eq!(failure(&mut worker), (peer, Cause::PeerDied));
        let mut bytes = [0u8; 16];
        assert_eq!(worker.try_recv_stream(peer, &mut bytes[..4]).unwrap(), 4);
        let error = worker.recv_stream(peer, &mut bytes[4..], Fill::All).unwrap_err();
        assert_eq!(error.to_string(), "the peer died, after 6 bytes of the stream");
        assert_eq!(&bytes[..10], b"last words");
        assert_eq!(cause(worker.try_recv_stream(peer, &mut bytes)), Cause::PeerDied);
        assert_eq!(cause(worker.send_stream(peer, b"hello?")), Cause::PeerDied);
    });
}

#[test]
fn a_server_is_told_which_streams_to_read() {
    const LEN: usize = 300_000;
    on_each_transport(|scene| {
        let mut worker = scene.worker();
        let client = |_| {
            scene.join(&mut worker, |scene, worker, parent| {
                let bytes = pattern(scene.parent().hear(), LEN);
                bytes.chunks(7001).for_each(|piece| worker.send_stream(parent, piece).unwrap());
                scene.parent().serve_until(worker, "end");
            })
        };
        let clients: Vec<_> = (0..3).map(client).collect();
        assert_eq!(worker.try_next_readable(), None);
        clients.iter().enumerate().for_each(|(seed, (_, child))| child.tell(seed));
        let (mut streams, mut buffer) = (HashMap::<_, Vec<u8>>::new(), [0; 5000]);
        while streams.values().map(Vec::len).sum::<usize>() < clients.len() * LEN {
            let peer = worker.next_readable().unwrap();
            let before = streams.entry(peer).or_default().len();
            while let len @ 1.. = worker.try_recv_stream(peer, &mut buffer).unwrap() {
                streams.get_mut(&peer).unwrap().extend(&buffer[..len]);
            }
            assert!(streams[&peer].len() > before, "a stream with no bytes was reported");
        }
        for (seed, (peer, child)) in (0..).zip(clients) {
            assert_pattern(seed, LEN, &streams[&peer]);
            child.tell("end");
            child.finish();
        }
    });
}
