//! Workers of one context, each of which sends 8-byte messages to itself.

use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context as _, Result, ensure};
use bellwire::{Context, Settings, Worker};

use crate::timing::{measure, pin};

const TAG: u64 = 7;
const WINDOW: u64 = 64;

/// Posts a window of receives, sends as many messages, and checks each.
fn worker_rate(mut worker: Worker, duration: Duration) -> Result<f64> {
    let itself = worker.connect(&worker.address().clone())?;
    let mut buffers = vec![vec![0u64]; WINDOW as usize];
    let mut requests = Vec::with_capacity(buffers.len());
    let step_ns = measure(duration, |step| {
        let serials = step * WINDOW..(step + 1) * WINDOW;
        requests.extend(buffers.drain(..).map(|buffer| worker.start_recv(TAG, buffer)));
        for serial in serials.clone() {
            worker.send(itself, TAG, &[serial]).expect("a worker can send to itself");
        }
        buffers.extend(requests.drain(..).zip(serials).map(|(request, serial)| {
            let (envelope, buffer) = worker.wait(request);
            assert!(envelope.is_ok() && buffer == [serial], "message {serial} is wrong");
            buffer
        }));
    });
    Ok(1e3 * WINDOW as f64 / step_ns)
}

/// The sum of the rates of a thread on each of these CPUs.
pub(crate) fn rate(ranks: &[usize], duration: Duration) -> Result<f64> {
    let context = &Context::with_settings(Settings::default().net_devices(["lo"]))?;
    thread::scope(|scope| {
        let start = |&rank| {
            scope.spawn(move || {
                pin(rank);
                worker_rate(context.worker()?, duration)
            })
        };
        let threads: Vec<_> = ranks.iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().expect("its checks hold")).sum()
    })
}

/// Two processes share nothing but the machine, so theirs is the most that two threads can reach.
pub(crate) fn rate_of_two_processes(duration: Duration) -> Result<f64> {
    let arguments = ["second", "loopback", &duration.as_secs_f64().to_string()];
    let second =
        Command::new(env::current_exe()?).args(arguments).stdout(Stdio::piped()).spawn()?;
    let (ours, second) = (rate(&[0], duration), second.wait_with_output()?);
    ensure!(second.status.success(), "the second process ended with {}", second.status);
    let line = String::from_utf8(second.stdout)?;
    Ok(ours? + line.trim().strip_prefix("result ").context("no result")?.parse::<f64>()?)
}
