//! Half a round trip of 8 bytes through iceoryx2's publish-subscribe, on its service for processes.
//!
//! `bellwire-bench-iceoryx2 DIRECTORY SECONDS` prints "result NANOSECONDS". Its files go in DIRECTORY.

#[expect(dead_code, reason = "ports cannot move to the threads of `measure_pair`")]
#[path = "../../src/bin/threads/timing.rs"]
mod timing;

use std::sync::Barrier;
use std::time::Duration;
use std::{iter, process, thread};

use anyhow::{Result, bail};
use iceoryx2::prelude::*;

const STOP: u64 = u64::MAX;

/// Rank 0 asks and keeps the time, and rank 1 answers.
fn side(rank: usize, config: &Config, both: &Barrier, duration: Duration) -> Result<f64> {
    timing::pin(rank);
    let node = NodeBuilder::new().config(config).create::<ipc::Service>()?;
    // The least that it can be asked to keep track of.
    let service = |sender: usize| -> Result<_> {
        let name = format!("{}/{sender}", process::id()).as_str().try_into()?;
        let service = node.service_builder(&name).publish_subscribe::<u64>();
        let service = service.max_publishers(1).max_subscribers(1).history_size(0);
        Ok(service.subscriber_max_buffer_size(1).enable_safe_overflow(true).open_or_create()?)
    };
    let publisher = service(rank)?.publisher_builder().create()?;
    both.wait();
    let subscriber = service(1 - rank)?.subscriber_builder().create()?;
    both.wait();

    let send = |word| assert_eq!(publisher.send_copy(word), Ok(1));
    let receive = || loop {
        if let Some(sample) = subscriber.receive().expect("the publisher is there") {
            break *sample;
        }
    };
    let mut step_ns = 0.0;
    if rank == 0 {
        step_ns = timing::measure(duration, |step| {
            send(step);
            assert_eq!(receive(), !step);
        });
        send(STOP);
    } else {
        iter::repeat_with(receive).take_while(|&step| step != STOP).for_each(|step| send(!step));
    }
    both.wait();
    Ok(step_ns / 2.0)
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [directory, seconds] = &arguments[..] else { bail!("give DIRECTORY and SECONDS") };
    let duration = Duration::try_from_secs_f64(seconds.parse()?)?;
    set_log_level(LogLevel::Error);
    let mut config = Config::default();
    config.global.set_root_path(&Path::new(directory.as_bytes())?);
    let both = Barrier::new(2);
    // The other side would wait for ever.
    let run = |rank| {
        side(rank, &config, &both, duration).unwrap_or_else(|error| {
            eprintln!("rank {rank}: {error:#}");
            process::exit(1)
        })
    };
    thread::scope(|scope| {
        scope.spawn(|| run(1));
        println!("result {}", run(0));
    });
    Ok(())
}
