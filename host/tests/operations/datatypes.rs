//! Layouts that differ between the two sides, and datatypes that fail.

use bellwire::datatype::{DatatypeError, Owned, Pack, Slices, Strided, Unpack};
use bellwire::{Cause, Error, Fill, View};

use crate::common::{assert_pattern, cause, on_each_transport, pattern};
use crate::{assert_nothing_is_held, on_itself};

/// Around one frame of each transport, and past the rendezvous threshold. Each is a number of blocks.
const BLOCKS: [usize; 6] = [0, 1, 100, 3000, 23_000, 300_000];
const BLOCK: usize = 3;
const GAP: u8 = 0xee;

/// A message in blocks of 3 bytes, 5 bytes apart, after 2 bytes.
fn spread(message: &[u8]) -> Vec<u8> {
    let blocks = message.chunks(BLOCK).flat_map(|block| [GAP; 2].iter().chain(block));
    blocks.copied().chain([GAP]).collect()
}

fn strided(items: Vec<u8>) -> Strided<Vec<u8>> {
    let count = items.len() / 5;
    Strided::new(items, 2, BLOCK, 5, count).unwrap()
}

/// A message in slices of random lengths, of which some are empty.
fn cut(mut message: &[u8]) -> Slices<Vec<Vec<u8>>> {
    let (mut random, mut list) = (fastrand::Rng::with_seed(3), vec![Vec::new()]);
    while !message.is_empty() {
        let most = 1 << random.u32(..15);
        list.push(message.split_off(..random.usize(..most).min(message.len())).unwrap().to_vec());
    }
    Slices::new(list)
}

#[test]
fn every_layout_can_receive_every_other_by_every_protocol() {
    on_each_transport(|scene| {
        let (mut worker, peer, child) = scene.pair(|scene, worker, parent| {
            for message in BLOCKS.map(|blocks| pattern(blocks as u64, blocks * BLOCK)) {
                worker.send(parent, 1, &message).unwrap();
                worker.send_packed(parent, 1, &mut strided(spread(&message))).unwrap();
                worker.send_packed(parent, 1, &mut cut(&message)).unwrap();
                let send = worker.start_send_sync(parent, 1, Owned::new(cut(&message)));
                let (result, again) = worker.wait(send);
                result.unwrap();
                let send = worker.start_send_active(parent, 2, b"head", again);
                worker.wait(send).0.unwrap();
                worker.send_active_packed(parent, 2, b"head", &mut cut(&message)).unwrap();
                worker.send_stream_packed(parent, &mut strided(spread(&message))).unwrap();
                let send = worker.start_send_stream(parent, Owned::new(cut(&message)));
                worker.wait(send).0.unwrap();
            }
            scene.parent().serve_until(worker, "end");
            assert_nothing_is_held(worker);
        });
        for message in BLOCKS.map(|blocks| pattern(blocks as u64, blocks * BLOCK)) {
            let (len, expected) = (message.len(), spread(&message));
            let (grid, list) = (|| strided(spread(&vec![0; len])), || cut(&vec![0; len]));

            let mut room = grid();
            assert_eq!(worker.recv_unpacked(1, &mut room).unwrap().len, len);
            assert!(room.into_inner() == expected);
            let receive = worker.start_recv(1, Owned::new(list()));
            assert!(worker.wait(receive).1.into_inner().into_inner().concat() == message);
            assert!(worker.recv_vec(1).unwrap().1 == message);
            let receive = worker.start_recv(1, Owned::new(grid()));
            assert!(worker.wait(receive).1.into_inner().into_inner() == expected);

            let active = worker.recv_active().unwrap();
            assert_eq!(active.header().read(), Some(*b"head"));
            let (claimed, mut room) = (active.claim().unwrap(), grid());
            worker.recv_claimed_unpacked(claimed, &mut room).unwrap();
            assert!(room.into_inner() == expected);
            let claimed = worker.recv_active().unwrap().claim().unwrap();
            let receive = worker.start_recv_claimed(claimed, Owned::new(list()));
            assert!(worker.wait(receive).1.into_inner().into_inner().concat() == message);

            let mut room = list();
            assert_eq!(worker.recv_stream_unpacked(peer, &mut room, Fill::All).unwrap(), len);
            assert!(room.into_inner().concat() == message);
            let receive = worker.start_recv_stream(peer, Owned::new(grid()), Fill::All);
            assert!(worker.wait(receive).1.into_inner().into_inner() == expected);
        }
        assert_nothing_is_held(&mut worker);
        child.tell("end");
        child.finish();
    });
}

#[test]
fn a_short_layout_truncates_and_keeps_to_its_blocks() {
    on_itself(|mut worker, peer| {
        for len in [30, 300_000] {
            let _send = worker.start_send(peer, 1, pattern(1, len));
            let mut room = strided(spread(&[0; 12]));
            let result = worker.recv_unpacked(1, &mut room);
            assert!(matches!(result, Err(Error::Truncated(envelope)) if envelope.len == len));
            assert_eq!(room.into_inner(), spread(&pattern(1, 12)));
        }
    });
}

