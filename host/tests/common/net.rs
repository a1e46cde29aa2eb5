//! Private networks: namespaces that a test makes, joined by veth pairs and a bridge, and to nothing
//! else. They need root and `ip`, and vanish with their last thread and socket.

#![allow(dead_code, reason = "each test binary uses a part")]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::process::{self, Command};
use std::time::{Duration, Instant};

/// The device that joins a host to its switch.
pub(crate) const DEVICE: &str = "wire0";

/// Whether the tests that can run anywhere have been asked to put each process on a host of its own.
pub(crate) fn is_wanted() -> bool {
    std::env::var_os("BELLWIRE_TEST_NAMESPACES").is_some()
}

/// Runs `ip` in this thread's namespace, once for each line.
#[track_caller]
pub(crate) fn ip(commands: &str) {
    for command in commands.lines() {
        let status = Command::new("ip").args(command.split_whitespace()).status();
        assert!(status.expect("cannot run `ip`").success(), "`ip {command}` failed");
    }
}

/// Moves this thread, and what it starts from now on, to a namespace that has only a loopback device.
pub(crate) fn isolate() {
    // SAFETY: the call takes no pointer.
    let status = unsafe { libc::unshare(libc::CLONE_NEWNET) };
    assert_eq!(status, 0, "cannot make a network namespace: {}", io::Error::last_os_error());
    // Addresses are then usable at once. Nobody else is there to have them.
    std::fs::write("/proc/sys/net/ipv6/conf/default/accept_dad", "0").unwrap();
    ip("link set lo up");
}

/// Keeps the buffers of the TCP sockets that are made in this thread's namespace under 256 KiB.
/// Left alone, some kernels grow them to 32 MiB.
pub(crate) fn limit_socket_buffers() {
    for side in ["rmem", "wmem"] {
        std::fs::write(format!("/proc/sys/net/ipv4/tcp_{side}"), "4096 65536 262144").unwrap();
    }
}

/// Waits until a device in this thread's namespace is reported to have its carrier.
fn await_carrier(device: &str) {
    let start = Instant::now();
    let show = || Command::new("ip").args(["-o", "link", "show", device]).output().unwrap().stdout;
    while !String::from_utf8_lossy(&show()).contains("state UP") {
        assert!(start.elapsed() < Duration::from_secs(60), "{device} does not come up");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// A network namespace.
pub(crate) struct Host {
    namespace: File,
    /// Its IPv4 address is `10.77.0.number`.
    pub(crate) number: u8,
}

impl Host {
    /// Moves this thread there.
    pub(crate) fn enter(&self) {
        // SAFETY: the call takes no pointer.
        assert_eq!(unsafe { libc::setns(self.namespace.as_raw_fd(), libc::CLONE_NEWNET) }, 0);
    }

    /// Runs `body` there. The threads and processes that it starts stay there.
    pub(crate) fn run<T>(&self, body: impl FnOnce() -> T) -> T {
        let home = Self::here(0);
        self.enter();
        let value = body();
        home.enter();
        value
    }

    fn here(number: u8) -> Self {
        Self { namespace: File::open("/proc/thread-self/ns/net").unwrap(), number }
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.namespace.as_raw_fd())
    }
}

/// A bridge, in a namespace that is also host number 1.
pub(crate) struct Switch {
    home: Host,
    hosts: u8,
}

impl Switch {
    /// Makes one, and moves this thread there.
    pub(crate) fn enter() -> Self {
        isolate();
        // A bridge takes the lowest address of its ports unless it has been given one.
        ip(&format!(
            "link add {DEVICE} up address 02:00:00:00:00:01 type bridge mcast_snooping 0
             address add 10.77.0.1/24 dev {DEVICE}"
        ));
        let mut switch = Self { home: Host::here(1), hosts: 1 };
        // It has no carrier until it has a port.
        std::mem::forget(switch.host());
        await_carrier(DEVICE);
        switch
    }

    /// A new host, joined to the switch by a veth pair.
    pub(crate) fn host(&mut self) -> Host {
        self.hosts = self.hosts.checked_add(1).expect("the network is full");
        let number = self.hosts;
        let host = self.home.run(|| {
            isolate();
            Host::here(number)
        });
        let (path, port) = (host.path(), format!("port{number}"));
        self.home.run(|| {
            ip(&format!(
                "link add {port} up master {DEVICE} type veth peer name {DEVICE} netns {path}"
            ));
        });
        host.run(|| {
            ip(&format!("address add 10.77.0.{number}/24 dev {DEVICE}\nlink set {DEVICE} up"));
            await_carrier(DEVICE);
        });
        self.home.run(|| await_carrier(&port));
        host
    }

    /// Drops every packet to and from a host, without a word to either side.
    pub(crate) fn cut_off(&self, host: &Host) {
        self.home.run(|| ip(&format!("link set port{} nomaster", host.number)));
    }
}
