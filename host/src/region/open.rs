//! The ways to open a region, and to have its memory back.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;

use zerocopy::IntoBytes;

use super::segment::Allocation;
use super::{Access, Borrowed, Key, Open, Region, directory};
use crate::choice::Policy;
use crate::os::{self, Native, Pages};
use crate::shm::Voucher;
use crate::{Buffer, Cause, Context, Error, Path, Plain, Result, TransportKind};

/// A [`Region`] in memory that local peers map, so that they reach it while its owner sleeps.
#[derive(Debug)]
pub struct Allocated {
    region: Region,
    memory: Native<Allocation>,
}

impl Allocated {
    /// A key with which another process on this machine can [import](Context::import) the memory,
    /// and so read and write all of it, whatever the rights of peers.
    pub fn export(&self) -> Key {
        self.key().exported()
    }

    /// Makes every key stale, and gives the bytes at the same address, in pages that no peer has. A
    /// put that races this may succeed and yet be missing there.
    ///
    /// # Errors
    ///
    /// If the system refuses the pages. The key is revoked all the same, and the bytes are gone.
    pub fn revoke(self) -> Result<Buffer> {
        let Self { region, memory } = self;
        let len = region.len();
        drop(region);
        let memory = memory.into_inner().ok_or(Cause::Forked)?;
        Ok(Buffer::in_pages(memory.revoke().map_err(Error::system("copy a revoked region"))?, len))
    }
}

impl Deref for Allocated {
    type Target = Region;

    #[inline(always)]
    fn deref(&self) -> &Region {
        &self.region
    }
}

/// A [`Region`] in a vector or a boxed slice that it owns.
pub struct Registered<T, M = Vec<T>> {
    /// First, so that it closes before its memory goes.
    region: Region,
    items: Vec<T>,
    memory: PhantomData<fn() -> M>,
}

impl<T, M: From<Vec<T>>> Registered<T, M> {
    /// Makes the key stale, and gives the memory back with whatever peers wrote.
    pub fn revoke(self) -> M {
        drop(self.region);
        self.items.into()
    }
}

impl<T, M> Deref for Registered<T, M> {
    type Target = Region;

    #[inline(always)]
    fn deref(&self) -> &Region {
        &self.region
    }
}

impl<T, M> fmt::Debug for Registered<T, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Registered").field(&self.region).finish()
    }
}

impl Context {
    /// A region of `len` zeros that starts on a page. Peers that are connected through shared memory
    /// map it, so it is the fastest kind. It takes one descriptor.
    ///
    /// # Errors
    ///
    /// If the system refuses memory or a descriptor, or [no path](Access::atomics) is there.
    pub fn allocate(&self, len: usize, access: impl Into<Access>) -> Result<Allocated> {
        // SAFETY: there is no place.
        unsafe { self.open_allocated(len, None, &access.into()) }
    }

    /// Like [`allocate`](Self::allocate), over whatever is mapped at `start`. The drop leaves private
    /// pages there, with the region's last bytes, and they are the caller's to unmap.
    ///
    /// # Errors
    ///
    /// As for `allocate`, or [`Cause::Misaligned`] if `start` is not on a page.
    ///
    /// # Safety
    ///
    /// The pages that `len` bytes from `start` touch, and at least one, are the caller's to replace.
    /// Until the drop has returned they stay mapped, and no reference to them exists.
    pub unsafe fn allocate_at(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: impl Into<Access>,
    ) -> Result<Region> {
        if !start.addr().get().is_multiple_of(os::page_bytes()) {
            return Err(Cause::Misaligned.into());
        }
        // SAFETY: the caller's promise.
        let Allocated { mut region, memory } =
            unsafe { self.open_allocated(len, Some(start), &access.into()) }?;
        region.0._memory = Some(Box::new(memory));
        Ok(region)
    }

    /// A region in a `Vec<T>` or a `Box<[T]>`, until [`revoke`](Registered::revoke) gives that back.
    /// Peers cannot map it, so their operations go on only while a worker here is called.
    ///
    /// Peers could forge a value that is not [`Plain`]:
    ///
    /// ```compile_fail,E0277
    /// # fn f(context: &bellwire::Context) {
    /// context.register(vec![false], bellwire::Rights::all());
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Cause::OutOfMemory`], or if [no path](Access::atomics) is there.
    pub fn register<T: Plain, M>(
        &self,
        memory: M,
        access: impl Into<Access>,
    ) -> Result<Registered<T, M>>
    where
        M: DerefMut<Target = [T]> + Into<Vec<T>> + From<Vec<T>>,
    {
        let mut items: Vec<T> = memory.into();
        // SAFETY: the items do not move with the vector, which is out of reach until the region has
        // been dropped, and any bytes are a valid `T`.
        let region = unsafe { self.register_raw(items.as_mut_bytes().into(), access) }?;
        Ok(Registered { region, items, memory: PhantomData })
    }

    /// Like [`register`](Self::register) for borrowed memory, while `scope` runs.
    ///
    /// ```
    /// use bellwire::{Atomic, Rights};
    ///
    /// let context = bellwire::Context::new()?;
    /// let mut counters = [0u64; 4];
    /// context.lend(&mut counters, Rights::all(), |region| region.atomic(8, Atomic::add(5u64)))??;
    /// assert_eq!(counters, [0, 5, 0, 0]);
    /// # Ok::<(), bellwire::Error>(())
    /// ```
    ///
    /// The memory is out of reach meanwhile, and the region afterwards:
    ///
    /// ```compile_fail,E0502
    /// # fn f(context: &bellwire::Context, mut bytes: [u8; 8]) {
    /// context.lend(&mut bytes, bellwire::Rights::all(), |_| bytes[0]);
    /// # }
    /// ```
    /// ```compile_fail,E0521
    /// # fn f(context: &bellwire::Context, mut bytes: [u8; 8]) {
    /// let mut kept = None;
    /// context.lend(&mut bytes, bellwire::Rights::all(), |region| kept = Some(region));
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// As for `register`.
    pub fn lend<T: Plain, R>(
        &self,
        memory: &mut [T],
        access: impl Into<Access>,
        scope: impl FnOnce(&Region) -> R,
    ) -> Result<R> {
        // SAFETY: the borrow outlasts the region, which `scope` cannot keep or forget, and any bytes
        // are a valid `T`.
        Ok(scope(&unsafe { self.register_raw(memory.as_mut_bytes().into(), access) }?))
    }

