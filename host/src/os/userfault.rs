//! The kernel's word that memory has been unmapped, moved or emptied.
//!
//! Ranges are registered in write-protect mode and never protected, so no access to them faults.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;
use rustix::ioctl::{Opcode, opcode};
use rustix::mm::{UserfaultfdFlags, userfaultfd};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::fork::PrivateFd;

/// Gives up faults in the kernel, which we never handle, and so needs no privilege.
const USER_MODE_ONLY: u32 = 1;
const VERSION: u64 = 0xaa;
const MODE_WRITE_PROTECT: u64 = 1 << 1;

const FEATURE_WRITE_PROTECT: u64 = 1;
const FEATURE_REMAP: u64 = 1 << 2;
const FEATURE_REMOVE: u64 = 1 << 3;
const FEATURE_UNMAP: u64 = 1 << 6;
const FEATURE_EXACT_ADDRESS: u64 = 1 << 11;

const EVENT_REMAP: u8 = 0x14;

const REGISTER: u8 = 0;
const WRITE_PROTECT: u8 = 6;
const HANDSHAKE: u8 = 0x3f;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Event {
    kind: u8,
    reserved: [u8; 7],
    /// From, to and length for a move, and otherwise start and end.
    words: [u64; 3],
}

/// A userfaultfd. A thread that changes a watched range sleeps until its event has been read.
#[derive(Debug)]
pub(crate) struct Userfault(PrivateFd);

impl Userfault {
    pub(crate) fn open() -> io::Result<Self> {
        let flags = UserfaultfdFlags::CLOEXEC
            | UserfaultfdFlags::NONBLOCK
            | UserfaultfdFlags::from_bits_retain(USER_MODE_ONLY);
        // SAFETY: nothing here asks it to fill or protect a page.
        let this = Self(PrivateFd::open(|| unsafe { userfaultfd(flags) })?);
        let mut handshake = [VERSION, FEATURE_REMAP | FEATURE_REMOVE | FEATURE_UNMAP, 0];
        this.control(HANDSHAKE, &mut handshake)?;
        let [_, offered, _] = handshake;
        // Before 5.15 the kernel has a flag for changes under way, not a count, and the first of two
        // clears it. A later feature marks the older kernels to which vendors brought the count.
        let counts_changes = release() >= Some((5, 15)) || offered & FEATURE_EXACT_ADDRESS != 0;
        if offered & FEATURE_WRITE_PROTECT == 0 || !counts_changes {
            let why = "it takes Linux 5.15 with write protection for this processor";
            return Err(io::Error::new(io::ErrorKind::Unsupported, why));
        }
        Ok(this)
    }

    /// Asks for events about `pages`, for as long as they are mapped.
    pub(crate) fn watch(&self, pages: Range<usize>) -> io::Result<()> {
        self.control(REGISTER, &mut [pages.start as u64, pages.len() as u64, MODE_WRITE_PROTECT, 0])
    }

    /// Whether the event of every change that has begun has been read.
    pub(crate) fn is_drained(&self) -> bool {
        // The kernel answers `EAGAIN` during a change, before it finds fault with the empty range.
        let answer = self.control(WRITE_PROTECT, &mut [0; 3]);
        answer.is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
    }

    /// Takes an event, if there is one, and returns the addresses that lose their pages.
    pub(crate) fn take(&self) -> io::Result<Option<Range<usize>>> {
        let mut event = Event::new_zeroed();
        match rustix::io::read(&self.0, event.as_mut_bytes()) {
            Ok(len) if len == size_of::<Event>() => {}
            Ok(_) => return Err(io::ErrorKind::InvalidData.into()),
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Err(error) => return Err(error.into()),
        }
        let [start, end, len] = event.words.map(|word| word as usize);
        Ok(Some(start..if event.kind == EVENT_REMAP { start.saturating_add(len) } else { end }))
    }

    /// Returns when there may be an event.
    pub(crate) fn wait(&self) {
        super::wait_readable(&self.0, None);
    }

    fn control<const N: usize>(&self, number: u8, words: &mut [u64; N]) -> io::Result<()> {
        let request: Opcode = opcode::read_write::<[u64; N]>(0xaa, number);
        // SAFETY: the request carries the size of `words`, and the kernel knows no request that
        // reaches further. None of ours changes memory that it names.
        match unsafe { libc::ioctl(self.0.as_fd().as_raw_fd(), request as _, words.as_mut_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// The kernel's major and minor version.
fn release() -> Option<(u32, u32)> {
    let text = std::fs::read_to_string("/proc/sys/kernel/osrelease").ok()?;
    let mut numbers = text.split(|letter: char| !letter.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}
