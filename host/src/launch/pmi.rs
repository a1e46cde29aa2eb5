//! Version 1 of PMI, which MPICH's `mpiexec`, `srun --mpi=pmi2` and `bellwire run` serve.
//!
//! A rank inherits a socket. It sends a line of `name=value` words, and gets one back.

use std::fmt::Debug;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use super::{Job, Launcher, failure, mapping, number};
use crate::{Error, Result, os};

/// Slurm reads at most 1024 bytes of a request, so a longer value goes under several keys.
const PART_BYTES: usize = 500;
/// Ends each part of a value but the last.
const MORE: &str = "+";
/// An address has at most 65,535 bytes, and two digits for each.
const MAX_PARTS: usize = (1 << 17) / PART_BYTES + 1;
const MAX_REPLY_BYTES: u64 = 1 << 16;

pub(super) fn join() -> Result<Job> {
    let (rank, size, fd) = (number("PMI_RANK")?, number("PMI_SIZE")?, number("PMI_FD")?);
    let socket = os::inherited_socket(fd)
        .map_err(|error| failure(format_args!("PMI_FD is {fd}, which is no socket: {error}")))?;
    Job::new(rank, size, Client::greet(socket, rank, size)?)
}

#[derive(Debug)]
pub(super) struct Client<S = UnixStream> {
    socket: BufReader<S>,
    rank: u32,
    size: u32,
    /// The name of the job's keys and values.
    space: String,
}

struct Reply(String);

impl Reply {
    fn find(&self, name: &str) -> Option<&str> {
        self.0.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    fn field(&self, name: &str) -> Result<&str> {
        self.find(name).ok_or_else(|| failure(format_args!("{:?} lacks `{name}`", self.0.trim())))
    }

    /// The launcher's reason, if it has refused.
    fn refusal(&self) -> Option<String> {
        let code = self.find("rc").filter(|&code| code != "0")?;
        Some(self.find("msg").map_or_else(|| format!("error {code}"), |why| why.replace('_', " ")))
    }

    fn accepted(self, action: &str) -> Result<Self> {
        self.refusal().map_or(Ok(self), |why| Err(failure(format_args!("cannot {action}: {why}"))))
    }
}

impl<S: Read + Write> Client<S> {
    pub(super) fn greet(socket: S, rank: u32, size: u32) -> Result<Self> {
        let mut client = Self { socket: BufReader::new(socket), rank, size, space: String::new() };
        let reply = client.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        reply.accepted("speak PMI 1.1")?;
        client.space = client.ask("get_my_kvsname", "my_kvsname")?.field("kvsname")?.into();
        Ok(client)
    }

    fn ask(&mut self, request: &str, expected: &str) -> Result<Reply> {
        // The standard library writes a Unix socket without raising SIGPIPE.
        let sent = self.socket.get_mut().write_all(format!("cmd={request}\n").as_bytes());
        let mut reply = Reply(String::new());
        sent.and_then(|()| (&mut self.socket).take(MAX_REPLY_BYTES).read_line(&mut reply.0))
            .map_err(Error::system("reach the launcher"))?;
        match reply.find("cmd") {
            _ if !reply.0.ends_with('\n') => Err(failure("it has gone away")),
            Some(command) if command == expected => Ok(reply),
            _ => Err(failure(format_args!("expected `{expected}`, not {:?}", reply.0.trim()))),
        }
    }

    fn look_up(&mut self, key: &str) -> Result<Reply> {
        self.ask(&format!("get kvsname={} key={key}", self.space), "get_result")
    }
}

fn key(rank: u32, part: usize) -> String {
    format!("bellwire-{rank}-{part}")
}

impl<S: Read + Write + Debug + Send> Launcher for Client<S> {
    fn put(&mut self, mut value: &str) -> Result<()> {
        let mut part = 0;
        while !value.is_empty() {
            let (front, rest) = value.split_at(value.floor_char_boundary(PART_BYTES));
            let (key, more) = (key(self.rank, part), if rest.is_empty() { "" } else { MORE });
            let request = format!("put kvsname={} key={key} value={front}{more}", self.space);
            self.ask(&request, "put_result")?.accepted("publish our address")?;
            (value, part) = (rest, part + 1);
        }
        Ok(())
    }

    fn fence(&mut self) -> Result<()> {
        self.ask("barrier_in", "barrier_out")?.accepted("meet the other ranks").map(drop)
    }

    fn get(&mut self, rank: u32) -> Result<String> {
        let (mut value, action) = (String::new(), format!("find the address of rank {rank}"));
        for part in 0..MAX_PARTS {
            value += self.look_up(&key(rank, part))?.accepted(&action)?.field("value")?;
            let Some(front) = value.strip_suffix(MORE) else { return Ok(value) };
            value.truncate(front.len());
        }
        Err(failure(format_args!("cannot {action}: it has no end")))
    }

    fn nodes(&mut self) -> Result<Option<Vec<u32>>> {
        let reply = self.look_up("PMI_process_mapping")?;
        Ok(reply.find("value").and_then(|text| mapping::nodes(text, self.size)))
    }

    fn leave(&mut self) -> Result<()> {
        self.ask("finalize", "finalize_ack").map(drop)
    }
}
