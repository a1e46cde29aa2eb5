//! Which ports a context uses, and what the fabric's settings come to on each.

use std::net::Ipv6Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use ibverbs_sys::*;

use super::cost::{Cost, Place};
use super::device::{Device, Pd};
use super::library::Library;
use super::queues::Qp;
use crate::{Error, Result, Settings, SettingsError, TransportKind};

/// The bit of a partition key that makes a full member.
const FULL_MEMBER: u16 = 0x8000;
/// A sender that finds no receive tries again after 0.64 ms, for ever.
const NO_RECEIVE_WAIT: u8 = 12;
const NO_RECEIVE_RETRIES: u8 = 7;
/// A second port must add at least this fraction of the first one's speed.
const LEAST_SHARE: u32 = 4;

/// An active port, ready for queues.
#[derive(Debug)]
pub(crate) struct Port {
    pub(crate) pd: Arc<Pd>,
    pub(crate) number: u8,
    pub(crate) is_roce: bool,
    pub(crate) lid: u16,
    pub(crate) gid: [u8; 16],
    pub(crate) gid_index: u8,
    pub(crate) pkey_index: u16,
    pub(crate) mtu: ibv_mtu,
    /// For the thread that opened it.
    pub(crate) cost: Cost,
    pub(crate) max_message_bytes: u32,
    place: Place,
    link_megabits: u32,
    traffic_class: u8,
    service_level: u8,
    timeout: u8,
    retries: u8,
}

/// The other end of an RC queue pair.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Remote {
    pub(crate) lid: u16,
    pub(crate) gid: [u8; 16],
    pub(crate) qpn: u32,
    pub(crate) mtu: ibv_mtu,
    /// How many reads it can serve at once.
    pub(crate) reads: u8,
    /// The first sequence number of our packets, and of its own.
    pub(crate) psns: [u32; 2],
}

fn unsupported(why: impl Into<String>) -> Error {
    Error::Unsupported { transport: TransportKind::Verbs, why: why.into() }
}

/// The ports that a context uses, of which there is at least one, and why each other is passed over.
/// They are those that the settings name, in that order, or else the best.
pub(crate) fn survey(settings: &Settings) -> Result<(Vec<Port>, Vec<String>)> {
    let library = Library::get().map_err(unsupported)?;
    let names = &settings.rdma_devices;
    let is_named = |device: &str| names.iter().any(|it| it.split(':').next() == Some(device));
    // Listing fails where the kernel has no RDMA.
    let devices = Device::list(library, |name| names.is_empty() || is_named(name));
    let (mut ports, mut problems, mut choices) = (Vec::new(), Vec::new(), Vec::new());
    for (name, opened) in devices.unwrap_or_default() {
        choices.push(name.clone());
        let Some(opened) = opened else { continue };
        let pd = opened.and_then(|device| Pd::new(&Arc::new(device))).map(Arc::new);
        let pd = match pd.map_err(Error::system(format!("open {name}"))) {
            Ok(pd) => pd,
            Err(error) if names.is_empty() => {
                problems.push(error.to_string());
                continue;
            }
            Err(error) => return Err(error),
        };
        for number in 1..=pd.device.limits.phys_port_cnt {
            let full = format!("{name}:{number}");
            let rank = names.iter().position(|it| *it == name || *it == full);
            if rank.is_some() || names.is_empty() {
                match Port::open(&pd, number, settings) {
                    Ok(port) => ports.push((rank, port)),
                    Err(why) => problems.push(format!("{full} {why}")),
                }
            }
            choices.push(full);
        }
    }
    if choices.is_empty() {
        return Err(unsupported("this machine has no RDMA device"));
    }
    if let Some(unknown) = names.iter().find(|name| !choices.contains(name)) {
        return Err(SettingsError::absent("rdma_devices", unknown, choices).into());
    }
    if ports.is_empty() {
        return Err(unsupported(problems.join("; ")));
    }
    ports.sort_by_key(|(rank, port)| (*rank, port.cost.rank(), port.to_string()));
    let mut chosen: Vec<Port> = Vec::new();
    for (_, port) in ports {
        let objection = match chosen.first() {
            _ if chosen.len() == settings.rdma_lanes as usize => Some("is past `rdma_lanes`"),
            first => first.filter(|_| names.is_empty()).and_then(|first| port.objection(first)),
        };
        match objection {
            Some(why) => problems.push(format!("{port} {why}")),
            None => chosen.push(port),
        }
    }
    Ok((chosen, problems))
}

