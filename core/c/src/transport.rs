//! A worker's back end, chosen when the worker is made.

use core::alloc::Layout;
use core::ptr::NonNull;

use bellwire_core::rcache::Invalidations;
use bellwire_core::transport::mlx5::{ADDRESS_BYTES, Mlx5};
use bellwire_core::transport::{
    Access, AccessError, Event, Full, Gather, GetError, Glance, Header, Key, Link, Loopback,
    Transport,
};
use bellwire_core::{Error, Refusal, View};

use crate::argument::sized;
use crate::mlx5::control::Callbacks;
use crate::object::Storage;
use crate::status::*;
use crate::worker::bw_worker_options;
use crate::{BW_BACKEND_LOOPBACK, BW_BACKEND_MLX5, bw_has_backend};

/// The second field is of a type without values if the back end is built out. The compiler then
/// drops its code and its size, and still checks it.
#[allow(clippy::large_enum_variant, reason = "there is no heap to box it in")]
pub(crate) enum Backend {
    Loopback(Loopback<Storage>, HasLoopback),
    Mlx5(Mlx5<Callbacks, Storage>, HasMlx5),
}

type HasLoopback = core::cfg_select! { feature = "loopback" => (), _ => core::convert::Infallible };
type HasMlx5 = core::cfg_select! { feature = "mlx5" => (), _ => core::convert::Infallible };
const HAS_LOOPBACK: Option<HasLoopback> =
    core::cfg_select! { feature = "loopback" => Some(()), _ => None };
const HAS_MLX5: Option<HasMlx5> = core::cfg_select! { feature = "mlx5" => Some(()), _ => None };

macro_rules! either {
    ($backend:expr, $($call:tt)*) => {
        match $backend {
            Backend::Loopback(transport, _) => transport.$($call)*,
            Backend::Mlx5(transport, _) => transport.$($call)*,
        }
    };
}

/// The worker's tables for one peer and a few requests, and a pool for the headers that it queues.
const TABLES_BYTES: usize = 48 << 10;
/// The loopback's ring and exposures.
const LOOPBACK_BYTES: usize = 66 << 10;
/// The mlx5 transport's tables: for each send queue, and for each frame buffer.
const QUEUE_BYTES: usize = 1 << 10;
const BUFFER_BYTES: usize = 256;

impl Backend {
    /// Room for what a worker allocates up to its first messages.
    ///
    /// # Safety
    ///
    /// The header's rules.
    pub(crate) unsafe fn allowance(options: &bw_worker_options) -> Result<Layout> {
        let bytes = match options.backend {
            backend if !bw_has_backend(backend) => return Err(BW_ERR_UNSUPPORTED),
            BW_BACKEND_LOOPBACK => LOOPBACK_BYTES,
            _ => {
                // SAFETY: the caller's promise.
                let mlx5 = unsafe { sized(options.mlx5) }?;
                let config = mlx5.config()?;
                let buffers =
                    mlx5.buffers.len.checked_div(config.buffer_bytes as usize).unwrap_or(0);
                let queues = usize::from(config.initiators).wrapping_add(2);
                buffers
                    .saturating_mul(BUFFER_BYTES)
                    .saturating_add(queues.wrapping_mul(QUEUE_BYTES))
            }
        };
        Layout::array::<u8>(bytes.saturating_add(TABLES_BYTES)).map_err(|_| BW_ERR_TOO_LARGE)
    }

    /// # Safety
    ///
    /// The header's rules, and those of the options.
    pub(crate) unsafe fn new(
        options: &bw_worker_options,
        source: Storage,
        invalidations: &'static Invalidations,
    ) -> Result<Self> {
        match (options.backend, HAS_LOOPBACK, HAS_MLX5) {
            (BW_BACKEND_LOOPBACK, Some(built), _) => {
                Ok(Self::Loopback(Loopback::new(source), built))
            }
            (BW_BACKEND_MLX5, _, Some(built)) => {
                // SAFETY: the caller's promise.
                Ok(Self::Mlx5(unsafe { sized(options.mlx5)?.open(source, invalidations) }?, built))
            }
            _ => Err(BW_ERR_UNSUPPORTED),
        }
    }

    /// The loopback's address is empty.
    pub(crate) fn address(&self) -> Option<[u8; ADDRESS_BYTES]> {
        if let Self::Mlx5(transport, _) = self { Some(transport.address()) } else { None }
    }
}

#[deny(clippy::missing_trait_methods)]
// SAFETY: every call goes to the same transport, which keeps the promises.
unsafe impl Transport for Backend {
    type Address = [u8];
    type ConnectError = Error;

    fn connect(&mut self, address: &[u8]) -> core::result::Result<Link, Error> {
        match self {
            Self::Loopback(transport, _) if address.is_empty() => transport.connect(&()),
            Self::Loopback(..) => Err(Error::Refused(Refusal::BadAddress)),
            Self::Mlx5(transport, _) => transport.connect(address),
        }
    }

    fn send(
        &mut self,
        link: Link,
        header: Header,
        payload: Gather<'_>,
    ) -> core::result::Result<(), Full> {
        either!(self, send(link, header, payload))
    }

    fn send_short(&mut self, link: Link, header: Header, payload: View<'_>) -> bool {
        either!(self, send_short(link, header, payload))
    }

    fn is_holding(&mut self, link: Link) -> bool {
        either!(self, is_holding(link))
    }

    fn eager_bytes(&self, link: Link) -> usize {
        either!(self, eager_bytes(link))
    }

    fn glance(&mut self) -> Glance<'_> {
        either!(self, glance())
    }

    fn sees_nothing(&mut self) -> bool {
        either!(self, sees_nothing())
    }

    fn take_next<T>(
        &mut self,
        take: impl FnOnce(Link, Header, View<'_>) -> Option<T>,
    ) -> Option<T> {
        either!(self, take_next(take))
    }

    fn take_run(&mut self, take: impl FnMut(Header, View<'_>) -> bool) {
        either!(self, take_run(take));
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        either!(self, poll())
    }

    fn is_disowned(&self) -> bool {
        either!(self, is_disowned())
    }

    fn close(&mut self, link: Link) -> bool {
        either!(self, close(link))
    }

    fn arm(&mut self) -> bool {
        either!(self, arm())
    }

    fn tick(&mut self, now_ns: u64) {
        either!(self, tick(now_ns));
    }

    fn deadline_ns(&self) -> Option<u64> {
        either!(self, deadline_ns())
    }

    unsafe fn expose(&mut self, link: Link, buffer: View<'_>) -> Option<Key> {
        // SAFETY: the caller's promise is passed on.
        unsafe { either!(self, expose(link, buffer)) }
    }

    fn withdraw(&mut self, link: Link, key: Key) {
        either!(self, withdraw(link, key));
    }

    fn revoke(&mut self, link: Link, key: Key) -> bool {
        either!(self, revoke(link, key))
    }

    fn stop_get(&mut self, link: Link, token: u32) {
        either!(self, stop_get(link, token));
    }

    unsafe fn access(
        &mut self,
        link: Link,
        key: Key,
        address: u64,
        access: Access,
        token: u32,
    ) -> core::result::Result<(), AccessError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { either!(self, access(link, key, address, access, token)) }
    }

    unsafe fn get(
        &mut self,
        link: Link,
        key: Key,
        buffer: NonNull<[u8]>,
        token: u32,
    ) -> core::result::Result<(), GetError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { either!(self, get(link, key, buffer, token)) }
    }
}
