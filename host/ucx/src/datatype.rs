//! Datatypes: contiguous ones and lists, whose handles say all, and generic ones.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::slice;

use bellwire::View;
use bellwire::datatype::{DatatypeError, Pack, Unpack};
use bellwire_core::proto::{RecvBuffer, SendBuffer};

use crate::abi::*;
use crate::request::Param;
use crate::status::{Result, Status};

/// The datatype of plain bytes.
pub(crate) const BYTES: u64 = 1 << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG;

/// What the handle of a generic datatype points at. Its alignment leaves room for the class.
#[repr(align(8))]
struct Generic {
    ops: ucp_generic_dt_ops_t,
    context: *mut c_void,
}

/// An operation's buffer.
#[derive(Clone, Copy)]
pub(crate) struct Data {
    start: *mut u8,
    count: usize,
    datatype: u64,
}

/// The length of one item, if a datatype is contiguous.
#[inline(always)]
pub(crate) fn item_bytes(datatype: u64) -> Option<usize> {
    (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG)
        .then_some((datatype >> UCP_DATATYPE_SHIFT) as usize)
}

fn generic(datatype: u64) -> Option<*mut Generic> {
    (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC)
        .then(|| ptr::with_exposed_provenance_mut((datatype & !UCP_DATATYPE_CLASS_MASK) as usize))
}

impl Data {
    /// # Safety
    ///
    /// `count` items of the datatype at `start` are lent to one operation, until it ends.
    #[inline(always)]
    pub(crate) unsafe fn new(start: *mut u8, count: usize, datatype: u64) -> Self {
        Self { start, count, datatype }
    }

    /// # Safety
    ///
    /// As for [`new`](Self::new), with the datatype that `param` names.
    #[inline(always)]
    pub(crate) unsafe fn of(start: *mut u8, count: usize, param: Param) -> Self {
        Self { start, count, datatype: param.datatype().unwrap_or(BYTES) }
    }

    /// The same as plain bytes, for a shortcut. It may decline.
    ///
    /// # Safety
    ///
    /// As for [`of`](Self::of).
    #[inline(always)]
    pub(crate) unsafe fn bytes_of(start: *mut u8, count: usize, param: Param) -> Option<Self> {
        // Signed, since on x86-64 the other multiplication ties up two registers.
        let times = |each: usize| isize::try_from(count).ok()?.checked_mul(each.cast_signed());
        let count = match param.datatype() {
            None => count,
            Some(datatype) => times(item_bytes(datatype)?)?.cast_unsigned(),
        };
        (!start.is_null()).then_some(Self { start, count, datatype: BYTES })
    }

    pub(crate) fn datatype(self) -> u64 {
        self.datatype
    }

    /// The bytes, if the datatype is contiguous and they can exist.
    #[inline(always)]
    pub(crate) fn contiguous(self) -> Option<NonNull<[u8]>> {
        let len = self.count.checked_mul(item_bytes(self.datatype)?)?;
        let start = NonNull::new(self.start).or((len == 0).then(NonNull::dangling))?;
        Some(NonNull::slice_from_raw_parts(start, len))
    }

