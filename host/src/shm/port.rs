//! A worker's way to the service, and to its peers' bells and memory.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bellwire_core::transport::Link;
use bellwire_core::transport::shm::{CopyError, Geometry, Identity, Inbox, News, Os, Shm};
use bellwire_core::{Error as Cause, View};
use bellwire_hal::Clock;

use super::Service;
use super::contact::Contact;
use super::heap::{MAX_SEGMENTS, Place};
use super::station::{Card, Station};
use crate::links::{ByLink, Links};
use crate::os::{self, Bell, Mapping, Pages};
use crate::{Address, Error, Result, Settings};

/// The sizes of the inbox that these settings ask for.
pub(crate) fn geometry(settings: &Settings) -> Geometry {
    let mut geometry = Geometry::default();
    geometry.links = settings.max_peers + 1;
    geometry.shared_slots = settings.shm_shared_slots;
    geometry.lanes = settings.shm_lanes;
    geometry.lane_slots = settings.shm_lane_slots;
    geometry
}

#[derive(Debug)]
pub(crate) struct Port {
    has_news: Arc<AtomicBool>,
    contacts: ByLink<Contact>,
    may_copy: bool,
    serial: u32,
    service: Arc<Service>,
    _mapping: Mapping,
}

impl Port {
    /// Makes a worker's inbox, and takes calls for it from now on.
    pub(crate) fn open(
        service: &Arc<Service>,
        settings: &Settings,
        address: &Address,
        bell: &Arc<Bell>,
        links: &Links,
        pages: Pages,
    ) -> Result<Shm<Self, Pages>> {
        let mut geometry = geometry(settings);
        geometry.has_barrier = os::barrier();
        let create = || {
            let segment = os::create_segment(geometry.bytes().map_err(std::io::Error::other)?)?;
            let mapping = Mapping::new(&segment)?;
            // SAFETY: the port owns the mapping, and the transport uses the inbox only while it
            // owns the port.
            let inbox = Inbox::create(unsafe { mapping.region() }, geometry)
                .map_err(std::io::Error::other)?;
            Ok((segment, mapping, inbox))
        };
        let (segment, mapping, inbox) =
            create().map_err(Error::system("create a shared-memory segment"))?;
        let (serial, has_news) = (address.worker().serial.get(), Arc::<AtomicBool>::default());
        let card = Card {
            may_copy: settings.shm_cross_memory && service.pidfd.is_some(),
            address: address.clone(),
            segment,
            bell: Arc::clone(bell),
            pidfd: service.pidfd.clone(),
            has_news: Arc::clone(&has_news),
            links: links.clone(),
        };
        service.stations().insert(serial, Station::new(card, Arc::clone(&service.epoll)));
        let (may_copy, service) = (settings.shm_cross_memory, Arc::clone(service));
        let port = Self {
            has_news,
            contacts: ByLink::default(),
            may_copy,
            serial,
            service,
            _mapping: mapping,
        };
        let idle_ns = settings.shm_idle_time.as_nanos() as u64;
        Ok(Shm::new(port, pages, inbox, idle_ns).map_err(Cause::from)?)
    }

    fn station<T>(&self, act: impl FnOnce(&mut Station) -> T) -> Option<T> {
        self.service.stations().get_mut(&self.serial).map(act)
    }

    fn contact(&self, link: Link) -> Result<&Contact, CopyError> {
        self.contacts.get(link).ok_or(CopyError::Gone)
    }

    /// Where we have `len` bytes of a peer's heap, until the link is released.
    fn mapped(&mut self, link: Link, place: Place, len: usize) -> Result<*mut u8, CopyError> {
        let contact = self.contacts.get_mut(link);
        let segments = &mut contact.ok_or(CopyError::Gone)?.segments;
        segments.resize_with(MAX_SEGMENTS, || None);
        let segment = segments.get_mut(place.segment).ok_or(CopyError::BadBuffer)?;
        if segment.is_none() {
            let mut stations = self.service.stations();
            let station = stations.get_mut(&self.serial);
            *segment = station.and_then(|station| station.take_segment(link, place.segment));
        }
        segment
            .as_ref()
            .ok_or(CopyError::Gone)?
            .range(place.offset, len)
            .ok_or(CopyError::BadBuffer)
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.service.stations().remove(&self.serial);
    }
}

