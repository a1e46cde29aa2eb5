//! The memory that one call's steps work on.

use core::ptr::NonNull;

use super::Span;
use super::op::{Combine, Reduction};
use super::schedule::{Action, Step};
use super::span::Place;
use crate::copy::copy;

/// The input, unless a call works in place, and the output.
pub(super) type Buffers = (Option<NonNull<[u8]>>, NonNull<[u8]>);

#[derive(Clone, Copy)]
pub(super) struct Memory {
    /// Where the input, the output and the scratch memory start.
    bases: [NonNull<u8>; 3],
    combine: Option<Combine>,
}

impl Memory {
    #[inline(always)]
    pub(super) fn new(
        (input, output): Buffers,
        scratch: NonNull<u8>,
        reduction: Option<Reduction>,
    ) -> Self {
        let input = input.map_or(NonNull::dangling(), NonNull::cast);
        Self { bases: [input, output.cast(), scratch], combine: reduction.map(|it| it.combine) }
    }

    /// # Safety
    ///
    /// The span lies inside its buffer.
    #[inline(always)]
    pub(super) unsafe fn bytes(&self, span: Span) -> NonNull<[u8]> {
        let [input, output, scratch] = &self.bases;
        let base = match span.place {
            Place::Input => input,
            Place::Output => output,
            Place::Scratch => scratch,
        };
        // SAFETY: the caller's promise.
        NonNull::slice_from_raw_parts(unsafe { base.add(span.start) }, span.len)
    }

    /// Takes a step that is no message.
    ///
    /// # Safety
    ///
    /// The buffers are lent, a schedule has checked the step against them, and no message is under way.
    #[inline(always)]
    pub(super) unsafe fn work(&self, step: &Step) {
        // SAFETY: the schedule has checked that the two spans lie in their buffers and are equally long,
        // that the one which is written is not the input, and that those which are combined are apart.
        unsafe {
            let (mut to, from) = (self.bytes(step.span), self.bytes(step.source));
            match (step.action, self.combine) {
                (Action::Copy, _) => copy(from.as_ptr().cast(), to.as_ptr().cast(), to.len()),
                (Action::Combine, Some(combine)) => combine(to.as_mut(), from.as_ref()),
                _ => {}
            }
        }
    }
}
