//! `UCX_TLS` and `UCX_NET_DEVICES`, which together choose the transports.

use std::collections::BTreeSet;
use std::ffi::CStr;

use bellwire::TransportKind;

const SHARED: &[&str] = &["posix", "sysv"];
const CROSS_MEMORY: &[&str] = &["cma"];
/// Any of them means RDMA, which here is always reliable connections.
const RDMA: &[&str] = &["rc_verbs", "rc_mlx5", "ud_verbs", "ud_mlx5", "dc_mlx5"];

/// The transports of UCX's that a name stands for, as far as we have their like.
fn expand(name: &str) -> Option<Vec<&'static str>> {
    let every = [SHARED, CROSS_MEMORY, RDMA, &["tcp"]].concat();
    Some(match name {
        "all" => every,
        "self" => Vec::new(),
        "sm" | "shm" => [SHARED, CROSS_MEMORY].concat(),
        "mm" => SHARED.into(),
        "ib" => RDMA.into(),
        "rc" => vec!["rc_verbs", "rc_mlx5"],
        "ud" => vec!["ud_verbs", "ud_mlx5"],
        "rc_v" => vec!["rc_verbs"],
        "rc_x" => vec!["rc_mlx5"],
        "ud_v" => vec!["ud_verbs"],
        "ud_x" => vec!["ud_mlx5"],
        "dc" | "dc_x" => vec!["dc_mlx5"],
        _ => vec![every.into_iter().find(|&known| known == name)?],
    })
}

/// The items of a list, and whether a `^` makes them the ones to leave out.
fn items(list: &str) -> (impl Iterator<Item = &str>, bool) {
    let items = list.trim_start_matches('^').split(',').map(str::trim);
    (items.filter(|item| !item.is_empty()), list.starts_with('^'))
}

fn ip_devices() -> Vec<String> {
    // SAFETY: it has no preconditions.
    let list = unsafe { libc::if_nameindex() };
    if list.is_null() {
        return Vec::new();
    }
    // SAFETY: the list ends with an entry that has no name, and nothing is read past that.
    let names =
        (0..).map(|index| unsafe { (*list.add(index)).if_name }).take_while(|it| !it.is_null());
    // SAFETY: each name is a string.
    let names =
        names.map(|name| unsafe { CStr::from_ptr(name) }.to_string_lossy().into()).collect();
    // SAFETY: the names have been copied.
    unsafe { libc::if_freenameindex(list) };
    names
}

/// Each as `mlx5_0:1`.
fn rdma_ports() -> Vec<String> {
    let entries = |path: String| std::fs::read_dir(path).into_iter().flatten().flatten();
    let names = |path| entries(path).map(|entry| entry.file_name().to_string_lossy().into_owned());
    let ports = names("/sys/class/infiniband".into()).flat_map(|device| {
        let ports = names(format!("/sys/class/infiniband/{device}/ports"));
        ports.map(move |port| format!("{device}:{port}"))
    });
    ports.collect::<BTreeSet<_>>().into_iter().collect()
}

/// What the two variables allow. `None` is everything.
#[derive(Default)]
pub(super) struct Choice {
    transports: Option<BTreeSet<&'static str>>,
    /// The RDMA ports, and the devices for TCP.
    devices: Option<(Vec<String>, Vec<String>)>,
}

impl Choice {
    pub(super) fn limit_transports(
        &mut self,
        list: &str,
        ignored: &mut Vec<String>,
    ) -> Result<(), String> {
        let ((names, leaves_out), mut named, mut knows_any) = (items(list), BTreeSet::new(), false);
        for name in names {
            match expand(name.trim_start_matches('\\').trim_end_matches(":aux")) {
                Some(transports) => {
                    named.extend(transports);
                    knows_any = true;
                }
                None if leaves_out => {}
                None => ignored.push(format!("{} in UCX_TLS", name.escape_debug())),
            }
        }
        if !knows_any && !leaves_out {
            return Err("it names none of self, sm, tcp and rc".into());
        }
        let all = expand("all").into_iter().flatten();
        self.transports = Some(all.filter(|it| named.contains(it) != leaves_out).collect());
        Ok(())
    }

    /// One list may serve machines of several kinds, so it is enough that this has one of its devices.
    pub(super) fn limit_devices(
        &mut self,
        list: &str,
        ignored: &mut Vec<String>,
    ) -> Result<(), String> {
        let (names, leaves_out) = items(list);
        let (names, mut ports, mut ip) = (names.collect::<Vec<_>>(), rdma_ports(), ip_devices());
        let here = [&ports[..], &ip[..]].concat();
        for devices in [&mut ports, &mut ip] {
            devices.retain(|device| names.contains(&&device[..]) != leaves_out);
            devices.sort_by_key(|device| names.iter().position(|name| name == device));
        }
        if ports.is_empty() && ip.is_empty() {
            return Err(format!("it leaves none of this machine's devices, {}", here.join(", ")));
        }
        let absent = names.iter().filter(|&&name| !leaves_out && !here.iter().any(|it| it == name));
        ignored.extend(absent.map(|name| format!("{} in UCX_NET_DEVICES", name.escape_debug())));
        self.devices = Some((ports, ip));
        Ok(())
    }

    /// The keys and values of the settings that it changes. A worker can always reach itself.
    pub(super) fn settings(&self) -> Vec<(&'static str, String)> {
        let has = |any: &[&str]| {
            self.transports.as_ref().is_none_or(|it| any.iter().any(|name| it.contains(name)))
        };
        let (has_ports, has_ip) = self
            .devices
            .as_ref()
            .map_or((true, true), |(ports, ip)| (!ports.is_empty(), !ip.is_empty()));
        let is_allowed = |kind: &&TransportKind| match kind {
            TransportKind::Loopback => true,
            TransportKind::Shm => has(SHARED),
            TransportKind::Tcp => has(&["tcp"]) && has_ip,
            _ => has(RDMA) && has_ports,
        };
        let kinds: Vec<_> =
            TransportKind::ALL.iter().filter(is_allowed).map(|it| it.name()).collect();
        let mut settings = vec![("transports", kinds.join(","))];
        settings.extend((!has(CROSS_MEMORY)).then(|| ("shm_cross_memory", "off".into())));
        if let Some((ports, ip)) = &self.devices {
            settings.extend((has_ports && has(RDMA)).then(|| ("rdma_devices", ports.join(","))));
            settings.extend(has_ip.then(|| ("net_devices", ip.join(","))));
        }
        settings
    }
}
