//! The suites that every transport must pass, on the loopback device and across namespaces.

use std::sync::Arc;

use super::office::Phase;
use super::{Desk, Service, Tcp};
use crate::links::Links;
use crate::os::{Bell, Epoll};
use crate::suite::{self, Fixture};
use crate::{Address, Context, Settings, TransportKind};

#[path = "../../tests/common/net.rs"]
mod net;

struct Node {
    address: Address,
    epoll: Arc<Epoll>,
    bell: Arc<Bell>,
    service: Arc<Service>,
    _context: Context,
}

struct Sockets {
    nodes: Vec<Node>,
    /// If the tests are to cross devices, each node is a host on this.
    switch: Option<net::Switch>,
}

impl Fixture for Sockets {
    type Transport = Tcp;
    type Address = Address;

    const IS_REAL_TIME: bool = true;
    const MANY: usize = 2_000;

    fn new() -> Self {
        Self { nodes: Vec::new(), switch: net::is_wanted().then(net::Switch::enter) }
    }

    fn transport(&mut self) -> (Tcp, Address) {
        let context = |device| {
            let settings = Settings::default().transports([TransportKind::Tcp]);
            Context::with_settings(settings.net_devices([device])).unwrap()
        };
        let context = match &mut self.switch {
            None => context("lo"),
            Some(switch) => switch.host().run(|| context(net::DEVICE)),
        };
        let shared = context.shared().unwrap();
        let address = shared.next_address().unwrap();
        let (epoll, bell) = (Arc::new(Epoll::new().unwrap()), Arc::new(Bell::new().unwrap()));
        epoll.add(&bell.0, 0).unwrap();
        let links = Links::new(address.worker(), 1000);
        let service = Arc::clone(shared.tcp.as_ref().unwrap());
        let desk = Desk::open(&service, &address, &bell, &links);
        let transport = Tcp::new(desk, Arc::clone(&epoll));
        self.nodes.push(Node { address: address.clone(), epoll, bell, service, _context: context });
        (transport, address)
    }

    /// A handshake counts as work, so that a starved service thread is not taken for a quiet network.
    fn drive(&mut self) -> bool {
        let is_calling = self.nodes.iter().any(|node| {
            let exchange = node.service.exchange();
            let mut lines = exchange.offices.values().flat_map(|office| office.lines.values());
            lines.any(|line| matches!(line.phase, Phase::Dialling(_)))
        });
        if is_calling {
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
        is_calling
    }

    fn is_signalled(&mut self, address: &Address, _: &Tcp) -> bool {
        let node = self.nodes.iter().find(|node| node.address == *address).unwrap();
        let mut ready = Vec::new();
        node.epoll.poll(&mut ready);
        if !ready.is_empty() {
            node.bell.clear();
        }
        !ready.is_empty()
    }
}

suite::tests!(Sockets: frames, fetches, messages, data, memory, peers, chaos);
