//! Buffers that do not lie in one piece, in every protocol.

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::rc::Rc;

use bellwire_core::Error;
use bellwire_core::datatype::{Slices, Strided};
use bellwire_core::proto::{Config, Fill, RecvBuffer, SendBuffer, Signal};
use bellwire_core::region::Atomic;

use super::Fixture;
use super::buffer::Buffer;
use super::rig::{Op, Rig, Side, Started, Way, payload, sizes};
use super::target::paths;

const WAYS: [Way; 4] = [Way::Tagged, Way::Synchronous, Way::Active(0), Way::Active(100)];

impl<F: Fixture> Rig<F> {
    /// Starts to receive the message with this tag, or the next active one.
    pub(crate) fn meet(&mut self, side: Side, way: Way, tag: u64, room: RecvBuffer) -> Started {
        let Way::Active(_) = way else {
            return self.worker(side.node).recv(tag.into(), room).map(Some);
        };
        self.until(&mut |rig| rig.worker(side.node).has_active());
        let message = self.worker(side.node).active().unwrap().claim()?;
        self.worker(side.node).recv_claimed(message, room).map(Some)
    }

    pub(crate) fn recv_into(&mut self, side: Side, way: Way, tag: u64, buffer: Buffer) -> Op {
        let buffer = self.lend(buffer);
        // SAFETY: the rig drops its buffers after its workers.
        let id = self.meet(side, way, tag, unsafe { buffer.to_recv() }).unwrap();
        Op { node: side.node, id, buffer }
    }

    fn keep<T: 'static>(&mut self, value: T) -> NonNull<T> {
        let kept = Rc::new(UnsafeCell::new(value));
        self.kept.push(kept.clone());
        NonNull::new(kept.get()).unwrap()
    }

    fn succeed(&mut self, ops: [(Side, Started); 2]) {
        for (side, started) in ops {
            let Some(id) = started.unwrap() else { continue };
            assert_eq!(self.wait_for(side.node, id).result, Ok(()));
        }
    }
}

/// Three items of every five go into slices of growing lengths.
pub(crate) fn unlike_layouts_meet_in_every_protocol<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let protocols = WAYS.len() + 1 + paths::<F>().len();
    for (count, protocol) in [0, 7, 4000, 60_000]
        .into_iter()
        .flat_map(|count| (0..protocols).map(move |protocol| (count, protocol)))
    {
        let (items, len) = (payload(protocol as u64, 5 * count + 1), 3 * count);
        let (mut slices, mut left) = (Vec::new(), len);
        while left != 0 {
            slices.push(vec![0u8; left.min(slices.len())]);
            left -= slices[slices.len() - 1].len();
        }
        let from = rig.keep(Strided::new(items, 1, 3, 5, count).unwrap());
        let to = rig.keep(Slices::new(slices));
        // SAFETY: the rig keeps both, and nothing else uses them before the operations end.
        let (bytes, room) = unsafe { (SendBuffer::packed(from), RecvBuffer::unpacked(to)) };
        if let Some(&way) = WAYS.get(protocol) {
            let send = way.send(rig.worker(a.node), a.peer, 1, bytes);
            let recv = rig.meet(b, way, 1, room);
            rig.succeed([(a, send), (b, recv)]);
        } else if let Some(&via) = paths::<F>().get(protocol - WAYS.len()) {
            let target = rig.target(a, b, via, len + 1);
            let put = rig.worker(a.node).put(&target.remote, 1, bytes);
            rig.worker(a.node).fence(a.peer).unwrap();
            let get = rig.worker(a.node).get(&target.remote, 1, room);
            rig.succeed([(a, put), (a, get)]);
        } else {
            let send = rig.worker(a.node).send_stream(a.peer, bytes);
            let recv = rig.worker(b.node).recv_stream(b.peer, room, Fill::All).map(Some);
            rig.succeed([(a, send), (b, recv)]);
        }
        let expected: Vec<_> = items[1..].chunks(5).flat_map(|five| &five[..3]).copied().collect();
        // SAFETY: the operations have ended.
        let arrived = unsafe { to.as_ref() }.clone().into_inner().concat();
        assert!(arrived == expected, "wrong bytes: {len} by protocol {protocol}");
    }
}

