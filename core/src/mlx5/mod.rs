//! The data path of a ConnectX NIC: send, receive and completion queues, usable alone.
//!
//! ```
//! use bellwire_core::mlx5::*;
//! use bellwire_hal::Coherent;
//!
//! # #[repr(align(4096))]
//! # struct Page([u8; 4096]);
//! # let page = || Box::into_raw(Box::new(Page([0; 4096]))).expose_provenance() as u64;
//! # let mut cq = Descriptor::new(QueueKind::Completion, 1, 64);
//! # (cq.ring, cq.record, cq.doorbell) = (page(), page(), page());
//! # let mut sq = Descriptor::new(QueueKind::RcSend, 2, 32);
//! # (sq.ring, sq.record, sq.doorbell, sq.cqn) = (page(), page(), page(), 1);
//! # let (cq_bytes, sq_bytes) = (cq.to_bytes(), sq.to_bytes());
//! # let remote = Remote { address: 0x1000, rkey: 7 };
//! // SAFETY: the loader made these queues for us alone, and keeps them for as long as we run.
//! let mut cq = unsafe { CompletionQueue::attach(&Descriptor::from_bytes(&cq_bytes)?, Coherent) }?;
//! // SAFETY: as above.
//! let mut sq = unsafe { SendQueue::attach(&Descriptor::from_bytes(&sq_bytes)?, &mut cq, Coherent) }?;
//!
//! let ticket = sq.post(Request::write(remote, Payload::inline(b"hello")).signalled())?;
//! while let Some(completion) = cq.poll() {
//!     sq.complete(&completion)?;
//!     completion.status()?;
//! }
//! assert!(sq.is_outstanding(ticket)); // This example has no NIC.
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Creating and connecting queues is the job of a control plane, which hands over a [`Descriptor`]
//! for each. `docs/mlx5.md` gives their format, and the evidence for each rule of the hardware. None
//! of this has run on an adapter.
//!
//! # Safety
//!
//! Only setting up is `unsafe`: attaching a queue, and vouching for memory in a [`Region`] or an
//! [`Sge`]. Nothing here frees what a NIC can reach, so dropping or forgetting a queue is harmless.
//!
//! To attach a queue, its descriptor must be *true*:
//!
//! - The ring and the doorbell record are initialised memory that stays valid while the queue is in
//!   use. Apart from the NIC, only this queue touches the ring and its own words of the record.
//! - The doorbell stays mapped for as long, unless the board rings through a call. No other queue
//!   uses a BlueFlame register that has halves.
//! - The queue is idle, at the descriptor's `start`.
//! - A request can name any remote key, this machine's too. Whoever grants remote access to memory
//!   answers for what the NIC may then do to it.
//!
//! What the NIC writes is not trusted: no completion can cause a panic or an access out of bounds.

mod address;
mod buffer;
mod completion;
mod cq;
mod descriptor;
mod failure;
mod receive;
mod request;
mod send;
mod shared_send;
mod wqe;

pub use address::{AddressVector, BadAddress, Path, Route};
pub use buffer::{Region, Remote, Sge};
pub use completion::{Completion, Operation, Scattered, Source, Stray};
pub use cq::{CompletionQueue, Wake};
pub use descriptor::{Capabilities, Descriptor, QueueKind, SetupError};
pub use failure::{Failure, Syndrome};
pub use receive::{ReceiveQueue, SharedReceiveQueue};
pub use request::{Fence, Masked, Operand, Payload, Request};
pub use send::SendQueue;
pub use shared_send::SharedSendQueue;
pub use wqe::{PostError, Ticket};
