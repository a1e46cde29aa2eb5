//! The layout of the memory that a worker shares with all its peers.
//!
//! ```text
//! | description | sleep word | room word | shared ring | lanes | exposures | a cell for each peer |
//! ```
//!
//! Only pages that are used take memory, so most of it costs address space alone.

use super::claim::Claim;
use crate::ring::{APART_BYTES, Region, ShapeError, mpsc, spsc};
use crate::sync::Ordering::Relaxed;
use crate::sync::{AtomicU32, Place};
use crate::transport::Link;

/// "BWS" and the version of this layout.
const MAGIC: u32 = 0x4257_5301;
const DESCRIPTION_WORDS: usize = 9;
const SLEEP: usize = APART_BYTES;
const ROOM: usize = 2 * APART_BYTES;
const SHARED: usize = 3 * APART_BYTES;
const EXPOSURE_BYTES: usize = 64;

/// How many writes into our buffers one peer can be asked for at once.
pub(super) const OFFERS_PER_PEER: u32 = 4;

/// The sizes in an inbox. Peers read them from the inbox, so they need not agree on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Geometry {
    /// How many link numbers there are, up to 65,536.
    pub links: u32,
    /// The longest payload of a frame.
    pub payload_bytes: u32,
    /// The slots of the ring that all peers share.
    pub shared_slots: u32,
    /// How many peers can have a ring of their own at once, up to 64.
    pub lanes: u32,
    /// The slots of such a ring.
    pub lane_slots: u32,
    /// Its room for payloads that are not inline. With more than a core's own cache holds, a sender
    /// finds its lines in the shared cache, and need not wait for the receiver's.
    pub lane_buffer_bytes: u32,
    /// How many of our buffers peers can be fetching at once, up to 65,536.
    pub exposures: u32,
    /// Whether the owner promises to call [`Os::barrier`](super::Os::barrier), which lets peers
    /// send without fences.
    pub has_barrier: bool,
}

impl Default for Geometry {
    fn default() -> Self {
        Self {
            links: 16384,
            payload_bytes: 8192,
            shared_slots: 256,
            lanes: 16,
            lane_slots: 1024,
            lane_buffer_bytes: 2 << 20,
            exposures: 4096,
            has_barrier: false,
        }
    }
}

impl Geometry {
    /// The size of an inbox.
    ///
    /// # Errors
    ///
    /// If a figure is outside its limits.
    pub fn bytes(&self) -> Result<usize, InboxError> {
        Ok(Layout::new(self)?.bytes)
    }

    /// The longest payload on a lane. Relayed pieces are this long, since long copies are quicker.
    pub(super) fn piece_bytes(&self) -> u32 {
        self.payload_bytes.max((self.lane_buffer_bytes / 64).min(32 << 10))
    }
}

/// Why memory cannot be used as an inbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InboxError {
    /// It was not made by this version of [`Inbox::create`].
    #[error("the memory is not an inbox of this version")]
    Foreign,
    /// See the message.
    #[error("an inbox has up to 65536 links, 64 lanes and 65536 exposures")]
    TooLarge,
    /// A ring does not fit.
    #[error(transparent)]
    Shape(#[from] ShapeError),
}

#[derive(Clone, Copy, Debug)]
struct Layout {
    shared: mpsc::Shape,
    lane: spsc::Shape,
    lane_bytes: usize,
    lanes_at: usize,
    exposures_at: usize,
    cells_at: usize,
    bytes: usize,
}

impl Layout {
    fn new(geometry: &Geometry) -> Result<Self, InboxError> {
        let &Geometry { links, payload_bytes, lanes, exposures, .. } = geometry;
        if links > 1 << 16 || lanes > u64::BITS || exposures > 1 << 16 {
            return Err(InboxError::TooLarge);
        }
        let shared = mpsc::Shape::new(geometry.shared_slots, payload_bytes)?;
        let Geometry { lane_slots, lane_buffer_bytes, .. } = *geometry;
        let lane = spsc::Shape::new(lane_slots, geometry.piece_bytes(), lane_buffer_bytes)?;
        let after = |start: usize, count: u32, each: usize| {
            let end = each.checked_mul(count as usize).and_then(|bytes| bytes.checked_add(start));
            end.and_then(|end| end.checked_next_multiple_of(APART_BYTES))
                .ok_or(InboxError::TooLarge)
        };
        let lane_bytes = after(0, 1, lane.bytes())?;
        let lanes_at = after(SHARED, 1, shared.bytes())?;
        let exposures_at = after(lanes_at, lanes, lane_bytes)?;
        let cells_at = after(exposures_at, exposures, EXPOSURE_BYTES)?;
        let bytes = after(cells_at, links, APART_BYTES)?;
        Ok(Self { shared, lane, lane_bytes, lanes_at, exposures_at, cells_at, bytes })
    }
}

/// A worker's shared memory, as seen by the worker or by a peer.
#[derive(Debug)]
pub struct Inbox {
    start: Place,
    /// A private copy, since peers can overwrite the shared one.
    geometry: Geometry,
    layout: Layout,
}

// SAFETY: it is a handle on a region, and regions are `Send`.
unsafe impl Send for Inbox {}