pub(crate) fn every_size_can_be_packed_and_unpacked<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    rig.sleeps = true;
    for (tag, len) in (0..).zip(sizes::<F>().into_iter().filter(|&len| len < F::LONG_BYTES)) {
        for case in 0..4 {
            let way = WAYS[(case + tag as usize) % 4];
            let (mut from, mut to) = (Buffer::copy_of(payload(tag, len)), Buffer::blank(len));
            match case {
                0 => from = from.in_pieces(usize::MAX, usize::MAX),
                1 => to = to.in_pieces(0, usize::MAX),
                2 => (from, to) = (from.in_pieces(700, usize::MAX), to.in_pieces(0, usize::MAX)),
                _ => to = Buffer::blank(len / 2).in_pieces(0, usize::MAX),
            }
            let send = rig.send_from(a, way, tag, from).unwrap();
            if tag % 3 == 0 && !matches!(way, Way::Active(_)) {
                rig.arrival(b, tag);
            }
            let recv = rig.recv_into(b, way, tag, to);
            let result = rig.received(recv, tag, len).map(drop);
            assert_eq!(result, if case == 3 && len != 0 { Err(Error::Truncated) } else { Ok(()) });
            rig.sent(send);
        }
    }
}

pub(crate) fn a_failing_pack_withdraws_its_message<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    let failing = |len, at| Buffer::copy_of(payload(1, len)).in_pieces(500, at);
    let send = |rig: &mut Rig<F>, way, len, at| rig.send_from(a, way, 1, failing(len, at));
    for (len, at) in [(10_000, 600), (10_000, 9999), (100_000, 0), (100_000, 99_999)] {
        let (recv, send) = (rig.recv(b, 1, len), send(&mut rig, Way::Tagged, len, at));
        assert_eq!(send.and_then(|send| rig.end(send)), Err(Error::Datatype));
        assert_eq!(rig.received(recv, 1, len), Err(Error::Withdrawn));
    }
    for (way, len, at) in [(Way::Tagged, 8, 0), (Way::Tagged, 9000, 5000), (WAYS[3], 900, 600)] {
        let send = send(&mut rig, way, len, at);
        assert_eq!(send.and_then(|send| rig.end(send)), Err(Error::Datatype));
        rig.exchange(a, b, 2, 8);
        assert!(rig.stats(b).unexpected_messages == 0 && !rig.worker(b.node).has_active());
    }
    let write = rig.reading(a.node, failing(9000, 1200), |it, bytes| it.send_stream(a.peer, bytes));
    let completion = rig.wait_for(a.node, write.unwrap().id.unwrap());
    assert_eq!((completion.result, completion.envelope.len), (Err(Error::Datatype), 1000));
    rig.expect_bytes(b, payload(1, 1000));
}

pub(crate) fn a_failing_unpack_fails_only_its_receive<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    for way in WAYS {
        for (len, at) in [(8, 0), (16_000, 0), (16_000, 15_999), (100_000, 50_000)] {
            let send = rig.try_send(a, way, 1, len).unwrap();
            let recv = rig.recv_into(b, way, 1, Buffer::blank(len).in_pieces(0, at));
            assert_eq!(rig.received(recv, 1, len), Err(Error::Datatype));
            rig.sent(send);
            rig.exchange(a, b, 1, len);
        }
    }
}

pub(crate) fn one_sided_operations_report_a_failing_datatype<F: Fixture>() {
    let (mut rig, a, b) = Rig::<F>::pair(Config::default());
    for (via, at) in paths::<F>().into_iter().flat_map(|via| [(via, 0), (via, 70_000)]) {
        let target = rig.target(a, b, via, 100_008);
        let failing = || Buffer::blank(100_000).in_pieces(1000, at);
        let signal = Signal::Word(0, Atomic::add(1));
        let put = rig.reading(a.node, failing(), |it, bytes| {
            it.put_signal(&target.remote, 8, bytes, signal)
        });
        assert_eq!(put.and_then(|put| rig.end(put)), Err(Error::Datatype));
        let get = rig.writing(a.node, failing(), |it, room| it.get(&target.remote, 8, room));
        assert_eq!(get.and_then(|get| rig.end(get)), Err(Error::Datatype));
        assert_eq!((rig.flush(a), target.word::<u64>(0)), (Ok(()), 0));
        assert!(target.bytes()[8 + at..].iter().all(|&byte| byte == 0));
    }
}
