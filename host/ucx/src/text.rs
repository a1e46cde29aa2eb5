//! C's strings and streams.

use std::ffi::{CStr, c_char};

use crate::abi::UCP_ENTITY_NAME_MAX;

/// A string or null. Only C makes one, as an argument that lasts for the call.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Text(*const c_char);

impl Text {
    pub(crate) fn read(self) -> Option<String> {
        // SAFETY: the caller's promise that it ends in a zero.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into())
    }
}

/// The name of a context, a worker or an endpoint.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(crate) struct Name([u8; UCP_ENTITY_NAME_MAX]);

impl Name {
    /// The name that the caller gave, or else `default`, cut to fit.
    pub(crate) fn new(given: Option<Text>, default: impl FnOnce() -> String) -> Self {
        let mut name = Self::default();
        copy_out(&given.and_then(Text::read).unwrap_or_else(default), &mut name.0);
        name
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = CStr::from_bytes_until_nul(&self.0).unwrap_or_default();
        write!(f, "{}", name.to_string_lossy().escape_debug())
    }
}

/// Copies as much of `text` as fits with a zero after it.
pub(crate) fn copy_out(text: &str, out: &mut [u8]) {
    if let Some(room) = out.len().checked_sub(1) {
        let len = text.floor_char_boundary(room);
        out[..len].copy_from_slice(&text.as_bytes()[..len]);
        out[len] = 0;
    }
}

/// An open stream. Only C makes one, as an argument that lasts for the call.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct File(*mut libc::FILE);

impl File {
    /// Writes text. A failure stays on the stream, for `ferror`.
    pub(crate) fn print(self, text: &str) {
        // SAFETY: the caller's promise that the stream is open, and the bytes are borrowed.
        unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), self.0) };
    }

    /// Writes text with a `#` before each line, as UCX's descriptions have.
    pub(crate) fn describe(self, text: &str) {
        text.lines().for_each(|line| self.print(&format!("# {line}\n")));
        self.print("#\n");
    }
}
