//! The shortcuts of a receive into one piece of memory. Each may decline, and has then done nothing.

use bellwire::Filter;
use bellwire_core::proto::RecvBuffer;

use super::{Handle, Owner, Request, Role, Unread};
use crate::datatype::Data;
use crate::status::Outcome;
use crate::worker::Worker;

impl Worker {
    /// Posts a receive that is not urgent, if no message is waiting. Its request is in `memory`, or else
    /// from the pool.
    #[inline(always)]
    pub(crate) fn try_post(
        &'static self,
        (options, memory): (impl Unread, Option<Handle>),
        data: Data,
        filter: Filter,
    ) -> Option<Handle> {
        let bytes = data.contiguous()?;
        // SAFETY: nothing here calls the client.
        let (state, pool) = unsafe { self.unmarked_shortcut() }?;
        let handle = memory.or_else(|| pool.next())?;
        // SAFETY: the data is lent until the receive has ended.
        let id = state.engine().try_recv_watched(filter, unsafe { RecvBuffer::from_raw(bytes) })?;
        let owner = if memory.is_some() { Owner::Nobody } else { Owner::Client };
        if memory.is_none() {
            // SAFETY: the engine does not use the pool, so it is still the next.
            unsafe { pool.take(handle) };
        }
        // SAFETY: the memory is the pool's and free, or the caller has lent it.
        unsafe { handle.request().write(Request::new(self, owner, &options.read(), false)) };
        state.enter(id, handle);
        Some(handle)
    }

    /// Starts a receive that is not urgent, for which a message may be waiting.
    #[inline(always)]
    pub(crate) fn try_recv_stored(
        &'static self,
        options: impl Unread,
        data: Data,
        filter: Filter,
    ) -> Option<Outcome> {
        let (bytes, turn) = (data.contiguous()?, self.unlocked_turn()?);
        // SAFETY: the data is lent until the receive has ended.
        let buffer = unsafe { RecvBuffer::from_raw(bytes) };
        turn.launch_lazily(
            (options, Role::Receive, None),
            #[inline(always)]
            |state| Ok(state.engine().recv_stored_now(filter, buffer)),
        )
    }
}
