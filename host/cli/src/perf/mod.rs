//! `bellwire perf`: two pinned processes run each case, and the first reports. Collectives run
//! as a job instead.

mod collective;
mod one_sided;
mod pair;
mod remote;
mod report;
mod stamp;
mod workloads;

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bellwire::{Buffer, ByteSize, Cause, Error, TransportKind};
use clap::ValueEnum;
use clap::builder::ArgPredicate;
use rustix::thread::{sched_getaffinity, sched_setaffinity};

use self::one_sided::{FetchAdds, GetStream, Gets, Message, PutPingPong, PutStream};
use self::pair::{Link, Pair, Workload};
use self::report::{Report, Row};
use self::workloads::{ActiveCalls, ActiveStream, Memory, PingPong, StreamPingPong, TagStream};

const MAX_SIZE: ByteSize = ByteSize(1 << 30);
const MAX_SECONDS: f64 = 3600.0;
/// The only argument of the process that `perf` starts. As a subcommand, shells would complete it.
pub(crate) const PEER: &str = "perf-peer";
const DEFAULT_SIZES: [usize; 9] =
    [8, 64, 256, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 1 << 20, 4 << 20];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// What to measure; several may be given. The streaming tests take their latency from a short
    /// latency test of the same size
    #[arg(long, value_delimiter = ',', ignore_case = true, default_value = "tag_bw")]
    test: Vec<Test>,
    /// Message sizes, such as 8, 4k or 1MiB [default: from 8 B to 4 MiB]
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    size: Vec<usize>,
    /// The transport between the two processes
    #[arg(
        long,
        default_value = "shm",
        default_value_if("connect", ArgPredicate::IsPresent, "tcp")
    )]
    transport: TransportKind,
    /// Keep tagged messages in buffers from Bellwire's allocator, which a local peer maps
    #[arg(long)]
    allocator: bool,
    /// Wait at HOST:PORT for one `--connect`, which chooses the tests and prints the figures
    #[arg(long, value_name = "ADDR", value_parser = parse_address, exclusive = true)]
    listen: Option<SocketAddr>,
    /// Measure over TCP with the `--listen` at HOST:PORT
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    connect: Option<SocketAddr>,
    /// How many processes run the collectives
    #[arg(long, default_value = "2", value_parser = clap::value_parser!(u32).range(1..=4096))]
    ranks: u32,
    /// Run the collectives as a rank of mpirun's, mpiexec's or srun's job, on the transports that
    /// the settings allow
    #[arg(long, conflicts_with_all = ["ranks", "connect", "transport"])]
    job: bool,
    /// Time this many calls of a collective, however long they take
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    calls: Option<u64>,
    /// The timed part of each case
    #[arg(long, default_value = "0.2", value_parser = parse_seconds, allow_negative_numbers = true)]
    seconds: Duration,
    /// Move at least this many bytes between two processes before the timed part. A ring's pages are
    /// slow until they have been used once
    #[arg(long, value_name = "SIZE", default_value = "0", value_parser = parse_size)]
    warm_up: usize,
    /// Print one JSON object a line instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Test {
    /// Tagged messages, there and back
    TagLat,
    /// A stream of tagged messages into posted receives
    TagRate,
    /// The same stream
    TagBw,
    /// Active messages, there and back
    AmLat,
    /// A stream of active messages
    AmRate,
    /// Puts into allocated regions, there and back
    PutLat,
    /// A stream of puts, with a flush for each window
    PutRate,
    /// The same stream
    PutBw,
    /// One get at a time
    GetLat,
    /// A stream of gets
    GetBw,
    /// One fetch-and-add at a time, in the sizes 4 and 8 only
    FaddLat,
    /// Bytes of a stream, there and back
    StreamLat,
    /// Barriers, which have no size
    Barrier,
    /// Broadcasts from rank 0. Short ones overlap
    Bcast,
    /// Sums of 8-byte floats
    Allreduce,
    /// Exchanges of that size between every two ranks
    Alltoall,
}

impl Test {
    fn name(self) -> String {
        self.to_possible_value().expect("no test is hidden").get_name().into()
    }

