//! Any file is refused, or gives settings whose listing reads back unchanged.

#![no_main]

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;
use std::{env, process};

use bellwire::Settings;

/// It has no name, so nothing is left behind.
static FILE: LazyLock<File> = LazyLock::new(|| {
    let path = env::temp_dir().join(format!("bellwire-fuzz-{}", process::id()));
    let file = File::create_new(&path).unwrap();
    fs::remove_file(path).unwrap();
    // SAFETY: no other thread uses the environment.
    unsafe { env::set_var("BELLWIRE_CONFIG", format!("/proc/self/fd/{}", file.as_raw_fd())) };
    file
});
static KEYS: LazyLock<Vec<&str>> =
    LazyLock::new(|| Settings::default().list().map(|it| it.key).collect());

fn read(bytes: &[u8]) {
    FILE.write_all_at(bytes, 0).and_then(|()| FILE.set_len(bytes.len() as u64)).unwrap();
    let settings = match Settings::from_env() {
        Ok(settings) => settings,
        Err(error) => return assert!(error.to_string().contains("/proc/self/fd"), "{error}"),
    };
    let mut copy = Settings::default();
    if settings != copy {
        settings.list().for_each(|it| copy.set(it.key, &it.value).unwrap());
        assert_eq!(copy, settings);
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // The first byte also chooses a key, and whether the rest is quoted.
    let Some((&first, rest)) = bytes.split_first() else { return };
    let key = KEYS[usize::from(first / 4) % KEYS.len()].as_bytes();
    match first % 4 {
        0 => read(rest),
        1 => read(&[key, b"=", rest].concat()),
        _ => read(&[key, b"='", rest, b"'"].concat()),
    }
});
