//! The typed collectives, each in a form that waits and one that does not.

use std::ops::Range;

use bellwire_core::coll::op::Operator;
use bellwire_core::coll::{Call, Kind, Root};

use super::reduction::reduction_by;
use super::{Buffers, Collective, Group, Output};
use crate::{Plain, Request, Result, Worker};

/// Each row has the two methods' names, the kind, the trait of the buffers, and the arguments that
/// come before and after those. An argument sets the field of its name in the call.
macro_rules! collectives {
    (@type root) => { impl Into<Root> };
    (@type operator) => { impl Operator<T> };
    (@type $ranges:ident) => { &[Range<usize>] };
    (@set $call:ident root $value:ident) => { $call.root = $value.into() };
    (@set $call:ident operator $value:ident) => { $call.reduction = Some(reduction_by($value)) };
    (@set $call:ident $ranges:ident $value:ident) => { $call.$ranges = $value };
    (@call $kind:ident $($argument:ident)*) => {{
        let mut call = Call::new(Kind::$kind);
        call.item_bytes = size_of::<T>();
        $(collectives!(@set call $argument $argument);)*
        call
    }};
    ($(
        $(#[$doc:meta])*
        $run:ident, $start:ident = $kind:ident($($root:ident)?; $bound:ident $(, $rest:ident)*);
    )+) => {$(
        $(#[$doc])*
        ///
        /// # Errors
        ///
        /// As for [`barrier`](Self::barrier).
        #[inline]
        pub fn $run<T: Plain>(
            &mut self,
            group: Group,
            $($root: collectives!(@type $root),)?
            buffers: impl $bound<T>,
            $($rest: collectives!(@type $rest),)*
        ) -> Result<()> {
            self.run_collective(group, &collectives!(@call $kind $($root)? $($rest)*), buffers)
        }

        #[doc = concat!("Starts [`", stringify!($run), "`](Self::", stringify!($run), ") without waiting.")]
        pub fn $start<T: Plain, B: $bound<T> + Send + 'static>(
            &mut self,
            group: Group,
            $($root: collectives!(@type $root),)?
            buffers: B,
            $($rest: collectives!(@type $rest),)*
        ) -> Request<B, Collective> {
            self.start_collective(group, &collectives!(@call $kind $($root)? $($rest)*), buffers)
        }
    )+};
}

impl Worker {
    /// Waits until every member has called it, or in an inter-group all on the other side.
    ///
    /// # Errors
    ///
    /// [`Error::Collective`](crate::Error::Collective) names the rank that has died, given up or
    /// made a call that does not fit. The group has then failed for good, on every member.
    #[inline(never)]
    pub fn barrier(&mut self, group: Group) -> Result<()> {
        const BARRIER: &Call<'_> = &Call::new(Kind::Barrier);
        // SAFETY: no bytes are lent.
        unsafe { self.run_inline(group, BARRIER, (None, (&mut [][..]).into())) }
    }

    /// Starts a [`barrier`](Self::barrier) without waiting.
    pub fn start_barrier(&mut self, group: Group) -> Request<(), Collective> {
        let nothing = (None, (&mut [][..]).into());
        // SAFETY: no bytes are lent.
        let started = unsafe { self.start_lent(group, &Call::new(Kind::Barrier), nothing) };
        self.duties.is_busy = true;
        self.request((), started.map(Some))
    }

    collectives! {
        /// Copies the root's items to every other rank's.
        broadcast, start_broadcast = Broadcast(root; Output);

        /// Puts each rank's input in its equal part of the root's output. In place, the root's own
        /// part is there already, and another rank's buffer is its input.
        gather, start_gather = Gather(root; Buffers);

        /// A [`gather`](Self::gather) into a range for each rank, which only the root gives.
        gatherv, start_gatherv = Gatherv(root; Buffers, output_ranges);

        /// Puts each equal part of the root's input in its rank's output. In place, the root's own
        /// part stays where it is, and another rank's buffer is its output.
        scatter, start_scatter = Scatter(root; Buffers);

        /// A [`scatter`](Self::scatter) from a range for each rank, which only the root gives.
        scatterv, start_scatterv = Scatterv(root; Buffers, input_ranges);

        /// A [`gather`](Self::gather) to every rank.
        allgather, start_allgather = Allgather(; Buffers);

        /// A [`gatherv`](Self::gatherv) to every rank.
        allgatherv, start_allgatherv = Allgatherv(; Buffers, output_ranges);

        /// A [`scatter`](Self::scatter) from every rank, each into its part of the outputs.
        alltoall, start_alltoall = Alltoall(; Buffers);

        /// An [`alltoall`](Self::alltoall) with ranges. In place, those of the output serve for both.
        alltoallv, start_alltoallv = Alltoallv(; Buffers, input_ranges, output_ranges);

        /// Combines the ranks' inputs, item by item, into the root's output. No other rank's is
        /// written. If the operator panics, the process aborts.
        reduce, start_reduce = Reduce(root; Buffers, operator);

        /// A [`reduce`](Self::reduce) to every rank, which all get the same bits.
        allreduce, start_allreduce = Allreduce(; Buffers, operator);

        /// A [`reduce`](Self::reduce) of which each rank gets its equal part. In place, that comes
        /// to the start of the buffer.
        reduce_scatter, start_reduce_scatter = ReduceScatter(; Buffers, operator);

        /// A [`reduce_scatter`](Self::reduce_scatter) with a range for each rank on our side.
        reduce_scatterv, start_reduce_scatterv = ReduceScatterv(; Buffers, input_ranges, operator);

        /// Gives each rank the reduction of the inputs up to its own.
        scan, start_scan = Scan(; Buffers, operator);

        /// Gives each rank the reduction of the inputs before its own. Rank 0's output is not written.
        exscan, start_exscan = Exscan(; Buffers, operator);
    }
}
