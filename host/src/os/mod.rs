//! Every system call that the crate makes. Most go through `rustix`, and the rest through `libc`.

#[allow(dead_code, reason = "the transports are moving over to it")]
pub(crate) mod fork;
mod memory;
mod process;
mod signal;
mod socket;

pub(crate) use memory::{Mapping, Pages, create_segment};
pub(crate) use process::{
    barrier, descriptor_limit, open_pidfd, read_process, register_for_barriers, spawn,
    write_process,
};
pub(crate) use signal::{Alarm, Bell, Epoll, Monotonic, any_has_ended, wait_readable};
pub(crate) use socket::{Listener, Received, Socket, SocketName};

/// Bytes that nobody can guess.
pub(crate) fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    const { assert!(N <= 256, "the system never cuts a request short up to here") };
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
    })?;
    Ok(bytes)
}
