//! The thread that makes and answers calls, for all of a context's workers.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::Duration;

use bellwire_hal::Clock;

use super::exchange::{BELL, Exchange, after};
use super::linger::Lingerer;
use super::network::Network;
use crate::lock::lock;
use crate::os::{self, Monotonic};
use crate::{Error, Result, Settings};

/// How long a dropped context waits for its closed connections to say their last words.
const STOP_PATIENCE: Duration = Duration::from_millis(250);
const STOP_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(crate) struct Service {
    exchange: Arc<Mutex<Exchange>>,
    pub(super) network: Network,
    advertised: Vec<SocketAddr>,
    thread: Option<JoinHandle<()>>,
}

impl Service {
    pub(crate) fn start(context: u64, settings: &Settings, has_rdma: bool) -> Result<Self> {
        let network = Network::survey(settings)?;
        let (acceptors, advertised) = network.listen(settings)?;
        let start = || {
            let mut exchange = Exchange::new(context, settings, has_rdma)?;
            for acceptor in acceptors {
                exchange.add_door(acceptor, None)?;
            }
            let exchange = Arc::new(Mutex::new(exchange));
            let shared = Arc::clone(&exchange);
            let thread = Some(os::spawn("bellwire-tcp", move || run(&shared))?);
            Ok(Self { exchange, network, advertised, thread })
        };
        start().map_err(Error::system("start the TCP service thread"))
    }

    /// Where peers are told to call.
    pub(crate) fn advertised(&self) -> &[SocketAddr] {
        &self.advertised
    }

    pub(super) fn exchange(&self) -> MutexGuard<'_, Exchange> {
        lock(&self.exchange)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let mut exchange = self.exchange();
        exchange.is_stopping = true;
        exchange.doors.clear();
        exchange.bell.ring();
        drop(exchange);
        // If it panicked, the panic hook has said so.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn run(shared: &Mutex<Exchange>) {
    let epoll = Arc::clone(&lock(shared).epoll);
    let (mut timeout, mut stop_ns) = (None, None);
    loop {
        let tokens = epoll.wait(timeout);
        let mut exchange = lock(shared);
        if tokens.contains(&BELL) {
            exchange.bell.clear();
        }
        tokens.into_iter().for_each(|token| exchange.attend(token));
        exchange.run_timers();
        let now_ns = Monotonic.now_ns();
        timeout = exchange.round_ns.map(|ns| Duration::from_nanos(ns.saturating_sub(now_ns)));
        if exchange.is_stopping {
            let is_late = now_ns >= *stop_ns.get_or_insert_with(|| after(STOP_PATIENCE));
            if is_late || exchange.lingerers.values().all(Lingerer::has_spoken) {
                return;
            }
            timeout = Some(STOP_INTERVAL);
        }
    }
}
