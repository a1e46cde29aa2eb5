//! Streams, and the channels beside them.

use bellwire_core::Error;
use bellwire_core::proto::{Channel, Config, Fill, Filter};

use super::Fixture;
use super::buffer::{Buffer, to_vec};
use super::rig::{Op, Rig, Side, payload, sizes};

impl<F: Fixture> Rig<F> {
    pub(crate) fn write(&mut self, side: Side, bytes: &[u8]) -> Op {
        let buffer = Buffer::copy_of(bytes);
        self.reading(side.node, buffer, |it, bytes| it.send_stream(side.peer, bytes)).unwrap()
    }

    pub(crate) fn read(&mut self, side: Side, len: usize, fill: Fill) -> Result<Op, Error> {
        let buffer = Buffer::blank(len);
        self.writing(side.node, buffer, |it, room| it.recv_stream(side.peer, room, fill).map(Some))
    }

    /// Waits for a stream receive's end, and gives the bytes that it counts.
    #[track_caller]
    pub(crate) fn was_read(&mut self, read: Op) -> (Vec<u8>, Result<(), Error>) {
        let completion = self.wait_for(read.node, read.id.unwrap());
        assert!(read.buffer.is_blank_from(completion.envelope.len), "written past the count");
        let bytes = to_vec(read.buffer.view().split_at(completion.envelope.len).0);
        self.take_back(read.buffer);
        (bytes, completion.result)
    }

    #[track_caller]
    pub(crate) fn expect_bytes(&mut self, side: Side, bytes: &[u8]) {
        let read = self.read(side, bytes.len(), Fill::All).unwrap();
        assert!(self.was_read(read) == (bytes.to_vec(), Ok(())), "wrong bytes in the stream");
    }
}

pub(crate) fn bytes_arrive_in_order_whatever_the_pieces<F: Fixture>() {
    let (sizes, (mut rig, a, b)) = (sizes::<F>(), Rig::<F>::pair(Config::default()));
    rig.sleeps = true;
    let all: Vec<_> = (0..).zip(&sizes).map(|(name, &len)| payload(name, len)).collect();
    for is_expected in [false, true] {
        let write = |rig: &mut Rig<F>| all.iter().map(|bytes| rig.write(a, bytes)).collect();
        let mut writes: Vec<_> = if is_expected { Vec::new() } else { write(&mut rig) };
        (0..if is_expected { 0 } else { 200 }).for_each(|_| _ = rig.step());
        let reads = sizes.iter().rev().map(|&len| rig.read(b, len, Fill::All).unwrap());
        let reads: Vec<_> = reads.collect();
        if is_expected {
            writes = write(&mut rig);
        }
        let read: Vec<_> = reads.into_iter().map(|read| rig.was_read(read).0).collect();
        assert!(read.concat() == all.concat(), "wrong bytes");
        writes.into_iter().for_each(|write| rig.sent(write));
    }
}

pub(crate) fn a_partial_receive_takes_what_is_there<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let (read, write) = (rig.read(b, 100, Fill::Some).unwrap(), rig.write(a, b"one"));
    assert_eq!(rig.was_read(read), (b"one".into(), Ok(())));
    let writes = [write, rig.write(a, b"two"), rig.write(a, b""), rig.write(a, b"three")];
    rig.exchange(a, b, 1, 0);
    for (len, bytes) in [(0, ""), (2, "tw"), (3, "oth"), (100, "ree")] {
        let read = rig.read(b, len, Fill::Some).unwrap();
        assert!(rig.has_ended(&read));
        assert_eq!(rig.was_read(read), (bytes.into(), Ok(())));
    }
    writes.into_iter().for_each(|write| rig.sent(write));
}

pub(crate) fn a_receive_of_items_does_not_stop_inside_one<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let (read, start) = (rig.read(b, 100, Fill::Items(4)).unwrap(), rig.write(a, b"one i"));
    rig.exchange(a, b, 1, 0);
    assert!(!rig.has_ended(&read));
    let rest = rig.write(a, b"tem");
    assert_eq!(rig.was_read(read), (b"one item".into(), Ok(())));
    [start, rest].into_iter().for_each(|write| rig.sent(write));
}

pub(crate) fn numbered_streams_keep_to_themselves<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let read_on = |rig: &mut Rig<F>, stream, len| {
        let (buffer, fill) = (Buffer::blank(len), Fill::All);
        rig.writing(b.node, buffer, |it, room| {
            it.recv_stream_on(b.peer, stream, room, fill).map(Some)
        })
        .unwrap()
    };
    let expected = read_on(&mut rig, 2, 3);
    let long = payload(7, 20_000);
    let writes = [(7, long), (0, b"zero"), (2, b"two")].map(|(stream, bytes)| {
        let buffer = Buffer::copy_of(bytes);
        rig.reading(a.node, buffer, |it, bytes| it.send_stream_on(a.peer, stream, bytes)).unwrap()
    });
    assert_eq!(rig.was_read(expected), (b"two".into(), Ok(())));
    assert_eq!([0, 2].map(|stream| rig.worker(b.node).stream_piece_on(b.peer, stream)), [4, 0]);
    rig.expect_bytes(b, b"zero");
    assert_eq!(rig.worker(b.node).next_readable(), Some(b.peer));
    let late = read_on(&mut rig, 7, long.len());
    assert!(rig.was_read(late) == (long.into(), Ok(())), "wrong bytes");
    writes.into_iter().for_each(|write| rig.sent(write));
}

