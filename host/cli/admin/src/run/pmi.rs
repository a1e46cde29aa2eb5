//! Serves version 1 of PMI: a store of keys and values, and a barrier. A request is a line of
//! `name=value` words, and so is its reply.

use std::collections::HashMap;
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

const MAX_LINE_BYTES: usize = 4096;

pub(super) struct Server {
    /// By rank, until it hangs up or breaks the protocol.
    clients: Vec<Option<Client>>,
    values: HashMap<String, String>,
    at_barrier: Vec<usize>,
    /// The first rank that will come to no more barriers.
    gone: Option<usize>,
}

struct Client {
    socket: UnixStream,
    unread: Vec<u8>,
}

impl Server {
    pub(super) fn new(sockets: Vec<UnixStream>) -> Self {
        let mapping = ("PMI_process_mapping".into(), format!("(vector,(0,1,{}))", sockets.len()));
        let clients = sockets.into_iter().map(|socket| Some(Client { socket, unread: Vec::new() }));
        Self {
            clients: clients.collect(),
            values: [mapping].into(),
            at_barrier: Vec::new(),
            gone: None,
        }
    }

    pub(super) fn sockets(&self) -> impl Iterator<Item = (usize, &UnixStream)> {
        let clients = self.clients.iter().enumerate();
        clients.filter_map(|(rank, client)| Some((rank, &client.as_ref()?.socket)))
    }

    /// Answers what `rank` has sent. Returns an exit code if it asks to abort the job.
    pub(super) fn serve(&mut self, rank: usize) -> Option<u8> {
        let (client, mut bytes) = (self.clients[rank].as_mut()?, [0; MAX_LINE_BYTES]);
        match recv(&client.socket, &mut bytes, RecvFlags::DONTWAIT) {
            Ok((len @ 1.., _)) if client.unread.len() < MAX_LINE_BYTES => {
                client.unread.extend(&bytes[..len]);
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => {
                self.clients[rank] = None;
                return None;
            }
        }
        let end = client.unread.iter().rposition(|&byte| byte == b'\n')?;
        let lines: Vec<u8> = client.unread.drain(..=end).collect();
        String::from_utf8_lossy(&lines).lines().find_map(|line| self.answer(rank, line))
    }

    /// Notes that `rank` has ended, so that nobody waits for it.
    pub(super) fn part_with(&mut self, rank: usize) {
        self.gone.get_or_insert(rank);
        self.settle_barrier();
    }

    fn answer(&mut self, rank: usize, line: &str) -> Option<u8> {
        let words: HashMap<_, _> =
            line.split(' ').filter_map(|word| word.split_once('=')).collect();
        let field = |name| words.get(name).copied().unwrap_or_default();
        let reply = match field("cmd") {
            "init" => {
                let code = if field("pmi_version") == "1" { 0 } else { -1 };
                format!("response_to_init pmi_version=1 pmi_subversion=1 rc={code}")
            }
            "get_maxes" => "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024".into(),
            "get_appnum" => "appnum rc=0 appnum=0".into(),
            "get_universe_size" => format!("universe_size rc=0 size={}", self.clients.len()),
            "get_my_kvsname" => format!("my_kvsname rc=0 kvsname=bellwire-{}", std::process::id()),
            "put" => {
                self.values.insert(field("key").into(), field("value").into());
                "put_result rc=0".into()
            }
            "get" => match self.values.get(field("key")) {
                Some(value) => format!("get_result rc=0 value={value}"),
                None => "get_result rc=-1 msg=it_was_not_published".into(),
            },
            "barrier_in" => {
                self.at_barrier.push(rank);
                self.settle_barrier();
                return None;
            }
            "finalize" => {
                self.part_with(rank);
                "finalize_ack rc=0".into()
            }
            "abort" => return Some(field("exitcode").parse().map_or(1, |code: i32| code as u8)),
            _ => "error rc=-1 msg=unsupported_request".into(),
        };
        self.reply(rank, &reply);
        None
    }

    fn settle_barrier(&mut self) {
        let reply = match self.gone {
            Some(rank) => format!("barrier_out rc=-1 msg=rank_{rank}_has_ended"),
            None if self.at_barrier.len() >= self.clients.len() => "barrier_out rc=0".into(),
            None => return,
        };
        for rank in std::mem::take(&mut self.at_barrier) {
            self.reply(rank, &reply);
        }
    }

    /// A client waits for each reply, so one whose socket is full is broken.
    fn reply(&mut self, rank: usize, reply: &str) {
        let (line, flags) = (format!("cmd={reply}\n"), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        self.clients[rank]
            .take_if(|client| send(&client.socket, line.as_bytes(), flags) != Ok(line.len()));
    }
}
