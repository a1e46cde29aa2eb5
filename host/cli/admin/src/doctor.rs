//! `bellwire doctor`: what on this machine is broken, slow or absent, and how to mend it.

use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Result, ensure};
use bellwire::{BulkPath, ByteSize, Context, Settings, TransportInfo, TransportKind};
use rustix::process::{Resource, getrlimit};

/// Enough descriptors for a worker with a thousand peers.
const DESCRIPTORS: u64 = 4096;
/// Enough locked memory for a worker's RDMA queues and some large messages.
const LOCKED: ByteSize = ByteSize(1 << 30);
/// One message that goes at once, and one that waits for its receive.
const SIZES: [usize; 2] = [8, 1 << 20];

enum Finding {
    Good(String),
    Absent(String),
    /// It works, but is slow or near a limit. The second text says what to do.
    Advice(String, &'static str),
    Broken(String, &'static str),
}

use Finding::{Absent, Advice, Broken, Good};

pub(crate) fn run() -> Result<()> {
    let settings = Settings::from_env()?;
    let transports = bellwire::transports(&settings);
    let info = |kind| transports.iter().find(|info| info.kind == kind);
    let adapters = names_in("/sys/class/infiniband");
    let machine = [
        ("descriptors", descriptors()),
        ("locked memory", locked_memory(!adapters.is_empty())),
        ("cross-memory", cross_memory(info(TransportKind::Shm))),
        ("userfaultfd", monitor(&settings)),
        ("huge pages", huge_pages()),
        ("NUMA", numa()),
        ("listener key", listener_key(&settings)),
        ("providers", providers(&settings)),
        ("RDMA devices", rdma(&adapters, info(TransportKind::Verbs))),
    ];
    let exchanges = transports.iter().map(|info| (info.kind.name(), transport(info, &settings)));
    let (mut out, mut broken) = (io::stdout().lock(), Vec::new());
    for (name, finding) in machine.into_iter().chain(exchanges) {
        let (verdict, text) = match &finding {
            Good(text) => ("ok", text),
            Absent(text) => ("absent", text),
            Advice(text, _) => ("advice", text),
            Broken(text, _) => ("BROKEN", text),
        };
        writeln!(out, "{verdict:<8}{name:<15}{text}")?;
        if let Advice(_, fix) | Broken(_, fix) = finding {
            writeln!(out, "{:23}{fix}", "")?;
        }
        broken.extend(matches!(finding, Broken(..)).then_some(name));
    }
    ensure!(broken.is_empty(), "broken: {}", broken.join(", "));
    Ok(())
}

fn names_in(directory: &str) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().display().to_string()).collect();
    names.sort();
    names
}

fn descriptors() -> Finding {
    match getrlimit(Resource::Nofile).current {
        Some(limit) if limit < DESCRIPTORS => Advice(
            format!("the limit is {limit}, and each peer takes up to four"),
            "Raise `ulimit -n`, or LimitNOFILE in a systemd unit.",
        ),
        Some(limit) => Good(format!("the limit is {limit}")),
        None => Good("no limit".into()),
    }
}

fn locked_memory(has_adapter: bool) -> Finding {
    let limit = getrlimit(Resource::Memlock).current.and_then(|bytes| bytes.try_into().ok());
    match limit.map(ByteSize) {
        None => Good("no limit".into()),
        Some(limit) if has_adapter && limit < LOCKED => Advice(
            format!("the limit is {limit}, and RDMA pins its queues and large messages"),
            "Set `ulimit -l unlimited`, or LimitMEMLOCK=infinity in a systemd unit.",
        ),
        Some(limit) => Good(format!("the limit is {limit}, which only RDMA needs")),
    }
}

fn cross_memory(shm: Option<&TransportInfo>) -> Finding {
    let facts = shm.filter(|shm| shm.problem.is_none()).map_or(&[][..], |shm| &shm.facts);
    match facts.iter().find(|&&(name, _)| name == "longer messages") {
        None => Absent("shared memory is not in use".into()),
        Some((_, path)) if *path == BulkPath::CrossMemory.to_string() => {
            Good(format!("long local messages take {path}"))
        }
        Some((_, path)) => Advice(
            format!("long local messages take {path}"),
            "Turn `shm_cross_memory` on, set kernel.yama.ptrace_scope=0, and let a container call \
             process_vm_readv.",
        ),
    }
}

fn monitor(settings: &Settings) -> Finding {
    if bellwire::registration::can_monitor(settings) {
        return Good("registrations of ordinary memory can be cached".into());
    }
    Advice(
        "RDMA must register ordinary memory anew for each large message".into(),
        "Turn `memory_monitor` on, use Linux 5.15 (6.10 on AArch64), and let a container call userfaultfd.",
    )
}

fn huge_pages() -> Finding {
    match fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled") {
        Ok(modes) if modes.contains("[never]") => Advice(
            "transparent huge pages are off, so long messages are copied page by page".into(),
            "Write `always` or `madvise` to /sys/kernel/mm/transparent_hugepage/enabled.",
        ),
        Ok(modes) => Good(format!("transparent: {}", modes.trim())),
        Err(_) => Absent("the kernel has no transparent huge pages".into()),
    }
}

