//! The thread that answers calls and watches peers, for all of a context's workers.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::Duration;

use bellwire_core::Refusal;

use super::handshake::{Heard, Message};
use super::heap::Heap;
use super::loans::Loans;
use super::station::Station;
use crate::address::Doorway;
use crate::lock::lock;
use crate::os::{self, Bell, Epoll, Listener, Socket, SocketName};
use crate::{Error, Result};

// A link's token is its worker's serial number, which is never zero, above the link's number.
const STOP: u64 = 0;
const LISTENER: u64 = 1;
const FIRST_CALLER: u32 = 2;

/// How many connections may be waiting to say hello, if that is no more than a quarter of the
/// process's descriptors. Past that the oldest is dropped.
const MAX_CALLERS: usize = 1024;
/// How long the listener is left alone when there is no descriptor for a connection.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(super) type Stations = HashMap<u32, Station>;

#[derive(Debug)]
pub(crate) struct Service {
    pub(super) context: u64,
    pub(crate) heap: Arc<Heap>,
    pub(super) loans: Arc<Loans>,
    stations: Arc<Mutex<Stations>>,
    pub(super) epoll: Arc<Epoll>,
    /// Absent on kernels before 5.3. Peers then learn of our death from the socket alone.
    pub(super) pidfd: Option<Arc<OwnedFd>>,
    pub(super) is_reached_by_barriers: Arc<AtomicBool>,
    directory: Option<PathBuf>,
    stop: Bell,
    thread: Option<JoinHandle<()>>,
}

fn socket_name(directory: Option<&PathBuf>, context: u64) -> SocketName {
    let name = format!("bellwire-{context:016x}");
    directory.map_or_else(
        || SocketName::Abstract(name.clone()),
        |directory| SocketName::Path(directory.join(&name)),
    )
}

impl Service {
    pub(crate) fn start(context: u64, directory: Option<PathBuf>) -> Result<Self> {
        let name = socket_name(directory.as_ref(), context);
        let listener =
            Listener::bind(name.clone()).map_err(Error::system(format!("listen on {name}")))?;
        let start = || {
            let (epoll, stop) = (Arc::new(Epoll::new()?), Bell::new()?);
            epoll.add(&stop.0, STOP)?;
            epoll.add(&listener.fd, LISTENER)?;
            let pidfd = os::open_pidfd().ok().map(Arc::new);
            let is_reached_by_barriers = os::register_for_barriers();
            let stations = Arc::<Mutex<Stations>>::default();
            let loans = Arc::<Loans>::default();
            let thread = Thread {
                loans: Arc::clone(&loans),
                stations: Arc::clone(&stations),
                epoll: Arc::clone(&epoll),
                listener,
                callers: BTreeMap::new(),
                calls: 0,
            };
            let thread = Some(os::spawn("bellwire", || thread.run())?);
            Ok(Self {
                context,
                heap: Arc::default(),
                loans,
                stations,
                epoll,
                pidfd,
                is_reached_by_barriers,
                directory,
                stop,
                thread,
            })
        };
        start().map_err(Error::system("start the service thread"))
    }

    pub(crate) fn doorway(&self) -> Doorway {
        if self.directory.is_some() { Doorway::Directory } else { Doorway::Abstract }
    }

