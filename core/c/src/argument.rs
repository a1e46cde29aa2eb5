//! Reading and writing what C's pointers lead to.
//!
//! A place for a result is an `Option<&mut MaybeUninit<T>>`, since C need not initialise it. An alias
//! would be shorter, but would appear in the header.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr::NonNull;
use core::slice;

use crate::status::*;

pub(crate) fn needed<T>(pointer: Option<T>) -> Result<T> {
    pointer.ok_or(BW_ERR_NULL)
}

/// Stores a result that the caller may not want.
pub(crate) fn offer<T>(out: Option<&mut MaybeUninit<T>>, value: T) {
    if let Some(out) = out {
        out.write(value);
    }
}

/// Refuses flags beyond the `known` ones.
pub(crate) fn known(flags: u32, known: u32) -> Result<u32> {
    if flags & !known == 0 { Ok(flags) } else { Err(BW_ERR_UNSUPPORTED) }
}

/// An option for which zero selects `default`.
pub(crate) fn or_default<T: Default + PartialEq>(value: T, default: T) -> T {
    if value == T::default() { default } else { value }
}

/// `len` items at `start`, which may be null if there are none.
pub(crate) fn array<T>(start: *const T, len: usize) -> Result<NonNull<[T]>> {
    let start =
        if len == 0 { NonNull::dangling() } else { needed(NonNull::new(start.cast_mut()))? };
    core::alloc::Layout::array::<T>(len).map_err(|_| BW_ERR_TOO_LARGE)?;
    Ok(NonNull::slice_from_raw_parts(start, len))
}

/// # Safety
///
/// `start` is null, or has `len` bytes that stay unchanged for `'a`.
pub(crate) unsafe fn bytes<'a>(start: *const c_void, len: usize) -> Result<&'a [u8]> {
    // SAFETY: `array` has refused null, and a length that no object has.
    Ok(unsafe { array(start.cast::<u8>(), len)?.as_ref() })
}

/// No structure will be larger. The limit keeps a `size` that was never set from being followed.
const MAX_SIZE: usize = 1024;

/// The size that the caller gave a structure.
///
/// # Safety
///
/// `T` begins with `size: usize`, and `structure` is null or has as many bytes as that says.
unsafe fn stated_size<T>(structure: *const T) -> Result<usize> {
    // SAFETY: the first member is there in every version.
    let size = *needed(unsafe { structure.cast::<usize>().as_ref() })?;
    // Each structure has had one size so far. One that gains members must accept its older ones.
    if (size_of::<T>()..=MAX_SIZE).contains(&size) { Ok(size) } else { Err(BW_ERR_SIZE) }
}

/// Borrows a structure, which may be of a later version if it asks for nothing new.
///
/// # Safety
///
/// As for [`stated_size`]. The structure is initialised, and stays unchanged for `'a`.
pub(crate) unsafe fn sized<'a, T>(structure: *const T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    let extra = unsafe { stated_size(structure) }?.wrapping_sub(size_of::<T>());
    // SAFETY: these are the last bytes of the structure.
    let newer = unsafe { slice::from_raw_parts(structure.add(1).cast::<u8>(), extra) };
    if newer.iter().any(|&byte| byte != 0) {
        return Err(BW_ERR_UNSUPPORTED);
    }
    // SAFETY: it is not null, and at least as large as a `T`.
    Ok(unsafe { &*structure })
}

/// A structure to fill in. Members that are newer than the library keep their values.
///
/// # Safety
///
/// As for [`stated_size`]. Nothing else uses the structure for `'a`.
pub(crate) unsafe fn report<'a, T>(structure: *mut T) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    unsafe { stated_size(structure) }?;
    // SAFETY: it is not null, is at least as large as a `T`, and has been zeroed or filled in.
    Ok(unsafe { &mut *structure })
}