pub(crate) fn a_cancelled_receive_counts_its_bytes<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let [first, second] = [100, 4].map(|len| rig.read(b, len, Fill::All).unwrap());
    let start = rig.write(a, b"start");
    rig.exchange(a, b, 1, 0);
    assert!(!rig.has_ended(&first) && rig.cancel(&first));
    assert_eq!(rig.was_read(first), (b"start".into(), Err(Error::Cancelled)));
    let rest = rig.write(a, b"rest");
    assert_eq!(rig.was_read(second), (b"rest".into(), Ok(())));
    [start, rest].into_iter().for_each(|write| rig.sent(write));
}

pub(crate) fn readiness_is_reported_once_for_new_bytes<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let probe = rig.start(b.node, |it| it.start_stream_probe(b.peer).map(Some)).unwrap();
    rig.exchange(a, b, 1, 0);
    assert!(!rig.has_ended(&probe) && !rig.worker(b.node).has_stream_bytes(b.peer));
    assert_eq!(rig.worker(b.node).next_readable(), None);
    for bytes in [b"ab", b"cd"] {
        let write = rig.write(a, bytes);
        rig.exchange(a, b, 1, 0);
        let worker = rig.worker(b.node);
        assert_eq!([worker.next_readable(), worker.next_readable()], [Some(b.peer), None]);
        rig.sent(write);
    }
    let late = rig.start(b.node, |it| it.start_stream_probe(b.peer).map(Some)).unwrap();
    assert!(rig.has_ended(&probe) && rig.has_ended(&late));
    let write = rig.write(a, b"e");
    rig.exchange(a, b, 1, 0);
    rig.expect_bytes(b, b"abcde");
    assert_eq!(rig.worker(b.node).next_readable(), None);
    [probe, late, write].into_iter().for_each(|op| rig.sent(op));
}

fn tight() -> Config {
    let mut config = Config::default();
    (config.credit_bytes, config.unexpected_limit) = (128 << 10, 0);
    config
}

pub(crate) fn a_slow_reader_holds_the_writer_back<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(tight());
    rig.sleeps = true;
    let write = rig.write(a, payload(0, 1 << 20));
    rig.until(&mut |rig| rig.stats(b).unexpected_bytes != 0);
    rig.settle();
    assert!(!rig.has_ended(&write) && rig.stats(b).unexpected_bytes < 160 << 10);
    payload(0, 1 << 20).chunks(10_000).for_each(|piece| rig.expect_bytes(b, piece));
    rig.sent(write);
}

pub(crate) fn bytes_outlast_their_endpoint<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let write = rig.write(a, payload(0, 10_000));
    rig.sent(write);
    let cause = if F::IS_LOOPBACK { Error::Closed } else { Error::PeerClosed };
    if F::IS_LOOPBACK {
        rig.exchange(a, b, 1, 0);
    }
    rig.worker(a.node).close(a.peer);
    assert!(F::IS_LOOPBACK || rig.failure(b) == cause);
    rig.expect_bytes(b, payload(0, 4000));
    let read = rig.read(b, 10_000, Fill::All).unwrap();
    assert!(rig.was_read(read) == (payload(0, 10_000)[4000..].into(), Err(cause)));
    assert_eq!(rig.read(b, 1, Fill::Some).err(), Some(cause));
}

pub(crate) fn an_interrupted_write_counts_its_bytes<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(tight());
    for steps in [0, 1, 5, 100] {
        let write = rig.write(a, payload(steps, 1 << 20));
        (0..steps).for_each(|_| _ = rig.step());
        assert!(rig.worker(a.node).interrupt(write.id.unwrap()));
        let completion = rig.worker(a.node).take(write.id.unwrap()).unwrap();
        let len = completion.envelope.len;
        let cause = if len == 0 { Error::Cancelled } else { Error::CancelledMidway };
        assert_eq!(completion.result, Err(cause));
        write.buffer.wipe();
        let end = rig.write(a, b"end");
        rig.expect_bytes(b, &[payload(steps, len), b"end"].concat());
        rig.sent(end);
    }
}

pub(crate) fn channels_and_streams_keep_to_themselves<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let collective = Filter::ANY.on(Channel::COLLECTIVE);
    for len in [8, 10_000, 100_000] {
        let user = rig.recv(b, Filter::ANY, len);
        let (write, buffer) = (rig.write(a, b"bytes"), Buffer::copy_of(payload(0, len)));
        let send = rig
            .reading(a.node, buffer, |it, bytes| it.send_on(Channel::COLLECTIVE, a.peer, 0, bytes));
        rig.until(&mut |rig| rig.worker(b.node).probe(collective) != Ok(None));
        assert!(rig.cancel(&user) && rig.worker(b.node).probe(Filter::ANY) == Ok(None));
        let [recv, spare] = [(); 2].map(|()| rig.recv(b, collective, len));
        rig.expect(recv, 0, len);
        rig.exchange(a, b, 0, len);
        assert!(rig.cancel(&spare));
        rig.expect_bytes(b, b"bytes");
        [write, send.unwrap()].into_iter().for_each(|op| rig.sent(op));
    }
}