// SAFETY: a link is down when its socket has ended, which is the peer's promise, or its process has.
// An inbox stays mapped until `release` drops its contact. The copies go through `Contact`, which
// repeats short ones and checks whose PID it uses, or through a mapping that the peer sent.
unsafe impl Os for Port {
    type Address = Address;
    type ConnectError = Error;

    fn connect(&mut self, address: &Address) -> Result<Identity> {
        let connect = |station: &mut Station| match station.identity_of(address.worker()) {
            Some(identity) => Ok(identity),
            None => {
                let socket =
                    self.service.call(address.doorway(), address.worker().context.get())?;
                Ok(station.dial(address, socket).map_err(Cause::Refused)?)
            }
        };
        self.station(connect).unwrap_or(Err(Cause::Closed.into()))
    }

    #[inline(always)]
    fn has_news(&self) -> bool {
        self.has_news.load(Relaxed)
    }

    fn next_news(&mut self) -> Option<News> {
        let (news, contact) = self.station(Station::next_report)??;
        if let (News::Up { peer, .. }, Some(contact)) = (&news, contact) {
            if self.may_copy && !contact.has_pid() {
                log!(
                    Info,
                    "large messages take the ring, since the peer has `shm_cross_memory` off or one \
                     of us cannot rely on the other's PID"
                );
            }
            self.contacts.insert(peer.link(), contact);
        }
        Some(news)
    }

    fn hang_up(&mut self, link: Link) {
        self.station(|station| station.hang_up(link));
    }

    fn release(&mut self, link: Link) {
        self.contacts.remove(link);
        self.station(|station| station.release(link));
    }

    fn wake(&mut self, link: Link) {
        if let Ok(contact) = self.contact(link) {
            contact.bell.ring();
        }
    }

    fn barrier(&mut self) -> bool {
        os::barrier()
    }

    fn is_reached_by_barriers(&self) -> bool {
        self.service.is_reached_by_barriers.load(Relaxed)
    }

    fn can_copy(&self, link: Link) -> bool {
        self.may_copy
            && self.service.pidfd.is_some()
            && self.contact(link).is_ok_and(Contact::has_pid)
    }

    fn address_for(&mut self, link: Link, bytes: View<'_>) -> Option<u64> {
        let contact = self.contacts.get_mut(link)?;
        match self.service.heap.locate(bytes) {
            Some((place, segment)) if contact.share(place.segment, segment) => {
                Some(place.to_address())
            }
            _ => self.can_copy(link).then(|| bytes.as_ptr().expose_provenance() as u64),
        }
    }

    fn is_mapped(&self, address: u64) -> bool {
        Place::from_address(address).is_some()
    }

    fn now_ns(&self) -> Option<u64> {
        Some(os::Monotonic.now_ns())
    }

    unsafe fn read(
        &mut self,
        link: Link,
        address: u64,
        buffer: NonNull<[u8]>,
    ) -> Result<(), CopyError> {
        let Some(place) = Place::from_address(address) else {
            // SAFETY: the caller's promise.
            return unsafe { self.contact(link)?.read(address, buffer) };
        };
        let source = self.mapped(link, place, buffer.len())?;
        // SAFETY: the caller's promise, and the source is in a mapping that only copies use.
        unsafe { View::from_raw(source, buffer.len()).copy_to_raw(buffer.as_ptr().cast()) };
        Ok(())
    }

    unsafe fn write(&mut self, link: Link, address: u64, bytes: View<'_>) -> Result<(), CopyError> {
        let Some(place) = Place::from_address(address) else {
            // SAFETY: the caller's promise.
            return unsafe { self.contact(link)?.write(address, bytes) };
        };
        let out = self.mapped(link, place, bytes.len())?;
        // SAFETY: the caller's promise, and `out` is in a mapping that only copies use.
        unsafe { bytes.copy_to_raw(out) };
        Ok(())
    }
}
