//! What a worker's time and memory come to for each item, when it has many.
//!
//! `scale CASE ITEMS time|memory` prints "result FIGURE": the process's CPU time in ns, or the growth of
//! its peak resident memory in bytes, for each item. Many peers are in a second process, which is not counted.

use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context as _, Result, bail, ensure};
use bellwire::{
    Address, Context, Endpoint, Filter, Pending, Rights, Settings, TransportKind, Worker,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};

/// Two workers that have met.
struct Pair {
    context: Context,
    ours: Worker,
    theirs: Worker,
    to_them: Endpoint,
    to_us: Endpoint,
}

/// Polls both workers until a request of the first has ended.
fn finish<R: Pending>(worker: &mut Worker, other: &mut Worker, request: R) -> R::Output {
    while !worker.test(&request) {
        other.progress();
    }
    worker.wait(request)
}

/// Connects two workers, and returns the endpoint of each.
fn meet(ours: &mut Worker, theirs: &mut Worker) -> Result<(Endpoint, Endpoint)> {
    let to_us = theirs.connect(ours.address())?;
    let (send, receive) =
        (theirs.start_send_sync(to_us, 0, vec![1u8]), ours.start_recv(0, vec![0u8]));
    finish(theirs, ours, send).0?;
    Ok((finish(ours, theirs, receive).0?.peer, to_us))
}

impl Pair {
    fn new(transport: TransportKind) -> Result<Self> {
        let settings = Settings::default().transports([transport]).net_devices(["lo"]);
        // Time spent spinning would count as work.
        let settings = settings.credit_messages(1 << 20).spin(Duration::ZERO);
        let context = Context::with_settings(settings)?;
        let (mut ours, mut theirs) = (context.worker()?, context.worker()?);
        let (to_them, to_us) = meet(&mut ours, &mut theirs)?;
        Ok(Self { context, ours, theirs, to_them, to_us })
    }

    /// Each peer connects, leaves an offer and 16 receives waiting, and goes.
    fn peers(&mut self, transport: &str, count: usize) -> Result<()> {
        let (ours, mut receives) = (&mut self.ours, Vec::new());
        let mut visitors = Command::new(env::current_exe()?)
            .args([format!("{transport}/visit"), count.to_string(), ours.address().to_string()])
            .spawn()?;
        for _ in 0..count {
            let peer = ours.recv_vec(0)?.0.peer;
            let from_them = |tag| Filter::tag(tag).sent_by(peer);
            receives.extend([1; 16].map(|tag| ours.start_recv(from_them(tag), vec![0u8])));
            ours.probe(from_them(2))?;
            ours.send(peer, 3, &[0u8])?;
        }
        ensure!(receives.into_iter().all(|receive| ours.wait(receive).0.is_err()));
        ensure!(visitors.wait()?.success());
        Ok(())
    }

    /// The other side of [`peers`](Self::peers).
    fn visit(&self, count: usize, address: &Address) -> Result<()> {
        let mut peers = Vec::new();
        for _ in 0..count {
            let mut worker = self.context.worker()?;
            let host = worker.connect(address)?;
            worker.send(host, 0, &[0u8])?;
            let offer = worker.start_send_sync(host, 2, vec![0u8]);
            worker.recv_vec(3)?;
            peers.push((worker, offer));
        }
        Ok(())
    }

    /// Receives meet their messages in the opposite order. Either may be there first.
    fn matches(&mut self, count: usize, posts_first: bool) -> Result<()> {
        let Self { ours, theirs, to_us, .. } = self;
        let tags = 0..count as u64;
        let post = |ours: &mut Worker| -> Vec<_> {
            tags.clone().map(|tag| ours.start_recv(tag, vec![0u64])).collect()
        };
        let early = posts_first.then(|| post(ours));
        for tag in tags.clone().rev() {
            let send = theirs.start_send(*to_us, tag, vec![tag]);
            finish(theirs, ours, send).0?;
        }
        while ours.progress() {}
        for (tag, receive) in (0..).zip(early.unwrap_or_else(|| post(ours))) {
            let (result, words) = finish(ours, theirs, receive);
            ensure!(result?.tag == tag && words == [tag]);
        }
        Ok(())
    }

    /// All regions are open at once, and each takes a put.
    fn regions(&mut self, count: usize) -> Result<()> {
        let Self { context, ours, theirs, to_them, .. } = self;
        let mut open = Vec::new();
        for _ in 0..count {
            let region = context.register(vec![0u64], Rights::all())?;
            open.push((ours.unpack(*to_them, region.key())?, region));
        }
        for (number, (remote, _)) in (1u64..).zip(&open) {
            let put = ours.start_put(remote, 0, vec![number]);
            finish(ours, theirs, put).0?;
        }
        let flush = ours.start_flush(*to_them);
        finish(ours, theirs, flush).0?;
        ensure!((1..).zip(open).all(|(number, (_, region))| region.revoke() == [number]));
        Ok(())
    }

    /// One message, between buffers that count towards the memory.
    fn message(&mut self, mebibytes: usize) -> Result<()> {
        let Self { ours, theirs, to_us, .. } = self;
        let receive = ours.start_recv(1, vec![0u8; mebibytes << 20]);
        let send = theirs.start_send(*to_us, 1, vec![7u8; mebibytes << 20]);
        let (received, bytes) = finish(ours, theirs, receive);
        let (sent, original) = finish(theirs, ours, send);
        ensure!(received.and(sent).map(|()| bytes == original)?);
        Ok(())
    }
}

/// CPU time in ns, and the most resident bytes so far.
fn usage() -> Result<[f64; 2]> {
    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
    let time = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime))?;
    Ok([time.as_nanos() as f64, peak.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0])
}

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [case, items, last] = &arguments[..] else {
        bail!("usage: scale TRANSPORT/CASE ITEMS time|memory")
    };
    let (transport, case) = case.split_once('/').context("a case starts with its transport")?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let (mut pair, items) = (Pair::new(transport.parse()?)?, items.parse()?);
    if case == "visit" {
        return pair.visit(items, &last.parse()?);
    }
    let figure = ["time", "memory"].iter().position(|it| it == last).context("time or memory?")?;
    let before = usage()?;
    match case {
        "peers" => pair.peers(transport, items)?,
        "posted" => pair.matches(items, true)?,
        "unexpected" => pair.matches(items, false)?,
        "regions" => pair.regions(items)?,
        "message_mib" => pair.message(items)?,
        _ => bail!("there is no case {case}"),
    }
    println!("result {}", (usage()?[figure] - before[figure]) / items as f64);
    Ok(())
}