    /// Like [`register`](Self::register) for any memory: a stack, a heap, a program's data.
    ///
    /// # Errors
    ///
    /// As for `register`.
    ///
    /// # Safety
    ///
    /// Until the region has been dropped, the bytes are initialised, valid on every thread and not
    /// borrowed. They are writable, unless neither the rights nor the calls to the region write.
    pub unsafe fn register_raw(
        &self,
        bytes: NonNull<[u8]>,
        access: impl Into<Access>,
    ) -> Result<Region> {
        // SAFETY: the caller's promise.
        unsafe { self.open(bytes, &access.into(), None, None) }
    }

    /// A region of our own in memory that another process on this machine has
    /// [exported](Allocated::export). Our workers serve it under a key of its own, which goes stale
    /// when either side revokes.
    ///
    /// # Errors
    ///
    /// [`Cause::AccessDenied`] if the key is not an export, [`Cause::StaleKey`], or why the owner
    /// cannot be reached.
    pub fn import(&self, export: &Key, access: impl Into<Access>) -> Result<Region> {
        if !export.is_export() {
            return Err(Cause::AccessDenied.into());
        }
        let (service, voucher) =
            self.shared()?.shm.as_ref().zip(export.voucher()).ok_or_else(|| {
                Error::Unreachable(format!("on one side, {}", Policy::left_out(TransportKind::Shm)))
            })?;
        let memory = Borrowed::new(service, export, voucher)?;
        let bytes = NonNull::slice_from_raw_parts(memory.start(), export.len());
        // SAFETY: the region keeps the mapping, which nothing borrows.
        let mut region = unsafe { self.open(bytes, &access.into(), None, Some(memory.is_open())) }?;
        region.0._memory = Some(Box::new(memory));
        Ok(region)
    }

    /// # Safety
    ///
    /// As for [`allocate_at`](Self::allocate_at), if there is a `place`.
    unsafe fn open_allocated(
        &self,
        len: usize,
        place: Option<NonNull<u8>>,
        access: &Access,
    ) -> Result<Allocated> {
        let service = self.shared()?.shm.as_ref();
        // Asked early, so that a refusal replaces nothing.
        access.choose_atomics(service.is_some(), self.shared()?.policy.has_nic_atomics())?;
        // SAFETY: the caller's promise.
        let memory = unsafe { Allocation::new(len, place, service) }
            .map_err(Error::system(format!("allocate a region of {len} bytes")))?;
        // SAFETY: the memory is dropped after the region, and nothing borrows it.
        let region = unsafe { self.open(memory.bytes(), access, memory.voucher(), None) }?;
        memory.open(region.key().region());
        Ok(Allocated { region, memory: Native::new(memory) })
    }

    /// # Safety
    ///
    /// As for [`register_raw`](Self::register_raw), and `is_open` lasts as long as the bytes.
    unsafe fn open(
        &self,
        bytes: NonNull<[u8]>,
        access: &Access,
        voucher: Option<Voucher>,
        is_open: Option<NonNull<AtomicU32>>,
    ) -> Result<Region> {
        let directory = directory(self.shared()?.id);
        let policy = &self.shared()?.policy;
        let wants_nic =
            access.choose_atomics(voucher.is_some(), policy.has_nic_atomics())? == Path::Nic;
        // SAFETY: the caller's promise.
        let mut served =
            unsafe { directory.open_while(&Pages::default(), bytes, access.rights, is_open) }
                .map_err(Cause::from)?;
        // A device would not see that the owner of imported memory has revoked it.
        let fabric = policy.ports().filter(|_| is_open.is_none());
        // SAFETY: the region keeps the result, and drops it before its memory.
        let _pinned =
            fabric.map_or(Ok(None), |it| unsafe { it.pin(&mut served, bytes, wants_nic) })?;
        let atomic_path =
            access.choose_atomics(voucher.is_some(), wants_nic && _pinned.is_some())?;
        if atomic_path == Path::Progress {
            served.serve_atomics();
        }
        let key = Key::new(*served.key(), voucher);
        Ok(Region(Native::new(Open { served, _pinned, key, atomic_path, _memory: None })))
    }
}
