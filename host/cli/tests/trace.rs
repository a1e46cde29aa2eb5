//! `bellwire trace`, on dumps that are sound, damaged and something else.

use std::fs::{self, File};
use std::process::Command;

use bellwire_core::trace::{Event, Ring};
use bellwire_core::{Error, Fault, Refusal};

/// Whether it succeeded, and all that it printed, with `input` as its standard input.
fn trace(file: &str, input: &[u8]) -> (bool, String) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("dump");
    fs::write(&path, input).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_bellwire"));
    command.args(["trace", file]).current_dir(&directory).stdin(File::open(path).unwrap());
    let output = command.output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn dump(capacity: usize, events: impl IntoIterator<Item = Event>) -> Vec<u8> {
    let mut memory = vec![0xA5; Ring::bytes_for(capacity) + 7];
    let mut ring = Ring::new(&mut memory).unwrap();
    (1_999_999_999..).zip(events).for_each(|(time_ns, event)| ring.record(time_ns, event));
    memory
}

#[test]
fn every_kind_of_event_is_printed() {
    let (link, request, tag, len) = (3, 70_000, u64::MAX - 1, 1 << 40);
    let version = Error::Refused(Refusal::Version { ours: 1, theirs: 2 });
    let (events, lines): (Vec<_>, Vec<_>) = [
        (Event::Opened { link }, "opened     endpoint 3"),
        (
            Event::Sent { link, tag, len },
            "sent       endpoint 3, tag 0xfffffffffffffffe, 1099511627776 bytes",
        ),
        (Event::Arrived { link, tag: 1, len: 2 }, "arrived    endpoint 3, tag 0x1, 2 bytes"),
        (Event::Stored { link, tag: 1, len: 2 }, "stored     endpoint 3, tag 0x1, 2 bytes"),
        (
            Event::Posted { request, tag: 1, mask: 15 },
            "posted     request 70000, tag 0x1, mask 0xf",
        ),
        (
            Event::Started { link, request, tag: 1, len: 2 },
            "started    request 70000, endpoint 3, tag 0x1, 2 bytes",
        ),
        (Event::Stalled { link, request }, "stalled    request 70000, endpoint 3"),
        (
            Event::Granted { link, messages: 4, bytes: 5 },
            "granted    endpoint 3, 4 messages, 5 bytes",
        ),
        (
            Event::Credited { link, messages: 4, bytes: 5 },
            "credited   endpoint 3, 4 messages, 5 bytes",
        ),
        (Event::Succeeded { request }, "succeeded  request 70000"),
        (
            Event::Failed { request, cause: Some(Error::Declined(9)) },
            "declined the message, with code 9",
        ),
        (
            Event::Failed { request, cause: Some(Error::HeaderTooLong) },
            "failed     request 70000: another error",
        ),
        (Event::Closed { link, cause: Some(version) }, "we speak version 1 and the peer version 2"),
        (
            Event::Closed { link, cause: Some(Fault::Stopped.into()) },
            "closed     endpoint 3: the NIC's queue failed: it was stopped",
        ),
    ]
    .into_iter()
    .unzip();
    for file in ["dump", "-"] {
        let (is_ok, text) = trace(file, &dump(20, events.clone()));
        assert!(is_ok && text.starts_with("14 events, after 0 that"), "{text}");
        assert_eq!(text.lines().count(), 1 + lines.len());
        text.lines().skip(1).zip(&lines).for_each(|(it, line)| assert!(it.ends_with(line), "{it}"));
    }
}

#[test]
fn a_ring_keeps_the_latest_events_in_order() {
    for count in 0..8u32 {
        let text = trace("dump", &dump(3, (0..count).map(|link| Event::Opened { link }))).1;
        let link = |line: &str| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap();
        let lost = count.saturating_sub(3);
        assert!(text.lines().skip(1).map(link).eq(lost..count), "{text}");
        assert!(text.contains(&format!("after {lost} that")), "{text}");
    }
}

/// Dumps outlive releases, so these bytes stay as they are.
#[test]
fn a_dump_of_version_1_is_read() {
    let bytes =
        b"BWTRACE\x01\x01\0\0\0\x05\0\0\0\0\0\0\0\x01\xca\x9a\x3b\0\0\0\0\x02\0\x13\0\x07\0\0\0";
    let text = "1 events, after 4 that have been overwritten\n     \
                1.000000001  closed     endpoint 7: the peer died\n";
    assert_eq!(trace("dump", &[&bytes[..], &[0; 20]].concat()), (true, text.into()));
}

#[test]
fn a_bad_file_is_named_with_its_fault() {
    let sound = dump(2, [Event::Opened { link: 1 }, Event::Opened { link: 2 }]);
    let with = |at: usize, bytes: &[u8]| [&sound[..at], bytes, &sound[at + bytes.len()..]].concat();
    for (file, input, parts) in [
        ("dump", Vec::new(), &["it is no trace"][..]),
        ("dump", b"[package]\n".into(), &["it is no trace"]),
        ("/dev/zero", Vec::new(), &["it is no trace"]),
        ("absent", Vec::new(), &["No such file"]),
        (".", Vec::new(), &["Is a directory"]),
        ("dump", sound[..12].into(), &["cut short, at 12 of 20 bytes"]),
        ("dump", sound[..91].into(), &["cut short, at 91 of 92 bytes"]),
        ("dump", with(7, &[2]), &["version 2, and this release reads version 1"]),
        ("dump", with(8, &[0; 4]), &["room for no event"]),
        ("dump", with(8, &[255; 4]), &["the limit is 1GiB"]),
        ("dump", with(28, &[99]), &["unknown kind 99", "opened     endpoint 2"]),
    ] {
        let (is_ok, text) = trace(file, &input);
        let is_named = parts.iter().all(|part| text.contains(part));
        assert!(!is_ok && is_named && text.contains(&format!("{file:?}")), "{parts:?}: {text}");
    }
}
