//! Every system call that the crate makes. Most go through `rustix`, and the rest through `libc`.

pub(crate) mod fork;
mod maps;
mod memory;
mod network;
mod process;
mod socket;
mod stir;
mod tcp;
mod userfault;
mod wait;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

pub(crate) use fork::{Native, Origin, watch_for_forks};
pub(crate) use maps::private_mappings;
pub(crate) use memory::{Mapping, Pages, Zeros, create_segment, discard, page_bytes};
pub(crate) use network::{Interface, has_rdma_device, interfaces, machine};
pub(crate) use process::{
    barrier, descriptor_limit, open_pidfd, preemptions, read_process, register_for_barriers, spawn,
    write_process,
};
pub(crate) use socket::{Listener, Received, Socket, SocketName, inherited_socket};
pub(crate) use stir::{stir, stirs, stirs_with_reasons};
pub(crate) use tcp::{Acceptor, Stop, Stream};
pub(crate) use userfault::Userfault;
pub(crate) use wait::{
    Alarm, Bell, Epoll, Interest, Monotonic, Vigil, has_ended, wait_readable, wait_unless_rung,
};

use crate::ByteSize;

/// Bytes that nobody can guess.
pub(crate) fn random<const N: usize>() -> io::Result<[u8; N]> {
    const { assert!(N <= 256, "the system never cuts a request short up to here") };
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
    })?;
    Ok(bytes)
}

/// Whether the system has run out of descriptors, memory or room in a queue.
pub(crate) fn is_lack(error: &io::Error) -> bool {
    use libc::{EAGAIN, EMFILE, ENFILE, ENOBUFS, ENOMEM, ENOSPC};
    matches!(error.raw_os_error(), Some(EAGAIN | EMFILE | ENFILE | ENOBUFS | ENOMEM | ENOSPC))
}

/// A whole file, which may be a pipe or a device. One that is too long is not read to its end.
pub(crate) fn read_file(path: &Path, limit: ByteSize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit.0 as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit.0 {
        return Err(io::Error::other(format!("it is larger than the limit of {limit}")));
    }
    Ok(bytes)
}
