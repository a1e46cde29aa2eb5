//! The parsers of what a launcher says, for a target in `fuzz/`. It exists only in their builds.

use std::io::{self, Cursor, Read, Write};

use super::pmi::Client;
use super::{Launcher, mapping};

/// A launcher that has its replies ready. Every request must be one line.
#[derive(Debug)]
struct Script(Cursor<Vec<u8>>);

impl Read for Script {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        self.0.read(room)
    }
}

impl Write for Script {
    fn write(&mut self, request: &[u8]) -> io::Result<usize> {
        assert_eq!(request.iter().position(|&byte| byte == b'\n'), Some(request.len() - 1));
        Ok(request.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Makes each of a rank's requests to a launcher that answers with `replies`. A mapping that is
/// accepted, there or on its own, has a node for each of `size` ranks.
pub fn pmi(replies: &[u8], size: u32) {
    let check = |nodes: Option<Vec<u32>>| assert!(nodes.is_none_or(|it| it.len() == size as usize));
    check(mapping::nodes(&String::from_utf8_lossy(replies), size));
    let Ok(mut client) = Client::greet(Script(Cursor::new(replies.into())), 0, size) else {
        return;
    };
    check(client.nodes().ok().flatten());
    let _ = (client.get(0), client.put("00"), client.fence(), client.leave());
}
