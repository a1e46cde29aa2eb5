//! Address vectors, which tell each UD or DC request where to go.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The named part of an address is too large for its field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the address's {0} is out of range")]
pub struct BadAddress(&'static str);

fn fit(value: impl Into<u32>, bits: u32, name: &'static str) -> Result<(), BadAddress> {
    if value.into().wrapping_shr(bits) == 0 { Ok(()) } else { Err(BadAddress(name)) }
}

/// The fields of a global route header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The destination's GID.
    pub gid: [u8; 16],
    /// Which of the port's own GIDs is the source.
    pub source_gid_index: u8,
    /// The 20-bit flow label. On RoCE it also picks the UDP source port.
    pub flow_label: u32,
    /// How many routers a packet may pass.
    pub hop_limit: u8,
    /// The traffic class.
    pub traffic_class: u8,
}

impl Route {
    /// A route to `gid` with the largest hop limit and everything else zero.
    #[must_use]
    pub const fn new(gid: [u8; 16]) -> Self {
        Self { gid, source_gid_index: 0, flow_label: 0, hop_limit: 255, traffic_class: 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Wire {
    key: U64,
    destination: U32,
    rate_and_level: u8,
    path_bits: u8,
    lid_or_udp_port: U16,
    reserved: [u8; 4],
    mac: [u8; 6],
    traffic_class: u8,
    hop_limit: u8,
    route: U32,
    gid: [u8; 16],
}

static_assertions::assert_eq_size!(Wire, [u8; 48]);
static_assertions::const_assert_eq!(core::mem::offset_of!(Wire, route), 28);

/// In `destination`: the vector has all 48 bytes.
const EXTENDED: u32 = 1 << 31;
/// In `route`: InfiniBand packets carry a global route header. RoCE packets always do.
const GLOBAL: u32 = 1 << 30;

/// The way to a remote port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path(Wire);

impl Path {
    /// A path over InfiniBand. Only one that leaves the subnet needs a `route`.
    ///
    /// # Errors
    ///
    /// If the path bits exceed 127, the service level 15, or the flow label 20 bits.
    pub fn infiniband(
        lid: u16,
        source_path_bits: u8,
        service_level: u8,
        route: Option<Route>,
    ) -> Result<Self, BadAddress> {
        fit(source_path_bits, 7, "source path bits")?;
        fit(service_level, 4, "service level")?;
        Ok(Self(Wire {
            rate_and_level: service_level,
            path_bits: source_path_bits,
            lid_or_udp_port: lid.into(),
            ..route.map_or(Ok(Wire::new_zeroed()), |route| routed(route, GLOBAL))?
        }))
    }

    /// A path over RoCE v2, whose next hop has the address `mac`.
    ///
    /// # Errors
    ///
    /// If the service level exceeds 7, or the flow label 20 bits.
    pub fn roce(mac: [u8; 6], service_level: u8, route: Route) -> Result<Self, BadAddress> {
        fit(service_level, 3, "service level")?;
        let udp_port = (route.flow_label ^ route.flow_label >> 14) as u16 | 0xc000;
        Ok(Self(Wire {
            rate_and_level: service_level << 1,
            lid_or_udp_port: udp_port.into(),
            mac,
            ..routed(route, 0)?
        }))
    }

    /// The path in an address vector that the vendor's driver made (`mlx5dv_ah`).
    #[must_use]
    pub fn from_bytes(vector: [u8; 48]) -> Self {
        Self(zerocopy::transmute!(vector))
    }

    /// The bytes that [`from_bytes`](Self::from_bytes) takes.
    #[must_use]
    pub fn to_bytes(self) -> [u8; 48] {
        zerocopy::transmute!(self.0)
    }

    /// The address of a UD queue pair at the end of this path.
    ///
    /// # Errors
    ///
    /// If `qpn` exceeds 24 bits.
    pub fn datagram(self, qpn: u32, qkey: u32) -> Result<AddressVector, BadAddress> {
        self.vector(qpn, u64::from(qkey) << 32, true, false)
    }

    /// The address of a DC target at the end of this path.
    ///
    /// # Errors
    ///
    /// If `number` exceeds 24 bits.
    pub fn dc_target(self, number: u32, key: u64) -> Result<AddressVector, BadAddress> {
        self.vector(number, key, true, true)
    }

    /// As [`dc_target`](Self::dc_target), but 32 bytes shorter in each WQE when the path has no
    /// route. Only this form lets a small DC request fit one block.
    ///
    /// # Errors
    ///
    /// If `number` exceeds 24 bits.
    pub fn compact_dc_target(self, number: u32, key: u64) -> Result<AddressVector, BadAddress> {
        self.vector(number, key, self.0.gid != [0; 16], true)
    }

    fn vector(self, to: u32, key: u64, long: bool, dc: bool) -> Result<AddressVector, BadAddress> {
        fit(to, 24, "queue number")?;
        let destination = (to | if long { EXTENDED } else { 0 }).into();
        let units = zerocopy::transmute!(Wire { key: key.into(), destination, ..self.0 });
        Ok(AddressVector { units, long, dc })
    }
}

fn routed(route: Route, flags: u32) -> Result<Wire, BadAddress> {
    fit(route.flow_label, 20, "flow label")?;
    Ok(Wire {
        traffic_class: route.traffic_class,
        hop_limit: route.hop_limit,
        route: (flags | u32::from(route.source_gid_index) << 20 | route.flow_label).into(),
        gid: route.gid,
        ..Wire::new_zeroed()
    })
}

/// A remote UD queue pair or DC target, encoded once for any number of requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressVector {
    /// In memory order.
    pub(super) units: [[u64; 2]; 3],
    pub(super) long: bool,
    pub(super) dc: bool,
}