impl Port {
    /// The error follows the port's name.
    fn open(pd: &Arc<Pd>, number: u8, settings: &Settings) -> Result<Self, String> {
        let device = &pd.device;
        let port = device.port(number).map_err(|error| format!("cannot be queried: {error}"))?;
        if port.state != ibv_port_state::IBV_PORT_ACTIVE {
            return Err("is not active".into());
        }
        // SAFETY: the device is open, which keeps its description.
        let kind = unsafe { (*(*device.raw()).device).transport_type };
        if kind != IBV_TRANSPORT_IB || device.limits.max_srq == 0 {
            return Err("is not InfiniBand or RoCE with shared receive queues".into());
        }
        let is_roce = u32::from(port.link_layer) == IBV_LINK_LAYER_ETHERNET;

        let indexes = (0..=u8::MAX).take(port.gid_tbl_len as usize);
        let gids: Vec<_> = indexes.filter_map(|it| Some((it, device.gid(number, it)?))).collect();
        let chosen = match settings.rdma_gid_index {
            Some(wanted) => gids.iter().find(|(index, _)| u32::from(*index) == wanted),
            None => gids.iter().min_by_key(|&&(_, (kind, gid))| gid_rank(kind, gid)),
        };
        let &(gid_index, (_, gid)) = chosen.ok_or_else(|| {
            let valid =
                gids.iter().map(|(at, (_, gid))| format!("{at} for {}", Ipv6Addr::from(*gid)));
            format!("has no GID at that `rdma_gid_index` (valid: {})", list(valid))
        })?;

        let keys = (0..port.pkey_tbl_len).filter_map(|it| Some((it, device.pkey(number, it)?)));
        let keys = keys.filter(|(_, key)| key & !FULL_MEMBER != 0);
        let is_wanted = |key: u16| match settings.rdma_pkey {
            Some(wanted) => (u32::from(key) ^ wanted) & u32::from(!FULL_MEMBER) == 0,
            None => true,
        };
        let mut wanted = keys.clone().filter(|&(_, key)| is_wanted(key));
        // Two limited members cannot talk.
        let full = wanted.clone().find(|(_, key)| key & FULL_MEMBER != 0);
        let (pkey_index, _) = full.or_else(|| wanted.next()).ok_or_else(|| {
            let valid = keys.map(|(_, key)| format!("{key:#x}"));
            format!("is not in the partition of `rdma_pkey` (valid: {})", list(valid))
        })?;

        let mtu = settings.rdma_mtu.map_or(port.active_mtu, |bytes| bytes.ilog2() - 7);
        if mtu > port.active_mtu {
            return Err(format!("has an MTU of {}, under `rdma_mtu`", 128 << port.active_mtu));
        }
        let directory = format!("class/infiniband/{}/device", device.name);
        let place = Place::find(Path::new("/sys"), &directory, rustix::thread::sched_getcpu());
        let link_megabits = link_megabits(&port);
        Ok(Self {
            pd: Arc::clone(pd),
            number,
            is_roce,
            lid: port.lid,
            gid,
            gid_index,
            pkey_index,
            mtu,
            cost: place.cost(link_megabits),
            max_message_bytes: port.max_msg_sz,
            place,
            link_megabits,
            traffic_class: settings.rdma_traffic_class as u8,
            service_level: settings.rdma_service_level as u8,
            timeout: timeout_code(settings.rdma_timeout),
            retries: settings.rdma_retries as u8,
        })
    }

