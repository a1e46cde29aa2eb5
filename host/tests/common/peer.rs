//! Peer processes: starting, talking to, stopping and ending them.

use std::fmt::{Debug, Display};
use std::io::{Read, Write};
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Child, Command, ExitStatus};
use std::str::FromStr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, io, mem, panic, thread};

use bellwire::{Settings, Worker};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{
    PTracer, Pid, Signal, WaitId, WaitIdOptions, kill_process, set_ptracer, waitid,
};

use super::Scene;

const ROLE: &str = "BELLWIRE_TEST_ROLE";
const TRANSPORT: &str = "BELLWIRE_TEST_TRANSPORT";
const ROOT: &str = "BELLWIRE_TEST_ROOT";

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = play_role;

/// In a peer, plays its role and exits.
extern "C" fn play_role() {
    let Ok(offset) = env::var(ROLE) else { return };
    let result = panic::catch_unwind(|| {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        admit_family();
        // SAFETY: `Peer::start` gave the offset of such a function.
        let role: fn(&mut Scene) = unsafe { mem::transmute(locate(offset.parse().unwrap())) };
        role(&mut Scene {
            settings: Settings::from_env().unwrap(),
            transport: env::var(TRANSPORT).unwrap().parse().unwrap(),
            children: Children::default(),
            hosts: Vec::new(),
            parent: Some(Line(io::stdin().as_fd().try_clone_to_owned().unwrap().into())),
        });
    });
    process::exit(result.is_err().into());
}

/// Lets the test's processes copy this one's memory where Yama would allow only its ancestors to.
/// Returns the PID of the first of them.
fn admit_family() -> u32 {
    let root = env::var(ROOT).map_or(process::id(), |pid| pid.parse().unwrap());
    // It fails where there is no Yama, or the first is in another PID namespace.
    let _ = set_ptracer(PTracer::ProcessID(Pid::from_raw(root.cast_signed()).unwrap()));
    root
}

/// Where a function lies in the binary, which is the same in every process that runs it.
pub(super) fn offset_of(function: *const ()) -> usize {
    function.expose_provenance().wrapping_sub((&raw const BEFORE_MAIN).addr())
}

pub(super) fn locate(offset: usize) -> *const () {
    std::ptr::with_exposed_provenance((&raw const BEFORE_MAIN).addr().wrapping_add(offset))
}

/// Lines of text between a peer and its parent, apart from Bellwire.
pub(crate) struct Line(UnixStream);

impl Line {
    pub(crate) fn tell(&self, word: impl Display) {
        (&self.0).write_all(format!("{word}\n").as_bytes()).expect("the other side has ended");
    }

    /// Waits for the next line, without making progress.
    #[track_caller]
    pub(crate) fn hear<T: FromStr<Err: Debug>>(&self) -> T {
        let (mut line, mut byte) = (Vec::new(), [0]);
        while byte != *b"\n" {
            (&self.0).read_exact(&mut byte).expect("the other side has ended");
            line.extend(byte);
        }
        str::from_utf8(&line).unwrap().trim_end().parse().unwrap()
    }

    /// Waits for exactly this line, without making progress.
    #[track_caller]
    pub(crate) fn expect(&self, word: &str) {
        assert_eq!(self.hear::<String>(), word);
    }

    /// Makes progress until exactly this line comes.
    #[track_caller]
    pub(crate) fn serve_until(&self, worker: &mut Worker, word: &str) {
        super::drive(worker, |_| self.has_spoken());
        self.expect(word);
    }

    /// Whether `hear` would return at once.
    pub(crate) fn has_spoken(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }
}

/// A running role, and the line to it. Dropping it kills the process.
pub(crate) struct Peer {
    line: Line,
    process: Process,
}

impl Peer {
    pub(super) fn start(scene: &Scene, role: fn(&mut Scene)) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let child = Command::new("/proc/self/exe")
            .envs(scene.settings.list().map(|setting| (setting.variable, setting.value)))
            .env(ROLE, offset_of(role as *const ()).to_string())
            .env(ROOT, admit_family().to_string())
            .env(TRANSPORT, scene.transport.name())
            .stdin(OwnedFd::from(theirs))
            .spawn();
        let process = Process(Arc::new(Mutex::new(child.unwrap())));
        scene.children.0.lock().unwrap().push(process.clone());
        Self { line: Line(ours), process }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.process.0.lock().unwrap().id()
    }

    /// Returns when the process has stopped.
    pub(crate) fn stop(&self) {
        let pid = self.signal(Signal::STOP);
        let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        assert!(waitid(WaitId::Pid(pid), options).unwrap().unwrap().stopped());
    }

    pub(crate) fn resume(&self) {
        self.signal(Signal::CONT);
    }

    pub(crate) fn signal(&self, signal: Signal) -> Pid {
        let mut child = self.process.0.lock().unwrap();
        assert_eq!(child.try_wait().unwrap(), None, "the peer has ended");
        let pid = Pid::from_child(&child);
        kill_process(pid, signal).unwrap();
        pid
    }

    /// Returns when the process is dead.
    pub(crate) fn kill(self) {}

    /// Waits for the role to end, which it must do well.
    #[track_caller]
    pub(crate) fn finish(self) {
        while self.process.status().is_none() {
            thread::sleep(Duration::from_millis(1));
        }
        let status = self.process.status().unwrap();
        assert!(status.success(), "the peer ended with {status}");
    }
}

impl Deref for Peer {
    type Target = Line;

    fn deref(&self) -> &Line {
        &self.line
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.process.kill();
    }
}

/// Only the holder of the lock reaps it, so a signal never goes to a PID that has been reused.
#[derive(Clone)]
struct Process(Arc<Mutex<Child>>);

impl Process {
    fn status(&self) -> Option<ExitStatus> {
        self.0.lock().ok()?.try_wait().unwrap()
    }

    fn kill(&self) {
        if let Ok(mut child) = self.0.lock() {
            child.kill().and_then(|()| child.wait()).unwrap();
        }
    }
}

/// The processes that a scene has started.
#[derive(Clone, Default)]
pub(super) struct Children(Arc<Mutex<Vec<Process>>>);

impl Children {
    pub(super) fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    /// Describes one that has panicked or crashed.
    pub(super) fn failure(&self) -> Option<String> {
        let children = self.0.lock().unwrap();
        let mut ended = children.iter().filter_map(Process::status);
        let failed = ended.find(|end| !end.success() && end.signal() != Some(libc::SIGKILL));
        failed.map(|status| format!("a peer ended with {status}"))
    }

    pub(super) fn forget_ended(&self) {
        assert_eq!(self.failure(), None);
        self.0.lock().unwrap().retain(|process| process.status().is_none());
    }

    pub(super) fn kill(&self) {
        self.0.lock().unwrap().iter().for_each(Process::kill);
    }
}
