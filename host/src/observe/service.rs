//! The thread that answers `bellwire top`, for all the workers of a process.
//!
//! It reads nothing from a caller and never waits for one. A caller of our own user is sent one
//! message, [`WELCOME`], with a memfd that holds a line of JSON and then the Prometheus page. Any
//! other message is the reason why not.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread::JoinHandle;

use super::Counters;
use super::window::Sill;
use crate::lock::lock;
use crate::os::fork::PerProcess;
use crate::os::{self, Bell, Listener, Socket, SocketName};

/// Its last byte is the version.
const WELCOME: &[u8] = b"BWO\x01";
/// How many callers share one question to the workers.
const MAX_CALLERS: usize = 16;
/// How long the listener is left alone when there is no descriptor for a connection.
const ACCEPT_PAUSE_NS: u64 = 100_000_000;

#[derive(Debug)]
struct Desk {
    sills: Mutex<Vec<Arc<Sill>>>,
    listener: Listener,
    stop: Bell,
}

/// Contexts and workers keep it alive.
#[derive(Debug)]
pub(crate) struct Service {
    desk: Arc<Desk>,
    thread: Option<JoinHandle<()>>,
}

impl Service {
    /// The one that the process has, or a new one. Messages can move without it.
    pub(crate) fn join() -> Option<Arc<Self>> {
        static RUNNING: PerProcess<Mutex<Weak<Service>>> = PerProcess::new();
        let mut running = lock(RUNNING.get());
        let service = running.upgrade().map_or_else(Self::start, Ok);
        *running = service.as_ref().map_or_else(|_| Weak::new(), Arc::downgrade);
        drop(running);
        service
            .inspect_err(|error| log!(Info, "`bellwire top` cannot see this process: {error}"))
            .ok()
    }

    fn start() -> io::Result<Arc<Self>> {
        // The random part keeps anybody from taking the name first, and tells PID namespaces apart.
        let (pid, random) = (std::process::id(), u64::from_ne_bytes(os::random()?));
        let name = SocketName::Abstract(format!("bellwire-top-{pid}-{random:016x}"));
        let (listener, stop) = (Listener::bind(name)?, Bell::new()?);
        let desk = Arc::new(Desk { sills: Mutex::default(), listener, stop });
        let theirs = Arc::clone(&desk);
        let thread = Some(os::spawn("bellwire-top", move || theirs.serve())?);
        Ok(Arc::new(Self { desk, thread }))
    }

    pub(super) fn sills(&self) -> MutexGuard<'_, Vec<Arc<Sill>>> {
        lock(&self.desk.sills)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.desk.stop.ring();
        // If it panicked, the panic hook has said so.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Desk {
    #[cold]
    fn serve(&self) {
        while !os::wait_unless_rung(&self.listener.fd, &self.stop, None) {
            let mut callers = Vec::new();
            for _ in 0..MAX_CALLERS {
                match self.listener.accept() {
                    Ok(Some(caller)) if matches!(caller.peer(), Ok((_, true))) => {
                        callers.push(caller)
                    }
                    Ok(Some(stranger)) => refuse(&stranger, "it answers only its own user"),
                    Ok(None) => break,
                    Err(_) => {
                        os::wait_readable(&self.stop.0, Some(ACCEPT_PAUSE_NS));
                        break;
                    }
                }
            }
            if !callers.is_empty() {
                self.answer(&callers);
            }
        }
    }

    fn answer(&self, callers: &[Socket]) {
        let (sills, mut counters) = (lock(&self.sills).clone(), Counters::default());
        sills.iter().for_each(|sill| sill.ask());
        sills.iter().for_each(|sill| counters.merge(sill.hear()));
        let text = format!("{}\n{}", counters.to_json(), counters.to_prometheus());
        let file = os::create_segment(text.len()).map(File::from);
        let file = file.and_then(|mut file| file.write_all(text.as_bytes()).map(|()| file));
        for caller in callers {
            match &file {
                // If it cannot be said, nobody is listening.
                Ok(file) => _ = caller.send(WELCOME, &[file.as_fd()]),
                Err(error) => refuse(caller, &format!("it cannot write its counters: {error}")),
            }
        }
    }
}

fn refuse(caller: &Socket, why: &str) {
    // If it cannot be said, nobody is listening.
    let _ = caller.send(why.as_bytes(), &[]);
}
