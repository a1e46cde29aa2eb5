//! One-sided operations on a word, through the safe API, between two workers in one thread.

use std::hint::black_box;

use bellwire::{
    Atomic, Context, Path, Region, Remote, Rights, Settings, Signal, TransportKind, Worker,
};

use crate::meter::{Case, Meter};

pub(crate) const CASES: &[Case] = &[
    Case { name: "remote: mapped 8-byte put", target: None, run: put },
    Case { name: "remote: mapped 8-byte get", target: None, run: get },
    Case { name: "remote: mapped fetch-add", target: None, run: fetch_add },
    Case { name: "remote: mapped 8-byte put with a signal", target: None, run: put_signal },
    Case { name: "remote: flush after mapped puts", target: None, run: flush },
    Case { name: "remote: 8-byte put in a frame", target: None, run: put_in_frame },
];

/// Enough that the looks at peers, which every operation pays for, are in the average.
const OPERATIONS: u64 = 1 << 14;

/// Runs `operate` with the numbers from 1 on, and checks that it leaves each in the second word.
fn each_number(path: Path, mut operate: impl FnMut(&mut Worker, &Remote, &Region, u64)) {
    let context =
        Context::with_settings(Settings::default().transports([TransportKind::Shm])).unwrap();
    let (mut owner, mut worker) = (context.worker().unwrap(), context.worker().unwrap());
    let allocated = context.allocate(16, Rights::all()).unwrap();
    let registered = context.register(vec![0u64; 2], Rights::all()).unwrap();
    let region: &Region = if path == Path::Cpu { &allocated } else { &registered };
    let peer = worker.connect(owner.address()).unwrap();
    worker.send::<u8>(peer, 0, &[]).unwrap();
    let remote = worker.unpack(peer, region.key()).unwrap();
    assert_eq!(remote.copy_path(), path);
    for number in 1..=OPERATIONS {
        operate(&mut worker, &remote, region, number);
        while owner.progress() {}
        assert_eq!(region.load::<u64>(8).unwrap(), number);
    }
}

fn counted_put(meter: &mut Meter, path: Path) {
    each_number(path, |worker, remote, _, number| {
        let (offset, word) = black_box((8, number));
        assert!(meter.count(|| worker.put(remote, offset, &[word]).is_ok()));
    });
}

fn put(meter: &mut Meter) {
    counted_put(meter, Path::Cpu);
}

fn put_in_frame(meter: &mut Meter) {
    counted_put(meter, Path::Progress);
}

fn get(meter: &mut Meter) {
    each_number(Path::Cpu, |worker, remote, region, number| {
        region.write(8, &[number]).unwrap();
        let (offset, mut word) = (black_box(8), [0u64]);
        assert!(meter.count(|| worker.get(remote, offset, &mut word).is_ok()));
        assert_eq!(word, [number]);
    });
}

fn fetch_add(meter: &mut Meter) {
    each_number(Path::Cpu, |worker, remote, _, number| {
        let (offset, one) = black_box((8, 1u64));
        let found = meter.count(|| worker.fetch(remote, offset, Atomic::add(one)).ok());
        assert_eq!(found, Some(number - 1));
    });
}

fn put_signal(meter: &mut Meter) {
    each_number(Path::Cpu, |worker, remote, region, number| {
        let (offset, word) = black_box((8, number));
        let signal = Signal::word(0, Atomic::add(1u64));
        assert!(meter.count(|| worker.put_signal(remote, offset, &[word], signal).is_ok()));
        assert_eq!(region.load::<u64>(0).unwrap(), number);
    });
}

fn flush(meter: &mut Meter) {
    each_number(Path::Cpu, |worker, remote, _, number| {
        worker.put(remote, 8, &[number]).unwrap();
        let peer = black_box(remote.peer());
        assert!(meter.count(|| worker.flush(peer).is_ok()));
    });
}
