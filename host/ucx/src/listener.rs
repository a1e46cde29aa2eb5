//! Listeners, and the clients that wait at them.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::net::SocketAddr;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use bellwire::Incoming;

use crate::abi::*;
use crate::sockaddr;
use crate::status::{Result, Status};
use crate::worker::{Turn, Worker};

/// A `ucp_listener_h` leads to one. Its worker has the socket.
struct Listener {
    worker: &'static Worker,
    address: SocketAddr,
}

#[derive(Clone, Copy)]
struct Handler {
    /// Takes an endpoint if the handler `accepts`, and otherwise a [`Caller`].
    callback: extern "C" fn(*const c_void, *mut c_void),
    argument: *mut c_void,
    accepts: bool,
}

struct Door {
    listener: *const Listener,
    socket: bellwire::Listener,
    handler: Handler,
    /// Clients that the handler has yet to see.
    unseen: VecDeque<Incoming>,
    /// Those that it has seen, of which the listener's end rejects any that still wait.
    seen: Vec<Weak<Caller>>,
}

impl Drop for Door {
    fn drop(&mut self) {
        self.seen.iter().filter_map(Weak::upgrade).for_each(|caller| drop(caller.take()));
    }
}

/// A `ucp_conn_request_h` is a count on one. Any thread may accept it, on any worker.
pub(crate) struct Caller {
    incoming: Mutex<Option<Incoming>>,
    remote: SocketAddr,
    client_id: Option<u64>,
}

impl Caller {
    /// # Safety
    ///
    /// The handle is null or is from a listener, and is not used again.
    pub(crate) unsafe fn from_handle(handle: *const c_void) -> Result<Arc<Self>> {
        // SAFETY: the caller's promise.
        (!handle.is_null())
            .then(|| unsafe { Arc::from_raw(handle.cast()) })
            .ok_or(Status::INVALID_PARAM)
    }

    /// The client, unless its listener has been destroyed.
    pub(crate) fn take(&self) -> Result<Incoming> {
        self.incoming.lock().unwrap_or_else(PoisonError::into_inner).take().ok_or(Status::REJECTED)
    }
}

/// A worker's listeners.
#[derive(Default)]
pub(crate) struct Listeners(Vec<Door>);

impl Listeners {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn busy_door(&mut self) -> Option<&mut Door> {
        self.0.iter_mut().find_map(|door| {
            door.unseen.extend(door.socket.try_next().ok().flatten());
            (!door.unseen.is_empty()).then_some(door)
        })
    }

    pub(crate) fn has_caller(&mut self) -> bool {
        self.busy_door().is_some()
    }

    fn next_caller(&mut self) -> Option<(Arc<Caller>, Handler)> {
        let door = self.busy_door()?;
        let incoming = door.unseen.pop_front()?;
        let (remote, client_id) =
            (incoming.remote(), incoming.data().try_into().ok().map(u64::from_le_bytes));
        let caller = Arc::new(Caller { incoming: Mutex::new(Some(incoming)), remote, client_id });
        door.seen.retain(|caller| caller.strong_count() != 0);
        door.seen.push(Arc::downgrade(&caller));
        Some((caller, door.handler))
    }
}

impl Turn {
    /// Runs a handler for each client that has come, and returns how many.
    pub(crate) fn answer_callers(&self) -> u32 {
        let mut count = 0;
        while let Some((caller, handler)) = self.with(|state| state.listeners.next_caller()) {
            let handle = match handler.accepts {
                // A client that has gone already is nobody's concern.
                true => self.accept(&caller).ok().map(|endpoint| endpoint.handle()),
                false => Some(Arc::into_raw(caller).cast()),
            };
            handle.inspect(|&handle| (handler.callback)(handle, handler.argument));
            count += 1;
        }
        count
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_create(
    worker: &'static Worker,
    params: Input<ucp_listener_params_t>,
    out: Out<Box<Listener>>,
) -> Status {
    Status::of(|| {
        let (callback, argument, accepts) = match (params.conn_handler(), params.accept_handler()) {
            (Some(handler), None) => (handler.cb, handler.arg, false),
            (None, Some(handler)) => (handler.cb, handler.arg, true),
            _ => (None, ptr::null_mut(), false),
        };
        let missing =
            || Status::INVALID_PARAM.because("a listener needs a `sockaddr` and one handler");
        let (address, callback) = params.sockaddr().zip(callback).ok_or_else(missing)?;
        // SAFETY: the caller's promise.
        let address = unsafe { sockaddr::read(address) }?;
        worker.turn().with(|state| {
            let socket = state.host.listen(address)?;
            let listener =
                &raw const **out.write(Box::new(Listener { worker, address: socket.address() }));
            let (handler, (unseen, seen)) =
                (Handler { callback, argument, accepts }, Default::default());
            state.listeners.0.push(Door { listener, socket, handler, unseen, seen });
            state.has_chores = true;
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_destroy(listener: Box<Listener>) {
    let is_another = |door: &Door| !ptr::eq(door.listener, &raw const *listener);
    listener.worker.turn().with(|state| state.listeners.0.retain(is_another));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_query(
    listener: &Listener,
    mut attr: Output<ucp_listener_attr_t>,
) -> Status {
    fill(attr.sockaddr(), sockaddr::store(listener.address));
    Status::OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_reject(
    _listener: *const c_void,
    caller: *const c_void,
) -> Status {
    // SAFETY: the caller's promise. The drop rejects the client.
    Status::of(|| unsafe { Caller::from_handle(caller) }.map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_conn_request_query(
    caller: &Caller,
    mut attr: Output<ucp_conn_request_attr_t>,
) -> Status {
    fill(attr.client_address(), sockaddr::store(caller.remote));
    match (attr.client_id(), caller.client_id) {
        (Some(_), None) => return Status::UNSUPPORTED,
        (out, id) => fill(out, id.unwrap_or(0)),
    }
    Status::OK
}
