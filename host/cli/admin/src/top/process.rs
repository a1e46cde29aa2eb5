//! Finding a process's service, and asking it for counters. `docs/observing.md` has the exchange.

use std::fs::{self, File};
use std::io::{ErrorKind, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;
use std::{fmt, str};

use anyhow::{Context, Result, bail, ensure};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;
use serde_json::Value;

const WELCOME: &[u8] = b"BWO\x01";
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: u64 = 1 << 30;

pub(super) struct Process {
    pid: i32,
    /// What it calls itself, which differs in another PID namespace.
    own_pid: String,
    name: String,
}

pub(super) struct Answer {
    pub(super) json: String,
    pub(super) counters: Value,
    pub(super) prometheus: String,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} ({})", self.pid, self.name.escape_debug())
    }
}

/// One of a process's files, unless the process is gone.
fn read(pid: i32, name: &str) -> Result<Option<String>> {
    let path = format!("/proc/{pid}/{name}");
    match fs::read(&path) {
        Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).into())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) if Errno::from_io_error(&error) == Some(Errno::SRCH) => Ok(None),
        Err(error) => Err(error).context(format!("cannot read {path}")),
    }
}

fn field<'a>(status: &'a str, name: &str) -> &'a str {
    let mut lines = status.lines();
    lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or_default().trim()
}

impl Process {
    /// The process with this id, or with a thread that has it.
    pub(super) fn find(id: i32) -> Result<Self> {
        let status = read(id, "status")?.with_context(|| format!("there is no process {id}"))?;
        let pid = field(&status, "Tgid").parse().unwrap_or(id);
        let own_pid = field(&status, "NStgid").split_whitespace().last();
        let own_pid = own_pid.map_or_else(|| pid.to_string(), String::from);
        let process = Self { pid, own_pid, name: field(&status, "Name").into() };
        let (theirs, ours) = (field(&status, "Uid"), geteuid().as_raw().to_string());
        let theirs = theirs.split_whitespace().nth(1).unwrap_or_default();
        ensure!(
            theirs == ours,
            "{process} belongs to another user, {theirs}, and answers only that one. You are {ours}."
        );
        Ok(process)
    }

    pub(super) fn ask(&self) -> Result<Answer> {
        self.check_state()?;
        let file = self.receive(&self.call()?)?;
        let answer = parse(&file).with_context(|| format!("{self} has answered nonsense"))?;
        ensure!(
            answer.counters["workers"].as_array().is_some_and(|workers| !workers.is_empty()),
            "{self} has a Bellwire context, but no worker"
        );
        Ok(answer)
    }

    fn check_state(&self) -> Result<()> {
        let status = read(self.pid, "status")?.unwrap_or_default();
        match field(&status, "State").chars().next() {
            Some('T' | 't') => bail!("{self} is stopped, by a signal or a debugger"),
            // Its first thread may have ended alone.
            Some('Z') if field(&status, "Threads") != "1" => Ok(()),
            Some('Z' | 'X') | None => bail!("{self} has ended"),
            Some(_) => Ok(()),
        }
    }

    /// Anybody may listen on such a name, so only the kernel's word on who does counts.
    fn call(&self) -> Result<OwnedFd> {
        let sockets = read(self.pid, "net/unix")?.unwrap_or_default();
        let prefix = format!("bellwire-top-{}-", self.own_pid);
        let names = sockets.lines().filter_map(|line| Some(line.split_once(" @")?.1));
        let mut is_hidden = false;
        for name in names.filter(|name| name.starts_with(&prefix)) {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
            if net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?).is_err()
            {
                let namespace = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
                is_hidden = namespace(&self.pid.to_string()) != namespace("self");
            } else if sockopt::socket_peercred(&socket)
                .is_ok_and(|it| it.pid.as_raw_pid() == self.pid)
            {
                return Ok(socket);
            }
        }
        self.check_state()?;
        ensure!(
            !is_hidden,
            "{self} is in another network namespace. Run this there, as with `nsenter --net -t {}`.",
            self.pid
        );
        bail!(
            "{self} has no Bellwire worker, or its `top` setting is off. If it is a launcher or a \
             script, name one of the processes that it has started."
        )
    }

    fn receive(&self, socket: &OwnedFd) -> Result<File> {
        rustix::io::ioctl_fionbio(socket, false)?;
        sockopt::set_socket_timeout(socket, Timeout::Recv, Some(PATIENCE))?;
        let (mut bytes, mut space) =
            ([0; 512], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = retry_on_intr(|| {
            let buffers = &mut [IoSliceMut::new(&mut bytes)];
            net::recvmsg(socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)
        });
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        let said = received.map(|message| &bytes[..message.bytes]);
        if let (Ok(WELCOME), Some(file)) = (said, file) {
            return Ok(file.into());
        }
        self.check_state()?;
        match said {
            Err(Errno::AGAIN) => bail!(
                "{self} has not answered in {PATIENCE:?}. It may be frozen, or out of descriptors."
            ),
            Err(_) | Ok([]) => bail!("{self} has dropped its last worker"),
            Ok(WELCOME) => bail!("{self} has answered, but we are out of descriptors"),
            Ok([b'B', b'W', b'O', version, ..]) => {
                bail!("{self} answers in version {version}, which needs the command of its release")
            }
            Ok(why) => bail!("{self} refuses: {}", String::from_utf8_lossy(why).escape_debug()),
        }
    }
}

fn parse(file: &File) -> Result<Answer> {
    let len = file.metadata()?.len();
    ensure!(len <= MAX_ANSWER_BYTES, "it is {len} bytes long");
    let mut bytes = vec![0; len as usize];
    // Other callers may share the file's position.
    file.read_exact_at(&mut bytes, 0)?;
    let (json, prometheus) = str::from_utf8(&bytes)?.split_once('\n').context("it is one line")?;
    let counters: Value = serde_json::from_str(json)?;
    ensure!(counters["version"] == 1, "its counters are of version {}", counters["version"]);
    Ok(Answer { json: json.into(), counters, prometheus: prometheus.into() })
}
