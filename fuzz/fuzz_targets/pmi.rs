//! PMI from both ends: whatever a launcher answers, and whatever a rank asks of `bellwire run`.

#![no_main]

#[path = "../../host/cli/admin/src/run/pmi.rs"]
mod served;

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

const GREETING: &[u8] = b"cmd=response_to_init rc=0\ncmd=my_kvsname kvsname=";

/// A rank sends these pieces. It gets only whole replies, and no more than it has sent lines.
fn serve(pieces: &[&[u8]]) {
    let (ours, mut rank) = UnixStream::pair().unwrap();
    let mut server = served::Server::new(vec![ours]);
    for piece in pieces {
        if server.sockets().next().is_some() {
            rank.write_all(piece).unwrap();
            server.serve(0);
        }
    }
    drop(server);
    let mut replies = Vec::new();
    // It is reset if the server has left bytes unread.
    let _ = rank.read_to_end(&mut replies);
    let replies: Vec<_> = replies.split_inclusive(|&byte| byte == b'\n').collect();
    assert!(replies.iter().all(|reply| reply.starts_with(b"cmd=") && reply.ends_with(b"\n")));
    assert!(replies.len() <= pieces.concat().iter().filter(|&&byte| byte == b'\n').count());
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&number, bytes)) = bytes.split_first() else { return };
    // Each end also gets the bytes behind a start that takes them past its first checks.
    let mapping = [b"(vector,(", bytes, b"))"].concat();
    for replies in [
        &[bytes][..],
        &[&mapping],
        &[GREETING, bytes],
        &[GREETING, b"k\ncmd=get_result value=", &mapping, b"\ncmd=get_result ", bytes],
    ] {
        bellwire::fuzz::pmi(&replies.concat(), number.into());
    }
    let (front, back) = bytes.split_at(bytes.len().min(number.into()));
    serve(&[b"cmd=", front, back, b"\ncmd=put key=k value=", front, b"\ncmd=get key=k\n"]);
});
