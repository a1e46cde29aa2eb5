//! Workers and firmware on a ConnectX: the vendor's unmodified libraries make the queues on a mock
//! kernel, and the model NIC serves them. `.ci/steps/71-mlx5` runs these for each kind of port.

#[path = "../common/data.rs"]
mod data;
mod device;
mod firmware;
mod links;
mod traffic;

use std::thread;
use std::time::{Duration, Instant};

use bellwire::{Context, Endpoint, Settings, TransportKind, Worker};

use self::data::{assert_pattern, pattern};

/// Either side of each change of protocol: in the completion, in one block, inline, in one frame, in
/// frames, and read in place, by one request and by two.
const SIZES: [usize; 15] =
    [0, 8, 16, 17, 28, 29, 172, 173, 8240, 8241, 65_536, 65_537, 1 << 20, 8 << 20, (8 << 20) + 9];

/// Nothing but mlx5. A wait sleeps at once, and no probe covers for a wake-up that is lost.
fn settings() -> Settings {
    let settings = Settings::from_env().unwrap().mlx5(true).transports([TransportKind::Mlx5]);
    let hour = Duration::from_secs(3600);
    settings.spin(Duration::ZERO).peer_timeout(hour).connect_timeout(hour)
}

fn worker(settings: Settings) -> Worker {
    Context::with_settings(settings).unwrap().worker().unwrap()
}

/// Makes progress on all until `is_done`.
#[track_caller]
fn drive(workers: &mut [&mut Worker], mut is_done: impl FnMut(&mut [&mut Worker]) -> bool) {
    let start = Instant::now();
    while !is_done(workers) {
        assert!(start.elapsed() < Duration::from_secs(120), "waited in vain");
        if !workers.iter_mut().fold(false, |any, worker| worker.progress() | any) {
            thread::sleep(Duration::from_micros(50));
        }
    }
}

/// Sends `len` bytes, checks them, and returns the receiver's endpoint.
#[track_caller]
fn deliver(from: &mut Worker, peer: Endpoint, to: &mut Worker, len: usize) -> Endpoint {
    let sent = from.start_send(peer, 1, pattern(len as u64, len));
    let received = to.start_recv(1, vec![0u8; len]);
    drive(&mut [from, to], |both| both[0].test(&sent) && both[1].test(&received));
    from.wait(sent).0.unwrap();
    let (envelope, bytes) = to.wait(received);
    assert_pattern(len as u64, len, &bytes);
    envelope.unwrap().peer
}

/// Connects `a` to `b`, and returns each one's endpoint.
#[track_caller]
fn join(a: &mut Worker, b: &mut Worker) -> (Endpoint, Endpoint) {
    let to_b = a.connect(b.address()).unwrap();
    (to_b, deliver(a, to_b, b, 8))
}
