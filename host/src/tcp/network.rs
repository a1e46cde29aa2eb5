//! Where a context takes calls, and which of a peer's addresses it tries.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use crate::address::MAX_SOCKETS;
use crate::os::{self, Acceptor, Interface};
use crate::sorted::{ranked, sorted};
use crate::{Error, Result, Settings, SettingsError};

/// How often a port that the system has picked for one address may prove taken on another.
const PICKS: usize = 16;

/// This namespace's addresses, as they were when the context was made.
#[derive(Debug)]
pub(super) struct Network {
    all: Vec<Interface>,
    /// Those that are up and that the settings allow.
    chosen: Vec<Interface>,
}

fn ip(interface: &Interface) -> Option<IpAddr> {
    interface.address.map(|(ip, _)| ip)
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

fn socket_address(ip: IpAddr, port: u16, scope: u32) -> SocketAddr {
    match ip {
        IpAddr::V4(_) => (ip, port).into(),
        IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, scope).into(),
    }
}

fn is_in_network_of(interface: &Interface, other: IpAddr) -> bool {
    match (interface.address, other) {
        (Some((IpAddr::V4(ip), IpAddr::V4(mask))), IpAddr::V4(other)) => ip & mask == other & mask,
        (Some((IpAddr::V6(ip), IpAddr::V6(mask))), IpAddr::V6(other)) => ip & mask == other & mask,
        _ => false,
    }
}

impl Network {
    pub(super) fn survey(settings: &Settings) -> Result<Self> {
        let all = os::interfaces().map_err(Error::system("list the network devices"))?;
        let is_named = |interface: &Interface, name: &str| {
            interface.device == name || ip(interface).is_some_and(|ip| name.parse() == Ok(ip))
        };
        let names = &settings.net_devices;
        if let Some(name) = names.iter().find(|name| !all.iter().any(|it| is_named(it, name))) {
            let devices = all.iter().map(|interface| interface.device.clone());
            let addresses = all.iter().filter_map(ip).map(|ip| ip.to_string());
            let mut valid = sorted(devices.collect());
            valid.dedup();
            valid.extend(addresses);
            return Err(SettingsError::absent("net_devices", name, valid).into());
        }
        // A link-local address is of use only where its device has no better.
        let is_worthwhile = |interface: &Interface| {
            let is_better =
                |it: &Interface| it.device == interface.device && it.scope == 0 && ip(it).is_some();
            interface.scope == 0 || !all.iter().any(is_better)
        };
        let is_chosen = |interface: &&Interface| {
            let by_device = names.is_empty() || names.contains(&interface.device);
            interface.is_up
                && interface.address.is_some()
                && match by_device {
                    true => is_worthwhile(interface),
                    false => names.iter().any(|name| is_named(interface, name)),
                }
        };
        let chosen: Vec<_> = all.iter().filter(is_chosen).cloned().collect();
        // If there are too many for an address, those that are dropped are the least likely to serve.
        let chosen =
            ranked(&chosen, |it| [!ip(it).is_some_and(|ip| ip.is_loopback()), it.scope != 0]);
        Ok(Self { all, chosen })
    }

    fn sockets(&self, port: u16) -> impl Iterator<Item = SocketAddr> {
        self.chosen.iter().filter_map(move |it| Some(socket_address(ip(it)?, port, it.scope)))
    }

    /// Listens on one port, and returns the addresses to advertise.
    pub(super) fn listen(&self, settings: &Settings) -> Result<(Vec<Acceptor>, Vec<SocketAddr>)> {
        let ports = match settings.tcp_ports.clone() {
            Some(range) => range.collect(),
            None => vec![0; PICKS],
        };
        let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
        let bound = ports
            .into_iter()
            .map(|port| self.bind(port, settings.net_devices.is_empty()))
            .find(|bound| !bound.as_ref().is_err_and(is_taken));
        let action = match &settings.tcp_ports {
            Some(range) => {
                format!("listen on any of `tcp_ports` {}-{}", range.start(), range.end())
            }
            None => "listen for TCP connections".into(),
        };
        let bound = bound.unwrap_or(Err(io::ErrorKind::AddrInUse.into()));
        let (acceptors, mut sockets) = bound.map_err(Error::system(action))?;
        if let (Some(first), [_, ..]) = (sockets.first(), &settings.tcp_advertise[..]) {
            let port = first.port();
            sockets = settings.tcp_advertise.iter().map(|&ip| (ip, port).into()).collect();
        }
        sockets.truncate(MAX_SOCKETS);
        Ok((acceptors, sockets))
    }

