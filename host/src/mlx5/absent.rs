//! What stands in for a ConnectX in a build without the `verbs` feature.

use std::sync::Arc;

use bellwire_core::transport::mlx5::{ADDRESS_BYTES, HANDOVER_BYTES};
use bellwire_core::transport::{Event, Full, Gather, Header, Link, Transport};

use crate::address::WorkerId;
use crate::links::Links;
use crate::sleep::Sleeper;
use crate::verbs::Fabric;
use crate::{Error, Result, Settings};

pub(crate) fn open_fabric(_: &Settings) -> Result<Fabric> {
    Err(super::unsupported("this build leaves out the `verbs` feature"))
}

#[derive(Debug)]
pub(crate) enum Served {}

impl Served {
    pub(super) fn new(fabric: &Arc<Fabric>, _: usize) -> Result<Self> {
        match **fabric {}
    }

    pub(super) fn export(&self) -> [u8; HANDOVER_BYTES] {
        match *self {}
    }

    pub(super) fn serve(&mut self) -> bool {
        match *self {}
    }
}

#[derive(Debug)]
pub(crate) enum Direct {}

impl Direct {
    pub(crate) fn new(fabric: &Arc<Fabric>, _: WorkerId, _: &Sleeper, _: &Links) -> Result<Self> {
        match **fabric {}
    }

    pub(crate) fn address(&self) -> [u8; ADDRESS_BYTES] {
        match *self {}
    }

    pub(crate) fn port(&self) -> String {
        match *self {}
    }

    pub(crate) fn cache(&self) -> bellwire_core::rcache::Counters {
        match *self {}
    }

    pub(crate) fn may_fall(&self, _: &str) -> bool {
        match *self {}
    }

    pub(crate) fn facts(&self) -> Vec<(&'static str, String)> {
        match *self {}
    }

    pub(crate) fn has(&self, _: Link) -> bool {
        match *self {}
    }

    pub(crate) fn knows(&self, _: WorkerId) -> bool {
        match *self {}
    }
}

// SAFETY: there is no such transport.
unsafe impl Transport for Direct {
    type Address = [u8; ADDRESS_BYTES];
    type ConnectError = Error;

    fn connect(&mut self, _: &Self::Address) -> Result<Link> {
        match *self {}
    }

    fn send(&mut self, _: Link, _: Header, _: Gather<'_>) -> Result<(), Full> {
        match *self {}
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        match *self {}
    }

    fn close(&mut self, _: Link) -> bool {
        match *self {}
    }

    fn arm(&mut self) -> bool {
        match *self {}
    }
}