    /// Why it would make a poor second lane beside `first`.
    fn objection(&self, first: &Self) -> Option<&'static str> {
        let least_megabits = first.cost.megabits / LEAST_SHARE;
        // The ports of one adapter may be separate devices, but have one image.
        let image = |port: &Self| port.pd.device.limits.sys_image_guid;
        let spare_megabits = first.place.slot_megabits.saturating_sub(first.link_megabits);
        if self.is_roce != first.is_roce {
            Some("is on another kind of fabric")
        } else if self.cost.megabits < least_megabits {
            Some("is much slower")
        } else if image(self) != 0 && image(self) == image(first) && spare_megabits < least_megabits
        {
            Some("shares a PCI link that is full")
        } else {
            None
        }
    }

    /// How many reads a queue pair can have under way, in each direction.
    pub(crate) fn reads(&self) -> u8 {
        let limits = &self.pd.device.limits;
        limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(1, 16) as u8
    }

    /// The way to another port. Only RoCE and other subnets need a routing header.
    pub(crate) fn path(&self, lid: u16, gid: [u8; 16]) -> ibv_ah_attr {
        let mut path = ibv_ah_attr::default();
        (path.port_num, path.dlid, path.sl) = (self.number, lid, self.service_level);
        if self.is_roce || gid[..8] != self.gid[..8] {
            (path.is_global, path.grh.dgid.raw, path.grh.hop_limit) = (1, gid, u8::MAX);
            (path.grh.sgid_index, path.grh.traffic_class) = (self.gid_index, self.traffic_class);
        }
        path
    }

    /// Takes an RC queue pair from reset to ready. The peer may read and write what keys allow.
    pub(crate) fn connect(&self, qp: &Qp, remote: &Remote) -> io::Result<()> {
        use ibv_access_flags as Flags;
        use ibv_qp_attr_mask as Mask;
        let rights = Flags::IBV_ACCESS_REMOTE_READ | Flags::IBV_ACCESS_REMOTE_WRITE;
        let attributes = ibv_qp_attr {
            pkey_index: self.pkey_index,
            port_num: self.number,
            qp_access_flags: (rights | Flags::IBV_ACCESS_REMOTE_ATOMIC).0,
            ah_attr: self.path(remote.lid, remote.gid),
            path_mtu: self.mtu.min(remote.mtu),
            dest_qp_num: remote.qpn,
            sq_psn: remote.psns[0],
            rq_psn: remote.psns[1],
            max_dest_rd_atomic: self.reads(),
            max_rd_atomic: self.reads().min(remote.reads),
            min_rnr_timer: NO_RECEIVE_WAIT,
            rnr_retry: NO_RECEIVE_RETRIES,
            timeout: self.timeout,
            retry_cnt: self.retries,
            ..ibv_qp_attr::default()
        };
        let local = [Mask::IBV_QP_PKEY_INDEX, Mask::IBV_QP_PORT, Mask::IBV_QP_ACCESS_FLAGS];
        qp.enter(ibv_qp_state::IBV_QPS_INIT, attributes, &local)?;
        let receiving = [
            Mask::IBV_QP_AV,
            Mask::IBV_QP_PATH_MTU,
            Mask::IBV_QP_DEST_QPN,
            Mask::IBV_QP_RQ_PSN,
            Mask::IBV_QP_MAX_DEST_RD_ATOMIC,
            Mask::IBV_QP_MIN_RNR_TIMER,
        ];
        qp.enter(ibv_qp_state::IBV_QPS_RTR, attributes, &receiving)?;
        let sending = [
            Mask::IBV_QP_SQ_PSN,
            Mask::IBV_QP_MAX_QP_RD_ATOMIC,
            Mask::IBV_QP_RNR_RETRY,
            Mask::IBV_QP_TIMEOUT,
            Mask::IBV_QP_RETRY_CNT,
        ];
        qp.enter(ibv_qp_state::IBV_QPS_RTS, attributes, &sending)
    }

    /// All that has been chosen for it, for people to read.
    pub(crate) fn describe(&self) -> String {
        format!(
            "{self}, {}, {} Gb/s, NUMA distance {}, {} PCI switches, MTU {}, GID {} ({})",
            if self.is_roce { "RoCE" } else { "InfiniBand" },
            f64::from(self.link_megabits.min(self.place.slot_megabits)) / 1000.0,
            self.place.numa_distance,
            self.place.pci_switches,
            128 << self.mtu,
            self.gid_index,
            Ipv6Addr::from(self.gid).to_canonical(),
        )
    }
}

/// As `rdma_devices` takes it.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.pd.device.name, self.number)
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

/// The lowest is the default: RoCE v2 crosses routers, and IPv4 is what most fabrics are set up for.
/// Of equals the first is taken, which on InfiniBand is the port's own.
fn gid_rank(kind: ibv_gid_type, gid: [u8; 16]) -> (bool, bool, bool) {
    let ip = Ipv6Addr::from(gid);
    let (ipv4, is_local) = (ip.to_ipv4_mapped(), ip.is_unicast_link_local());
    let is_local = ipv4.map_or(is_local, |ip| ip.is_link_local());
    (kind != IBV_GID_TYPE_ROCE_V2, is_local, ipv4.is_none())
}

/// The device waits 4.096 µs times two to the code, which this rounds up. Zero would be for ever.
fn timeout_code(timeout: Duration) -> u8 {
    timeout.as_nanos().div_ceil(4096).next_power_of_two().ilog2().clamp(1, 31) as u8
}

fn link_megabits(port: &ibv_port_attr) -> u32 {
    let by_bit = |table: &[u32], bits: u8| table.get(bits.trailing_zeros() as usize).copied();
    let wires = by_bit(&[1, 4, 8, 12, 2], port.active_width);
    let speeds = [2500, 5000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
    wires.unwrap_or(1) * by_bit(&speeds, port.active_speed).unwrap_or(2500)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_gid_is_routable_roce_v2() {
        let best_first = [
            (IBV_GID_TYPE_ROCE_V2, "::ffff:192.0.2.1"),
            (IBV_GID_TYPE_ROCE_V2, "2001:db8::1"),
            (IBV_GID_TYPE_ROCE_V2, "::ffff:169.254.0.1"),
            (IBV_GID_TYPE_ROCE_V2, "fe80::1"),
            (IBV_GID_TYPE_ROCE_V1, "::ffff:192.0.2.1"),
            (IBV_GID_TYPE_ROCE_V1, "fe80::1"),
        ];
        let rank = |(kind, ip): (_, &str)| gid_rank(kind, ip.parse::<Ipv6Addr>().unwrap().octets());
        assert!(best_first.map(rank).is_sorted_by(|better, worse| better < worse));
    }

    #[test]
    fn a_timeout_is_rounded_up_and_never_endless() {
        let code = |ns| timeout_code(Duration::from_nanos(ns));
        assert_eq!([0, 4096 << 14, (4096 << 14) + 1, u64::MAX].map(code), [1, 14, 15, 31]);
    }
}
