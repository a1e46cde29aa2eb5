//! Which counters there are, and where each comes from. Their names are a promise.

use bellwire_core::proto::Waiting;
use bellwire_hal::Clock;

use super::Counters;
use crate::os::Monotonic;
use crate::transports::Engine;
use crate::{Endpoint, PeerId};

/// How many of a worker's waiting operations are listed, and how many of its messages.
const MAX_WAITING: usize = 32;

/// One kind of thing, such as endpoints.
pub(super) struct Table {
    /// The name of its array in JSON.
    pub(super) plural: &'static str,
    /// Its word in the names of metrics, unless it has none.
    pub(super) singular: Option<&'static str>,
    pub(super) labels: &'static [&'static str],
    pub(super) columns: &'static [Column],
}

pub(super) struct Column {
    pub(super) name: &'static str,
    /// Whether it only ever rises.
    pub(super) is_total: bool,
    pub(super) help: &'static str,
}

/// Its labels and values are in its table's order. Values at the end may be unknown, and left out.
#[derive(Clone, Debug)]
pub(super) struct Row {
    pub(super) labels: Vec<String>,
    pub(super) values: Vec<u64>,
}

const fn total(name: &'static str, help: &'static str) -> Column {
    Column { name, is_total: true, help }
}

const fn level(name: &'static str, help: &'static str) -> Column {
    Column { name, is_total: false, help }
}

const SENT: Column = total("sent_messages", "Messages that have left.");
const RECEIVED: Column = total("received_messages", "Messages that have arrived.");
const STALLS: Column = total("stalls", "Times that a frame had to wait for credit or room.");
const PENDING: Column = level("pending_requests", "Operations that have not ended.");
const UNEXPECTED: Column = level("unexpected_messages", "Messages that have not been received.");

pub(super) const TABLES: [Table; 5] = [
    Table {
        plural: "workers",
        singular: Some("worker"),
        labels: &["worker", "name"],
        columns: &[
            level("silent_ns", "For how long it has been asked for its counters in vain."),
            level("time_ns", "When it gave them, by the monotonic clock."),
            SENT,
            total("sent_bytes", "The bytes of messages that have left."),
            RECEIVED,
            total("received_bytes", "The bytes of messages that have arrived."),
            total("fetched_bytes", "Bytes of long messages that came in one copy."),
            total("streamed_bytes", "Bytes of long messages that came in frames instead."),
            total("remote_operations", "Puts, gets and atomics, but for plain loads and stores."),
            total("remote_bytes", "The bytes of those puts and gets."),
            STALLS,
            PENDING,
            UNEXPECTED,
            level("unexpected_bytes", "The memory that those messages take."),
            level("endpoints", "Endpoints whose link has not been released."),
            level("shm_lanes", "Peers that have a ring of their own in its shared memory."),
            level("memory_bytes", "The private memory of its tables and pools."),
        ],
    },
    Table {
        plural: "endpoints",
        singular: Some("endpoint"),
        labels: &["worker", "endpoint", "peer", "transport"],
        columns: &[
            SENT,
            RECEIVED,
            STALLS,
            level("credit_messages", "Messages that may be sent before the peer grants more."),
            level("queued_requests", "Operations that wait for their turn to send a frame."),
            PENDING,
            UNEXPECTED,
        ],
    },
    Table {
        plural: "pools",
        singular: Some("pool"),
        labels: &["worker", "element_bytes"],
        columns: &[
            level("used_elements", "Elements that are in use."),
            level("elements", "Elements in all."),
        ],
    },
    Table {
        plural: "caches",
        singular: Some("cache"),
        labels: &["worker", "port"],
        columns: &[
            level("regions", "Registrations that it holds."),
            level("bytes", "Their bytes."),
            total("hits", "Requests that a registration was there for."),
            total("misses", "Requests that none was there for."),
            total("evictions", "Idle registrations that were given up for room."),
            total("invalidations", "Registrations that were dropped because their memory changed."),
        ],
    },
    // A series for each tag would swamp Prometheus.
    Table {
        plural: "waiting",
        singular: None,
        labels: &["worker", "what", "waits_for", "endpoint", "tag", "mask"],
        columns: &[level("bytes", "")],
    },
];

fn push(rows: &mut Vec<Row>, labels: &[&dyn ToString], values: &[u64]) {
    let labels = labels.iter().map(|label| label.to_string()).collect();
    rows.push(Row { labels, values: values.into() });
}

fn link(peer: Endpoint) -> u32 {
    peer.to_bits() as u32
}

impl Counters {
    /// Those of a worker that has never given any.
    pub(super) fn unknown(worker: PeerId) -> Self {
        let mut counters = Self::default();
        push(&mut counters.rows[0], &[&worker, &""], &[0]);
        counters
    }

    /// Fills in what one worker's engine does not know.
    pub(super) fn sign(&mut self, name: &str, silent_ns: u64) {
        let row = &mut self.rows[0][0];
        (row.labels[1], row.values[0]) = (name.into(), silent_ns);
    }
}

#[cold]
pub(super) fn gather(engine: &Engine) -> Counters {
    let (transports, mut counters) = (engine.transport(), Counters::default());
    let [workers, endpoints, pools, caches, waiting] = &mut counters.rows;
    let (window, worker) = (&*transports.window, &transports.window.worker());

    let (totals, stats) = (engine.totals(), engine.stats());
    let values = [
        0,
        Monotonic.now_ns(),
        totals.sent_messages,
        totals.sent_bytes,
        totals.received_messages,
        totals.received_bytes,
        stats.fetched_bytes,
        stats.streamed_bytes,
        totals.remote_operations,
        totals.remote_bytes,
        totals.stalls,
        stats.pending_requests as u64,
        stats.unexpected_messages as u64,
        stats.unexpected_bytes as u64,
        stats.endpoints as u64,
        transports.shm().map_or(0, |shm| shm.lanes_in_use()).into(),
        window.pages.bytes() as u64,
    ];
    push(workers, &[worker, &""], &values);

    for it in engine.endpoint_counters() {
        let link = link(it.peer);
        let peer = window.links.peer(link).map_or_else(String::new, |id| PeerId(id).to_string());
        let values = [
            it.sent_messages,
            it.received_messages,
            it.stalls,
            it.credit_messages.into(),
            it.queued_requests.into(),
            it.pending_requests.into(),
            it.unexpected_messages.into(),
        ];
        push(endpoints, &[worker, &link, &peer, &transports.kind_of(link)], &values);
    }
    for it in engine.pool_counters() {
        push(pools, &[worker, &it.element_bytes], &[it.used as u64, it.capacity as u64]);
    }
    for (port, it) in transports.caches() {
        let values = [
            it.regions as u64,
            it.bytes as u64,
            it.hits,
            it.misses,
            it.evictions,
            it.invalidations,
        ];
        push(caches, &[worker, &port], &values);
    }

    let mut list = |all: &mut dyn Iterator<Item = Waiting>| {
        for it in all.take(MAX_WAITING) {
            let hex = |bits: Option<u64>| bits.map_or_else(String::new, |it| format!("{it:#x}"));
            let endpoint = it.peer.map_or_else(String::new, |peer| link(peer).to_string());
            let (tag, mask) = (hex(it.tag), hex(Some(it.mask).filter(|&mask| mask != u64::MAX)));
            let labels: [&dyn ToString; _] =
                [worker, &it.what, &it.waits_for, &endpoint, &tag, &mask];
            push(waiting, &labels, &[it.len as u64]);
        }
    };
    list(&mut engine.waiting_operations());
    list(&mut engine.waiting_messages());
    counters
}
