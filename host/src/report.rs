//! What each transport can do on this machine.

use std::ptr::NonNull;

use crate::{
    BulkPath, ByteSize, Context, Error, Result, Settings, TransportKind, Worker, os, shm, tcp,
};

/// What one transport can do on this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TransportInfo {
    /// Which it is.
    pub kind: TransportKind,
    /// Why it cannot be used, if it cannot.
    pub problem: Option<String>,
    /// Its limits and paths, each with a name, for people to read.
    pub facts: Vec<(&'static str, String)>,
}

/// Tries to start each transport with these settings, and reports on it. They come in the order in
/// which an endpoint tries them.
pub fn transports(settings: &Settings) -> Vec<TransportInfo> {
    let report = |&kind: &TransportKind| {
        let started = match settings.allows(kind) {
            true => start(kind, settings).map_err(|error| match error {
                Error::Unsupported { why, .. } => why,
                error => error.to_string(),
            }),
            false => Err("the `transports` setting leaves it out".into()),
        };
        let facts = facts(kind, settings, started.as_ref().ok());
        TransportInfo { kind, problem: started.err(), facts }
    };
    TransportKind::ALL.iter().map(report).collect()
}

fn start(kind: TransportKind, settings: &Settings) -> Result<Worker> {
    Context::with_settings(settings.clone().transports([kind]))?.worker()
}

fn facts(
    kind: TransportKind,
    settings: &Settings,
    worker: Option<&Worker>,
) -> Vec<(&'static str, String)> {
    let geometry = shm::geometry(settings);
    let payload_bytes = match kind {
        TransportKind::Tcp => tcp::PAYLOAD_BYTES,
        _ => geometry.payload_bytes as usize,
    };
    let mut facts = vec![
        ("sent before the receive", format!("up to {}", ByteSize(settings.eager_bytes()))),
        ("active message in place", format!("up to {}", ByteSize(payload_bytes))),
        (
            "credit of a peer",
            format!("{} messages, {}", settings.credit_messages, ByteSize(settings.credit_bytes)),
        ),
    ];
    match kind {
        TransportKind::Loopback => facts.extend([
            ("reaches", "the worker itself".into()),
            ("longer messages", BulkPath::Loopback.to_string()),
        ]),
        TransportKind::Shm => facts.extend([
            ("reaches", format!("up to {} workers on this machine", settings.max_peers)),
            (
                "longer messages",
                cross_memory(settings).map_or_else(
                    |why| format!("two copies, since {why}"),
                    |()| BulkPath::CrossMemory.to_string(),
                ),
            ),
            ("ring for quiet peers", format!("{} slots", geometry.shared_slots)),
            (
                "rings for busy peers",
                format!("{} of {} slots", geometry.lanes, geometry.lane_slots),
            ),
            (
                "fences in a send",
                if os::barrier() { "none" } else { "two, since membarrier is denied" }.into(),
            ),
        ]),
        TransportKind::Mlx5 => {
            facts.retain(|&(name, _)| name != "active message in place");
            facts.push(("longer messages", BulkPath::Rdma.to_string()));
            let mlx5 = worker.and_then(|worker| worker.engine.transport().mlx5());
            facts.extend(mlx5.into_iter().flat_map(|mlx5| mlx5.facts()));
        }
        TransportKind::Verbs => {
            facts.retain(|&(name, _)| name == "credit of a peer");
            facts.extend([
                ("reaches", "workers on the fabric that shm does not reach, and listeners".into()),
                ("longer messages", BulkPath::Rdma.to_string()),
            ]);
            let fabric = worker.and_then(|it| it.engine.transport().policy.fabric.as_ref().ok());
            facts.extend(fabric.into_iter().flat_map(|fabric| fabric.facts()));
        }
        TransportKind::Tcp => {
            let sockets = worker.into_iter().flat_map(|worker| worker.address().sockets());
            let ips: Vec<_> = sockets.map(|socket| socket.ip().to_string()).collect();
            let reach = match settings.fallback {
                true => "workers that shm does not reach, and listeners",
                false => "workers on other machines or without shm, and listeners",
            };
            facts.extend([
                ("reaches", reach.into()),
                ("longer messages", BulkPath::Socket.to_string()),
                ("advertises", if ips.is_empty() { "nothing".into() } else { ips.join(", ") }),
                ("a silent peer fails after", format!("{:?}", settings.peer_timeout)),
            ]);
        }
    }
    facts
}

/// Why processes here cannot copy each other's memory, as far as one can tell alone.
fn cross_memory(settings: &Settings) -> Result<(), String> {
    if !settings.shm_cross_memory {
        return Err("`shm_cross_memory` is off".into());
    }
    os::open_pidfd().map_err(|error| format!("pidfd_open fails: {error}"))?;
    let (source, mut copy) = ([0u8], [0u8]);
    let address = source.as_ptr().expose_provenance() as u64;
    // SAFETY: `copy` is ours to write.
    unsafe {
        os::read_process(std::process::id().cast_signed(), address, NonNull::from(&mut copy[..]))
    }
    .map_err(|error| format!("process_vm_readv fails: {error}"))?;
    match std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope") {
        Ok(scope) if scope.trim() != "0" => {
            Err(format!("kernel.yama.ptrace_scope is {}, unless privileged", scope.trim()))
        }
        _ => Ok(()),
    }
}
