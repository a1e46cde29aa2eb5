//! Connecting and closing.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use bellwire::{
    Address, AddressError, BulkPath, Cause, Context, Error, Filter, Refusal, TransportKind,
};

use crate::common::{assert_pattern, cause, drive, failure, linger, on_each_transport, pattern};
use crate::death::{assert_echoes, echo};
use crate::system;

#[test]
fn an_address_survives_bytes_and_text_and_keeps_its_secret_from_logs() {
    on_each_transport(|scene| {
        let address = scene.worker().address().clone();
        assert_eq!(Address::from_bytes(address.as_bytes()).unwrap(), address);
        let text = address.to_string();
        for typed in [format!(" {text}\r\n"), text.to_uppercase(), text.clone()] {
            assert_eq!(typed.parse::<Address>().unwrap(), address);
        }
        assert!(!format!("{address:?}").contains(&text[40..72]));
        assert_ne!(*scene.worker().address(), address);
    });
}

#[test]
fn an_address_of_another_version_or_length_is_refused_by_name() {
    on_each_transport(|scene| {
        let bytes = scene.worker().address().as_bytes().to_vec();
        let ours = bytes[3];
        for theirs in [ours - 1, ours + 1] {
            let other = [&bytes[..3], &[theirs], &bytes[4..], b"and more"].concat();
            let error = Address::from_bytes(&other).unwrap_err();
            assert_eq!(error, AddressError::Version { ours, theirs });
            let names = |version| error.to_string().contains(&format!("version {version}"));
            assert!(names(ours) && names(theirs), "{error}");
        }
        let longer = [&bytes[..], &[0]].concat();
        for len in (0..=longer.len()).filter(|&len| len != bytes.len()) {
            let error = Address::from_bytes(&longer[..len]).unwrap_err();
            assert!(matches!(error, AddressError::Length { found, .. } if found == len), "{error}");
        }
        assert_eq!(Address::from_bytes(b"GET / HTTP/1.1"), Err(AddressError::Foreign));
        assert_eq!("localhost:80".parse::<Address>(), Err(AddressError::Foreign));
    });
}

#[test]
fn an_address_that_leads_to_no_worker_is_refused() {
    on_each_transport(|scene| {
        let context = Context::with_settings(scene.settings.clone()).unwrap();
        let (mut worker, mut other) = (scene.worker(), context.worker().unwrap());
        let dropped = context.worker().unwrap().address().clone();
        let mut forged = other.address().as_bytes().to_vec();
        forged[20] ^= 1;
        for address in [dropped, Address::from_bytes(&forged).unwrap()] {
            let peer = worker.connect(&address).unwrap();
            let send = worker.start_send(peer, 1, vec![0u8]);
            drive(&mut other, |_| worker.test(&send));
            assert_eq!(cause(worker.wait(send).0), Cause::Refused(Refusal::NoSuchWorker));
            assert_eq!(failure(&mut worker), (peer, Cause::Refused(Refusal::NoSuchWorker)));
        }
        assert_eq!(other.stats().engine.endpoints, 0);

        let child = scene.spawn(|scene| scene.parent().tell(scene.worker().address()));
        let ended = child.hear();
        child.finish();
        let error = worker.connect(&ended).and_then(|peer| worker.send(peer, 1, b"x")).unwrap_err();
        assert!(
            matches!(error, Error::Unreachable(_) | Error::Failed(Cause::Refused(_))),
            "{error}"
        );
    });
}

#[test]
fn a_transport_that_is_left_out_is_named() {
    on_each_transport(|scene| {
        let mut full = scene.worker();
        scene.settings = scene.settings.clone().transports([TransportKind::Loopback]);
        let mut lonely = scene.worker();
        scene.settings = scene.settings.clone().transports([scene.transport]);
        let mut selfless = scene.worker();
        for result in [
            full.connect(lonely.address()),
            lonely.connect(full.address()),
            selfless.connect(&selfless.address().clone()),
        ] {
            let error = result.unwrap_err();
            assert!(matches!(&error, Error::Unreachable(why) if why.contains("`transports`")));
        }
    });
}

