//! The engine under a worker, for bindings whose callers manage their own buffers. It is no part of
//! the API, and any release may change it.
//!
//! A binding that [watches](proto::Worker::watch) requests collects them itself. It uses none of the
//! worker's callbacks, sets, deadlines and futures, and arms the worker only when none is left.

use bellwire_core::proto::{self, Platform};

use crate::{Context, Remote, TransportKind, Worker};

/// How many bytes of an address or a key [`packed_len`] needs.
pub const PREFIX_BYTES: usize = 6;

/// The worker's engine.
///
/// # Safety
///
/// It is not replaced, and no request of the worker's own is ended or taken through it.
#[inline(always)]
pub unsafe fn engine(worker: &mut Worker) -> &mut proto::Worker<impl Platform + use<>> {
    &mut worker.engine
}

/// The worker's engine, to ask, and for operations through a mapping.
#[inline(always)]
pub fn engine_ref(worker: &Worker) -> &proto::Worker<impl Platform + use<>> {
    &worker.engine
}

/// Follows a use of the engine that came after [`Worker::arm`], and returns whether the descriptor will
/// still tell of the next work.
#[must_use]
pub fn arm_again(worker: &mut Worker) -> bool {
    worker.arm_engine()
}

/// Whether the worker has sent itself something that only a poll will find.
pub fn has_own_frames(worker: &Worker) -> bool {
    !worker.engine.transport().is_loopback_quiet()
}

/// A region as the engine takes it. An operation that is left running needs a [`hold`].
///
/// # Safety
///
/// No copy of it is used after `remote` has been dropped, except by operations that are held.
#[inline(always)]
pub unsafe fn route(remote: &Remote) -> &proto::Remote {
    &remote.route
}

/// Keeps a region's mapping for a request, even if `remote` is dropped.
pub fn hold(worker: &mut Worker, remote: &Remote, id: proto::RequestId) {
    let _ = worker.hold(remote, Ok(Some(id)));
}

/// Lets go of what was held, unless a request still needs it.
pub fn release(worker: &mut Worker) {
    worker.release_mappings();
}

/// The transports of a context, once for each device that they use.
pub fn devices(context: &Context) -> Vec<(TransportKind, String)> {
    let Ok(shared) = context.shared() else { return Vec::new() };
    let (settings, fabric) = (&shared.policy.settings, &shared.policy.fabric);
    let names = |kind| match kind {
        TransportKind::Mlx5 => {
            shared.policy.mlx5.iter().flat_map(|fabric| fabric.port_names()).take(1).collect()
        }
        TransportKind::Verbs => fabric.iter().flat_map(|fabric| fabric.port_names()).collect(),
        TransportKind::Tcp if settings.net_devices.is_empty() => vec!["all".into()],
        TransportKind::Tcp => settings.net_devices.clone(),
        _ => vec!["memory".into()],
    };
    let kinds = TransportKind::ALL.iter().filter(|&&kind| settings.allows(kind));
    kinds.flat_map(|&kind| names(kind).into_iter().map(move |name| (kind, name))).collect()
}

/// The whole length of the address or the key that starts so, unless it is not Bellwire's.
pub fn packed_len(prefix: [u8; PREFIX_BYTES]) -> Option<usize> {
    let [b'B', b'W', _kind, _version, low, high] = prefix else { return None };
    Some(u16::from_le_bytes([low, high]).into())
}
