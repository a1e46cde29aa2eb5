//! A pair on two hosts.
//!
//! A wait for an active message does not end with the peer. So the two make a second connection,
//! which carries nothing, and on each side a thread ends the process when that fails.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{process, thread};

use anyhow::{Context as _, Result, bail};
use bellwire::{Context, Endpoint, Error, Filter, TransportKind, Worker};

use super::pair::{self, Link, Pair};

/// The private data of the two calls. Both sides must run the same cases, and so the same release.
const WATCH: &str = concat!("bellwire perf ", env!("CARGO_PKG_VERSION"), ", watching");
const MEASURE: &str = concat!("bellwire perf ", env!("CARGO_PKG_VERSION"), ", measuring");

/// Makes both connections with `connect`.
fn join(
    context: Context,
    is_leader: bool,
    mut connect: impl FnMut(&mut Worker, &str) -> Result<Endpoint>,
) -> Result<Pair> {
    let (mut watcher, mut worker) = (context.worker()?, context.worker()?);
    let (watched, is_over) = (connect(&mut watcher, WATCH)?, Arc::new(AtomicBool::new(false)));
    let may_end = Arc::clone(&is_over);
    thread::spawn(move || {
        if let Err(error) = watcher.probe(Filter::ANY.sent_by(watched))
            && !may_end.load(SeqCst)
        {
            eprintln!("bellwire: {error}");
            process::exit(1);
        }
    });
    let peer = connect(&mut worker, MEASURE)?;
    pair::pin(usize::from(!is_leader))?;
    Ok(Pair::new(Link { context, worker, peer, is_leader }, is_over))
}

pub(super) fn listen(address: SocketAddr) -> Result<Pair> {
    let context = pair::context(TransportKind::Tcp)?;
    let mut porter = context.worker()?;
    let listener = porter.listen(address)?;
    writeln!(io::stdout(), "Waiting for: bellwire perf --connect {}", listener.address())?;
    join(context, false, |worker, wanted| {
        loop {
            let incoming = porter.next_incoming(&listener)?;
            if incoming.data() == wanted.as_bytes() {
                return Ok(worker.accept(incoming, &[])?);
            }
            incoming.reject(wanted.as_bytes())?;
        }
    })
}

pub(super) fn connect(address: SocketAddr) -> Result<Pair> {
    let context = pair::context(TransportKind::Tcp)?;
    join(context, true, |worker, purpose| {
        let call = worker.dial(address, purpose.as_bytes())?;
        match worker.wait_for_answer(&call) {
            Err(Error::Rejected(wanted)) => {
                let wanted = wanted.escape_ascii();
                bail!("{address} is waiting for \"{wanted}\", and this is \"{purpose}\"")
            }
            answer => answer.map(|_| call.endpoint()).with_context(|| address.to_string()),
        }
    })
}