    fn is_collective(self) -> bool {
        matches!(self, Self::Barrier | Self::Bcast | Self::Allreduce | Self::Alltoall)
    }

    fn is_tagged(self) -> bool {
        matches!(self, Self::TagLat | Self::TagRate | Self::TagBw)
    }

    fn takes(self, size: usize) -> bool {
        match self {
            Self::FaddLat => matches!(size, 4 | 8),
            Self::StreamLat => size != 0,
            Self::Bcast | Self::Allreduce | Self::Alltoall => size != 0 && size.is_multiple_of(8),
            _ => true,
        }
    }
}

fn parse_size(text: &str) -> Result<usize> {
    match text.parse()? {
        ByteSize(size) if size <= MAX_SIZE.0 => Ok(size),
        _ => bail!("the largest size is {MAX_SIZE}"),
    }
}

fn parse_address(text: &str) -> Result<SocketAddr> {
    let addresses = text.trim().to_socket_addrs();
    let first =
        addresses.map_err(|error| anyhow!("{error}; give HOST:PORT or [IPV6]:PORT"))?.next();
    first.context("the name has no address")
}

fn parse_seconds(text: &str) -> Result<Duration> {
    let time = bellwire_admin::seconds(text).ok();
    time.filter(|time| !time.is_zero() && time.as_secs_f64() <= MAX_SECONDS).with_context(|| {
        format!("give seconds above 0 and up to {MAX_SECONDS}, or a time as in 50ms")
    })
}

pub(crate) fn lead(options: &Options) -> Result<()> {
    let sizes = if options.size.is_empty() { &DEFAULT_SIZES[..] } else { &options.size };
    let mut cases = Vec::new();
    for &test in &options.test {
        ensure!(test.is_tagged() || !options.allocator, "--allocator takes only the tag_ tests");
        let sizes = if test == Test::Barrier { &[0] } else { sizes };
        let needed = match test {
            Test::FaddLat => "the size 4 or 8",
            Test::StreamLat => "a size above 0",
            _ => "a size above 0 that 8 divides",
        };
        ensure!(sizes.iter().any(|&size| test.takes(size)), "{} needs {needed}", test.name());
        cases.extend(sizes.iter().filter(|&&size| test.takes(size)).map(|&size| (test, size)));
    }
    let (collectives, cases): (Vec<_>, Vec<_>) = cases.iter().partition(|it| it.0.is_collective());
    if options.job {
        ensure!(cases.is_empty(), "--job takes only --test barrier, bcast, allreduce or alltoall");
        return collective::take_part(options, &collectives);
    }
    let is_local = options.connect.is_none() && options.transport != TransportKind::Loopback;
    ensure!(is_local || collectives.is_empty(), "collectives run over shm or tcp, or with --job");
    if !cases.is_empty() {
        // The pair pins this process, and the ranks would inherit that.
        let cpus = sched_getaffinity(None)?;
        lead_pair(options, cases)?;
        sched_setaffinity(None, &cpus)?;
    }
    if collectives.is_empty() { Ok(()) } else { collective::launch(options) }
}

fn lead_pair(options: &Options, cases: Vec<(Test, usize)>) -> Result<()> {
    let mut pair = match (options.listen, options.connect, options.transport) {
        (Some(address), ..) => return serve(remote::listen(address)?),
        (_, Some(address), TransportKind::Tcp) => remote::connect(address)?,
        (_, Some(_), other) => bail!("--connect measures over tcp, and not {other}"),
        (.., TransportKind::Loopback) => {
            bail!("perf measures between two processes, which loopback does not join: use shm")
        }
        (.., transport) => Pair::lead(transport)?,
    };
    let title = format!(
        "Two processes over {}. Latency is half a round trip, or a whole get or atomic.",
        options.transport
    );
    let report = Report::start(options, cases.len(), &title)?;
    pair.agree([options.allocator.into(), 0])?;
    for (test, size) in cases {
        report.begin(test, size);
        pair.warm_messages = options.warm_up.checked_div(size).unwrap_or(0);
        pair.agree([test as u64, size as u64])?;
        report.row(&run(&mut pair, test, size, options.allocator, options.seconds)?)?;
    }
    pair.agree([u64::MAX; 2])?;
    pair.part()
}

