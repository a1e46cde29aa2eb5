//! A context's ports, which its workers and regions share.

use std::io;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use bellwire_core::rcache::Access;
use bellwire_core::region::{Region, Rights};
use bellwire_core::transport::Key;
use ibverbs_sys::{IBV_ATOMIC_NONE, IBV_EVENT_COMM_EST, IBV_EVENT_QP_LAST_WQE_REACHED};

use super::cost::Cost;
use super::device::{Mr, Notice};
use super::port::{Port, survey};
use super::wire::PAYLOAD_BYTES;
use crate::lock::lock;
use crate::os::{self, Bell};
use crate::{ByteSize, Error, Result, Settings, TransportKind};

/// What keeps a region open to the device.
pub(crate) type Pinned = Mr;

#[derive(Debug)]
pub(crate) struct Fabric {
    /// The first carries frames and accesses, and all carry large messages.
    pub(crate) ports: Vec<Port>,
    pub(crate) settings: Settings,
    /// Why each other port is not used.
    passed_over: Vec<String>,
    inboxes: Mutex<Vec<Weak<Inbox>>>,
    has_fallen: AtomicBool,
    has_failed_to_pin: AtomicBool,
}

/// The notices that a worker has yet to see, each with the index of its port.
#[derive(Debug)]
pub(crate) struct Inbox {
    notices: Mutex<Vec<(usize, Notice)>>,
    has_any: AtomicBool,
    bell: Arc<Bell>,
}

impl Inbox {
    pub(super) fn has_any(&self) -> bool {
        self.has_any.load(Relaxed)
    }

    pub(crate) fn take(&self) -> Vec<(usize, Notice)> {
        let mut notices = lock(&self.notices);
        self.has_any.store(false, Relaxed);
        std::mem::take(&mut notices)
    }

    pub(super) fn put(&self, port: usize, notice: Notice) {
        let mut notices = lock(&self.notices);
        let is_same = |(at, old): &(usize, Notice)| {
            (*at, old.kind, old.subject) == (port, notice.kind, notice.subject)
        };
        if !notices.iter().any(is_same) {
            notices.push((port, notice));
        }
        // ORDERING: the lock orders the notices, and the bell this flag.
        self.has_any.store(true, Relaxed);
        self.bell.ring();
    }
}

impl Fabric {
    pub(crate) fn open(settings: &Settings) -> Result<Self> {
        let ((ports, passed_over), settings) = (survey(settings)?, settings.clone());
        let (inboxes, has_fallen, has_failed_to_pin) = Default::default();
        Ok(Self { ports, settings, passed_over, inboxes, has_fallen, has_failed_to_pin })
    }

    /// Whether frames may travel over the socket while a link is not on the fabric.
    pub(super) fn may_use_tcp(&self) -> bool {
        self.settings.allows(TransportKind::Tcp)
    }

    /// Whether a link on which RDMA has failed to start may go on over its socket.
    pub(crate) fn fall(&self, why: &str) -> bool {
        let may_fall = self.may_use_tcp() && self.settings.fallback;
        if !may_fall {
            log!(Warn, "cannot reach a peer by RDMA: {why}");
        } else if !self.has_fallen.swap(true, Relaxed) {
            log!(Warn, "using TCP for a peer that has RDMA, since that fails: {why}");
        }
        may_fall
    }

    /// Whether the first port's device runs 64-bit atomics, on words in the CPU's byte order.
    pub(crate) fn has_atomics(&self) -> bool {
        self.ports[0].pd.device.limits.atomic_cap != IBV_ATOMIC_NONE
    }

