//! Messages over shared memory, through the safe API, between two workers in one thread.

use std::hint::black_box;
use std::time::Duration;

use bellwire::{Context, Endpoint, Settings, Worker};

use crate::meter::{Case, Meter};

pub(crate) const EMPTY_POLLS: [&str; 2] =
    ["shm: empty poll, 1 peer", "shm: empty poll, 256 peers gone idle"];

pub(crate) const CASES: &[Case] = &[
    Case { name: "shm: 8-byte tagged send", target: Some(100), run: send },
    Case { name: "shm: the same by try_send, in a window of 64", target: None, run: send_window },
    Case { name: "shm: its receive by recv, as the next frame", target: Some(200), run: recv },
    Case {
        name: "shm: its receive, posted in a window of 64",
        target: Some(200),
        run: recv_window,
    },
    Case { name: "shm: its receive, when it came first", target: None, run: recv_unexpected },
    Case { name: "shm: 8-byte active message, taken in place", target: None, run: recv_active },
    Case { name: EMPTY_POLLS[0], target: None, run: |meter| empty_poll(meter, 1) },
    Case { name: EMPTY_POLLS[1], target: None, run: |meter| empty_poll(meter, 256) },
];

const MESSAGES: u64 = 1 << 14;
const TAG: u64 = 7;
const WINDOW: u64 = 64;

fn context(idle_time: Duration) -> Context {
    Context::with_settings(Settings::default().net_devices(["lo"]).shm_idle_time(idle_time))
        .unwrap()
}

/// Sends to `receiver` until it has given the sender a lane, or has none left to give.
fn busy_sender(context: &Context, receiver: &mut Worker) -> (Worker, Endpoint) {
    let mut sender = context.worker().unwrap();
    let peer = sender.connect(receiver.address()).unwrap();
    for serial in 0..64u64 {
        sender.send(peer, TAG, &[serial]).unwrap();
        receiver.recv(TAG, &mut [0u64]).unwrap();
    }
    (sender, peer)
}

/// Runs `exchange` for each message, on a pair that has a lane.
fn each_message(mut exchange: impl FnMut(&mut Worker, Endpoint, &mut Worker, u64)) {
    let context = context(Duration::from_secs(3600));
    let mut receiver = context.worker().unwrap();
    let (mut sender, peer) = busy_sender(&context, &mut receiver);
    assert_eq!(receiver.stats().shm_lanes, 1);
    for serial in 0..MESSAGES {
        exchange(&mut sender, peer, &mut receiver, serial);
        sender.progress();
    }
}

fn send(meter: &mut Meter) {
    each_message(|sender, peer, receiver, serial| {
        let (message, mut buffer) = ([serial], [0u64]);
        let (tag, data) = black_box((TAG, &message[..]));
        assert!(meter.count(|| sender.send(peer, tag, data).is_ok()));
        receiver.recv(TAG, &mut buffer).unwrap();
        assert_eq!(buffer, message);
    });
}

fn counted_recv(meter: &mut Meter, is_unexpected: bool) {
    each_message(|sender, peer, receiver, serial| {
        sender.send(peer, TAG, &[serial]).unwrap();
        let mut buffer = [0u64];
        let (tag, room) = black_box((TAG, &mut buffer[..]));
        let len = meter.count(|| {
            if is_unexpected {
                receiver.progress();
            }
            receiver.recv(tag, room).map_or(0, |envelope| envelope.len)
        });
        assert_eq!((len, buffer), (8, [serial]));
    });
}

fn recv(meter: &mut Meter) {
    counted_recv(meter, false);
}

fn recv_unexpected(meter: &mut Meter) {
    counted_recv(meter, true);
}

fn send_window(meter: &mut Meter) {
    each_message(|sender, peer, receiver, last| {
        if last % WINDOW == WINDOW - 1 {
            let (tag, serials) = black_box((TAG, last + 1 - WINDOW..last + 1));
            let send = |serial| sender.try_send(peer, tag, &[serial]);
            assert!(meter.count_batch(WINDOW, || serials.clone().all(send)));
            for serial in serials {
                let mut buffer = [0u64];
                receiver.recv(TAG, &mut buffer).unwrap();
                assert_eq!(buffer, [serial]);
            }
        }
    });
}

fn recv_window(meter: &mut Meter) {
    let mut buffers = vec![vec![0u64]; WINDOW as usize];
    let mut requests = Vec::with_capacity(buffers.len());
    each_message(|sender, peer, receiver, serial| {
        sender.send(peer, TAG, &[serial]).unwrap();
        if serial % WINDOW == WINDOW - 1 {
            meter.count_batch(WINDOW, || {
                requests.extend(buffers.drain(..).map(|buffer| receiver.start_recv(TAG, buffer)));
                buffers.extend(requests.drain(..).map(|request| receiver.wait(request).1));
            });
            assert!(buffers.concat().into_iter().eq(serial + 1 - WINDOW..=serial));
        }
    });
}

fn recv_active(meter: &mut Meter) {
    each_message(|sender, peer, receiver, serial| {
        sender.send_active(peer, 1, &[], &[serial]).unwrap();
        assert_eq!(meter.count(|| receiver.recv_active().ok()?.payload()?.read()), Some(serial));
    });
}

fn empty_poll(meter: &mut Meter, peers: usize) {
    // Long enough that the count meets no sweep but by chance, which would add under 0.001.
    let idle_time = Duration::from_millis(200);
    let context = context(idle_time);
    let mut receiver = context.worker().unwrap();
    let senders: Vec<_> = (0..peers).map(|_| busy_sender(&context, &mut receiver)).collect();
    assert!(receiver.stats().shm_lanes > 0, "the peers were busy");
    while receiver.stats().shm_lanes > 0 {
        receiver.wait_for_event(Some(idle_time));
    }
    assert_eq!(receiver.stats().engine.endpoints, senders.len());
    for _ in 0..1 << 16 {
        assert!(!meter.count(|| receiver.progress()));
    }
}
