//! MPI's alltoallw: an exchange with a datatype for each rank.

use std::ops::Range;

use bellwire_core::coll::{Call, Kind};

use super::buffers::sealed::Lend;
use super::{Collective, Group, ranges};
use crate::datatype::{Pack, Unpack};
use crate::{Cause, Misuse, Request, Result, Worker};

/// The bytes of an [`alltoallw`](Worker::start_alltoallw), which have yet to be unpacked.
#[derive(Debug, Default)]
pub struct Arrived {
    sent: Vec<u8>,
    bytes: Vec<u8>,
    ranges: Vec<Range<usize>>,
}

impl Lend<u8> for Arrived {
    fn lend(&mut self) -> (Option<&[u8]>, &mut [u8]) {
        (Some(&self.sent), &mut self.bytes)
    }
}

impl Arrived {
    /// Unpacks what came from each rank.
    ///
    /// # Errors
    ///
    /// [`Cause::Datatype`], or [`Misuse::Length`] if they are not as long as was announced.
    pub fn unpack(&self, outputs: &mut [&mut dyn Unpack]) -> Result<()> {
        if !outputs.iter().map(|it| it.capacity()).eq(self.ranges.iter().map(Range::len)) {
            return Err(Cause::Misuse(Misuse::Length).into());
        }
        for (output, range) in outputs.iter_mut().zip(&self.ranges).filter(|(_, it)| !it.is_empty())
        {
            output.unpack(0, self.bytes[range.clone()].into()).map_err(Cause::from)?;
        }
        Ok(())
    }
}

fn zeros(ranges: &[Range<usize>]) -> Result<Vec<u8>, Cause> {
    let (len, mut bytes) = (ranges.last().map_or(0, |last| last.end), Vec::new());
    bytes.try_reserve_exact(len).map_err(|_| Cause::OutOfMemory)?;
    bytes.resize(len, 0);
    Ok(bytes)
}

fn pack(inputs: &mut [&mut dyn Pack], ranges: &[Range<usize>]) -> Result<Vec<u8>, Cause> {
    let mut bytes = zeros(ranges)?;
    for (input, range) in inputs.iter_mut().zip(ranges) {
        let mut offset = 0;
        while let room @ [_, ..] = &mut bytes[range.clone()][offset..] {
            let packed = Some(input.pack(offset, room)?).filter(|it| (1..=room.len()).contains(it));
            offset += packed.ok_or(Cause::Datatype)?;
        }
    }
    Ok(bytes)
}

impl Worker {
    /// An [`alltoall`](Self::alltoall) with a [datatype](crate::datatype) for each rank, on both ends.
    /// Each output must be filled exactly.
    ///
    /// # Errors
    ///
    /// As for [`barrier`](Self::barrier), or [`Cause::Datatype`] if an output does not unpack.
    pub fn alltoallw(
        &mut self,
        group: Group,
        inputs: &mut [&mut dyn Pack],
        outputs: &mut [&mut dyn Unpack],
    ) -> Result<()> {
        let lens: Vec<_> = outputs.iter().map(|output| output.capacity()).collect();
        let request = self.start_alltoallw(group, inputs, &lens);
        let (result, arrived) = self.wait(request);
        result.and_then(|()| arrived.unpack(outputs))
    }

    /// Starts an [`alltoallw`](Self::alltoallw) that expects so many bytes from each rank. The inputs
    /// are packed in this call, so the same memory can take the outputs, in place.
    pub fn start_alltoallw(
        &mut self,
        group: Group,
        inputs: &mut [&mut dyn Pack],
        output_lens: &[usize],
    ) -> Request<Arrived, Collective> {
        let input_ranges = ranges(inputs.iter().map(|input| input.packed_len()));
        let output_ranges = ranges(output_lens.iter().copied());
        let arrived = pack(inputs, &input_ranges).and_then(|sent| {
            Ok(Arrived { sent, bytes: zeros(&output_ranges)?, ranges: output_ranges.clone() })
        });
        // If the group is stale, the start says so.
        let arrived = arrived.inspect_err(|&cause| _ = self.revoke_for(group, cause));
        let mut call = Call::new(Kind::Alltoallv);
        (call.input_ranges, call.output_ranges) = (&input_ranges, &output_ranges);
        self.start_collective(group, &call, arrived.unwrap_or_default())
    }
}