#[derive(Clone, Copy)]
enum Fault {
    Error,
    Panic,
    Nothing,
    TooMuch,
}

/// A pattern that is packed in records of 100 bytes, and goes wrong at one of them.
struct Records {
    bytes: Vec<u8>,
    fault: Option<(usize, Fault)>,
}

const RECORD: usize = 100;

impl Records {
    fn new(len: usize, fault: impl Into<Option<(usize, Fault)>>) -> Self {
        Self { bytes: pattern(1, len), fault: fault.into() }
    }

    fn fault(&self, offset: usize) -> Option<Result<usize, DatatypeError>> {
        Some(match self.fault.filter(|&(at, _)| offset >= at)?.1 {
            Fault::Error => Err(DatatypeError),
            // This skips the hook, which would print.
            Fault::Panic => std::panic::resume_unwind(Box::new("a user's bug")),
            Fault::Nothing => Ok(0),
            Fault::TooMuch => Ok(usize::MAX),
        })
    }
}

impl Pack for Records {
    fn packed_len(&self) -> usize {
        self.bytes.len()
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<usize, DatatypeError> {
        self.fault(offset).unwrap_or_else(|| {
            let len = (out.len() / RECORD).min(10) * RECORD;
            out[..len].copy_from_slice(&self.bytes[offset..][..len]);
            Ok(len)
        })
    }
}

impl Unpack for Records {
    fn capacity(&self) -> usize {
        self.bytes.len()
    }

    fn unpack(&mut self, offset: usize, bytes: View<'_>) -> Result<(), DatatypeError> {
        self.fault(offset).transpose()?;
        assert!(offset.is_multiple_of(RECORD) && bytes.len().is_multiple_of(RECORD));
        bytes.copy_to(&mut self.bytes[offset..]);
        Ok(())
    }
}

const FAULTS: [Fault; 4] = [Fault::Error, Fault::Panic, Fault::Nothing, Fault::TooMuch];
const LENS: [usize; 2] = [5000, 500_000];

#[test]
fn a_pack_that_fails_or_panics_ends_only_its_own_message() {
    on_each_transport(|scene| {
        let (mut worker, _, child) = scene.pair(|scene, worker, parent| {
            for (len, fault) in LENS.into_iter().flat_map(|len| FAULTS.map(|it| (len, it))) {
                scene.parent().serve_until(worker, "posted");
                let result = worker.send_packed(parent, 1, &mut Records::new(len, (2000, fault)));
                assert_eq!(cause(result), Cause::Datatype);
                let send = worker.start_send(parent, 1, Owned::new(Records::new(len, None)));
                worker.wait(send).0.unwrap();
            }
            scene.parent().serve_until(worker, "end");
            assert_nothing_is_held(worker);
        });
        for len in LENS.into_iter().flat_map(|len| [len; FAULTS.len()]) {
            let receive = worker.start_recv(1, vec![0u8; len]);
            child.tell("posted");
            assert_eq!(cause(worker.wait(receive).0), Cause::Withdrawn);
            let mut records = Records { bytes: vec![0; len], fault: None };
            worker.recv_unpacked(1, &mut records).unwrap();
            assert_pattern(1, len, &records.bytes);
        }
        assert_nothing_is_held(&mut worker);
        child.tell("end");
        child.finish();
    });
}

#[test]
fn an_unpack_that_fails_or_panics_ends_only_its_own_receive() {
    on_itself(|mut worker, peer| {
        for (len, fault) in
            LENS.into_iter().flat_map(|len| [(len, Fault::Error), (len, Fault::Panic)])
        {
            let receive = worker.start_recv(1, Owned::new(Records::new(len, (2000, fault))));
            worker.send_packed(peer, 1, &mut Records::new(len, None)).unwrap();
            assert_eq!(cause(worker.wait(receive).0), Cause::Datatype);
            assert_nothing_is_held(&mut worker);
        }
    });
}

#[test]
fn a_stream_says_how_far_a_failing_datatype_got() {
    on_itself(|mut worker, peer| {
        let mut records = Records::new(5000, (2000, Fault::Panic));
        let error = worker.send_stream_packed(peer, &mut records).unwrap_err();
        assert_eq!((error.cause(), error.moved()), (Some(Cause::Datatype), 2000));
        worker.send_stream(peer, &records.bytes[2000..]).unwrap();

        let mut room = Records::new(5000, (1000, Fault::Panic));
        let error = worker.recv_stream_unpacked(peer, &mut room, Fill::All).unwrap_err();
        assert_eq!((error.cause(), error.moved()), (Some(Cause::Datatype), 2000));
        let mut rest = [0u8; 3000];
        worker.recv_stream(peer, &mut rest, Fill::All).unwrap();
        assert_eq!(rest, records.bytes[2000..]);
    });
}
