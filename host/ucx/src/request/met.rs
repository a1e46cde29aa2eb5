//! Receives that one poll has made succeed, and whose callbacks have yet to run.
//!
//! They are older than anything in the engine's completion queue. They wait here, and not on the stack of
//! that poll's caller, since a callback may make progress.

use super::Handle;

pub(crate) struct Met {
    ring: [Option<Handle>; Self::ROOM as usize],
    /// How many have entered, and how many have left. Both wrap.
    entered: u32,
    left: u32,
}

impl Met {
    pub(crate) const ROOM: u32 = 32;
    pub(crate) const EMPTY: Self = Self { ring: [None; _], entered: 0, left: 0 };

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.entered == self.left
    }

    /// Appends a receive, for which there is room.
    #[inline(always)]
    pub(crate) fn push(&mut self, request: Handle) {
        let at = self.entered;
        self.entered = at.wrapping_add(1);
        self.ring[(at % Self::ROOM) as usize] = Some(request);
    }

    #[inline(always)]
    pub(crate) fn pop(&mut self) -> Option<Handle> {
        let at = Some(self.left).filter(|&at| at != self.entered)?;
        self.left = at.wrapping_add(1);
        self.ring[(at % Self::ROOM) as usize]
    }
}