    /// Lets peers' devices put to and get from a region, and if it `runs_atomics` do that too, until
    /// the result is dropped.
    ///
    /// # Errors
    ///
    /// If it cannot be pinned and the settings forbid a slower path.
    ///
    /// # Safety
    ///
    /// `bytes` are the region's, and the result is dropped before they go back to their owner.
    pub(crate) unsafe fn pin(
        &self,
        region: &mut Region,
        bytes: NonNull<[u8]>,
        runs_atomics: bool,
    ) -> Result<Option<Pinned>> {
        let mut rights = region.key().rights();
        rights.set(Rights::ATOMIC, runs_atomics && rights.contains(Rights::ATOMIC));
        if bytes.is_empty() || rights.is_empty() {
            return Ok(None);
        }
        // SAFETY: the region's rights are what its owner allows the holders of its key.
        match unsafe { self.register(bytes, rights) }.map_err(Error::system("pin a region")) {
            Ok((pinned, key)) => {
                region.set_device(key, runs_atomics);
                Ok(Some(pinned))
            }
            Err(error) if self.may_use_tcp() && self.settings.fallback => {
                let is_first = !self.has_failed_to_pin.swap(true, Relaxed);
                let level = if is_first { log::Level::Warn } else { log::Level::Info };
                log!(at level, "a region will be served by its owner's progress: {error}");
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// # Safety
    ///
    /// The holders of the key may do to `bytes` what `rights` allow, until the result is dropped.
    pub(super) unsafe fn register(
        &self,
        bytes: NonNull<[u8]>,
        rights: Rights,
    ) -> io::Result<(Pinned, Key)> {
        let mut access = Access::empty();
        access.set(Access::REMOTE_READ, rights.contains(Rights::READ));
        access.set(Access::LOCAL_WRITE | Access::REMOTE_WRITE, rights.contains(Rights::WRITE));
        if rights.contains(Rights::ATOMIC) {
            access |= Access::LOCAL_WRITE | Access::REMOTE_ATOMIC;
        }
        // A device soon gives a key out again, and an allocator an address. So that an old key reaches
        // no new memory, the device knows each region by its address plus a random number of GiB.
        let shift = u64::from(u32::from_ne_bytes(os::random()?)) << 30;
        let start = bytes.as_ptr().expose_provenance();
        // SAFETY: the caller's promise.
        let pinned =
            unsafe { Mr::shifted(&self.ports[0].pd, start..start + bytes.len(), access, shift) }?;
        let key = [pinned.rkey.into(), shift];
        Ok((pinned, key))
    }

    /// The longest message that a lane of this cost sends before its receive.
    pub(super) fn eager_bytes(&self, lane: Cost) -> usize {
        self.settings.rendezvous_threshold.unwrap_or_else(|| lane.eager_bytes())
    }

    pub(crate) fn subscribe(&self, bell: &Arc<Bell>) -> Arc<Inbox> {
        let (notices, has_any) = Default::default();
        let inbox = Arc::new(Inbox { notices, has_any, bell: Arc::clone(bell) });
        let mut inboxes = lock(&self.inboxes);
        inboxes.retain(|inbox| inbox.strong_count() != 0);
        inboxes.push(Arc::downgrade(&inbox));
        inbox
    }

    /// Passes what the devices have said on to every worker. Whichever looks first does it for all.
    pub(crate) fn read_notices(&self) {
        for device in self.ports.iter().map(|port| &port.pd.device) {
            while let Some(notice) = device.next_notice() {
                match notice.kind {
                    // Only mlx5 resets queue pairs, for which it awaits this.
                    IBV_EVENT_QP_LAST_WQE_REACHED if self.settings.mlx5 => {}
                    IBV_EVENT_COMM_EST | IBV_EVENT_QP_LAST_WQE_REACHED => continue,
                    _ => log!(Warn, "{} reports: {}", device.name, notice.text),
                }
                let ports =
                    (0..).zip(&self.ports).filter(|it| Arc::ptr_eq(&it.1.pd.device, device));
                let inboxes = lock(&self.inboxes);
                for inbox in inboxes.iter().filter_map(Weak::upgrade) {
                    ports.clone().for_each(|(index, _)| inbox.put(index, notice.clone()));
                }
            }
        }
    }

    #[cfg(feature = "unstable-raw")]
    pub(crate) fn port_names(&self) -> Vec<String> {
        self.ports.iter().map(Port::to_string).collect()
    }

    /// For [`TransportInfo`](crate::TransportInfo). The sizes are for a peer with ports like ours.
    pub(crate) fn facts(&self) -> Vec<(&'static str, String)> {
        let lanes: Vec<_> = self.ports.iter().map(|port| port.cost.to(port.cost)).collect();
        let mut facts = vec![
            ("sent before the receive", format!("up to {}", ByteSize(self.eager_bytes(lanes[0])))),
            ("active message in place", format!("up to {}", ByteSize(PAYLOAD_BYTES))),
        ];
        let stripe_bytes = lanes.get(1).and_then(|&second| lanes[0].stripe_bytes(second));
        facts.extend(stripe_bytes.map(|it| ("over two ports", format!("from {}", ByteSize(it)))));
        let roles = ["port for all messages", "port for long messages"];
        facts.extend(roles.into_iter().zip(self.ports.iter().map(Port::describe)));
        facts.extend(self.passed_over.iter().map(|why| ("passed over", why.clone())));
        facts
    }
}