    /// Those bytes, to read in this call.
    #[inline(always)]
    pub(crate) fn view(&self) -> Option<View<'_>> {
        // SAFETY: they are lent.
        self.contiguous().map(|it| unsafe { View::from_raw(it.as_ptr().cast(), it.len()) })
    }

    /// The buffer for the engine to read, and its length.
    ///
    /// # Safety
    ///
    /// `layout` stays where it is, unused by anything else, until the operation has ended.
    #[inline(always)]
    pub(crate) unsafe fn source(self, layout: *mut Layout) -> Result<(SendBuffer, usize)> {
        // SAFETY: the data is lent, and the caller vouches for the layout.
        unsafe {
            Ok(match self.resolve(layout, |ops| ops.start_pack)? {
                Some(bytes) => (SendBuffer::from_raw(bytes), bytes.len()),
                None => (SendBuffer::packed(NonNull::new_unchecked(layout)), (*layout).len()),
            })
        }
    }

    /// The buffer for the engine to write.
    ///
    /// # Safety
    ///
    /// As for [`source`](Self::source).
    #[inline(always)]
    pub(crate) unsafe fn sink(self, layout: *mut Layout) -> Result<RecvBuffer> {
        // SAFETY: as in `source`.
        unsafe {
            Ok(match self.resolve(layout, |ops| ops.start_unpack)? {
                Some(bytes) => RecvBuffer::from_raw(bytes),
                None => RecvBuffer::unpacked(NonNull::new_unchecked(layout)),
            })
        }
    }

    /// The bytes if they lie in one piece. Otherwise it fills `layout`, which may be written.
    #[inline(always)]
    unsafe fn resolve(self, layout: *mut Layout, start: Starter) -> Result<Option<NonNull<[u8]>>> {
        if let Some(bytes) = self.contiguous() {
            return Ok(Some(bytes));
        }
        // SAFETY: the caller's promise.
        let layout = unsafe { &mut *layout };
        *layout = self.layout(start)?;
        Ok(layout.only_piece())
    }

    #[inline(never)]
    fn layout(self, start: Starter) -> Result<Layout> {
        if let Some(generic) = generic(self.datatype) {
            // SAFETY: the handle is that of a datatype which has not been destroyed.
            let Generic { ops, context } = unsafe { generic.read() };
            let missing = || Status::INVALID_PARAM.because("the generic datatype lacks a function");
            let (start, size) = start(&ops).zip(ops.packed_size).ok_or_else(missing)?;
            // SAFETY: the buffer is of this datatype.
            let state = unsafe { start(context, self.start, self.count) };
            // SAFETY: the state is new.
            let len = unsafe { size(state) };
            let (pack, unpack, finish) = (ops.pack, ops.unpack, ops.finish);
            return Ok(Layout::Generic(Conversion {
                state,
                len,
                pack,
                unpack,
                finish,
                refusal: None,
            }));
        }
        match self.datatype & UCP_DATATYPE_CLASS_MASK {
            UCP_DATATYPE_IOV if self.count == 0 => Ok(Layout::List(List::new(&[]))),
            UCP_DATATYPE_IOV if !self.start.is_null() => {
                // SAFETY: the buffer is that many entries, lent for as long as the layout is used.
                Ok(Layout::List(List::new(unsafe {
                    slice::from_raw_parts(self.start.cast(), self.count)
                })))
            }
            UCP_DATATYPE_IOV | UCP_DATATYPE_CONTIG => {
                Err(Status::INVALID_PARAM.because("the buffer is null, or longer than all memory"))
            }
            class => {
                Err(Status::UNSUPPORTED
                    .because(format!("the call takes no datatype of class {class}")))
            }
        }
    }

    /// Copies a message that has arrived whole into the buffer, as far as it fits.
    pub(crate) fn fill(self, message: View<'_>) -> Status {
        let mut layout = Layout::Contiguous;
        // SAFETY: the layout is ours.
        let (capacity, result) = match unsafe { self.resolve(&mut layout, |ops| ops.start_unpack) }
        {
            Err(status) => return status,
            Ok(Some(bytes)) => {
                let len = message.len().min(bytes.len());
                // SAFETY: the bytes are lent, and there are that many on both sides.
                unsafe { bytes.cast::<u8>().as_ptr().copy_from(message.as_ptr(), len) };
                (bytes.len(), Ok(()))
            }
            Ok(None) => {
                let fitting = message.split_at(layout.len()).0;
                (layout.len(), if fitting.is_empty() { Ok(()) } else { layout.unpack(0, fitting) })
            }
        };
        match (layout.finish(), result) {
            (refusal, Err(DatatypeError)) => refusal.unwrap_or(Status::IO_ERROR),
            _ if message.len() > capacity => Status::MESSAGE_TRUNCATED,
            _ => Status::OK,
        }
    }
}

/// Picks `start_pack` or `start_unpack`.
type Starter = fn(&ucp_generic_dt_ops_t) -> Option<StartHook>;

/// How far an operation has got in a buffer that is not in one piece.
pub(crate) enum Layout {
    Contiguous,
    List(List),
    Generic(Conversion),
}

/// The part of a list that is left. The engine moves each byte once and in order.
pub(crate) struct List {
    entries: &'static [ucp_dt_iov_t],
    /// How much of the first entry has been moved.
    skip: usize,
    len: usize,
}

/// A generic datatype at work. It has copies of the functions, since `finish` may destroy the type.
pub(crate) struct Conversion {
    state: *mut c_void,
    len: usize,
    pack: Option<unsafe extern "C" fn(*mut c_void, usize, *mut u8, usize) -> usize>,
    unpack: Option<unsafe extern "C" fn(*mut c_void, usize, *const u8, usize) -> Status>,
    finish: Option<unsafe extern "C" fn(*mut c_void)>,
    /// What `unpack` failed with.
    refusal: Option<Status>,
}