#[test]
fn two_workers_that_connect_at_once_share_one_connection() {
    on_each_transport(|scene| {
        let contexts = [(); 2].map(|()| Context::with_settings(scene.settings.clone()).unwrap());
        for round in 0..scene.sized(100, 6) {
            let workers = [0, round % 2].map(|context| contexts[context].worker().unwrap());
            let addresses = [1, 0].map(|other| workers[other].address().clone());
            let together = &Barrier::new(2);
            thread::scope(|scope| {
                for (mut worker, address) in workers.into_iter().zip(addresses) {
                    scope.spawn(move || {
                        together.wait();
                        let peer = worker.connect(&address).unwrap();
                        assert_eq!(worker.connect(&address).unwrap(), peer);
                        worker.send(peer, 1, b"hello").unwrap();
                        assert_eq!(worker.recv_vec(1).unwrap().0.peer, peer);
                        assert_eq!(worker.stats().engine.endpoints, 1);
                        assert_eq!(worker.next_failure(), None);
                        together.wait();
                    });
                }
            });
        }
    });
}

#[test]
fn a_live_peer_is_never_taken_for_dead_while_both_connect_and_abort() {
    on_each_transport(|scene| {
        // Without TCP, a send would wait for a peer that is at the barrier.
        if scene.transport == TransportKind::Verbs {
            scene.set("transports", "verbs,tcp");
        }
        let (workers, rounds) = ([scene.worker(), scene.worker()], scene.sized(1500, 60));
        let addresses = [1, 0].map(|other| workers[other].address().clone());
        let together = &Barrier::new(2);
        let churn = move |seed, mut worker: bellwire::Worker, address| {
            let (mut random, mut causes) = (fastrand::Rng::with_seed(seed), Vec::new());
            for round in 0..rounds {
                if round % 2 == 0 {
                    together.wait();
                }
                let peer = worker.connect(&address).unwrap();
                if random.bool() {
                    causes.extend(
                        worker.send(peer, 1, b"x").err().map(|error| cause::<()>(Err(error))),
                    );
                }
                worker.abort(peer);
                worker.progress();
                causes.extend(worker.next_failure().map(|(_, cause)| cause));
            }
            together.wait();
            drive(&mut worker, |worker| worker.stats().engine.endpoints == 0);
            causes.retain(|&cause| cause != Cause::PeerClosed);
            causes
        };
        thread::scope(|scope| {
            let sides = (0..).zip(workers).zip(addresses);
            let threads: Vec<_> = sides
                .map(|((seed, worker), address)| scope.spawn(move || churn(seed, worker, address)))
                .collect();
            threads.into_iter().for_each(|thread| assert_eq!(thread.join().unwrap(), []));
        });
    });
}

#[test]
fn a_close_waits_for_what_is_under_way() {
    on_each_transport(|scene| {
        let (mut worker, peer, child) = scene.pair(|_, worker, parent| {
            (0..20).for_each(|seed| drop(worker.start_send(parent, 1, pattern(seed, 100_000))));
            worker.close(parent);
            assert_eq!(cause(worker.send(parent, 1, b"late")), Cause::Closed);
            worker.close(parent);
            drive(worker, |worker| worker.stats().engine.endpoints == 0);
            assert_eq!(worker.next_failure(), None, "our own close is no failure");
        });
        (0..20).for_each(|seed| assert_pattern(seed, 100_000, &worker.recv_vec(1).unwrap().1));
        assert_eq!(cause(worker.recv_vec(Filter::ANY.sent_by(peer))), Cause::PeerClosed);
        assert_eq!(failure(&mut worker), (peer, Cause::PeerClosed));
        assert_eq!(cause(worker.explain(peer)), Cause::PeerClosed);
        child.finish();
    });
}

