use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::thread;

use super::pmi::Client;
use super::{Job, Launcher};
use crate::{Context, Result};

/// Passes a word round the ranks of whatever job this process is in.
#[test]
fn each_rank_reaches_the_next() -> Result<()> {
    let (mut job, mut worker) = (Job::join()?, Context::new()?.worker()?);
    let (rank, size) = (job.rank(), job.size());
    job.publish(worker.address())?;
    job.fence()?;
    assert_eq!(job.address(rank)?, *worker.address());
    assert_eq!(job.nodes()?, vec![0; size as usize]);

    let next = worker.connect(&job.address((rank + 1) % size)?)?;
    let mut word = [0];
    worker.send(next, 1, &[rank])?;
    worker.recv(1, &mut word)?;
    assert_eq!(word, [(rank + size - 1) % size]);
    job.fence()?;
    println!("rank {rank} of {size}");
    Ok(())
}

/// A client whose launcher greets it, and then answers with `answer` until that gives nothing.
fn served(mut answer: impl FnMut(&str) -> Option<String> + Send + 'static) -> Client {
    let (ours, theirs) = UnixStream::pair().unwrap();
    thread::spawn(move || {
        let mut greeting =
            ["response_to_init rc=0", "my_kvsname kvsname=k"].map(String::from).into_iter();
        for line in BufReader::new(&theirs).lines() {
            let Some(reply) = greeting.next().or_else(|| answer(&line.unwrap())) else { break };
            writeln!(&theirs, "cmd={reply}").unwrap();
        }
    });
    Client::greet(ours, 0, 2).unwrap()
}

#[test]
fn a_long_value_is_published_in_parts_that_slurm_accepts() {
    let mut values = std::collections::HashMap::new();
    let mut client = served(move |line| {
        assert!(line.len() < 1024);
        Some(match line.split(' ').collect::<Vec<_>>()[..] {
            ["cmd=put", _, key, value] => {
                assert_eq!(values.insert(key.to_owned(), value.to_owned()), None);
                "put_result rc=0".into()
            }
            ["cmd=get", _, key] => format!("get_result rc=0 {}", values[key]),
            _ => return None,
        })
    });
    let value: String = (0..1000).map(|n| n.to_string()).collect();
    client.put(&value).unwrap();
    assert_eq!(client.get(0).unwrap(), value);
}

#[test]
fn a_launcher_that_refuses_or_goes_is_an_error() {
    let error = |reply: Option<&'static str>| {
        served(move |_| reply.map(String::from)).fence().unwrap_err().to_string()
    };
    assert!(error(Some("barrier_out rc=-1 msg=rank_1_has_ended")).ends_with("rank 1 has ended"));
    assert!(error(Some("put_result rc=0")).contains("expected `barrier_out`"));
    assert!(error(None).ends_with("it has gone away"));
}

#[test]
fn a_value_without_end_is_an_error() {
    let error = served(|_| Some("get_result rc=0 value=00+".into())).get(1).unwrap_err();
    assert!(error.to_string().ends_with("rank 1: it has no end"), "{error}");
}

#[test]
fn a_launcher_need_not_say_where_ranks_are() {
    let client = served(|_| Some("get_result rc=-1 msg=key_not_found value=unknown".into()));
    let mut job = Job::new(0, 2, client).unwrap();
    assert_eq!(job.nodes().unwrap(), [0, 1]);
    assert!(job.address(1).unwrap_err().to_string().ends_with("rank 1: key not found"));
}