    pub(super) fn stations(&self) -> MutexGuard<'_, Stations> {
        lock(&self.stations)
    }

    /// Connects to the service of another context.
    pub(super) fn call(&self, doorway: Doorway, context: u64) -> Result<Socket> {
        let unreachable = |why: &str| Error::Unreachable(why.into());
        let directory = match (doorway, &self.directory) {
            (Doorway::None, _) => {
                return Err(unreachable("its `transports` setting leaves out shm"));
            }
            (Doorway::Directory, None) => {
                return Err(unreachable("it has set `shm_dir`, and we have not"));
            }
            (Doorway::Directory, directory) => directory.as_ref(),
            (Doorway::Abstract, _) => None,
        };
        let name = socket_name(directory, context);
        let socket = Socket::connect(&name).map_err(|error| match error.raw_os_error() {
            Some(libc::ECONNREFUSED | libc::ENOENT) => Error::Unreachable(format!(
                "nothing listens on {name}: it has ended, or is on another machine, or is in another container and needs the same `shm_dir`"
            )),
            _ => Error::system(format!("connect to {name}"))(error),
        })?;
        // Anyone can take an abstract name that has fallen free, and would be sent our inbox.
        if directory.is_none() && !socket.peer().is_ok_and(|(_, is_our_user)| is_our_user) {
            return Err(unreachable(
                "it runs as another user, which needs a `shm_dir` that both can use",
            ));
        }
        Ok(socket)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.stop.ring();
        // If it panicked, the panic hook has said so.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Thread {
    loans: Arc<Loans>,
    stations: Arc<Mutex<Stations>>,
    epoll: Arc<Epoll>,
    listener: Listener,
    /// Connections that have not said hello, by their number among all calls.
    callers: BTreeMap<u64, Socket>,
    calls: u64,
}

impl Thread {
    fn run(mut self) {
        let mut is_paused = false;
        loop {
            let tokens = self.epoll.wait(is_paused.then_some(ACCEPT_PAUSE));
            if is_paused {
                is_paused = self.epoll.add(&self.listener.fd, LISTENER).is_err();
            }
            for token in tokens {
                match (token, (token >> 32) as u32) {
                    (STOP, _) => return,
                    (LISTENER, _) => is_paused = !self.accept(),
                    (_, 0) => self.hear_callers(token),
                    (_, serial) => lock(&self.stations)
                        .get_mut(&serial)
                        .into_iter()
                        .for_each(|station| station.listen(token as u32)),
                }
            }
        }
    }

    /// Returns `false`, having stopped listening, if the system has nothing to accept with.
    fn accept(&mut self) -> bool {
        match self.listener.accept() {
            Ok(None) => {}
            Ok(Some(socket)) => {
                self.calls += 1;
                self.hear(self.calls, socket);
            }
            Err(error) => {
                log!(Warn, "a peer waits to connect: {error}");
                self.epoll.remove(&self.listener.fd);
                return false;
            }
        }
        true
    }

    fn token(call: u64) -> u64 {
        call % u64::from(u32::MAX - FIRST_CALLER) + u64::from(FIRST_CALLER)
    }

    fn hear_callers(&mut self, token: u64) {
        let call = self.callers.keys().copied().find(|&call| Self::token(call) == token);
        if let Some((call, socket)) = call.and_then(|call| self.callers.remove_entry(&call)) {
            self.epoll.remove(&socket);
            self.hear(call, socket);
        }
    }

    fn hear(&mut self, call: u64, socket: Socket) {
        let heard = Message::receive(&socket);
        if let Heard::Nothing = heard {
            if self.epoll.add(&socket, Self::token(call)).is_ok() {
                self.callers.insert(call, socket);
            }
            if self.callers.len() > MAX_CALLERS.min(os::descriptor_limit() / 4) {
                self.callers.pop_first().inspect(|(_, oldest)| self.epoll.remove(oldest));
            }
            return;
        }
        let socket = Arc::new(socket);
        let result = match heard {
            Heard::Message(Message::Hello { identity, from, to, secret }, fds) => {
                let mut stations = lock(&self.stations);
                let station = stations
                    .get_mut(&to.serial.get())
                    .filter(|station| station.accepts(to, secret));
                station
                    .ok_or(Refusal::NoSuchWorker)
                    .and_then(|station| station.answer(&socket, from, identity, fds))
            }
            Heard::Message(Message::Borrow { secret }, _) => self.loans.answer(&socket, secret),
            Heard::Unusable(refusal) => Err(refusal),
            _ => Err(Refusal::BadHandshake),
        };
        if let Err(refusal) = result {
            log!(Debug, "refused a connection: {refusal}");
            // If it cannot be said, nobody is listening.
            let _ = Message::Refuse(refusal).send(&socket);
            socket.hang_up();
        }
    }
}