impl List {
    fn new(entries: &'static [ucp_dt_iov_t]) -> Self {
        let len = entries.iter().fold(0, |sum: usize, entry| sum.saturating_add(entry.length));
        Self { entries, skip: 0, len }
    }

    /// Calls `copy` with each run of the next `len` bytes, and how many came before it.
    fn walk(&mut self, len: usize, mut copy: impl FnMut(*mut u8, usize, usize)) -> usize {
        let mut done = 0;
        while let Some((entry, rest)) = self.entries.split_first().filter(|_| done < len) {
            let run = (entry.length - self.skip).min(len - done);
            if run != 0 {
                copy(entry.buffer.wrapping_add(self.skip), run, done);
            }
            (done, self.skip) = (done + run, self.skip + run);
            if self.skip == entry.length {
                (self.entries, self.skip) = (rest, 0);
            }
        }
        done
    }
}

impl Layout {
    fn len(&self) -> usize {
        match self {
            Self::Contiguous => 0,
            Self::List(List { len, .. }) | Self::Generic(Conversion { len, .. }) => *len,
        }
    }

    /// The bytes of a list of one entry, which can then take the path of a single copy.
    fn only_piece(&self) -> Option<NonNull<[u8]>> {
        let Self::List(List { entries: [entry], .. }) = self else { return None };
        Some(NonNull::slice_from_raw_parts(NonNull::new(entry.buffer)?, entry.length))
    }

    /// Lets a generic datatype clean up, and gives what its `unpack` failed with.
    pub(crate) fn finish(self) -> Option<Status> {
        let Self::Generic(Conversion { state, finish, refusal, .. }) = self else { return None };
        // SAFETY: the state is the datatype's, and this is its last use.
        finish.inspect(|finish| unsafe { finish(state) });
        refusal
    }
}

impl Pack for Layout {
    fn packed_len(&self) -> usize {
        self.len()
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<usize, DatatypeError> {
        let (room, out) = (out.len(), out.as_mut_ptr());
        match self {
            Self::List(list) => {
                // SAFETY: the run is lent, and ends within the room.
                Ok(list.walk(room, |run, len, at| unsafe { out.add(at).copy_from(run, len) }))
            }
            &mut Self::Generic(Conversion { state, pack: Some(pack), .. }) => {
                // SAFETY: the state is the datatype's, and has not been finished.
                Ok(unsafe { pack(state, offset, out, room) })
            }
            _ => Err(DatatypeError),
        }
    }
}

impl Unpack for Layout {
    fn capacity(&self) -> usize {
        self.len()
    }

    fn unpack(&mut self, offset: usize, bytes: View<'_>) -> Result<(), DatatypeError> {
        let (len, bytes) = (bytes.len(), bytes.as_ptr());
        match self {
            Self::List(list) => {
                // SAFETY: the run is lent, and as much is left of the bytes.
                list.walk(len, |run, len, at| unsafe { run.copy_from(bytes.add(at), len) });
                Ok(())
            }
            Self::Generic(Conversion { state, unpack: Some(unpack), refusal, .. }) => {
                // SAFETY: the state is the datatype's, and has not been finished.
                *refusal =
                    Some(unsafe { unpack(*state, offset, bytes, len) }).filter(|it| it.0 < 0);
                refusal.map_or(Ok(()), |_| Err(DatatypeError))
            }
            _ => Err(DatatypeError),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_create_generic(
    &ops: &ucp_generic_dt_ops_t,
    context: *mut c_void,
    datatype: Out<u64>,
) -> Status {
    let generic = Box::into_raw(Box::new(Generic { ops, context }));
    datatype.write(generic.expose_provenance() as u64 | UCP_DATATYPE_GENERIC);
    Status::OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_destroy(datatype: u64) {
    // SAFETY: the caller's promise that `ucp_dt_create_generic` made it.
    drop(generic(datatype).map(|generic| unsafe { Box::from_raw(generic) }));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_query(datatype: u64, mut attr: Output<ucp_datatype_attr_t>) -> Status {
    let (start, count) =
        (attr.input().buffer().unwrap_or_default(), attr.input().count().unwrap_or(1));
    let Some(out) = attr.packed_size() else { return Status::OK };
    Status::of(|| {
        out.write(match item_bytes(datatype) {
            Some(bytes) => bytes.checked_mul(count).ok_or(Status::INVALID_PARAM)?,
            None => {
                // SAFETY: the caller's promise.
                let layout =
                    unsafe { Data::new(start, count, datatype) }.layout(|ops| ops.start_pack)?;
                let len = layout.len();
                layout.finish();
                len
            }
        });
        Ok(())
    })
}
