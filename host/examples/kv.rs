//! A key-value store whose server does nothing but own the memory: `cargo run --example kv`.
//!
//! Client processes count the words of a text into it. They claim buckets and add to counts with
//! atomics, and look words up with gets. The server sleeps meanwhile, since its clients map the table.

use std::collections::HashMap;
use std::env;
use std::process::Command;

use bellwire::{Atomic, Context, Remote, Rights, Worker};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const TEXT: &str = include_str!("kv.rs");
const CLIENTS: u64 = 3;
const BUCKETS: usize = 2048;
/// A bucket is a key and a value. The key is zero until someone claims it, and then never changes.
const BUCKET_BYTES: usize = 16;
/// How many buckets one get reads.
const RUN: usize = 4;

struct Store {
    worker: Worker,
    table: Remote,
}

impl Store {
    fn open(context: &Context, address: &str, key: &str) -> Result<Self> {
        let mut worker = context.worker()?;
        let server = worker.connect(&address.parse()?)?;
        Ok(Self { table: worker.unpack(server, &key.parse()?)?, worker })
    }

    /// The first bucket from `key`'s own on that has it or is free: its offset, key and value.
    fn find(&mut self, key: u64) -> Result<(usize, [u64; 2])> {
        let home = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize;
        for run in 0..BUCKETS / RUN {
            let (offset, mut buckets) =
                ((home + run) * RUN % BUCKETS * BUCKET_BYTES, [[0; 2]; RUN]);
            self.worker.get(&self.table, offset, &mut buckets)?;
            if let Some(at) = buckets.iter().position(|&[found, _]| found == key || found == 0) {
                return Ok((offset + at * BUCKET_BYTES, buckets[at]));
            }
        }
        Err("the table is full".into())
    }

    /// A get is not atomic, so the value is exact only while nobody adds to it.
    fn get(&mut self, key: u64) -> Result<Option<u64>> {
        let (_, [found, value]) = self.find(key)?;
        Ok((found == key).then_some(value))
    }

    fn add(&mut self, key: u64, amount: u64) -> Result<()> {
        loop {
            // The exchange has the last word, so it does no harm if the get raced another claim.
            let (offset, _) = self.find(key)?;
            let owner = self.worker.fetch(&self.table, offset, Atomic::compare_swap(0, key))?;
            if owner == 0 || owner == key {
                return Ok(self.worker.atomic(&self.table, offset + 8, Atomic::add(amount))?);
            }
        }
    }
}

/// The words of up to eight letters, each of which is its own key.
fn words() -> impl Iterator<Item = (&'static str, u64)> {
    let words = TEXT.split(|letter: char| !letter.is_ascii_alphabetic());
    let key = |word: &str| word.bytes().fold(0, |key, letter| (key << 8) | u64::from(letter));
    words.filter(|word| (1..=8).contains(&word.len())).map(move |word| (word, key(word)))
}

fn main() -> Result<()> {
    let context = Context::with_settings(bellwire::Settings::from_env()?.net_devices(["lo"]))?;
    if let (Ok(address), Ok(key)) = (env::var("KV_SERVER"), env::var("KV_TABLE")) {
        let mut store = Store::open(&context, &address, &key)?;
        words().try_for_each(|(_, key)| store.add(key, 1))?;
        return Ok(store.worker.flush_all()?);
    }

    let mut server = context.worker()?;
    let table = context.allocate(BUCKETS * BUCKET_BYTES, Rights::READ | Rights::ATOMIC)?;
    let (address, key) = (server.address().to_string(), table.key().to_string());
    // Only clients that cannot map the table, such as those on TCP, ever wake this thread.
    std::thread::spawn(move || server.probe(0));

    let mut client = Command::new(env::current_exe()?);
    client.env("KV_SERVER", &address).env("KV_TABLE", &key);
    for child in (0..CLIENTS).map(|_| client.spawn()).collect::<Vec<_>>() {
        assert!(child?.wait()?.success());
    }

    let (mut store, mut counts) = (Store::open(&context, &address, &key)?, HashMap::new());
    words().for_each(|word| *counts.entry(word).or_insert(0) += CLIENTS);
    for (&(word, key), &count) in &counts {
        assert_eq!(store.get(key)?, Some(count), "{word}");
    }
    assert_eq!(store.get(u64::MAX)?, None);
    let (path, total) = (store.table.atomic_path(), counts.values().sum::<u64>());
    println!("{CLIENTS} clients counted {total} words of {} kinds by {path:?}", counts.len());
    Ok(())
}
