//! The shortcut of a receive that finds no message waiting.

use bellwire::Filter;
use bellwire_core::proto::RecvBuffer;

use super::{Handle, Options, Owner, Request, Role};
use crate::datatype::Data;
use crate::worker::Worker;

impl Worker {
    /// Posts a receive into one piece of memory. It may decline, and has then done nothing.
    #[inline(always)]
    pub(crate) fn try_post(
        &'static self,
        options: &Options,
        data: Data,
        filter: Filter,
    ) -> Option<Handle> {
        let bytes = data.contiguous().filter(|_| !options.is_urgent)?;
        let (mut state, pool) = self.shortcut()?;
        (state.armed_by.is_none() && (options.memory.is_some() || pool.has_free())).then_some(())?;
        // SAFETY: the data is lent until the receive has ended.
        let id = state.engine().try_recv_watched(filter, unsafe { RecvBuffer::from_raw(bytes) })?;
        let (handle, owner) = match options.memory {
            Some(memory) => (Handle(memory), Owner::Nobody),
            None => (pool.pop()?, Owner::Client),
        };
        // SAFETY: the memory is the pool's and free, or the caller has lent it.
        unsafe { handle.request().write(Request::new(self, owner, options, Role::Receive, None)) };
        state.enter(id, handle);
        Some(handle)
    }
}
