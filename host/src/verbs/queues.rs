//! Completion queues and their channels, shared receive queues, and queue pairs.
//!
//! Each keeps alive what it was made from, so they may be dropped in any order.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use ibverbs_sys::*;

use super::device::{Device, Pd, blame_limit};
use super::library::{Library, done, made};

/// What a queue's entry takes of locked memory, at the least.
const ENTRY_BYTES: usize = 64;

macro_rules! handles {
    ($($type:ident: $raw:ty, $destroy:ident;)+) => {$(
        // SAFETY: libibverbs lets any threads use one at once.
        unsafe impl Send for $type {}
        // SAFETY: as above.
        unsafe impl Sync for $type {}

        impl $type {
            #[inline]
            pub(crate) fn raw(&self) -> *mut $raw {
                self.raw.as_ptr()
            }
        }

        impl Drop for $type {
            fn drop(&mut self) {
                // SAFETY: whatever was made from it has kept it alive.
                unsafe { (self.library.$destroy)(self.raw()) };
            }
        }
    )+};
}

handles! {
    Channel: ibv_comp_channel, ibv_destroy_comp_channel;
    Cq: ibv_cq, ibv_destroy_cq;
    Srq: ibv_srq, ibv_destroy_srq;
    Qp: ibv_qp, ibv_destroy_qp;
}

/// Calls one of the provider's functions that `verbs.h` reaches through inline code.
macro_rules! operation {
    ($name:ident($object:expr $(, $argument:expr)*)) => {
        match (*(*$object).context).ops.$name {
            Some(operation) => operation($object $(, $argument)*),
            None => -libc::EOPNOTSUPP,
        }
    };
}

/// A descriptor that becomes readable when an armed completion queue gets an entry.
#[derive(Debug)]
pub(crate) struct Channel {
    library: &'static Library,
    raw: NonNull<ibv_comp_channel>,
    device: Arc<Device>,
}

impl Channel {
    pub(crate) fn new(device: &Arc<Device>) -> io::Result<Self> {
        let library = device.library;
        // SAFETY: the device is open.
        let raw = made(unsafe { (library.ibv_create_comp_channel)(device.raw()) })?;
        let this = Self { library, raw, device: Arc::clone(device) };
        rustix::io::ioctl_fionbio(&this, true)?;
        Ok(this)
    }

    /// Reads and acknowledges every event, and returns how many there were.
    pub(crate) fn take_events(&self) -> u32 {
        let (mut cq, mut context, mut count) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: the channel lives, and a queue is not destroyed until its events are acknowledged.
        unsafe {
            while (self.library.ibv_get_cq_event)(self.raw(), &raw mut cq, &raw mut context) == 0 {
                (self.library.ibv_ack_cq_events)(cq, 1);
                count += 1;
            }
        }
        count
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel lives, and its descriptor with it.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).fd) }
    }
}

#[derive(Debug)]
pub(crate) struct Cq {
    library: &'static Library,
    raw: NonNull<ibv_cq>,
    pub(crate) channel: Channel,
}

impl Cq {
    pub(crate) fn new(channel: Channel, entries: u32) -> io::Result<Self> {
        let (library, device) = (channel.library, channel.device.raw());
        // SAFETY: the channel lives, and is this device's.
        let raw = made(unsafe {
            (library.ibv_create_cq)(device, entries as c_int, ptr::null_mut(), channel.raw(), 0)
        });
        let raw = raw.map_err(|error| blame_limit(error, entries as usize * ENTRY_BYTES))?;
        Ok(Self { library, raw, channel })
    }

    /// Fills some of `completions`, and returns how many.
    #[inline]
    pub(crate) fn poll(&self, completions: &mut [ibv_wc]) -> io::Result<usize> {
        let (room, start) = (completions.len() as c_int, completions.as_mut_ptr());
        // SAFETY: the queue lives, and the slice has that room.
        let count = unsafe { operation!(poll_cq(self.raw(), room, start)) };
        usize::try_from(count).map_err(|_| io::ErrorKind::InvalidData.into())
    }

    /// Has the next completion raise an event.
    pub(crate) fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue lives.
        done(unsafe { operation!(req_notify_cq(self.raw(), 0)) })
    }

    /// It moves the queue's memory, so only libibverbs may be reading that.
    pub(crate) fn resize(&self, entries: u32) -> io::Result<()> {
        // SAFETY: the queue lives.
        done(unsafe { (self.library.ibv_resize_cq)(self.raw(), entries as c_int) })
            .map_err(|error| blame_limit(error, entries as usize * ENTRY_BYTES))
    }
}

