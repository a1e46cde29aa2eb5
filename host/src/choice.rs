//! Which transports a context may use, and what it does when the fastest does not lead to a peer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bellwire_core::transport::Link;

use crate::address::Doorway;
use crate::verbs::Fabric;
use crate::{Address, Error, Result, Settings, TransportKind, mlx5, os};

#[derive(Debug)]
pub(crate) struct Policy {
    pub(crate) settings: Settings,
    /// The RDMA ports, or why there are none.
    pub(crate) fabric: Result<Arc<Fabric>, String>,
    /// The ports that are driven directly instead, or why none is.
    pub(crate) mlx5: Result<Arc<Fabric>, String>,
    has_fallen: AtomicBool,
}

impl Policy {
    /// A lack of RDMA is an error only if the settings name a device, or leave nothing in its place.
    pub(crate) fn new(settings: Settings) -> Result<Self> {
        let allows = |kind| settings.allows(kind);
        let is_needed = !allows(TransportKind::Tcp) || !settings.rdma_devices.is_empty();
        let is_off = "our `mlx5` setting is off";
        let mlx5 = match allows(TransportKind::Mlx5) {
            false => Err(Self::left_out(TransportKind::Mlx5)),
            true if settings.mlx5 => Ok(Arc::new(mlx5::open_fabric(&settings)?)),
            true if allows(TransportKind::Verbs) || allows(TransportKind::Tcp) => {
                Err(is_off.into())
            }
            true => return Err(mlx5::unsupported(is_off)),
        };
        let may_use_verbs = allows(TransportKind::Verbs) && mlx5.is_err();
        let fabric = match may_use_verbs.then(|| Fabric::open(&settings)) {
            None if mlx5.is_ok() => Err("our `mlx5` setting takes its place".into()),
            None => Err(Self::left_out(TransportKind::Verbs)),
            Some(Err(Error::Unsupported { why, .. })) if !is_needed => {
                warn_of_idle_adapter(&why);
                Err(why)
            }
            Some(opened) => Ok(Arc::new(opened?)),
        };
        Ok(Self { settings, fabric, mlx5, has_fallen: AtomicBool::new(false) })
    }

    /// The ports with which regions are registered, whichever transport drives them.
    pub(crate) fn ports(&self) -> Option<&Fabric> {
        self.fabric.as_deref().or(self.mlx5.as_deref()).ok()
    }

    pub(crate) fn has_nic_atomics(&self) -> bool {
        self.mlx5.as_ref().is_ok_and(|fabric| fabric.has_atomics())
    }

    pub(crate) fn left_out(kind: TransportKind) -> String {
        format!("our `transports` setting leaves out {kind}")
    }

    pub(crate) fn allows(&self, kind: TransportKind) -> bool {
        self.settings.allows(kind)
    }

    pub(crate) fn require(&self, kind: TransportKind) -> Result<()> {
        self.allows(kind).then_some(()).ok_or_else(|| Error::Unreachable(Self::left_out(kind)))
    }

    /// Connects over TCP to a peer that shared memory does not reach, and returns the best account of
    /// why it does not. That is a fall if the peer is on this machine and neither side asked for it.
    pub(crate) fn fall(
        &self,
        ours: &Address,
        theirs: &Address,
        mut why: String,
        connect: impl FnOnce() -> Result<Link>,
    ) -> Result<(Link, String)> {
        let is_remote = theirs.is_on_another_machine_than(ours);
        let is_fall =
            !is_remote && self.allows(TransportKind::Shm) && theirs.doorway() != Doorway::None;
        if is_remote {
            why = "it is on another machine".into();
        }
        let unreachable = |other: &str| Error::Unreachable(format!("shm: {why}; tcp: {other}"));
        if is_fall && !self.settings.fallback {
            return Err(unreachable("our `fallback` setting is off"));
        }
        let link = connect().map_err(|error| match error {
            Error::Unreachable(other) => unreachable(&other),
            error => error,
        })?;
        if is_fall && !self.has_fallen.swap(true, Relaxed) {
            log!(Warn, "trying TCP for a peer on this machine, since shared memory fails: {why}");
        }
        Ok((link, why))
    }
}

/// A program that was built for RDMA would otherwise run slowly without a word. It warns once.
fn warn_of_idle_adapter(why: &str) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    if cfg!(feature = "verbs") && os::has_rdma_device() && !HAS_WARNED.swap(true, Relaxed) {
        log!(Warn, "using TCP, since verbs can use no RDMA device that the kernel lists: {why}");
    }
}
