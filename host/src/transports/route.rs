//! Which transport a new link takes, and why the faster ones lost.

use bellwire_core::transport::{Link, Transport};

use super::Transports;
use crate::choice::Policy;
use crate::verbs::Network;
use crate::{Address, Error, Result, TransportKind};

impl Transports {
    pub(crate) fn why_not_shm(&self, link: Link) -> Option<&str> {
        self.why_not_shm.get(&link).map(String::as_str)
    }

    pub(crate) fn why_not_mlx5(&self, link: Link) -> Option<&str> {
        self.why_not_mlx5.get(&link).map(String::as_str)
    }

    /// The link that leads to a worker already, or else a new one on the fastest transport that does.
    pub(super) fn choose(&mut self, address: &Address) -> Result<Link> {
        if address.worker() == self.address.worker() {
            self.policy.require(TransportKind::Loopback)?;
            return Ok(self.loopback.connect(&())?);
        }
        if let Some(tcp) = self.tcp.as_mut()
            && let Some(link) = tcp.desk().link_to(address.worker())
        {
            return Ok(tcp.adopt(link));
        }
        if self.mlx5().is_some_and(|mlx5| mlx5.knows(address.worker())) {
            return self.cross_network(address);
        }
        let has_network = self.tcp.is_some() || self.mlx5.is_some();
        let why_not_shm = match self.shm.as_mut().map(|shm| shm.connect(address)) {
            None => Policy::left_out(TransportKind::Shm),
            Some(Err(Error::Unreachable(why))) if has_network => why,
            Some(Err(error @ Error::System { .. })) if has_network && !error.is_lack() => {
                error.to_string()
            }
            Some(result) => return result,
        };
        if !has_network {
            return Err(Error::Unreachable(why_not_shm));
        }
        let (policy, ours) = (self.policy.clone(), self.address.clone());
        let (link, why_not_shm) =
            policy.fall(&ours, address, why_not_shm, || self.cross_network(address))?;
        self.why_not_shm.insert(link, why_not_shm);
        Ok(link)
    }

    /// A link over mlx5 if both sides have that and it leads there, or else one that starts as TCP.
    fn cross_network(&mut self, address: &Address) -> Result<Link> {
        let by_tcp = |tcp: Option<&mut Network>| match tcp {
            Some(tcp) => tcp.connect(address),
            None => Err(Error::Unreachable(Policy::left_out(TransportKind::Tcp))),
        };
        let (tcp, Some(mlx5)) = (self.tcp.as_deref_mut(), self.mlx5.as_mut()) else {
            return by_tcp(self.tcp.as_deref_mut());
        };
        let port = address.mlx5().and_then(<[u8]>::first_chunk);
        let (why, may_fall) = match port.map(|port| mlx5.connect(port)) {
            None => ("the peer has `mlx5` off".into(), true),
            Some(Err(Error::Unreachable(why))) => {
                let may_fall = mlx5.may_fall(&why);
                (why, may_fall)
            }
            Some(result) => return result,
        };
        let connected = match may_fall || tcp.is_none() {
            true => by_tcp(tcp),
            false => Err(Error::Unreachable("our `fallback` setting is off".into())),
        };
        match connected {
            Err(Error::Unreachable(other)) => {
                Err(Error::Unreachable(format!("{other}; mlx5: {why}")))
            }
            result => result.inspect(|&link| _ = self.why_not_mlx5.insert(link, why)),
        }
    }
}
