//! An executable ConnectX, for testing an mlx5 driver without an adapter.
//!
//! A [`Fabric`] holds NICs. Each runs the WQEs in a driver's rings, checks keys, bounds and rights,
//! moves the bytes and writes CQEs. Here a queue pair writes to itself:
//!
//! ```
//! use bellwire_hal::{Board, Uar};
//! use bellwire_nic_model::*;
//!
//! #[repr(align(64))]
//! struct Memory([u8; 256]);
//!
//! static FABRIC: Fabric = Fabric::new();
//! let nic = FABRIC.add_nic(NicConfig::new(Address::Lid(1)))?;
//!
//! // One send block, one CQE, their doorbell records, and a buffer.
//! let memory: *mut [u8; 256] = &raw mut Box::leak(Box::new(Memory([0; 256]))).0;
//! let at = |offset| memory.expose_provenance() as u64 + offset;
//! // SAFETY: the memory is never freed, and this thread takes turns with the NIC.
//! let (qp, key) = unsafe {
//!     let cq = nic.create_cq(CqConfig::new(RingConfig::new(at(64), 1, 64, at(128))))?;
//!     let mut config = QpConfig::new(Transport::Rc);
//!     config.send = Some((RingConfig::new(at(0), 1, 64, at(136)), cq));
//!     (nic.create_qp(config)?, nic.register(KeyConfig::new(at(192), 64, Access::all()))?)
//! };
//! nic.connect(qp, nic.address(), qp)?;
//!
//! let doorbell = (0x08 << 32 | u64::from(qp) << 8 | 3).to_be_bytes();
//! let (address, key) = (at(192).to_be_bytes(), key.to_be_bytes());
//! let wqe = [&doorbell[..], &[0; 8], &address, &key, &[0; 4], &[0x80, 0, 0, 5], b"hello"].concat();
//! // SAFETY: no step is running.
//! let driver = unsafe { &mut *memory };
//! driver[..wqe.len()].copy_from_slice(&wqe);
//! driver[139] = 1;
//! nic.ring(Nic::UAR + Uar::BLUEFLAME, doorbell);
//!
//! FABRIC.settle();
//! assert_eq!(FABRIC.take_rejection(), None);
//! // SAFETY: no step is running.
//! assert_eq!(&unsafe { *memory }[192..197], b"hello");
//! # Ok::<(), Refused>(())
//! ```
//!
//! Call [`Fabric::step`] from the driver's thread for runs that repeat exactly, or in a loop on
//! another thread or core. When work fails, the driver gets the CQE that an adapter would give, and
//! [`Fabric::take_rejection`] names the [`Cause`]. [`Faults`] adds trouble from a seed.
//!
//! The model shares no code with Bellwire's driver. Its tests run WQEs recorded from the vendor's
//! driver. It has not been compared with an adapter: compression, masked atomics and the handling
//! of errors follow what rdma-core and UCX expect of one.
//!
//! # Limits
//!
//! - A fabric holds 64 NICs, 512 queue pairs, 256 completion queues, 128 shared receive queues and
//!   2,048 keys, in about 430 KiB.
//! - A send queue runs one request at a time, so a missing fence goes unnoticed.
//! - Where the sources leave room, it takes the harder reading. For example, a compressed entry may
//!   rest on a CQE from before its queue pair was reset.
//! - WQEs are always fetched from the ring, never taken from a BlueFlame copy.
//! - There are no packet sequence numbers, partitions or multicast groups, and one protection domain
//!   to a NIC.

#![no_std]

mod bus;
mod config;
mod cq;
mod doorbell;
mod engine;
mod error;
mod fabric;
mod faults;
mod keys;
mod nic;
mod qp;
mod receive;
mod ring;
mod table;
mod transfer;
mod wqe;

pub use config::{
    Access, Address, CqConfig, Doorbells, Features, KeyConfig, NicConfig, QpConfig, Receives,
    RingConfig, Transport,
};
pub use error::{Cause, Refused, Rejection};
pub use fabric::{Fabric, Step};
pub use faults::{Counters, Faults};
pub use nic::Nic;
pub use qp::QpState;

const _: () = assert!(size_of::<Fabric>() < 450 << 10);
