//! The table of settings. A row gives a field, a builder method, a key, a variable and a line of
//! the listing.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use bellwire_core::proto::MAX_EAGER_BYTES;

use super::fabric::{Partition, RdmaPorts};
use super::format::{
    Addresses, Auto, Count, Devices, Format, OptionalPath, Ports, Size, Switch, Time, Transports,
};
use super::providers::{ProviderRules, Providers};
use super::{ParseError, TransportKind, TransportSet};

/// One setting, with its type erased.
pub(super) struct Row {
    pub(super) key: &'static str,
    pub(super) description: &'static str,
    pub(super) valid: fn() -> String,
    pub(super) print: fn(&Settings) -> String,
    pub(super) check: fn(&Settings) -> Result<(), ParseError>,
    /// Parses and checks the text, and stores it only if it is good.
    pub(super) assign: fn(&mut Settings, &str) -> Result<(), ParseError>,
}

/// Each row is `key: Type = default, format;`. Its builder method takes a `Type`, unless the row
/// ends with `, |argument: Other| conversion`.
macro_rules! settings {
    (@builder $(#[$doc:meta])* $key:ident: $type:ty) => {
        settings!(@builder $(#[$doc])* $key: $type, |value: $type| value);
    };
    (@builder $(#[$doc:meta])* $key:ident: $type:ty, |$arg:ident: $from:ty| $convert:expr) => {
        $(#[$doc])*
        #[must_use]
        pub fn $key(mut self, $arg: $from) -> Self {
            self.$key = $convert;
            self
        }
    };
    (
        $(#[$meta:meta])*
        pub struct Settings {$(
            $(#[doc = $doc:literal])+
            $key:ident: $type:ty = $default:expr, $format:expr
                $(, |$arg:ident: $from:ty| $convert:expr)?;
        )+}
    ) => {
        $(#[$meta])*
        pub struct Settings {
            $(pub(crate) $key: $type,)+
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($key: $default,)+ }
            }
        }

        impl Settings {
            $(settings!(@builder $(#[doc = $doc])+ $key: $type $(, |$arg: $from| $convert)?);)+
        }

        pub(super) const ROWS: &[Row] = &[$(Row {
            key: stringify!($key),
            description: concat!($($doc),+).trim_ascii(),
            valid: || $format.valid(),
            print: |settings| $format.print(&settings.$key),
            check: |settings| $format.check(&settings.$key),
            assign: |settings, text| {
                let value = $format.parse(text)?;
                $format.check(&value).map(|()| settings.$key = value)
            },
        },)+];
    };
}

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;
const HOUR: Duration = Duration::from_hours(1);

settings! {
    /// How a context is tuned. The defaults suit most programs.
    ///
    /// Each setting has a builder method, a key of the same name for [`set`](Self::set), and a
    /// variable for [`from_env`](Self::from_env): `BELLWIRE_` and the key in upper case.
    /// [`list`](Self::list) shows their values and ranges. What a builder method is given is
    /// checked when the context is made.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// use bellwire::{Settings, TransportKind};
    ///
    /// let mut settings = Settings::from_env()?.transports([TransportKind::Shm]);
    /// settings.set("spin", "1.5 ms")?;
    /// assert_eq!(settings, settings.clone().spin(Duration::from_micros(1500)));
    ///
    /// for setting in settings.list() {
    ///     println!("{}={}", setting.variable, setting.value);
    /// }
    /// # Ok::<(), bellwire::SettingsError>(())
    /// ```
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Settings {
        /// The transports that may be used.
        transports: TransportSet = TransportSet::all(), Transports,
            |kinds: impl IntoIterator<Item = TransportKind>| kinds.into_iter().collect();

        /// Whether a slower path may be taken when shared memory or RDMA fails.
        fallback: bool = true, Switch;

        /// A tagged message of more bytes than this waits at the sender for its receive. Auto is
        /// 64 KiB, or less where an RDMA link's costs favour that.
        rendezvous_threshold: Option<usize> = None, Auto(Size(0..=MAX_EAGER_BYTES)),
            |bytes: usize| Some(bytes);

        /// How many messages one peer may leave unreceived before its sends wait.
        credit_messages: u32 = 16384, Count::any(256..=1 << 24);

        /// How many bytes one peer may leave unreceived.
        credit_bytes: usize = 8 * MIB, Size(128 * KIB..=GIB);

        /// The total of unreceived bytes past which a waiting worker grants no extra credit.
        unexpected_limit: usize = 256 * MIB, Size(0..=usize::MAX);

        /// How long a blocking call polls before it sleeps. A busy worker may poll 33 times as long.
        spin: Duration = Duration::from_micros(200), Time(Duration::ZERO..=HOUR);

        /// How many peers one worker may have at once.
        max_peers: u32 = 16384, Count::any(1..=65535);

        /// Whether `bellwire top` can see the workers. It takes one sleeping thread in the process.
        top: bool = true, Switch;

        /// A directory for the set-up socket, in place of the abstract namespace. Containers that
        /// share the directory can use shared memory.
        shm_dir: Option<PathBuf> = None, OptionalPath,
            |directory: impl Into<PathBuf>| Some(directory.into());

        /// Whether large messages may be copied with `process_vm_readv` and `process_vm_writev`.
        shm_cross_memory: bool = true, Switch;

        /// How many private rings a worker has for its busiest senders.
        shm_lanes: u32 = 16, Count::any(0..=64);

        /// The number of slots in each private ring.
        shm_lane_slots: u32 = 1024, Count::power_of_two(2..=65536);

        /// The number of slots in the ring that all other senders share.
        shm_shared_slots: u32 = 256, Count::power_of_two(2..=4096);

        /// How long a sender may be idle before its private ring is taken back.
        shm_idle_time: Duration = Duration::from_millis(20), Time(Duration::from_micros(1)..=HOUR);

        /// Whether userfaultfd watches ordinary memory, so that its registrations can be cached.
        memory_monitor: bool = true, Switch;

        /// The network devices, or their addresses, at which workers take TCP connections.
        net_devices: Vec<String> = Vec::new(), Devices,
            |names: impl IntoIterator<Item = impl Into<String>>| {
                names.into_iter().map(Into::into).collect()
            };

        /// The addresses that peers are told to call, if they are not those of the devices.
        tcp_advertise: Vec<IpAddr> = Vec::new(), Addresses,
            |ips: impl IntoIterator<Item = IpAddr>| ips.into_iter().collect();

        /// The ports of which a context takes the first that is free.
        tcp_ports: Option<RangeInclusive<u16>> = None, Ports,
            |ports: RangeInclusive<u16>| Some(ports);

        /// How long a TCP or mlx5 handshake may take.
        connect_timeout: Duration = Duration::from_secs(60), Time(Duration::from_millis(100)..=HOUR);

        /// How long a peer's machine may be silent before its endpoints fail. Idle connections are
        /// probed at a quarter of this.
        peer_timeout: Duration = Duration::from_secs(30), Time(Duration::from_secs(2)..=HOUR);

        /// A file with a key that listeners and their clients must share.
        listener_key_file: Option<PathBuf> = None, OptionalPath,
            |file: impl Into<PathBuf>| Some(file.into());

        /// Which providers of collectives are included, as in `trace`, excluded, as in `-node`, or
        /// given another priority, as in `node=5`.
        providers: ProviderRules = ProviderRules::default(), Providers,
            |rules: impl IntoIterator<Item = impl Into<String>>| {
                ProviderRules(rules.into_iter().map(Into::into).collect())
            };

        /// The RDMA devices or ports to use, in the order in which they pair with a peer's.
        rdma_devices: Vec<String> = Vec::new(), RdmaPorts,
            |names: impl IntoIterator<Item = impl Into<String>>| {
                names.into_iter().map(Into::into).collect()
            };

        /// Over how many RDMA ports a large message is spread.
        rdma_lanes: u32 = 2, Count::any(1..=2);

        /// How many frames a worker's shared receive queue holds. Each pins about 10 KiB.
        rdma_receives: u32 = 512, Count::any(128..=1 << 16);

        /// The entry of a port's GID table that is its address. Auto prefers RoCE v2 over IPv4.
        rdma_gid_index: Option<u32> = None, Auto(Count::any(0..=255)), |index: u32| Some(index);

        /// The traffic class of RDMA packets. On RoCE v2 it is four times their DSCP.
        rdma_traffic_class: u32 = 0, Count::any(0..=255);

        /// The service level of RDMA packets.
        rdma_service_level: u32 = 0, Count::any(0..=15);

        /// The partition key. Auto takes the first of which the port is a full member.
        rdma_pkey: Option<u32> = None, Auto(Partition), |key: u16| Some(key.into());

        /// The most bytes in an RDMA packet. Auto takes the smaller of the two ports' own.
        rdma_mtu: Option<u32> = None, Auto(Count::power_of_two(256..=4096).of_bytes()),
            |bytes: u32| Some(bytes);

        /// How long an RDMA device waits for an acknowledgement. It may take twice as long.
        rdma_timeout: Duration = Duration::from_secs(1), Time(Duration::from_micros(8)..=HOUR);

        /// How often an RDMA device sends a packet again before it gives the peer up. Soft-RoCE takes 7
        /// to mean for ever.
        rdma_retries: u32 = 6, Count::any(0..=7);

        /// Whether a ConnectX's queues are driven directly, in place of verbs. No adapter has run this.
        mlx5: bool = false, Switch;

        /// How many peers one worker may have over mlx5. Each pins 8 KiB or more, even if unused.
        mlx5_peers: u32 = 500, Count::any(1..=30_000);
    }
}

impl Settings {
    /// The rendezvous threshold, unless a link lowers it.
    pub(crate) fn eager_bytes(&self) -> usize {
        self.rendezvous_threshold.unwrap_or(MAX_EAGER_BYTES)
    }
}
