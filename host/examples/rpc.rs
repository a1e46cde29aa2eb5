//! An RPC server on tokio, and a client that outlives it: `cargo run --example rpc`.
//!
//! A call is an active message whose header is its number, and the answer is tagged with that
//! number. The client kills the server in the middle of its calls and starts another at the same
//! port. Its tasks connect again and repeat what went unanswered.

use std::error::Error;
use std::io::{self, BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::process::{self, Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{env, thread};

use bellwire::{ActiveMessage, Context, Endpoint, Filter, Settings, SharedWorker};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Sorts the bytes of the payload.
const SORT: u16 = 1;
const TASKS: u64 = 8;
const CALLS_PER_TASK: u64 = 20;
const PATIENCE: Duration = Duration::from_secs(120);

async fn serve(worker: SharedWorker, address: SocketAddr) -> Result<()> {
    let listener = worker.lock().listen(address)?;
    println!("{}", listener.address());
    let door = worker.clone();
    tokio::spawn(async move {
        while let Ok(client) = door.next_incoming(&listener).await {
            // A client that has gone again needs no answer.
            let _ = door.lock().accept(client, b"");
        }
    });
    loop {
        // An error is one client's, who has gone in the middle of a call.
        if let Ok(call) = worker.recv_active().await {
            tokio::spawn(answer(worker.clone(), call));
        }
    }
}

async fn answer(worker: SharedWorker, mut call: ActiveMessage) {
    match (call.id, call.header.try_into()) {
        (SORT, Ok(number)) => {
            call.payload.sort_unstable();
            // A client that has gone needs no answer.
            let _ = worker.send(call.sender, u64::from_le_bytes(number), call.payload).await;
        }
        _ => worker.lock().abort(call.sender),
    }
}

struct Client {
    worker: SharedWorker,
    server: SocketAddr,
    connection: Mutex<Option<Endpoint>>,
    calls: AtomicU64,
    connections: AtomicU64,
}

impl Client {
    /// The endpoint to use, which is not the `failed` one. One task dials for all.
    async fn connect(&self, failed: Option<Endpoint>) -> Endpoint {
        let mut connection = self.connection.lock().await;
        loop {
            if let Some(peer) = connection.filter(|&peer| Some(peer) != failed) {
                return peer;
            }
            match self.worker.dial(self.server, b"").await {
                Ok((peer, _)) => {
                    *connection = Some(peer);
                    self.connections.fetch_add(1, Relaxed);
                }
                Err(_) => sleep(Duration::from_millis(10)).await,
            }
        }
    }

    /// Calls until there is an answer, which suits a procedure that may safely run twice.
    async fn call(&self, procedure: u16, argument: Arc<[u8]>) -> Vec<u8> {
        let mut failed = None;
        loop {
            let (peer, number) = (self.connect(failed).await, self.calls.fetch_add(1, Relaxed));
            let header = number.to_le_bytes();
            let call = self.worker.send_active(peer, procedure, &header, Arc::clone(&argument));
            if call.await.0.is_ok()
                && let Ok((_, answer)) = self.worker.recv(Filter::tag(number).sent_by(peer)).await
            {
                return answer;
            }
            failed = Some(peer);
        }
    }
}

/// Starts a server, and returns it with the address at which it listens.
fn start_server(address: SocketAddr) -> Result<(Child, SocketAddr)> {
    let mut command = Command::new(env::current_exe()?);
    command.env("RPC_SERVE", address.to_string()).stdin(Stdio::piped()).stdout(Stdio::piped());
    let (mut server, mut line) = (command.spawn()?, String::new());
    BufReader::new(server.stdout.take().ok_or("no output")?).read_line(&mut line)?;
    Ok((server, line.trim().parse()?))
}

async fn run_client(worker: SharedWorker) -> Result<()> {
    let (server, address) = start_server(([127, 0, 0, 1], 0).into())?;
    let (connection, calls, connections) = Default::default();
    let client = Arc::new(Client { worker, server: address, connection, calls, connections });
    let server = Arc::new(Mutex::new(server));
    let task = |task| {
        let (client, server) = (Arc::clone(&client), Arc::clone(&server));
        tokio::spawn(async move {
            for call in 0..CALLS_PER_TASK {
                if (task, call) == (0, CALLS_PER_TASK / 2) {
                    let mut server = server.lock().await;
                    server.kill().and_then(|()| server.wait())?;
                    *server = start_server(address)?.0;
                }
                let mut bytes: Vec<_> =
                    (0..1 << call.min(17)).map(|at| (at * 7 + task) as u8).collect();
                let answer = timeout(PATIENCE, client.call(SORT, bytes[..].into())).await?;
                bytes.sort_unstable();
                assert!(answer == bytes);
            }
            Result::Ok(())
        })
    };
    for task in (0..TASKS).map(task).collect::<Vec<_>>() {
        task.await??;
    }
    // Waiting closes the server's input.
    assert!(server.lock().await.wait()?.success());
    assert_eq!(client.connections.load(Relaxed), 2);
    let (answers, tries) = (TASKS * CALLS_PER_TASK, client.calls.load(Relaxed));
    println!("{answers} answers in {tries} tries, from two servers in turn");
    Ok(())
}

fn main() -> Result<()> {
    let context = Context::with_settings(Settings::from_env()?.net_devices(["lo"]))?;
    let worker = SharedWorker::new(context.worker()?)?;
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_time().build()?;
    let Ok(address) = env::var("RPC_SERVE") else { return runtime.block_on(run_client(worker)) };
    // The server lives until its input ends.
    thread::spawn(|| process::exit(io::stdin().read(&mut [0]).is_err().into()));
    runtime.block_on(serve(worker, address.parse()?))
}
