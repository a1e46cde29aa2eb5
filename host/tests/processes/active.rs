//! Active messages when nothing goes wrong.

use bellwire::{Cause, TransportKind, View};

use crate::common::{assert_pattern, cause, drive, on_each_transport, pattern};
use crate::tagged::lengths;

fn to_vec(view: View<'_>) -> Vec<u8> {
    let mut bytes = vec![0; view.len()];
    assert_eq!(view.copy_to(&mut bytes), view.len());
    bytes
}

#[test]
fn every_length_arrives_in_order_in_place_or_by_a_claim() {
    const HEADERS: [usize; 3] = [0, 9, 1024];
    on_each_transport(|scene| {
        let (mut worker, peer, child) = scene.pair(|scene, worker, parent| {
            for header_len in HEADERS {
                let header = pattern(1, header_len);
                let start =
                    |len| worker.start_send_active(parent, len as u16, &header, pattern(2, len));
                let sends: Vec<_> = lengths(scene).map(start).collect();
                sends.into_iter().for_each(|send| worker.wait(send).0.unwrap());
            }
        });
        let frame_bytes = match scene.transport {
            TransportKind::Tcp => 64 << 10,
            TransportKind::Verbs => 8240,
            _ => 8 << 10,
        };
        for header_len in HEADERS {
            for len in lengths(scene) {
                let message = worker.recv_active().unwrap();
                assert_eq!((message.id(), message.sender()), (len as u16, peer));
                assert_eq!(message.envelope().len, len);
                assert_pattern(1, header_len, &to_vec(message.header()));
                assert_eq!(message.payload().is_some(), header_len + len <= frame_bytes);
                message.payload().inspect(|&payload| assert_pattern(2, len, &to_vec(payload)));
                let (claimed, mut bytes) = (message.claim().unwrap(), vec![0u8; len]);
                assert_eq!(worker.recv_claimed(claimed, &mut bytes).unwrap().len, len);
                assert_pattern(2, len, &bytes);
            }
        }
        assert!(worker.try_recv_active().is_none());
        child.finish();
    });
}

#[test]
fn a_server_replies_to_clients_that_it_never_connected_to() {
    on_each_transport(|scene| {
        let mut server = scene.worker();
        let clients = [(); 3].map(|()| {
            let client = scene.spawn(|scene| {
                let mut worker = scene.worker();
                let server = worker.connect(&scene.parent().hear()).unwrap();
                for number in (0..100).map(|call| call + u64::from(std::process::id())) {
                    worker.send_active(server, 1, &[], &[number]).unwrap();
                    assert_eq!(worker.recv_active().unwrap().header().read(), Some(2 * number));
                }
            });
            client.tell(server.address());
            client
        });
        for _ in 0..300 {
            let call = server.recv_active().unwrap();
            let (client, number) = (call.sender(), call.payload().unwrap().read::<u64>().unwrap());
            drop(call);
            server.send_active::<u8>(client, 2, &(2 * number).to_ne_bytes(), &[]).unwrap();
        }
        clients.into_iter().for_each(|client| client.finish());
    });
}

#[test]
fn a_kept_message_outlives_later_ones_and_its_worker_on_another_thread() {
    on_each_transport(|scene| {
        let (mut worker, peer, child) = scene.pair(|scene, worker, parent| {
            for id in 0..scene.sized(2000, 300) {
                worker.send_active(parent, id, b"head", &pattern(id.into(), id.into())).unwrap();
            }
        });
        let mut kept: Vec<_> = (0..scene.sized(2000, 300))
            .map(|_| worker.recv_active().unwrap().keep().unwrap())
            .collect();
        child.finish();
        let check = move |kept: Vec<bellwire::Kept>| {
            for message in kept {
                assert_eq!((message.envelope().peer, message.header()), (peer, &b"head"[..]));
                assert_pattern(message.id().into(), message.id().into(), message.payload());
            }
        };
        let late = kept.split_off(kept.len() / 2);
        std::thread::spawn(move || check(kept)).join().unwrap();
        drop(worker);
        std::thread::spawn(move || check(late)).join().unwrap();
    });
}

#[test]
fn a_long_payload_cannot_be_kept_and_dropping_it_frees_its_sender() {
    on_each_transport(|scene| {
        let (mut worker, _, child) = scene.pair(|_, worker, parent| {
            assert_eq!(cause(worker.send_active(parent, 1, &[0; 1025], b"")), Cause::HeaderTooLong);
            worker.send_active(parent, 2, b"", &pattern(2, 1 << 20)).unwrap();
            worker.send_active(parent, 3, b"", &pattern(3, 1 << 20)).unwrap();
        });
        let mut message = worker.recv_active().unwrap();
        assert_eq!((message.id(), cause(message.keep())), (2, Cause::PayloadAtSender));
        drop(message);

        let mut claimed = None;
        drive(&mut worker, |worker| {
            claimed = worker.try_recv_active().map(|message| message.claim().unwrap());
            claimed.is_some()
        });
        let receive = worker.start_recv_claimed(claimed.unwrap(), vec![0u8; 1 << 20]);
        let (envelope, bytes) = worker.wait(receive);
        assert_eq!(envelope.unwrap().tag, 3);
        assert_pattern(3, 1 << 20, &bytes);
        child.finish();
    });
}