pub(crate) fn follow() -> Result<()> {
    // A leader that stops early says why itself.
    let is_closed = |error: &anyhow::Error| {
        error.downcast_ref().and_then(Error::cause) == Some(Cause::PeerClosed)
    };
    serve(Pair::follow()?).or_else(|error| if is_closed(&error) { Ok(()) } else { Err(error) })
}

/// Runs the cases that the leader names.
fn serve(mut pair: Pair) -> Result<()> {
    let allocator = pair.agree([0; 2])?[0] != 0;
    loop {
        let [test, size] = pair.agree([0; 2])?;
        let Some(&test) = Test::value_variants().get(test as usize) else { return pair.part() };
        ensure!(size <= MAX_SIZE.0 as u64, "the peer asks for more than {MAX_SIZE}");
        run(&mut pair, test, size as usize, allocator, Duration::ZERO)?;
    }
}

fn latency_of<W: Workload>(
    new: fn(&mut Link, usize) -> Result<W>,
    pair: &mut Pair,
    size: usize,
    seconds: Duration,
) -> Result<(f64, [f64; 2])> {
    let mut workload = new(&mut pair.link, size)?;
    pair.measure_latency(&mut workload, seconds)
}

/// Runs one case on either side. Only the leader's `seconds` and figures count.
fn run(
    pair: &mut Pair,
    test: Test,
    size: usize,
    allocator: bool,
    seconds: Duration,
) -> Result<Row> {
    match size {
        _ if allocator => run_with::<Vec<u8>, Buffer>(pair, test, size, seconds),
        8 => run_with::<[u8; 8], Vec<u8>>(pair, test, size, seconds),
        _ => run_with::<Vec<u8>, Vec<u8>>(pair, test, size, seconds),
    }
}

fn run_with<M: Message, B: Memory>(
    pair: &mut Pair,
    test: Test,
    size: usize,
    seconds: Duration,
) -> Result<Row> {
    let stream_ns = match test {
        Test::TagRate | Test::TagBw => {
            let mut messages = TagStream::<B>::new(&mut pair.link, size)?;
            Some(pair.measure(&mut messages, seconds)?)
        }
        Test::AmRate => Some(pair.measure(&mut ActiveStream::new(size), seconds)?),
        Test::PutRate | Test::PutBw => {
            let mut puts = PutStream::<M>::new(&mut pair.link, size)?;
            Some(pair.measure(&mut puts, seconds)?)
        }
        Test::GetBw => {
            let mut gets = GetStream::new(&mut pair.link, size)?;
            Some(pair.measure(&mut gets, seconds)?)
        }
        _ => None,
    };
    let latency_seconds = if stream_ns.is_some() { seconds / 4 } else { seconds };
    let (latency_ns, [median_ns, p99_ns]) = match test {
        Test::AmLat | Test::AmRate => {
            pair.measure_latency(&mut ActiveCalls::new(size), latency_seconds)?
        }
        Test::PutLat | Test::PutRate | Test::PutBw => {
            latency_of(PutPingPong::<M>::new, pair, size, latency_seconds)?
        }
        Test::GetLat | Test::GetBw => latency_of(Gets::<M>::new, pair, size, latency_seconds)?,
        Test::FaddLat if size == 4 => {
            latency_of(FetchAdds::<u32>::new, pair, size, latency_seconds)?
        }
        Test::FaddLat => latency_of(FetchAdds::<u64>::new, pair, size, latency_seconds)?,
        Test::StreamLat => pair.measure_latency(&mut StreamPingPong::new(size), latency_seconds)?,
        _ => latency_of(PingPong::<B>::new, pair, size, latency_seconds)?,
    };
    Ok(Row {
        test,
        size,
        latency_ns,
        median_ns,
        p99_ns,
        messages_per_s: 1e9 / stream_ns.unwrap_or(latency_ns),
    })
}
