//! Memory in which the library lends received bytes to its client, which gives back only their address.
//!
//! ```text
//! | padding | Label | bytes |
//!                   ^ the block
//! ```

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ops::Deref;
use std::ptr::NonNull;

use bellwire_core::proto::MessageId;

use crate::status::{Result, Status};

/// Blocks come in powers of two up to that of the last class, and are kept for reuse. Longer ones are not.
const CLASSES: usize = 11;
const MIN_BYTES: usize = 128;
/// How many of a class are kept.
const MAX_SPARE: usize = 64;
const MAX_ALIGNMENT: usize = 1 << 21;

pub(crate) struct Label {
    capacity: usize,
    class: u8,
    /// The length of the message.
    pub(crate) len: Cell<usize>,
    /// The message, if its bytes are not here but at the sender.
    pub(crate) claim: Cell<Option<MessageId>>,
    /// Whether a handler is running that has been given it, and whether the client has done with it.
    pub(crate) is_in_handler: Cell<bool>,
    pub(crate) is_released: Cell<bool>,
}

/// Leads to the bytes, and to the [`Label`] before them, from [`Blocks::get`] to [`Blocks::put`].
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Block(NonNull<u8>);

impl Block {
    #[inline(always)]
    pub(crate) fn start(self) -> NonNull<u8> {
        self.0
    }

    #[inline(always)]
    fn label(self) -> *mut Label {
        self.0.as_ptr().cast::<Label>().wrapping_sub(1)
    }
}

impl Deref for Block {
    type Target = Label;

    #[inline(always)]
    fn deref(&self) -> &Label {
        // SAFETY: the type's invariant, which for a block from C is the caller's promise.
        unsafe { &*self.label() }
    }
}

pub(crate) struct Blocks {
    /// Of the bytes, which start this far in. It is a power of two that leaves room for a label.
    alignment: usize,
    spare: [Vec<Block>; CLASSES],
}

impl Blocks {
    pub(crate) fn new(alignment: usize) -> Result<Self> {
        if !alignment.is_power_of_two() || alignment > MAX_ALIGNMENT {
            let why = format!("`am_alignment` of {alignment} is not a power of two up to 2 MiB");
            return Err(Status::INVALID_PARAM.because(why));
        }
        let alignment = alignment.max(size_of::<Label>().next_power_of_two());
        Ok(Self { alignment, spare: Default::default() })
    }

    fn layout(&self, capacity: usize) -> Option<Layout> {
        Layout::from_size_align(capacity.checked_add(self.alignment)?, self.alignment).ok()
    }

    /// A block with `room` bytes or more, which hold anything, for a message of `len` bytes.
    #[inline(always)]
    pub(crate) fn get(&mut self, room: usize, len: usize) -> Option<Block> {
        let class = match room {
            ..=MIN_BYTES => 0,
            _ => ((room - 1) / MIN_BYTES).ilog2() as u8 + 1,
        };
        let (capacity, spare) = match self.spare.get_mut(usize::from(class)) {
            Some(spare) => (MIN_BYTES << class, spare.pop()),
            None => (room, None),
        };
        let block = spare.or_else(|| self.allocate(capacity))?;
        let (is_in_handler, is_released) = Default::default();
        let label = Label {
            capacity,
            class,
            len: len.into(),
            claim: None.into(),
            is_in_handler,
            is_released,
        };
        // SAFETY: the block is ours, and its alignment has left an aligned place before it.
        unsafe { block.label().write(label) };
        Some(block)
    }

    #[cold]
    fn allocate(&self, capacity: usize) -> Option<Block> {
        // SAFETY: the layout is not empty.
        let memory = NonNull::new(unsafe { alloc::alloc(self.layout(capacity)?) })?;
        // SAFETY: it is longer than its alignment.
        Some(Block(unsafe { memory.add(self.alignment) }))
    }

    /// # Safety
    ///
    /// It is from here, and is not used again.
    #[inline(always)]
    pub(crate) unsafe fn put(&mut self, block: Block) {
        match self.spare.get_mut(usize::from(block.class)) {
            Some(spare) if spare.len() < MAX_SPARE => spare.push(block),
            // SAFETY: the caller's promise.
            _ => unsafe { self.free(block) },
        }
    }

    #[cold]
    unsafe fn free(&self, block: Block) {
        if let Some(layout) = self.layout(block.capacity) {
            // SAFETY: `allocate` made it so, and it is not used again.
            unsafe { alloc::dealloc(block.0.as_ptr().sub(self.alignment), layout) };
        }
    }
}

impl Drop for Blocks {
    fn drop(&mut self) {
        // SAFETY: nobody has a spare block.
        self.spare.iter().flatten().for_each(|&block| unsafe { self.free(block) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_has_its_room_and_its_alignment_and_is_used_again() {
        let mut blocks = Blocks::new(4096).unwrap();
        for room in [0, 1, 128, 129, 256, 257, 128 << 10, (128 << 10) + 1] {
            let block = blocks.get(room, 0).unwrap();
            assert!((room..=MIN_BYTES.max(2 * room)).contains(&block.capacity), "{room}");
            assert!(block.start().addr().get().is_multiple_of(4096));
            // SAFETY: it is from there, and is not used again.
            unsafe { blocks.put(block) };
        }
        assert_eq!(blocks.spare.each_ref().map(Vec::len), [1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 1]);
    }
}
