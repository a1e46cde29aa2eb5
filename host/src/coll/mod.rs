//! Collectives: what their calls take, and how to add algorithms.
//!
//! The calls themselves are methods of [`Worker`](crate::Worker), on a [`Group`].
//! `docs/collectives.md` is their manual.

mod buffers;
mod calls;
mod company;
mod crowd;
mod directory;
mod group;
mod packed;
mod reduction;
mod run;
mod state;
mod trace;
mod wait;
mod world;

pub use bellwire_core::coll::{
    Beneath, Event, Failure, GroupId, INTERFACE_VERSION, Kind, Parts, Peer, Provider,
    ProviderError, Root, Schedule, Shape, Span, Task, Team,
};

pub use self::buffers::{Buffers, Input, Output, ranges};
pub use self::group::Group;
pub use self::packed::Arrived;
pub use self::run::Collective;
pub(crate) use self::state::Groups;
pub use self::world::World;

/// MPI's operators, and the trait of all.
pub mod op {
    pub use bellwire_core::coll::op::{
        And, BitAnd, BitOr, BitXor, Located, Max, MaxLoc, Min, MinLoc, Operator, Or, Product, Sum,
        Xor,
    };
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/collectives.md")]
struct Manual;
