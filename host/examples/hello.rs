//! Two processes exchange a message: `cargo run --example hello`.

use std::{env, process::Command};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut worker = bellwire::Context::new()?.worker()?;
    if let Ok(address) = env::var("HELLO_PARENT") {
        let parent = worker.connect(&address.parse()?)?;
        worker.send(parent, 1, b"world")?;
        let reply = String::from_utf8(worker.recv_vec(2)?.1)?;
        assert_eq!(reply, "hello, world");
        println!("{reply}");
    } else {
        let address = worker.address().to_string();
        let mut child = Command::new(env::current_exe()?).env("HELLO_PARENT", address).spawn()?;
        let (from, name) = worker.recv_vec(1)?;
        worker.send(from.peer, 2, &[b"hello, ", &name[..]].concat())?;
        assert!(child.wait()?.success());
    }
    Ok(())
}
