//! What an endpoint says about itself.

use std::ffi::CString;
use std::net::SocketAddr;

use bellwire::{Explanation, TransportKind};

use super::Endpoint;
use crate::abi::*;
use crate::context::transport_name;
use crate::request::Role;
use crate::sockaddr;
use crate::status::{Result, Status};
use crate::text::File;
use crate::worker::Turn;

impl Turn {
    pub(crate) fn explain(&self, endpoint: &Endpoint) -> Result<Explanation> {
        self.with(|state| state.host.explain(endpoint.peer())).map_err(|error| {
            match error.cause() {
                Some(cause) => self.judge(Some(endpoint), Role::Access, cause),
                None => error.into(),
            }
        })
    }

    pub(super) fn headline(&self, endpoint: &Endpoint) -> String {
        let id = self.with(|state| state.host.peer_id(endpoint.peer())).ok().flatten();
        let (name, remote) = (endpoint.details.borrow().name, endpoint.details.borrow().remote);
        let peer =
            remote.map(|it| it.to_string()).or(id.map(|it| it.to_string())).unwrap_or_default();
        match self.explain(endpoint).map(|path| path.transport) {
            Ok(TransportKind::Loopback) => format!("endpoint {name} leads to {peer} over self"),
            Ok(transport) => format!("endpoint {name} leads to {peer} over {transport}"),
            Err(_) => format!("endpoint {name} has failed"),
        }
    }

    /// Our end of an endpoint's own connection.
    fn local_address(&self, endpoint: &Endpoint) -> Result<SocketAddr> {
        endpoint.details.borrow().remote.ok_or(Status::NOT_CONNECTED)?;
        // A connection that has just been accepted is the worker's only after a poll.
        self.with(|state| state.serve());
        self.explain(endpoint)?.local.ok_or(Status::NOT_CONNECTED)
    }

    /// Fills the caller's list, and returns how many entries it has then.
    ///
    /// # Safety
    ///
    /// The list has the room that it states.
    unsafe fn list_transports(&self, endpoint: &Endpoint, list: ucp_transports_t) -> Result<u32> {
        let path = self.explain(endpoint)?;
        let devices = &mut endpoint.details.borrow_mut().devices;
        // The client may keep the names until it closes the endpoint.
        if devices.is_empty() {
            *devices = match path.transport {
                TransportKind::Verbs | TransportKind::Mlx5 => {
                    path.ports.into_iter().flat_map(CString::new).collect()
                }
                TransportKind::Tcp => vec![c"network".into()],
                _ => vec![c"memory".into()],
            };
        }
        let count = list.num_entries.min(devices.len() as u32);
        for (index, device) in devices.iter().take(count as usize).enumerate() {
            let entry = ucp_transport_entry_t {
                transport_name: transport_name(path.transport).as_ptr(),
                device_name: device.as_ptr(),
            };
            let len = list.entry_size.min(size_of_val(&entry));
            // SAFETY: the caller's promise, and no more is written than an entry of its has.
            unsafe {
                list.entries
                    .byte_add(index * list.entry_size)
                    .cast::<u8>()
                    .copy_from((&raw const entry).cast(), len)
            };
        }
        Ok(count)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_query(
    endpoint: &'static Endpoint,
    mut attr: Output<ucp_ep_attr_t>,
) -> Status {
    Status::of(|| {
        let turn = endpoint.worker.turn();
        fill(attr.name(), endpoint.details.borrow().name);
        fill(attr.user_data(), endpoint.user_data());
        if let Some(list) = attr.input().transports() {
            // SAFETY: the caller's promise.
            let num_entries = unsafe { turn.list_transports(endpoint, list) }?;
            fill(attr.transports(), ucp_transports_t { num_entries, ..list });
        }
        if let Some(out) = attr.remote_sockaddr() {
            out.write(sockaddr::store(
                endpoint.details.borrow().remote.ok_or(Status::NOT_CONNECTED)?,
            ));
        }
        if let Some(out) = attr.local_sockaddr() {
            out.write(sockaddr::store(turn.local_address(endpoint)?));
        }
        Ok(())
    })
}

/// Clients use the estimate to tell near peers from far ones. It is nominal: nothing is measured.
#[unsafe(no_mangle)]
extern "C" fn ucp_ep_evaluate_perf(
    endpoint: &'static Endpoint,
    param: Input<ucp_ep_evaluate_perf_param_t>,
    mut attr: Output<ucp_ep_evaluate_perf_attr_t>,
) -> Status {
    Status::of(|| {
        let (len, out) =
            param.message_size().zip(attr.estimated_time()).ok_or(Status::INVALID_PARAM)?;
        let (seconds, bytes_per_second) = match endpoint.worker.turn().explain(endpoint)?.transport
        {
            TransportKind::Loopback => (5e-8, 2e10),
            TransportKind::Shm => (2e-7, 1.5e10),
            TransportKind::Tcp => (2e-5, 1e9),
            _ => (2e-6, 1e10),
        };
        out.write(seconds + len as f64 / bytes_per_second);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_print_info(endpoint: &'static Endpoint, file: File) {
    let turn = endpoint.worker.turn();
    let path = turn.explain(endpoint).map(|path| path.to_string()).unwrap_or_default();
    file.describe(&format!("UCP {}\n{path}", turn.headline(endpoint)));
}