    fn bind(&self, mut port: u16, is_all: bool) -> io::Result<(Vec<Acceptor>, Vec<SocketAddr>)> {
        if is_all {
            let acceptor = match Acceptor::bind((Ipv6Addr::UNSPECIFIED, port).into(), true) {
                Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
                    Acceptor::bind((Ipv4Addr::UNSPECIFIED, port).into(), false)
                }
                result => result,
            }?;
            let sockets = self.sockets(acceptor.address()?.port()).collect();
            return Ok((vec![acceptor], sockets));
        }
        let (mut acceptors, mut sockets) = (Vec::new(), Vec::<SocketAddr>::new());
        for mut socket in self.sockets(0) {
            socket.set_port(port);
            match Acceptor::bind(socket, false) {
                // The system is still checking that nobody else has this IPv6 address.
                Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {}
                Err(_) if sockets.contains(&socket) => {}
                result => {
                    let acceptor = result?;
                    port = acceptor.address()?.port();
                    socket.set_port(port);
                    acceptors.push(acceptor);
                    sockets.push(socket);
                }
            }
        }
        Ok((acceptors, sockets))
    }

    /// Which of a peer's addresses to try, the most promising first, or why there is none.
    ///
    /// An address that we have too leads back to us, so it is tried only if the peer may be in this
    /// very namespace. Two hosts often have the same address on a container bridge.
    pub(super) fn candidates(
        &self,
        theirs: Vec<SocketAddr>,
        may_be_here: bool,
    ) -> Result<Vec<SocketAddr>, &'static str> {
        if theirs.is_empty() {
            return Err("its `transports` setting leaves out tcp, or its `net_devices` are down");
        }
        let is_ours = |socket: &SocketAddr| {
            socket.ip().is_loopback() || self.all.iter().any(|it| ip(it) == Some(socket.ip()))
        };
        let (mut ours, others): (Vec<_>, Vec<_>) = theirs.into_iter().partition(is_ours);
        if others.is_empty() {
            if ours.iter().any(|socket| socket.ip().is_loopback()) {
                ours.retain(|socket| socket.ip().is_loopback());
            }
            let why = "it is on another machine, and advertises no address that leads there";
            return if may_be_here { Ok(ours) } else { Err(why) };
        }
        if self.sockets(0).all(|socket| socket.ip().is_loopback()) {
            return Err("it is elsewhere, and our `net_devices` are down or only the loopback");
        }
        let others = ranked(&others, |socket| {
            let is_near = self.chosen.iter().any(|it| is_in_network_of(it, socket.ip()));
            [is_link_local(socket.ip()), !is_near]
        });
        Ok(others.into_iter().flat_map(|socket| self.in_our_scopes(socket)).collect())
    }

    /// A scope is the number of a device on the peer's machine, so each of ours stands in for it.
    fn in_our_scopes(&self, socket: SocketAddr) -> Vec<SocketAddr> {
        if !is_link_local(socket.ip()) {
            return vec![socket];
        }
        let is_chosen = |it: &&Interface| self.chosen.iter().any(|ours| ours.device == it.device);
        let scopes = self.all.iter().filter(is_chosen).map(|it| it.scope).filter(|&it| it != 0);
        let mut scopes = sorted(scopes.collect());
        scopes.dedup();
        scopes.into_iter().map(|scope| socket_address(socket.ip(), socket.port(), scope)).collect()
    }
}
