//! An open device, its protection domain, and registered memory.

use std::ffi::c_int;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use bellwire_core::rcache::Access;
use ibverbs_sys::*;
use rustix::process::{Resource, getrlimit};

use super::library::{Library, done, made, text};
use crate::ByteSize;

#[derive(Debug)]
pub(crate) struct Device {
    pub(crate) library: &'static Library,
    pub(crate) name: String,
    pub(crate) limits: ibv_device_attr,
    raw: NonNull<ibv_context>,
}

// SAFETY: libibverbs lets any threads use a device at once.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// What a device has said of its own accord.
#[derive(Clone, Debug)]
pub(crate) struct Notice {
    pub(crate) kind: ibv_event_type,
    /// The address of the queue that it is about, if it is about one.
    pub(crate) subject: usize,
    pub(crate) text: String,
}

impl Device {
    /// Every device by name, opened if it is `wanted`.
    pub(crate) fn list(
        library: &'static Library,
        wanted: impl Fn(&str) -> bool,
    ) -> io::Result<Vec<(String, Option<io::Result<Self>>)>> {
        let mut count = 0;
        // SAFETY: the list has `count` devices, which are used only until it is freed.
        unsafe {
            let list = made((library.ibv_get_device_list)(&raw mut count))?.as_ptr();
            let open = |&device| {
                let name = text((library.ibv_get_device_name)(device));
                let opened = wanted(&name).then(|| Self::open(library, device, name.clone()));
                (name, opened)
            };
            let all = std::slice::from_raw_parts(list, count as usize).iter().map(open).collect();
            (library.ibv_free_device_list)(list);
            Ok(all)
        }
    }

    /// # Safety
    ///
    /// `device` is in a list that has not been freed.
    unsafe fn open(
        library: &'static Library,
        device: *mut ibv_device,
        name: String,
    ) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        let raw = made(unsafe { (library.ibv_open_device)(device) })?;
        let mut this = Self { library, name, limits: ibv_device_attr::default(), raw };
        // SAFETY: the device is open.
        done(unsafe { (library.ibv_query_device)(raw.as_ptr(), &raw mut this.limits) })?;
        rustix::io::ioctl_fionbio(this.notices(), true)?;
        Ok(this)
    }

    pub(crate) fn raw(&self) -> *mut ibv_context {
        self.raw.as_ptr()
    }

    pub(crate) fn port(&self, number: u8) -> io::Result<ibv_port_attr> {
        let mut port = ibv_port_attr::default();
        // SAFETY: the device is open, and the call fills a prefix of the structure.
        done(unsafe { (self.library.ibv_query_port)(self.raw(), number, &raw mut port) })?;
        Ok(port)
    }

    /// The type and the value of an entry in a port's table of GIDs, unless it is empty.
    pub(crate) fn gid(&self, port: u8, index: u8) -> Option<(ibv_gid_type, [u8; 16])> {
        let (mut entry, query) = (ibv_gid_entry::default(), self.library._ibv_query_gid_ex);
        let bytes = size_of_val(&entry);
        // SAFETY: the device is open, and the entry has that size. Any bytes are a GID.
        unsafe {
            done(query(self.raw(), port.into(), index.into(), &raw mut entry, 0, bytes)).ok()?;
            Some((entry.gid_type, entry.gid.raw))
        }
    }

    /// An entry in a port's table of partition keys.
    pub(crate) fn pkey(&self, port: u8, index: u16) -> Option<u16> {
        let (mut key, query) = (0, self.library.ibv_query_pkey);
        // SAFETY: the device is open.
        done(unsafe { query(self.raw(), port, index.into(), &raw mut key) }).ok()?;
        Some(u16::from_be(key))
    }

    /// Readable while there is a [notice](Self::next_notice).
    pub(crate) fn notices(&self) -> BorrowedFd<'_> {
        // SAFETY: the device is open, and its descriptor with it.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).async_fd) }
    }

    pub(crate) fn next_notice(&self) -> Option<Notice> {
        let mut event = ibv_async_event::default();
        // SAFETY: the device is open. The union was zeroed, and is only read as an address.
        unsafe {
            done((self.library.ibv_get_async_event)(self.raw(), &raw mut event)).ok()?;
            let (kind, subject) = (event.event_type, event.element.qp.addr());
            (self.library.ibv_ack_async_event)(&raw mut event);
            Some(Notice { kind, subject, text: text((self.library.ibv_event_type_str)(kind)) })
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: whatever was made from it has kept it alive.
        unsafe { (self.library.ibv_close_device)(self.raw()) };
    }
}