fn numa() -> Finding {
    let names = names_in("/sys/devices/system/node");
    match names.iter().filter(|name| name.starts_with("node")).count() {
        0 => Absent("the kernel knows of no nodes".into()),
        1 => Good("one node".into()),
        nodes => Advice(
            format!("{nodes} nodes, between which messages are slower"),
            "Pin processes that talk much to one node, near their adapter, as with numactl.",
        ),
    }
}

/// Nothing reads the key until a program listens or dials.
fn listener_key(settings: &Settings) -> Finding {
    if crate::is_default(settings, "listener_key_file") {
        return Absent("none, so a listener lets anybody ask to connect".into());
    }
    let settings = settings.clone().transports([TransportKind::Tcp]).net_devices(["lo"]);
    let listen = || Context::with_settings(settings)?.worker()?.listen((Ipv4Addr::LOCALHOST, 0));
    let fix =
        "Point `listener_key_file` at a file of 16 or more random bytes that this user can read.";
    listen().map_or_else(|error| Broken(error.to_string(), fix), |_| Good("it can be used".into()))
}

/// Nothing reads the names until a program makes a group.
fn providers(settings: &Settings) -> Finding {
    let settings = settings.clone().transports([TransportKind::Loopback]);
    let group = || {
        let mut worker = Context::with_settings(settings)?.worker()?;
        let members = [worker.address().clone()];
        worker.group(1, &members)
    };
    match group() {
        Ok(_) => Good("collectives have their algorithms".into()),
        Err(error) => {
            Advice(error.to_string(), "Correct `providers`, unless your program adds its own.")
        }
    }
}

/// How to mend a transport that the settings insist on.
fn mend(kind: TransportKind) -> &'static str {
    match kind {
        TransportKind::Shm => {
            "Check `shm_dir`, `ulimit -f` and that memfd_create is allowed, or leave shm out of `transports`."
        }
        TransportKind::Tcp => {
            "Check `net_devices`, `tcp_ports` and that `lo` is up, or leave tcp out of `transports`."
        }
        TransportKind::Verbs => {
            "Install with `--features verbs` and check the `rdma_` settings, or stop naming RDMA in `rdma_devices` and `transports`."
        }
        TransportKind::Mlx5 => {
            "Install with `--features verbs` on a machine with a ConnectX, or turn `mlx5` off."
        }
        _ => "Check the sizes in `bellwire config`, and the memory that this process may use.",
    }
}

fn rdma(adapters: &[String], verbs: Option<&TransportInfo>) -> Finding {
    match (adapters, verbs.and_then(|verbs| verbs.problem.as_ref())) {
        ([], _) => Absent("none".into()),
        (_, None) => Good(adapters.join(", ")),
        (_, Some(problem)) => Advice(
            format!("{} cannot be used: {problem}", adapters.join(", ")),
            "Build with `--features verbs`, install libibverbs and its providers, and bring a port up.",
        ),
    }
}

fn transport(info: &TransportInfo, settings: &Settings) -> Finding {
    let is_optional = matches!(info.kind, TransportKind::Verbs | TransportKind::Mlx5);
    let result = match (&info.problem, info.kind) {
        // With all the settings together, an optional transport is passed over.
        (Some(problem), _) if !settings.allows(info.kind) || is_optional => {
            return match Context::with_settings(settings.clone()) {
                Err(bellwire::Error::Unsupported { transport, .. }) if transport == info.kind => {
                    Broken(problem.clone(), mend(info.kind))
                }
                _ => Absent(problem.clone()),
            };
        }
        (Some(problem), _) => return Broken(problem.clone(), mend(info.kind)),
        (None, TransportKind::Loopback) => exchange_with_itself(settings),
        (None, kind) => exchange_with_a_peer(kind),
    };
    match result {
        Ok(()) => {
            Good(format!("{} and {} arrive verified", ByteSize(SIZES[0]), ByteSize(SIZES[1])))
        }
        Err(error) => Broken(format!("{error:#}"), mend(info.kind)),
    }
}

fn exchange_with_itself(settings: &Settings) -> Result<()> {
    let settings = settings.clone().transports([TransportKind::Loopback]);
    let mut worker = Context::with_settings(settings)?.worker()?;
    let itself = worker.connect(&worker.address().clone())?;
    for size in SIZES {
        let message: Vec<_> = (0..size).map(|at| (at % 251) as u8).collect();
        let sending = worker.start_send(itself, 0, message);
        let received = worker.recv_vec(0)?.1;
        let (result, sent) = worker.wait(sending);
        result?;
        ensure!(received == sent, "{} arrived with wrong bytes", ByteSize(size));
    }
    Ok(())
}

/// In a process of its own, since `perf` pins its thread and ends with its peer.
fn exchange_with_a_peer(kind: TransportKind) -> Result<()> {
    let sizes = SIZES.map(|size| size.to_string()).join(",");
    let mut perf = Command::new(env::current_exe()?);
    perf.args(["perf", "--test=tag_lat", "--seconds=0.01", "--size", &sizes]);
    let output = perf.args(["--transport", kind.name()]).stdin(Stdio::null()).output()?;
    let remarks = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", remarks.lines().collect::<Vec<_>>().join("; "));
    Ok(())
}
