//! What Bellwire needs from a board: memory shared with a NIC, the doorbells that announce it, the
//! barriers between the two, and a clock.
//!
//! ```
//! use bellwire_hal::{Coherent, Dma, Record, Ring};
//!
//! #[repr(align(64))]
//! struct Memory([u8; 320]);
//!
//! let memory = Dma::from_static(&mut Box::leak(Box::new(Memory([0; 320]))).0, 0x8000_0000);
//! let (ring, record) = memory.split_at(256)?;
//! let (ring, record) = (Ring::new(ring)?, Record::new(record)?);
//!
//! ring.write(252, b"wraps round");
//! record.publish(&Coherent, 1);
//! assert_eq!(ring.window::<16>(0).load::<u8>(0), b's');
//! # Ok::<(), bellwire_hal::BadMemory>(())
//! ```
//!
//! A port implements [`Board`] and [`Clock`]. Most machines need only [`Coherent`].

#![no_std]
#![cfg_attr(
    not(test),
    deny(
        clippy::arithmetic_side_effects,
        clippy::expect_used,
        clippy::float_arithmetic,
        clippy::indexing_slicing,
        clippy::panic,
        clippy::unwrap_used
    )
)]

pub mod barrier;
mod board;
mod clock;
mod dma;
mod doorbell;
mod io;
mod ring;

pub use board::{Board, Coherent};
pub use clock::Clock;
pub use dma::{BadMemory, Dma};
pub use doorbell::{BlueFlame, Record, Uar};
pub use io::Word;
pub use ring::{Ring, Window};
