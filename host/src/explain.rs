//! The path that an endpoint's messages take, and why no other.

use std::fmt;
use std::net::SocketAddr;

use bellwire_core::transport::Transport;

use crate::choice::Policy;
use crate::{ByteSize, Endpoint, Result, TransportKind, Worker};

/// How messages travel to one peer. `Display` prints it for people.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Explanation {
    /// The transport that carries them.
    pub transport: TransportKind,
    /// The other end of a TCP connection, once that stands.
    pub remote: Option<SocketAddr>,
    /// Our end of it.
    pub local: Option<SocketAddr>,
    /// The RDMA ports in use. The first carries all messages, and long ones are spread over all.
    pub ports: Vec<String>,
    /// The longest tagged message that is sent before its receive is posted.
    pub eager_bytes: usize,
    /// How the next longer one will be fetched. Over shared memory it is the ring until the handshake
    /// has ended, and again once the system has denied a copy.
    pub bulk_path: BulkPath,
    /// The size from which that uses all the ports, if there are several.
    pub stripe_bytes: Option<usize>,
    /// Each other transport, and why it is not used.
    pub passed_over: Vec<(TransportKind, String)>,
}

/// How a long message gets here from a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BulkPath {
    /// One copy within this worker.
    Loopback,
    /// One copy, by `process_vm_readv` here and `process_vm_writev` there.
    CrossMemory,
    /// Two copies, through shared memory. The log says why, at the `info` level.
    Ring,
    /// Through a socket, from the sender's buffer straight into the receiver's.
    Socket,
    /// The receiver's RDMA device reads the sender's buffer, and neither CPU copies it.
    Rdma,
}

impl fmt::Display for BulkPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Loopback => "one copy",
            Self::CrossMemory => "one copy, shared by both sides",
            Self::Ring => "two copies, through shared memory",
            Self::Socket => "through the socket, straight into place",
            Self::Rdma => "read in place by the device",
        })
    }
}

/// A link's way over an RDMA fabric.
#[derive(Debug, Default)]
pub(crate) struct Route {
    pub(crate) ports: Vec<String>,
    pub(crate) stripe_bytes: Option<usize>,
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.transport)?;
        self.remote.iter().try_for_each(|remote| write!(f, " to {remote}"))?;
        if !self.ports.is_empty() {
            write!(f, " through {}", self.ports.join(" and "))?;
        }
        write!(f, "\n  up to {}: sent before the receive", ByteSize(self.eager_bytes))?;
        write!(f, "\n  longer: {}", self.bulk_path)?;
        if let Some(bytes) = self.stripe_bytes {
            write!(f, "\n  from {}: through both ports at once", ByteSize(bytes))?;
        }
        self.passed_over.iter().try_for_each(|(kind, why)| write!(f, "\n  not {kind}: {why}"))
    }
}

impl Worker {
    /// The path of a message of each size to `peer`, and why the other transports lost.
    ///
    /// ```
    /// # let mut worker = bellwire::Context::new()?.worker()?;
    /// # let peer = worker.connect(&worker.address().clone())?;
    /// println!("{}", worker.explain(peer)?);
    /// # Ok::<(), bellwire::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Why the endpoint has ended.
    pub fn explain(&self, peer: Endpoint) -> Result<Explanation> {
        let (link, transports) = (self.link(peer)?, self.engine.transport());
        let transport = transports.kind_of(link);
        let route = transports.tcp().ok().filter(|tcp| tcp.has(link)).map(|tcp| tcp.route(link));
        let mlx5 = transports.mlx5().filter(|mlx5| mlx5.has(link));
        let not_our_choice =
            mlx5.map_or("a listener or the peer chose TCP", |_| "the peer chose mlx5");
        let why_not = |kind| match kind {
            _ if !transports.policy.allows(kind) => Policy::left_out(kind),
            TransportKind::Loopback => "the peer is another worker".into(),
            TransportKind::Shm if route.is_some() || mlx5.is_some() => {
                transports.why_not_shm(link).unwrap_or(not_our_choice).into()
            }
            TransportKind::Mlx5 => match (&transports.policy.mlx5, &route) {
                (Err(why), _) => why.clone(),
                (_, Some(_)) => transports.why_not_mlx5(link).unwrap_or(not_our_choice).into(),
                _ => format!("{transport} is faster"),
            },
            TransportKind::Verbs => match (&transports.policy.fabric, &route) {
                (Err(why), _) => why.clone(),
                (_, Some(Err(why))) => (*why).into(),
                _ => format!("{transport} is faster"),
            },
            _ => format!("{transport} is faster"),
        };
        let others = TransportKind::ALL.iter().filter(|&&kind| kind != transport);
        let passed_over = others.map(|&kind| (kind, why_not(kind))).collect();
        let Route { ports, stripe_bytes } = route.and_then(Result::ok).unwrap_or_default();
        let (local, remote) = transports.tcp().ok().and_then(|tcp| tcp.ends(link)).unzip();
        let bulk_path = match (transport, transports.shm()) {
            (TransportKind::Loopback, _) => BulkPath::Loopback,
            (TransportKind::Verbs | TransportKind::Mlx5, _) => BulkPath::Rdma,
            (TransportKind::Tcp, _) => BulkPath::Socket,
            (_, Some(shm)) if shm.can_get(link) => BulkPath::CrossMemory,
            _ => BulkPath::Ring,
        };
        Ok(Explanation {
            transport,
            remote,
            local,
            ports: mlx5.map_or(ports, |mlx5| vec![mlx5.port()]),
            eager_bytes: transports.policy.settings.eager_bytes().min(transports.eager_bytes(link)),
            bulk_path,
            stripe_bytes,
            passed_over,
        })
    }
}
