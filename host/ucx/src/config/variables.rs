//! Which of our settings each of UCX's variables is.

use std::collections::BTreeMap;

use bellwire::{ByteSize, Settings};

use super::transports::Choice;

/// The longest message that can be sent before its receive is posted.
const MAX_EAGER: ByteSize = ByteSize(64 << 10);

/// Turns a value in lower case into ours, or gives `None` if it has no counterpart.
type Convert = fn(&str) -> Result<Option<String>, String>;

pub(super) struct Variable {
    pub(super) name: &'static str,
    /// The value that leaves our own default in force.
    pub(super) default: &'static str,
    /// The key of its setting. Those that have none are read elsewhere.
    setting: Option<(&'static str, Convert)>,
}

const fn special(name: &'static str, default: &'static str) -> Variable {
    Variable { name, default, setting: None }
}

const fn mapped(name: &'static str, key: &'static str, convert: Convert) -> Variable {
    Variable { name, default: "auto", setting: Some((key, convert)) }
}

pub(super) const VARIABLES: &[Variable] = &[
    special("TLS", "all"),
    special("NET_DEVICES", "all"),
    special("LOG_LEVEL", "warn"),
    special("WARN_UNUSED_ENV_VARS", "y"),
    mapped("RNDV_THRESH", "rendezvous_threshold", threshold),
    mapped("KEEPALIVE_INTERVAL", "peer_timeout", keepalive),
    mapped("TCP_PORT_RANGE", "tcp_ports", same),
    mapped("MAX_RNDV_RAILS", "rdma_lanes", rails),
    mapped("IB_GID_INDEX", "rdma_gid_index", same),
    mapped("IB_TRAFFIC_CLASS", "rdma_traffic_class", same),
    mapped("IB_SL", "rdma_service_level", same),
    mapped("IB_PKEY", "rdma_pkey", same),
    mapped("IB_PATH_MTU", "rdma_mtu", same),
    mapped("RC_TIMEOUT", "rdma_timeout", time),
    mapped("RC_RETRY_COUNT", "rdma_retries", same),
    mapped("RC_RX_QUEUE_LEN", "rdma_receives", same),
];

fn same(value: &str) -> Result<Option<String>, String> {
    Ok(Some(value.into()))
}

fn rails(value: &str) -> Result<Option<String>, String> {
    let rails: u32 = value.parse().map_err(|_| "it is not a whole number")?;
    Ok(Some(rails.clamp(1, 2).to_string()))
}

/// Of `intra:1k,inter:8k` the lower counts. Above our limit the value has no counterpart.
fn threshold(value: &str) -> Result<Option<String>, String> {
    let mut lowest = None::<ByteSize>;
    for part in value.split(',') {
        let size = match part.rsplit(':').next().unwrap_or(part).trim() {
            "inf" => ByteSize(usize::MAX),
            "auto" => MAX_EAGER,
            size => size.parse().map_err(|why| format!("{why}"))?,
        };
        lowest = Some(lowest.map_or(size, |lowest| lowest.min(size)));
    }
    // UCX's is the shortest message that waits, and ours the longest that does not.
    Ok(lowest.filter(|&size| size <= MAX_EAGER).map(|size| size.0.saturating_sub(1).to_string()))
}

fn seconds(value: &str) -> Result<f64, String> {
    let units = [("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("", 1.0)];
    let read = |(unit, factor): (&str, f64)| {
        Some(value.strip_suffix(unit)?.trim().parse::<f64>().ok()? * factor)
    };
    let seconds = units.into_iter().find_map(read).filter(|&seconds| seconds >= 0.0);
    seconds.ok_or("it is not a time such as 20s or 1.5ms".into())
}

fn time(value: &str) -> Result<Option<String>, String> {
    Ok(Some(format!("{:.0}us", seconds(value)?.min(3600.0) * 1e6)))
}

/// We probe a silent peer four times before we give it up.
fn keepalive(value: &str) -> Result<Option<String>, String> {
    Ok(Some(format!("{:.0}ms", (4.0 * seconds(value)?).clamp(2.0, 3600.0) * 1e3)))
}

/// What a configuration comes to.
pub(super) struct Translation {
    pub(super) settings: Settings,
    /// The variables, and the parts of their values, that have no effect.
    pub(super) ignored: Vec<String>,
}

impl Translation {
    /// Applies UCX's `values` to `settings`. One whose own variable `is_set` stays as it is.
    pub(super) fn new(
        values: &BTreeMap<String, String>,
        mut settings: Settings,
        is_set: impl Fn(&str) -> bool,
    ) -> Result<Self, String> {
        let (mut choice, mut ignored) = (Choice::default(), Vec::new());
        let mut set =
            |key: &str, value: &str| match is_set(&format!("BELLWIRE_{}", key.to_uppercase())) {
                true => Ok(()),
                false => settings.set(key, value).map_err(|why| why.to_string()),
            };
        for (name, value) in values {
            let lower = value.to_lowercase();
            let mut apply = |variable: &Variable| match (variable.name, variable.setting) {
                _ if lower == variable.default || lower == "default" => Ok(()),
                ("TLS", _) => choice.limit_transports(&lower, &mut ignored),
                ("NET_DEVICES", _) => choice.limit_devices(value, &mut ignored),
                (_, Some((key, convert))) => match convert(&lower)? {
                    Some(ours) => set(key, &ours),
                    None => {
                        ignored.push(format!("UCX_{name}={}", value.escape_debug()));
                        Ok(())
                    }
                },
                _ => Ok(()),
            };
            match VARIABLES.iter().find(|variable| variable.name == name) {
                Some(variable) => apply(variable)
                    .map_err(|why| format!("cannot use UCX_{name}={value:?}: {why}"))?,
                None => ignored.push(format!("UCX_{}", name.escape_debug())),
            }
        }
        choice.settings().iter().try_for_each(|(key, value)| set(key, value))?;
        Ok(Self { settings, ignored })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The settings that differ from the defaults, and then what is ignored.
    fn translate(text: &str) -> Result<String, String> {
        let pairs = text.split(' ').filter_map(|pair| pair.split_once('='));
        let values = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        let is_set = |variable: &str| variable == "BELLWIRE_RDMA_RETRIES";
        let Translation { settings, ignored } =
            Translation::new(&values, Settings::default(), is_set)?;
        let defaults: Vec<_> = Settings::default().list().collect();
        let changed = settings.list().filter(|setting| !defaults.contains(setting));
        let changed = changed.map(|setting| format!("{}={}", setting.key, setting.value));
        Ok(changed.chain(ignored).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn variables_become_settings() {
        for (theirs, ours) in [
            ("TLS=all NET_DEVICES=ALL RNDV_THRESH=auto LOG_LEVEL=info", ""),
            ("TLS=tcp", "transports=loopback,tcp shm_cross_memory=off"),
            ("TLS=SM,self,cuda_copy", "transports=loopback,shm cuda_copy in UCX_TLS"),
            ("TLS=^cma,ud,cuda", "shm_cross_memory=off"),
            ("TLS=^ib,posix", "transports=loopback,shm,tcp"),
            (
                "NET_DEVICES=lo,gone0",
                "transports=loopback,shm,tcp net_devices=lo gone0 in UCX_NET_DEVICES",
            ),
            ("RNDV_THRESH=intra:8K,inter:auto", "rendezvous_threshold=8191B"),
            ("RNDV_THRESH=inf", "UCX_RNDV_THRESH=inf"),
            ("KEEPALIVE_INTERVAL=5", "peer_timeout=20s"),
            ("KEEPALIVE_INTERVAL=100ms", "peer_timeout=2s"),
            ("KEEPALIVE_INTERVAL=inf", "peer_timeout=1h"),
            ("TCP_PORT_RANGE=7000-7010", "tcp_ports=7000-7010"),
            ("TLS=rc_x,self", "transports=loopback,mlx5,verbs shm_cross_memory=off"),
            ("IB_GID_INDEX=3 IB_SL=auto IB_PKEY=0x8001", "rdma_gid_index=3 rdma_pkey=0x8001"),
            ("IB_TRAFFIC_CLASS=106 IB_SL=5", "rdma_traffic_class=106 rdma_service_level=5"),
            ("MAX_RNDV_RAILS=1 IB_PATH_MTU=2048", "rdma_lanes=1 rdma_mtu=2048"),
            ("RC_TIMEOUT=1.5ms RC_RX_QUEUE_LEN=4095", "rdma_receives=4095 rdma_timeout=1500us"),
            ("RC_RETRY_COUNT=3", ""),
            ("ZCOPY_THRESH=1k MEMTYPE_CACHE=n", "UCX_MEMTYPE_CACHE UCX_ZCOPY_THRESH"),
        ] {
            assert_eq!(translate(theirs).as_deref(), Ok(ours), "{theirs}");
        }
    }

    #[test]
    fn a_bad_value_is_named() {
        for text in ["RNDV_THRESH=lots", "KEEPALIVE_INTERVAL=-1", "TCP_PORT_RANGE=9-1", "TLS=smoke"]
        {
            let message = translate(text).unwrap_err();
            assert!(
                message.starts_with(&format!("cannot use UCX_{}", text.replace('=', "=\""))),
                "{message}"
            );
        }
    }
}