#[test]
fn aborting_ends_every_operation_with_a_stopped_peer_once() {
    on_each_transport(|scene| {
        for is_connected in [true, false] {
            let mut worker = scene.worker();
            let child = scene.spawn(|scene| {
                let mut worker = scene.worker();
                scene.parent().tell(worker.address());
                assert_eq!(failure(&mut worker).1, Cause::PeerClosed);
            });
            let address = child.hear();
            if is_connected {
                let peer = worker.connect(&address).unwrap();
                worker.send(peer, 1, b"hello").unwrap();
            }
            child.stop();
            let peer = worker.connect(&address).unwrap();
            let receives =
                [(); 25].map(|()| worker.start_recv(Filter::ANY.sent_by(peer), vec![0u8]));
            let start = |number| match number % 3 {
                0 => worker.start_send(peer, 1, vec![0u8; 100_000]),
                1 => worker.start_send_sync(peer, 1, vec![0]),
                _ => worker.start_send_active(peer, 1, b"head", vec![0; 100_000]),
            };
            let sends: Vec<_> = (0..75).map(start).collect();
            linger(&mut worker, Duration::from_millis(10));
            assert_eq!(worker.stats().engine.pending_requests, 100);

            worker.abort(peer);
            let mut causes: Vec<_> =
                sends.into_iter().map(|send| cause(worker.wait(send).0)).collect();
            causes.extend(receives.map(|receive| cause(worker.wait(receive).0)));
            assert_eq!(causes, [Cause::Closed; 100]);
            assert_eq!((worker.stats().engine.pending_requests, worker.next_failure()), (0, None));
            drop(worker);
            child.resume();
            if is_connected {
                child.finish();
            }
        }
    });
}

#[test]
fn reconnecting_a_thousand_times_loses_and_leaks_nothing() {
    on_each_transport(|scene| {
        scene.alone(|scene| {
            let (mut worker, first, child) = scene.pair(|scene, worker, mut parent| {
                let address = scene.parent().hear();
                for round in 0..scene.sized(1000u32, 20) {
                    worker.close(parent);
                    parent = worker.connect(&address).unwrap();
                    worker.send_sync(parent, 1, &[round]).unwrap();
                }
                scene.parent().serve_until(worker, "counted");
            });
            let before = system::descriptors_and_segments();
            child.tell(worker.address());
            let mut last = first;
            for round in 0..scene.sized(1000u32, 20) {
                let mut number = [0];
                let peer = worker.recv(1, &mut number).unwrap().peer;
                assert_eq!((number, failure(&mut worker).1), ([round], Cause::PeerClosed));
                assert_ne!(std::mem::replace(&mut last, peer), peer);
            }
            drive(&mut worker, |worker| worker.stats().engine.endpoints == 1);
            system::assert_no_more_than(before);
            child.tell("counted");
            child.finish();
        });
    });
}

#[test]
fn a_worker_can_close_and_reopen_its_own_endpoint() {
    on_each_transport(|scene| {
        let mut worker = scene.worker();
        let address = worker.address().clone();
        for round in 0..3u8 {
            let itself = worker.connect(&address).unwrap();
            assert_eq!(worker.explain(itself).unwrap().bulk_path, BulkPath::Loopback);
            worker.send(itself, 1, &[round]).unwrap();
            let send = worker.start_send_sync(itself, 2, vec![round]);
            worker.abort(itself);
            assert_eq!(worker.recv_vec(1).unwrap().1, [round]);
            assert_eq!(cause(worker.wait(send).0), Cause::Closed);
        }
    });
}

#[test]
fn a_peer_past_the_limit_is_refused_until_another_has_left() {
    on_each_transport(|scene| {
        scene.set("max_peers", "1");
        let (mut worker, peer, child) = scene.pair(echo);
        let mut late = scene.worker();
        let refused = late.connect(worker.address()).unwrap();
        drive(&mut worker, |_| late.progress() && late.explain(refused).is_err());
        assert_eq!(cause(late.send(refused, 1, b"x")), Cause::Refused(Refusal::TooManyPeers));
        assert_eq!(cause(worker.connect(late.address())), Cause::Refused(Refusal::TooManyPeers));
        assert_echoes(&mut worker, peer);

        worker.close(peer);
        child.finish();
        drive(&mut worker, |worker| worker.stats().engine.endpoints == 0);
        drive(&mut late, |late| late.stats().engine.endpoints == 0);
        let accepted = late.connect(worker.address()).unwrap();
        let _send = late.start_send(accepted, 1, &b"at last"[..]);
        drive(&mut late, |_| worker.try_probe(1).unwrap().is_some());
    });
}
