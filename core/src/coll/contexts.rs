//! The numbers that tell the messages of a worker's groups apart.

use super::tag::CONTEXTS;

/// The contexts below this are the numbers that users choose.
const FIRST_DERIVED: u16 = 1024;

/// A bit for each context.
pub(super) type Mask = [u8; CONTEXTS / 8];

pub(super) struct Contexts {
    pub(super) used: Mask,
    /// Messages for a group that has failed may come at any time, so its context stays in use.
    failed: Mask,
}

fn has(mask: &Mask, context: u16) -> bool {
    mask.get(usize::from(context / 8)).is_some_and(|byte| byte >> (context % 8) & 1 == 1)
}

fn set(mask: &mut Mask, context: u16, is_in: bool) {
    if let Some(byte) = mask.get_mut(usize::from(context / 8)) {
        *byte = *byte & !(1 << (context % 8)) | u8::from(is_in) << (context % 8);
    }
}

/// The context for a derived group, given those that any member uses.
pub(super) fn first_free(used: &Mask) -> Option<u16> {
    (FIRST_DERIVED..CONTEXTS as u16).find(|&context| !has(used, context))
}

impl Contexts {
    pub(super) const NONE: Self = Self { used: [0; _], failed: [0; _] };

    /// The context for a number that a user has chosen, if it is free.
    pub(super) fn chosen(&self, number: u32) -> Option<u16> {
        u16::try_from(number).ok().filter(|&it| it < FIRST_DERIVED && !has(&self.used, it))
    }

    pub(super) fn take(&mut self, context: u16) {
        set(&mut self.used, context, true);
    }

    pub(super) fn release(&mut self, context: u16) {
        set(&mut self.used, context, has(&self.failed, context));
    }

    pub(super) fn note_failure(&mut self, context: u16) {
        set(&mut self.failed, context, true);
    }

    pub(super) fn failed(&self) -> impl Iterator<Item = u16> {
        let bytes = (0..u16::MAX).zip(&self.failed).filter(|&(_, &byte)| byte != 0);
        let near = bytes.flat_map(|(place, _)| (0..8).map(move |bit| place << 3 | bit));
        near.filter(|&context| has(&self.failed, context))
    }
}
