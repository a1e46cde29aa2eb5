//! Receives that one poll has made succeed, and whose callbacks have yet to run.
//!
//! They are older than anything in the engine's completion queue. They wait here, and not on the stack of
//! that poll's caller, since a callback may make progress.

use bellwire_core::proto::Envelope;

use super::Handle;
use crate::abi::ucp_tag_recv_info_t;

pub(crate) struct Met {
    ring: [Option<Handle>; Self::ROOM as usize],
    /// How many have entered and left. Both wrap.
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

    /// Appends a receive, for which there is room. A message that the engine has simply copied leaves
    /// nothing to settle but the info.
    #[inline(always)]
    pub(crate) fn push(&mut self, request: Handle, envelope: Envelope) {
        let at = self.entered;
        self.entered = at.wrapping_add(1);
        self.ring[(at % Self::ROOM) as usize] = Some(request);
        request.info.set(ucp_tag_recv_info_t { sender_tag: envelope.tag, length: envelope.len });
    }

    #[inline(always)]
    pub(crate) fn pop(&mut self) -> Option<Handle> {
        let at = Some(self.left).filter(|&at| at != self.entered)?;
        self.left = at.wrapping_add(1);
        self.ring[(at % Self::ROOM) as usize]
    }
}