/// A shared receive queue, whose receives have one buffer each.
#[derive(Debug)]
pub(crate) struct Srq {
    library: &'static Library,
    raw: NonNull<ibv_srq>,
    pd: Arc<Pd>,
}

impl Srq {
    pub(crate) fn new(pd: &Arc<Pd>, entries: u32) -> io::Result<Self> {
        let (library, mut wanted) = (pd.device.library, ibv_srq_init_attr::default());
        (wanted.attr.max_wr, wanted.attr.max_sge) = (entries, 1);
        // SAFETY: the domain lives.
        let raw = made(unsafe { (library.ibv_create_srq)(pd.raw(), &raw mut wanted) });
        let raw = raw.map_err(|error| blame_limit(error, entries as usize * ENTRY_BYTES))?;
        Ok(Self { library, raw, pd: Arc::clone(pd) })
    }

    /// # Safety
    ///
    /// The device may write the buffer until its completion, or until the queue is dropped.
    #[inline]
    pub(crate) unsafe fn post(&self, id: u64, mut buffer: ibv_sge) -> io::Result<()> {
        let mut request =
            ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list: &raw mut buffer, num_sge: 1 };
        let mut refused = ptr::null_mut();
        // SAFETY: the queue lives, and the caller vouches for the buffer.
        done(unsafe { operation!(post_srq_recv(self.raw(), &raw mut request, &raw mut refused)) })
    }
}

/// A queue pair. Once it is dropped, it touches no memory.
#[derive(Debug)]
pub(crate) struct Qp {
    pub(crate) number: u32,
    /// What the device has granted, which may be more than was asked for.
    pub(crate) granted: ibv_qp_cap,
    library: &'static Library,
    raw: NonNull<ibv_qp>,
    _parts: (Arc<Cq>, Arc<Srq>),
}

impl Qp {
    /// A queue pair in its reset state, in the domain of `srq`. Its sends have one buffer each.
    pub(crate) fn new(
        kind: ibv_qp_type::Type,
        cq: &Arc<Cq>,
        srq: &Arc<Srq>,
        sends: u32,
        inline_bytes: u32,
    ) -> io::Result<Self> {
        let mut wanted = ibv_qp_init_attr::default();
        (wanted.send_cq, wanted.recv_cq, wanted.srq) = (cq.raw(), cq.raw(), srq.raw());
        (wanted.qp_type, wanted.cap.max_send_wr) = (kind, sends);
        (wanted.cap.max_send_sge, wanted.cap.max_inline_data) = (1, inline_bytes);
        // SAFETY: the queues and the domain live.
        let raw = made(unsafe { (srq.library.ibv_create_qp)(srq.pd.raw(), &raw mut wanted) });
        let raw = raw.map_err(|error| blame_limit(error, sends as usize * ENTRY_BYTES))?;
        // SAFETY: it has just been made.
        let number = unsafe { raw.as_ref() }.qp_num;
        let parts = (Arc::clone(cq), Arc::clone(srq));
        Ok(Self { number, granted: wanted.cap, library: srq.library, raw, _parts: parts })
    }

    /// Moves it to `state`, and sets the attributes in `mask`.
    pub(crate) fn enter(
        &self,
        state: ibv_qp_state::Type,
        mut attributes: ibv_qp_attr,
        mask: &[ibv_qp_attr_mask],
    ) -> io::Result<()> {
        attributes.qp_state = state;
        let mask = mask.iter().fold(ibv_qp_attr_mask::IBV_QP_STATE.0, |all, bit| all | bit.0);
        // SAFETY: the queue pair lives.
        done(unsafe {
            (self.library.ibv_modify_qp)(self.raw(), &raw mut attributes, mask as c_int)
        })
    }

    /// Has every request, earlier or later, complete with an error.
    pub(crate) fn stop(&self) -> io::Result<()> {
        self.enter(ibv_qp_state::IBV_QPS_ERR, ibv_qp_attr::default(), &[])
    }

    /// # Safety
    ///
    /// The request's list is valid. The device may use its buffer until it or a later request has
    /// completed, or the queue pair is dropped.
    #[inline]
    pub(crate) unsafe fn post(&self, request: &mut ibv_send_wr) -> io::Result<()> {
        let mut refused = ptr::null_mut();
        // SAFETY: the queue pair lives, and the caller vouches for the request.
        done(unsafe { operation!(post_send(self.raw(), request, &raw mut refused)) })
    }
}