/// A protection domain. Its keys work on its queue pairs alone.
#[derive(Debug)]
pub(crate) struct Pd {
    pub(crate) device: Arc<Device>,
    raw: NonNull<ibv_pd>,
}

// SAFETY: libibverbs lets any threads use a domain at once.
unsafe impl Send for Pd {}
// SAFETY: as above.
unsafe impl Sync for Pd {}

impl Pd {
    pub(crate) fn new(device: &Arc<Device>) -> io::Result<Self> {
        // SAFETY: the device is open.
        let raw = made(unsafe { (device.library.ibv_alloc_pd)(device.raw()) })?;
        Ok(Self { device: Arc::clone(device), raw })
    }

    pub(crate) fn raw(&self) -> *mut ibv_pd {
        self.raw.as_ptr()
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        // SAFETY: whatever was made from it has kept it alive.
        unsafe { (self.device.library.ibv_dealloc_pd)(self.raw()) };
    }
}

/// Registered memory. Its pages stay pinned until it is dropped.
#[derive(Debug)]
pub(crate) struct Mr {
    pub(crate) lkey: u32,
    pub(crate) rkey: u32,
    pd: Arc<Pd>,
    raw: NonNull<ibv_mr>,
}

// SAFETY: any thread may end a registration, and nothing else is done with it.
unsafe impl Send for Mr {}
// SAFETY: as above.
unsafe impl Sync for Mr {}

impl Mr {
    /// A lack of lockable memory is an error of the kind `OutOfMemory`, which names the limit.
    ///
    /// # Safety
    ///
    /// Whoever is given a key may do to the memory what `access` allows.
    pub(crate) unsafe fn new(
        pd: &Arc<Pd>,
        range: Range<usize>,
        access: Access,
    ) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::shifted(pd, range, access, 0) }
    }

    /// Memory that the device knows by its address plus `shift`, which is whole pages.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new).
    pub(crate) unsafe fn shifted(
        pd: &Arc<Pd>,
        range: Range<usize>,
        access: Access,
        shift: u64,
    ) -> io::Result<Self> {
        let (start, register) =
            (ptr::with_exposed_provenance_mut(range.start), pd.device.library.ibv_reg_mr_iova);
        let (name, access) = (range.start as u64 + shift, c_int::from(access.bits()));
        // SAFETY: the domain lives, and the kernel checks the range.
        let raw = made(unsafe { register(pd.raw(), start, range.len(), name, access) });
        let raw = raw.map_err(|error| blame_limit(error, range.len()))?;
        // SAFETY: it has just been made.
        let ibv_mr { lkey, rkey, .. } = unsafe { raw.read() };
        Ok(Self { lkey, rkey, pd: Arc::clone(pd), raw })
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        unsafe { (self.pd.device.library.ibv_dereg_mr)(self.raw.as_ptr()) };
    }
}

/// The kernel says only `ENOMEM` past the limit of locked memory, or `EPERM` if that is zero.
pub(crate) fn blame_limit(error: io::Error, needed_bytes: usize) -> io::Error {
    let is_lack = matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
    let Some(limit) = getrlimit(Resource::Memlock).current.filter(|_| is_lack) else {
        return error;
    };
    let (need, limit) = (ByteSize(needed_bytes), ByteSize(limit as usize));
    let why = format!("it needs {need} more of locked memory, and RLIMIT_MEMLOCK is {limit}");
    io::Error::new(io::ErrorKind::OutOfMemory, format!("{why} (see `ulimit -l`)"))
}
