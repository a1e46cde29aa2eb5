//! UCP's constants and structures, under their C names. A test holds them against UCX's headers.
//!
//! A structure that starts with a mask has only the fields that the mask names: the others are
//! garbage, or lie past its end if the caller was built against older headers. So it is reached a
//! field at a time, through [`Input`] and [`Output`], and never borrowed whole.

#![allow(non_camel_case_types, reason = "the names are C's")]

use std::mem::MaybeUninit;

/// Defines constants, in groups of one type.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub(crate) const $name: $type = $value;)*)*

        #[cfg(test)]
        pub(super) fn constants() -> Vec<(&'static str, i64)> {
            vec![$($((stringify!($name), i64::try_from($name).unwrap()),)*)*]
        }
    };
}

/// Defines structures. `field: Type = BIT` is there if the structure's first field has that bit.
macro_rules! structures {
    ($($name:ident { $first:ident: $mask:ty, $($field:ident: $type:ty $(= $bit:ident)?,)* })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub(crate) struct $name {
                pub(crate) $first: $mask,
                $(pub(crate) $field: $type,)*
            }
            $(structures!(@field $name $first $field: $type $(= $bit)?);)*
        )*

        /// Pairs of a C expression and its value here.
        #[cfg(test)]
        pub(super) fn measures() -> Vec<(String, usize)> {
            use std::mem::offset_of;
            let mut all = Vec::new();
            $(
                let name = stringify!($name);
                all.push((format!("sizeof({name})"), size_of::<$name>()));
                all.push((format!("_Alignof({name})"), align_of::<$name>()));
                for (field, offset, size) in [
                    (stringify!($first), offset_of!($name, $first), size_of::<$mask>()),
                    $((stringify!($field), offset_of!($name, $field), size_of::<$type>()),)*
                ] {
                    all.push((format!("offsetof({name}, {field})"), offset));
                    all.push((format!("sizeof((({name} *)0)->{field})"), size));
                }
            )*
            all
        }
    };
    (@field $name:ident $first:ident $field:ident: $type:ty) => {};
    (@field $name:ident $first:ident $field:ident: $type:ty = $bit:ident) => {
        #[allow(dead_code, reason = "a structure goes one way")]
        impl Input<$name> {
            #[inline(always)]
            pub(crate) fn $field(self) -> Option<$type> {
                // SAFETY: the structure has its mask, and each field that the mask names.
                unsafe { ((*self.0).$first & $bit != 0).then(|| (*self.0).$field) }
            }
        }

        #[allow(dead_code, reason = "a structure goes one way")]
        impl Output<$name> {
            /// The field, if the caller wants it.
            pub(crate) fn $field(&mut self) -> Option<Out<'_, $type>> {
                // SAFETY: the structure has its mask, and room for each field that the mask names.
                unsafe {
                    ((*self.0).$first & $bit != 0).then(|| &mut *(&raw mut (*self.0).$field).cast())
                }
            }
        }
    };
}

mod constants;
#[cfg(test)]
mod layout;
mod structures;

pub(crate) use constants::*;
pub(crate) use structures::*;

/// Where a call puts a result.
pub(crate) type Out<'a, T> = &'a mut MaybeUninit<T>;

/// A structure that the caller has filled. Only C makes one, as an argument that lasts for the call.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Input<T>(*const T);

/// A structure that the caller wants filled. Only C makes one, as an argument that lasts for the call.
#[repr(transparent)]
pub(crate) struct Output<T>(*mut T);

impl<T> Input<T> {
    /// # Safety
    ///
    /// It is an argument from C, which `ucp.h` says is such a structure.
    pub(crate) unsafe fn from_raw(structure: *const T) -> Self {
        Self(structure)
    }
}

impl<T> Output<T> {
    /// The fields that go the other way.
    pub(crate) fn input(&self) -> Input<T> {
        Input(self.0)
    }
}

impl Input<ucp_request_param_t> {
    /// Whether any of these fields and flags is there.
    #[inline(always)]
    pub(crate) fn has(self, bits: u32) -> bool {
        // SAFETY: the structure has its mask.
        unsafe { (*self.0).op_attr_mask & bits != 0 }
    }
}

/// An array from C, which may be null if it is empty.
///
/// # Safety
///
/// `start` leads to `count` items, if there are any, for as long as the result is used.
#[inline(always)]
pub(crate) unsafe fn array<'a, T>(start: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } }
}

/// Gives a result to a caller that wants it.
pub(crate) fn fill<T>(out: Option<Out<'_, T>>, value: T) {
    if let Some(out) = out {
        out.write(value);
    }
}
