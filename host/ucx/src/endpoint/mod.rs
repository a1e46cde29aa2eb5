//! Endpoints.
//!
//! Two workers have one connection, and any number of endpoints on it. Each side numbers those that it
//! makes, and two of one number are partners: they share a stream, and each is the other's way to reply.
//! A call to a listener makes a connection of its own, with one endpoint.

mod close;
mod query;
mod table;

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::net::SocketAddr;
use std::ptr;

use bellwire::{Cause, Endpoint as Peer, Outgoing, Refusal};

pub(crate) use self::table::Endpoints;
use crate::abi::*;
use crate::listener::Caller;
use crate::status::{Outcome, Result, Status};
use crate::text::Name;
use crate::worker::{Turn, Worker};
use crate::{address, sockaddr};

/// Marks the numbers of a worker's endpoints to itself that pair up with each other, in order.
const PAIRED: u32 = 1 << 31;

/// A `ucp_ep_h` leads to one. Its memory serves another endpoint once it is closed. Only a turn uses
/// its cells, or a call that may do without the worker's lock.
pub(crate) struct Endpoint {
    pub(crate) worker: &'static Worker,
    peer: Cell<Peer>,
    number: Cell<u32>,
    details: RefCell<Details>,
}

#[derive(Default)]
struct Details {
    name: Name,
    /// Whether the client has asked to be told of a peer's failure.
    is_watchful: bool,
    handler: Option<ucp_err_handler_t>,
    user_data: *mut c_void,
    /// The other end, if it has a connection of its own.
    remote: Option<SocketAddr>,
    call: Option<Outgoing>,
    /// Why its connection has ended, once that has been reported.
    failure: Option<Cause>,
    is_closing: bool,
    /// Whether it is among those that `ucp_stream_worker_poll` will give.
    is_readable: bool,
    /// What `ucp_ep_query` has said of it.
    devices: Vec<std::ffi::CString>,
}

impl Endpoint {
    pub(crate) fn handle(&self) -> *const c_void {
        ptr::from_ref(self).cast()
    }

    #[inline(always)]
    pub(crate) fn peer(&self) -> Peer {
        self.peer.get()
    }

    pub(crate) fn number(&self) -> u32 {
        self.number.get()
    }

    /// The number of its partner.
    #[inline(always)]
    pub(crate) fn partner(&self) -> u32 {
        self.number() ^ u32::from(self.number() & PAIRED != 0)
    }

    pub(crate) fn user_data(&self) -> *mut c_void {
        self.details.borrow().user_data
    }

    /// Whether it was made by a call to a listener.
    pub(crate) fn has_dialled(&self) -> bool {
        self.details.borrow().call.is_some()
    }

    /// Whether it waits for a listener's answer.
    pub(crate) fn is_dialling(&self) -> bool {
        self.details.borrow().call.as_ref().is_some_and(|call| call.answer().is_none())
    }

    /// Why a listener has not accepted it. The engine learns so only later.
    pub(crate) fn refusal(&self) -> Option<Cause> {
        let error = self.details.borrow().call.as_ref()?.answer()?.err()?;
        Some(error.cause().unwrap_or(Cause::Refused(Refusal::Rejected)))
    }

    /// Takes what may be changed after it has been made.
    fn adjust(&self, params: Input<ucp_ep_params_t>) {
        let mut details = self.details.borrow_mut();
        if let Some(handler) = params.err_handler() {
            (details.handler, details.user_data) = (Some(handler), handler.arg);
        }
        details.user_data = params.user_data().unwrap_or(details.user_data);
        details.name = Name::new(params.name(), || details.name.to_string());
    }
}

fn is_watchful(params: Input<ucp_ep_params_t>) -> Option<bool> {
    params.err_mode().map(|mode| mode != UCP_ERR_HANDLING_MODE_NONE)
}

impl Turn {
    /// Makes an endpoint of a client that is waiting at any worker's listener.
    pub(crate) fn accept(&self, caller: &Caller) -> Result<&'static Endpoint> {
        let incoming = caller.take()?;
        let remote = incoming.remote();
        let peer = self.with(|state| state.polling(|host| host.accept(incoming, &[])))?;
        let endpoint = self.new_endpoint(peer, false);
        endpoint.details.borrow_mut().remote = Some(remote);
        Ok(endpoint)
    }

    fn dial(&self, remote: SocketAddr, flags: u32) -> Result<&'static Endpoint> {
        let id = self.client_id.to_le_bytes();
        let data = if flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID == 0 { &[][..] } else { &id };
        let call = self.with(|state| state.polling(|host| host.dial(remote, data)))?;
        let endpoint = self.new_endpoint(call.endpoint(), false);
        let mut details = endpoint.details.borrow_mut();
        (details.remote, details.call) = (Some(remote), Some(call));
        Ok(endpoint)
    }

    fn create(&self, params: Input<ucp_ep_params_t>) -> Result<&'static Endpoint> {
        let flags = params.flags().unwrap_or(0);
        if flags & UCP_EP_PARAMS_FLAGS_CLIENT_SERVER != 0 {
            if params.local_sockaddr().is_some() {
                return Err(
                    Status::UNSUPPORTED.because("the routing table picks the local address")
                );
            }
            let missing =
                || Status::INVALID_PARAM.because("a client's endpoint needs a `sockaddr`");
            // SAFETY: the caller's promise.
            return self
                .dial(unsafe { sockaddr::read(params.sockaddr().ok_or_else(missing)?) }?, flags);
        }
        if let Some(caller) = params.conn_request() {
            // SAFETY: the caller's promise that it is from a listener, and has not been used.
            return self.accept(&*unsafe { Caller::from_handle(caller) }?);
        }
        // SAFETY: the caller's promise.
        let address = unsafe { address::read(params.address().unwrap_or_default()) }?;
        let peer = self.with(|state| state.polling(|host| host.connect(&address)))?;
        let is_paired = flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK != 0 && address == self.address;
        Ok(self.new_endpoint(peer, is_paired))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_create(
    worker: &'static Worker,
    params: Input<ucp_ep_params_t>,
    out: Out<&'static Endpoint>,
) -> Status {
    Status::of(|| {
        let turn = worker.turn();
        let endpoint = *out.write(turn.create(params)?);
        endpoint.details.borrow_mut().is_watchful = is_watchful(params).unwrap_or(false);
        endpoint.adjust(params);
        if log::log_enabled!(log::Level::Info) {
            log::info!("{}", turn.headline(endpoint));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_modify_nb(
    endpoint: &'static Endpoint,
    params: Input<ucp_ep_params_t>,
) -> Outcome {
    let _turn = endpoint.worker.turn();
    if params.address().is_some() || params.sockaddr().is_some() {
        return Status::INVALID_PARAM.because("an endpoint cannot be given another peer").into();
    }
    is_watchful(params).inspect(|&it| endpoint.details.borrow_mut().is_watchful = it);
    endpoint.adjust(params);
    Outcome::DONE
}
