//! A worker's way to the service.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, OnceLock};

use bellwire_core::transport::Link;

use super::answer::Reception;
use super::dial::Dial;
use super::exchange::Exchange;
use super::office::{News, Office};
use super::{Answer, Call, Service};
use crate::address::WorkerId;
use crate::links::Links;
use crate::os::{Acceptor, Bell};
use crate::{Address, Cause, Error, Result};

/// How many calls may wait at a listener. Later ones are refused.
const MAX_WAITING: usize = 4096;

#[derive(Debug)]
pub(crate) struct Desk {
    has_news: Arc<AtomicBool>,
    address: Address,
    serial: u32,
    service: Arc<Service>,
}

/// A listening socket, and the calls that have proved their key there.
#[derive(Debug)]
pub(crate) struct Porch {
    pub(crate) address: SocketAddr,
    pub(crate) worker: WorkerId,
    pub(crate) calls: Mutex<Receiver<Call>>,
    door: u64,
    service: Arc<Service>,
}

impl Drop for Porch {
    fn drop(&mut self) {
        self.service.exchange().doors.remove(&self.door);
    }
}

impl Desk {
    /// Takes calls for a worker from now on.
    pub(crate) fn open(
        service: &Arc<Service>,
        address: &Address,
        bell: &Arc<Bell>,
        links: &Links,
    ) -> Self {
        let (serial, has_news) = (address.worker().serial.get(), Arc::<AtomicBool>::default());
        let office =
            Office::new(address.clone(), links.clone(), Arc::clone(&has_news), Arc::clone(bell));
        service.exchange().offices.insert(serial, office);
        Self { has_news, address: address.clone(), serial, service: Arc::clone(service) }
    }

    fn office<'a>(&self, exchange: &'a mut Exchange) -> Result<&'a mut Office, Cause> {
        exchange.offices.get_mut(&self.serial).ok_or(Cause::Closed)
    }

    /// The link to a worker, if there is one. One that has ended counts until we have heard so.
    pub(crate) fn link_to(&self, peer: WorkerId) -> Option<Link> {
        self.office(&mut self.service.exchange()).ok()?.by_peer.get(&peer).copied()
    }

    /// Starts a link to a worker, or returns the one that leads there.
    pub(super) fn connect(&self, address: &Address) -> Result<Link> {
        let (mut exchange, peer) = (self.service.exchange(), address.worker());
        if let Some(&link) = self.office(&mut exchange)?.by_peer.get(&peer) {
            return Ok(link);
        }
        let may_be_here = !address.is_on_another_machine_than(&self.address);
        let candidates = self.service.network.candidates(address.sockets().collect(), may_be_here);
        let candidates = candidates.map_err(|why| Error::Unreachable(why.into()))?;
        let dial = Dial::new(Some(peer), candidates, &address.secret(), &[]);
        self.start(&mut exchange, Some(peer), dial)
    }

    /// Starts a link to a listener.
    pub(crate) fn dial(
        &self,
        address: SocketAddr,
        key: &[u8],
        data: &[u8],
    ) -> Result<(Link, Arc<OnceLock<Answer>>)> {
        let dial = Dial::new(None, vec![address], key, data);
        let answer = Arc::clone(&dial.answer);
        Ok((self.start(&mut self.service.exchange(), None, dial)?, answer))
    }

    fn start(&self, exchange: &mut Exchange, peer: Option<WorkerId>, dial: Dial) -> Result<Link> {
        let link = self.office(exchange)?.open(peer).map_err(Cause::Refused)?;
        if let Err(error) = exchange.start_dial((self.serial, link), dial) {
            self.office(exchange)?.release(link);
            return Err(Error::system("open a TCP connection")(error));
        }
        Ok(link)
    }

    pub(crate) fn listen(&self, address: SocketAddr, key: &[u8]) -> Result<Porch> {
        let (sender, calls) = mpsc::sync_channel(MAX_WAITING);
        let reception = Reception { worker: self.serial, key: key.into(), calls: sender };
        let listen = || {
            let acceptor = Acceptor::bind(address, false)?;
            let address = acceptor.address()?;
            let door = self.service.exchange().add_door(acceptor, Some(reception))?;
            let (worker, service) = (self.address.worker(), Arc::clone(&self.service));
            Ok(Porch { address, worker, calls: calls.into(), door, service })
        };
        listen().map_err(Error::system(format!("listen on {address}")))
    }

    /// Makes a link of a call at any listener.
    pub(crate) fn accept(&self, mut call: Call, data: &[u8]) -> Result<Link, Cause> {
        let mut exchange = self.service.exchange();
        let link = self.office(&mut exchange)?.open(None);
        let link = link.inspect_err(|&why| call.refuse(why, &[])).map_err(Cause::Refused)?;
        if !exchange.welcome(self.serial, link, call, data) {
            self.office(&mut exchange)?.release(link);
            return Err(Cause::PeerClosed);
        }
        Ok(link)
    }

    #[inline(always)]
    pub(super) fn has_news(&self) -> bool {
        self.has_news.load(Relaxed)
    }

    pub(super) fn next_news(&self) -> Option<News> {
        self.office(&mut self.service.exchange()).ok()?.next_news()
    }

    /// Ends a link, of which no more news comes. `last_words` are what its connection has left to
    /// write, if the worker has seen it open.
    pub(super) fn hang_up(&self, link: Link, last_words: Option<Vec<u8>>) {
        self.service.exchange().hang_up((self.serial, link), last_words);
    }

    /// Frees the number of a link that has been hung up.
    pub(super) fn release(&self, link: Link) {
        self.office(&mut self.service.exchange()).into_iter().for_each(|it| it.release(link));
    }
}

impl Drop for Desk {
    fn drop(&mut self) {
        let mut exchange = self.service.exchange();
        let links = self.office(&mut exchange).map(|office| office.lines.keys().copied().collect());
        for link in links.unwrap_or_else(|_| Vec::new()) {
            exchange.hang_up((self.serial, link), None);
        }
        exchange.offices.remove(&self.serial);
    }
}
