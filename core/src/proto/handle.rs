//! Handles: an index into one of the worker's tables, and the generation of the entry there.

macro_rules! handle {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(u64);

        impl $name {
            /// A handle that no worker accepts.
            pub const NONE: Self = Self(u64::MAX);

            #[inline(always)]
            pub(super) const fn new(index: u32, generation: u32) -> Self {
                Self(((generation as u64) << 32) | index as u64)
            }

            /// The handle as a number, for a C caller or a table. Its low 32 bits count from 0, and no
            /// two live handles of a kind share them.
            #[inline(always)]
            pub const fn to_bits(self) -> u64 {
                self.0
            }

            /// The handle that a number stands for. A wrong one is merely stale.
            #[inline(always)]
            pub const fn from_bits(bits: u64) -> Self {
                Self(bits)
            }

            #[inline(always)]
            pub(super) const fn index(self) -> u32 {
                self.0 as u32
            }

            #[inline(always)]
            pub(super) const fn generation(self) -> u32 {
                (self.0 >> 32) as u32
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                write!(f, concat!(stringify!($name), "({}.{:x})"), self.index(), self.generation())
            }
        }
    };
}

handle! {
    /// A worker's connection to one peer. It means nothing to any other worker.
    EndpointId
}

handle! {
    /// An operation that has been accepted, until its completion is taken.
    RequestId
}

handle! {
    /// A message that has been claimed, until it is received or discarded.
    MessageId
}
