//! Message buffers that local peers map.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, io};

use crate::os::{Mapping, Native};
use crate::shm::{Block, Heap};
use crate::{Context, Error, Result};

/// Bytes from [`Context::buffer`], to use like a boxed slice.
///
/// Peers that are connected through shared memory map them. A long message between two buffers, or
/// parts of them, is copied once, half by each side, with no system call and even where
/// `process_vm_readv` is denied.
///
/// ```
/// let context = bellwire::Context::new()?;
/// let (mut sender, mut receiver) = (context.worker()?, context.worker()?);
/// let peer = sender.connect(receiver.address())?;
///
/// let (mut message, mut room) = (context.buffer(1 << 20)?, context.buffer(1 << 20)?);
/// message.fill(7);
/// let sending = std::thread::spawn(move || sender.send(peer, 1, &message));
/// receiver.recv(1, &mut room)?;
/// assert!(room.iter().all(|&byte| byte == 7));
/// # sending.join().unwrap()?;
/// # Ok::<(), bellwire::Error>(())
/// ```
///
/// A forked child shares the bytes with its parent, so borrowing them mutably there panics.
pub struct Buffer {
    bytes: NonNull<[u8]>,
    home: Native<Home>,
}

enum Home {
    /// The block is present until the drop.
    Heap(Arc<Heap>, Option<Block>),
    Pages {
        _mapping: Mapping,
    },
}

impl Drop for Home {
    fn drop(&mut self) {
        if let Self::Heap(heap, block) = self
            && let Some(block) = block.take()
        {
            // SAFETY: it came from there, and its buffer is being dropped.
            unsafe { heap.give_back(block) };
        }
    }
}

// SAFETY: it owns its bytes, like a box.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Context {
    /// A buffer of `len` zeros, aligned to 128 bytes, and to a page if it is that long. A peer that
    /// has been sent a long message from one, or has sent one to it, can reach others of this context.
    ///
    /// # Errors
    ///
    /// If the system refuses memory or a descriptor.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        let buffer = match &self.shared()?.shm {
            Some(service) => Buffer::in_heap(&service.heap, len),
            None => Mapping::private(len.max(1)).map(|pages| Buffer::in_pages(pages, len)),
        };
        buffer.map_err(|error| Error::system(format!("allocate a buffer of {len} bytes"))(error))
    }
}

impl Buffer {
    fn in_heap(heap: &Arc<Heap>, len: usize) -> io::Result<Self> {
        let block = heap.take(len)?;
        let bytes = NonNull::slice_from_raw_parts(block.start, len);
        Ok(Self { bytes, home: Native::new(Home::Heap(Arc::clone(heap), Some(block))) })
    }

    /// The first `len` bytes of a private mapping.
    pub(crate) fn in_pages(pages: Mapping, len: usize) -> Self {
        let bytes = NonNull::slice_from_raw_parts(pages.start(), len.min(pages.len()));
        Self { bytes, home: Native::new(Home::Pages { _mapping: pages }) }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised and ours. A peer writes only what a receive offers it,
        // and that receive has them borrowed exclusively.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        assert!(!self.home.is_inherited(), "the buffer was inherited through fork");
        // SAFETY: as in `deref`.
        unsafe { self.bytes.as_mut() }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len())
    }
}
