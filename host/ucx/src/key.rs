//! Keys to a peer's memory, once they have been unpacked.

use std::ffi::{c_int, c_void};

use bellwire::{Cause, Error, Key, Remote, raw};
use bellwire_core::proto::{self, RequestId};

use crate::abi::*;
use crate::address::packed;
use crate::endpoint::Endpoint;
use crate::request::Role;
use crate::state::State;
use crate::status::Status;

/// A `ucp_rkey_h` leads to one.
pub(crate) struct RemoteKey(Remote);

impl RemoteKey {
    /// The region, and the offset there of an address of its owner's. One below it is out of bounds.
    #[inline(always)]
    pub(crate) fn locate(&self, address: u64) -> (&proto::Remote, usize) {
        // SAFETY: whoever leaves an operation running calls `hold`.
        let route = unsafe { raw::route(&self.0) };
        (route, address.wrapping_sub(route.key().address()) as usize)
    }

    /// Keeps the mapping for an operation that is left running, even if the key is destroyed.
    pub(crate) fn hold(&self, state: &mut State, id: RequestId) {
        raw::hold(&mut state.host, &self.0, id);
    }

    /// No two keys stand for each other, so only those to one region on one connection are equal.
    fn rank(&self) -> impl Ord {
        (self.0.peer(), self.locate(0).0.key().to_bytes())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_rkey_unpack(
    endpoint: &'static Endpoint,
    bytes: *const u8,
    out: Out<Box<RemoteKey>>,
) -> Status {
    Status::of(|| {
        // SAFETY: the caller's promise.
        let key = Key::from_bytes(unsafe { packed(bytes, "key") }?).map_err(Error::from)?;
        let turn = endpoint.worker.turn();
        let remote = turn.with(|state| state.host.unpack(endpoint.peer(), &key));
        let judge = |error: Error| {
            turn.judge(Some(endpoint), Role::Access, error.cause().unwrap_or(Cause::StaleKey))
        };
        out.write(Box::new(RemoteKey(remote.map_err(judge)?)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_destroy(_key: Option<Box<RemoteKey>>) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_ptr(key: &RemoteKey, address: u64, out: Out<*mut u8>) -> Status {
    match (key.0.as_ptr(), key.locate(address).1) {
        (Some(start), offset) if offset < key.0.len() => {
            out.write(start.as_ptr().wrapping_add(offset));
            Status::OK
        }
        (Some(_), _) => Status::INVALID_ADDR,
        (None, _) => Status::UNREACHABLE,
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_compare(
    _worker: *const c_void,
    first: &RemoteKey,
    second: &RemoteKey,
    params: Option<&ucp_rkey_compare_params_t>,
    result: Option<Out<c_int>>,
) -> Status {
    let (Some(ucp_rkey_compare_params_t { field_mask: 0 }), Some(result)) = (params, result) else {
        return Status::INVALID_PARAM;
    };
    result.write(first.rank().cmp(&second.rank()) as c_int);
    Status::OK
}
