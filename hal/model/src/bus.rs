//! Every access that the model makes to the driver's memory.

use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::sync::atomic::fence;

/// Memory that the control plane has been promised is valid. Only a live queue or key holds one
/// beyond a step, and the fabric's lock keeps those from going away during it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    address: usize,
    len: usize,
}

impl Span {
    /// # Safety
    ///
    /// The range stays readable, and writable if it is written, while the span or a part is used.
    pub(crate) unsafe fn new(address: u64, len: usize, align: usize) -> Option<Self> {
        let address = usize::try_from(address).ok()?;
        let valid = address != 0 && address.is_multiple_of(align);
        address.checked_add(len).filter(|_| valid).map(|_| Self { address, len })
    }

    pub(crate) fn address(self) -> usize {
        self.address
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }

    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        Self { address: self.address + offset, len }
    }

    fn pointer(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    pub(crate) fn read(self, out: &mut [u8]) {
        // SAFETY: `part` checks that the source lies in the span, and `out` is as long.
        unsafe { self.part(0, out.len()).pointer().copy_to(out.as_mut_ptr(), out.len()) }
    }

    pub(crate) fn bytes<const N: usize>(self, offset: usize) -> [u8; N] {
        let mut bytes = [0; N];
        self.part(offset, N).read(&mut bytes);
        bytes
    }

    pub(crate) fn write(self, bytes: &[u8]) {
        // SAFETY: `part` checks that the target lies in the span.
        unsafe { self.part(0, bytes.len()).pointer().copy_from(bytes.as_ptr(), bytes.len()) }
    }

    /// Loads a word of a doorbell record, ahead of whatever it announces.
    pub(crate) fn counter(self, offset: usize) -> u32 {
        let word = self.part(offset, 4).pointer().cast::<u32>();
        assert!(word.is_aligned());
        // SAFETY: the word is aligned and lies in the span.
        let counter = unsafe { word.read_volatile() };
        // ORDERING: pairs with the barrier that the driver issues before it stores the record.
        fence(Acquire);
        u32::from_be(counter)
    }

    /// Stores the two bytes that hand a CQE over, at once and after everything else.
    pub(crate) fn hand_over(self, offset: usize, bytes: [u8; 2]) {
        let word = self.part(offset, 2).pointer().cast::<u16>();
        assert!(word.is_aligned());
        // ORDERING: pairs with the barrier that the driver issues after its ownership check.
        fence(Release);
        // SAFETY: the word is aligned and lies in the span.
        unsafe { word.write_volatile(u16::from_ne_bytes(bytes)) }
    }
}

/// A gather or scatter list. It has room for the longest WQE, with one inline segment that wraps.
#[derive(Default)]
pub(crate) struct Buffers {
    spans: heapless::Vec<Span, 64>,
}

impl Buffers {
    pub(crate) fn push(&mut self, span: Span) {
        self.spans.push(span).expect("a WQE has at most 63 segments");
    }

    pub(crate) fn len(&self) -> usize {
        self.spans.iter().fold(0, |sum, span| sum.saturating_add(span.len))
    }

    /// The spans that make up `len` bytes from `offset` on, each with the bytes that precede it.
    fn pieces(&self, mut offset: usize, len: usize) -> impl Iterator<Item = (usize, Span)> {
        let mut done = 0;
        self.spans.iter().filter_map(move |span| {
            let skip = offset.min(span.len);
            let piece = span.part(skip, (span.len - skip).min(len - done));
            offset -= skip;
            done += piece.len;
            (piece.len != 0).then_some((done - piece.len, piece))
        })
    }

    pub(crate) fn read(&self, out: &mut [u8]) {
        for (at, piece) in self.pieces(0, out.len()) {
            piece.read(&mut out[at..at + piece.len]);
        }
    }

    pub(crate) fn write(&self, bytes: &[u8]) {
        for (at, piece) in self.pieces(0, bytes.len()) {
            piece.write(&bytes[at..at + piece.len]);
        }
    }

    /// Copies `len` bytes at `offset` to the same place in `target`, moved up by `gap`.
    pub(crate) fn copy_to(&self, target: &Self, gap: usize, offset: usize, len: usize) {
        for (done, from) in self.pieces(offset, len) {
            for (at, to) in target.pieces(gap + offset + done, from.len) {
                // SAFETY: both are parts of spans, and equally long. They may overlap.
                unsafe { from.part(at, to.len).pointer().copy_to(to.pointer(), to.len) }
            }
        }
    }
}

/// A big-endian field.
pub(crate) fn be(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
}