impl Inbox {
    /// Lays out our own inbox in a region that nobody has used.
    ///
    /// # Errors
    ///
    /// If the geometry is outside its limits, or the region smaller than [`Geometry::bytes`].
    pub fn create(region: Region<'static>, geometry: Geometry) -> Result<Self, InboxError> {
        let layout = Layout::new(&geometry)?;
        let start = region.start(layout.bytes)?;
        let description: [u32; DESCRIPTION_WORDS] = [
            MAGIC,
            geometry.links,
            geometry.payload_bytes,
            geometry.shared_slots,
            geometry.lanes,
            geometry.lane_slots,
            geometry.lane_buffer_bytes,
            geometry.exposures,
            geometry.has_barrier.into(),
        ];
        for (index, value) in description.into_iter().enumerate() {
            // SAFETY: the description is inside every inbox. The handshake publishes it.
            unsafe { start.word(index.wrapping_mul(4)) }.store(value, Relaxed);
        }
        Ok(Self { start, geometry, layout })
    }

    /// Reads the layout of a peer's inbox.
    ///
    /// # Errors
    ///
    /// If the region does not hold the inbox that it describes.
    pub fn attach(region: Region<'static>) -> Result<Self, InboxError> {
        let start = region.start(SHARED)?;
        // SAFETY: the description is inside the first `SHARED` bytes.
        let word = |index: usize| unsafe { start.word(index.wrapping_mul(4)) }.load(Relaxed);
        if word(0) != MAGIC {
            return Err(InboxError::Foreign);
        }
        let geometry = Geometry {
            links: word(1),
            payload_bytes: word(2),
            shared_slots: word(3),
            lanes: word(4),
            lane_slots: word(5),
            lane_buffer_bytes: word(6),
            exposures: word(7),
            has_barrier: word(8) != 0,
        };
        let layout = Layout::new(&geometry)?;
        Ok(Self { start: region.start(layout.bytes)?, geometry, layout })
    }

    /// The sizes.
    pub fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    /// Not zero while the owner sleeps.
    #[inline(always)]
    pub(super) fn sleep_word(&self) -> &AtomicU32 {
        // SAFETY: the word is inside every inbox.
        unsafe { self.start.word(SLEEP) }
    }

    /// Not zero while some peer sleeps until a ring has room.
    pub(super) fn room_word(&self) -> &AtomicU32 {
        // SAFETY: the word is inside every inbox.
        unsafe { self.start.word(ROOM) }
    }

    pub(super) fn shared_producer(&self) -> mpsc::Producer<'static> {
        // SAFETY: the layout has the ring there, in a region that its maker vouched for.
        unsafe { mpsc::Producer::at(self.start.add(SHARED), self.layout.shared) }
    }

    pub(super) fn shared_consumer(&self) -> mpsc::Consumer<'static> {
        // SAFETY: as above.
        unsafe { mpsc::Consumer::at(self.start.add(SHARED), self.layout.shared) }
    }

    pub(super) fn lane_producer(&self, lane: u32) -> Option<spsc::Producer<'static>> {
        // SAFETY: as above.
        self.lane(lane).map(|start| unsafe { spsc::Producer::at(start, self.layout.lane) })
    }

    pub(super) fn lane_consumer(&self, lane: u32) -> Option<spsc::Consumer<'static>> {
        // SAFETY: as above.
        self.lane(lane).map(|start| unsafe { spsc::Consumer::at(start, self.layout.lane) })
    }

    fn lane(&self, lane: u32) -> Option<Place> {
        self.entry(self.layout.lanes_at, self.geometry.lanes, self.layout.lane_bytes, lane)
    }

    pub(super) fn exposure(&self, index: u32) -> Option<Claim> {
        let place =
            self.entry(self.layout.exposures_at, self.geometry.exposures, EXPOSURE_BYTES, index)?;
        // SAFETY: the entry is aligned, inside the inbox, and used for nothing else.
        Some(unsafe { Claim::at(place) })
    }

    pub(super) fn cell(&self, link: Link) -> Option<Cell> {
        self.entry(self.layout.cells_at, self.geometry.links, APART_BYTES, link).map(Cell)
    }

    fn entry(&self, table: usize, count: u32, each: usize, index: u32) -> Option<Place> {
        let offset = (index as usize).wrapping_mul(each).wrapping_add(table);
        // SAFETY: `Layout::new` made room for `count` entries at `table`, without overflow.
        (index < count).then(|| unsafe { self.start.add(offset) })
    }
}

/// What the owner of an inbox shares with one peer.
#[derive(Debug)]
pub(super) struct Cell(Place);

// SAFETY: it is a handle on atomics in a region.
unsafe impl Send for Cell {}

impl Cell {
    /// Written by the owner: the lane that the peer may use, or zero.
    #[inline(always)]
    pub(super) fn grant(&self) -> &AtomicU32 {
        // SAFETY: the word is inside the cell, and only ever used as an atomic.
        unsafe { self.0.word(0) }
    }

    /// Written by the peer: not zero while it may be writing to a lane.
    #[inline(always)]
    pub(super) fn busy(&self) -> &AtomicU32 {
        // SAFETY: as above.
        unsafe { self.0.word(4) }
    }

    /// Not zero if the peer is among those that the room word stands for.
    pub(super) fn wants_room(&self) -> &AtomicU32 {
        // SAFETY: as above.
        unsafe { self.0.word(8) }
    }

    /// One of the offers to write into a buffer of the owner's.
    pub(super) fn offer(&self, index: u32) -> Claim {
        let offset = ((index % OFFERS_PER_PEER) as usize).wrapping_mul(4).wrapping_add(64);
        // SAFETY: the offers take the first words of the cell's second line.
        unsafe { Claim::at(self.0.add(offset)) }
    }
}
