//! What stands in for RDMA in a build without the `verbs` feature.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use bellwire_core::region::Region;
use bellwire_core::transport::Link;

use crate::explain::Route;
use crate::os::{Bell, Epoll};
use crate::tcp::Tcp;
use crate::{Error, Result, Settings, TransportKind};

const WHY: &str = "this build leaves out the `verbs` feature";

#[derive(Debug)]
pub(crate) enum Fabric {}

pub(crate) type Pinned = Fabric;

impl Fabric {
    pub(crate) fn open(_: &Settings) -> Result<Self> {
        Err(Error::Unsupported { transport: TransportKind::Verbs, why: WHY.into() })
    }

    pub(crate) unsafe fn pin(
        &self,
        _: &mut Region,
        _: NonNull<[u8]>,
        _: bool,
    ) -> Result<Option<Pinned>> {
        match *self {}
    }

    pub(crate) fn has_atomics(&self) -> bool {
        match *self {}
    }

    #[cfg(feature = "unstable-raw")]
    pub(crate) fn port_names(&self) -> Vec<String> {
        match *self {}
    }

    pub(crate) fn facts(&self) -> Vec<(&'static str, String)> {
        match *self {}
    }
}

#[derive(Debug)]
pub(crate) struct Network(Tcp);

impl Network {
    pub(crate) fn new(
        tcp: Tcp,
        _: Option<&Arc<Fabric>>,
        _: &Arc<Epoll>,
        _: &Arc<Bell>,
    ) -> Result<Self> {
        Ok(Self(tcp))
    }

    pub(crate) fn may_have_device(&self, _: Link) -> bool {
        false
    }

    pub(crate) fn has_loans(&self) -> bool {
        false
    }

    pub(crate) fn caches(&self) -> Vec<(String, bellwire_core::rcache::Counters)> {
        Vec::new()
    }

    pub(crate) fn route(&self, _: Link) -> Result<Route, &str> {
        Err(WHY)
    }
}

impl Deref for Network {
    type Target = Tcp;

    fn deref(&self) -> &Tcp {
        &self.0
    }
}

impl DerefMut for Network {
    fn deref_mut(&mut self) -> &mut Tcp {
        &mut self.0
    }
}
