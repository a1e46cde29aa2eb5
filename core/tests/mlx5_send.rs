//! Send queues, in what the vendor's vectors do not show.

mod common;
mod mlx5_rig;

use std::cell::RefCell;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};

use bellwire_core::mlx5::*;
use bellwire_hal::{BadMemory, Board, Coherent, Dma, barrier};
use common::Heap;
use mlx5_rig::*;

/// A send queue and its completion queue.
struct Pair {
    sq: SendQueue,
    cq: CompletionQueue,
    planted: u32,
    rig: Rig,
    cq_rig: Rig,
}

impl Pair {
    fn new(kind: QueueKind, blocks: u32, change: impl FnOnce(&mut Descriptor)) -> Self {
        let (rig, cq_rig) =
            (Rig::new(kind, blocks, change), Rig::plain(QueueKind::Completion, blocks * 2));
        let mut cq = cq_rig.cq(Coherent);
        Self { sq: rig.sq(&mut cq), cq, planted: 0, rig, cq_rig }
    }

    fn rc(blocks: u32) -> Self {
        Self::new(QueueKind::RcSend, blocks, |_| ())
    }

    fn complete(&mut self, cqe: [u8; 64]) -> Result<Ticket, Stray> {
        self.cq_rig.plant(self.planted, cqe);
        self.planted += 1;
        self.sq.complete(&self.cq.poll().unwrap())
    }

    fn hex(&mut self, request: Request<'_>) -> Vec<String> {
        let wqe = self.rig.wqe(self.sq.post(request).unwrap().counter());
        wqe.chunks(16)
            .map(|unit| format!("{:032x}", u128::from_be_bytes(unit.try_into().unwrap())))
            .collect()
    }
}

fn path() -> Path {
    Path::infiniband(0x1234, 0, 5, None).unwrap()
}

#[test]
fn masked_atomics_have_the_layout_that_the_nic_expects() {
    let mut pair =
        Pair::new(QueueKind::RcSend, 64, |sq| sq.capabilities = Capabilities::MASKED_ATOMICS);
    let (narrow, wide) = (sge(0x10, 4, 9), sge(0x10, 8, 9));
    let remote = "112233445566778899aabbcc00000000";
    let (reply4, reply8) = ("00000004000000090000000000000010", "00000008000000090000000000000010");

    let (compare, swap) = (Masked { value: 1u32, mask: 2 }, Masked { value: 3, mask: 4 });
    let operands = "00000003000000010000000400000002";
    assert_eq!(
        pair.hex(Request::masked_compare_swap(REMOTE, compare, swap, &narrow)),
        ["08000014abcdef040000000000000000", remote, operands, reply4]
    );
    let (compare, swap) = (Masked { value: 1u64, mask: 2 }, Masked { value: 3, mask: 4 });
    let (values, masks) = ("00000000000000030000000000000001", "00000000000000040000000000000002");
    assert_eq!(
        pair.hex(Request::masked_compare_swap(REMOTE, compare, swap, &wide)),
        ["09000114abcdef050000000000000000", remote, values, masks, reply8]
    );
    assert_eq!(
        pair.hex(Request::masked_fetch_add(REMOTE, 5u32, 6, &narrow).fenced(Fence::PciAtomics)),
        ["08000315abcdef040000004000000000", remote, "00000005000000060000000000000000", reply4]
    );
    assert_eq!(
        pair.hex(Request::masked_fetch_add(REMOTE, 5u64, 6, &wide).fenced(Fence::StrongOrder)),
        ["09000415abcdef040000006000000000", remote, "00000000000000050000000000000006", reply8]
    );
}

#[test]
fn a_dc_address_is_compact_only_without_a_route() {
    let mut pair = Pair::new(QueueKind::DcSend, 64, |_| ());
    let near = path().compact_dc_target(0x77, 0xfeed).unwrap();
    assert_eq!(
        pair.hex(Request::send(Payload::EMPTY).to(&near)),
        ["0000000aabcdef020000000000000000", "000000000000feed0000007705001234"]
    );
    assert_eq!(pair.hex(Request::nop()), ["00000100abcdef010000000000000000"]);
    let far = Path::infiniband(1, 0, 0, Some(Route::new([9; 16]))).unwrap();
    assert_eq!(far.compact_dc_target(7, 8), far.dc_target(7, 8));
    assert_eq!(Path::from_bytes(far.to_bytes()), far);
}

#[test]
fn addresses_name_the_field_that_is_out_of_range() {
    let mut route = Route::new([1; 16]);
    let message = |error: Option<BadAddress>| error.unwrap().to_string();
    assert!(message(Path::infiniband(1, 128, 0, None).err()).contains("path bits"));
    assert!(message(Path::infiniband(1, 0, 16, None).err()).contains("service level"));
    assert!(message(Path::roce([2; 6], 8, route).err()).contains("service level"));
    assert!(message(path().datagram(1 << 24, 0).err()).contains("queue number"));
    route.flow_label = 1 << 20;
    assert!(message(Path::roce([2; 6], 0, route).err()).contains("flow label"));
}

#[test]
fn inline_parts_and_a_list_are_joined_wherever_the_ring_ends() {
    let bytes: Vec<u8> = (1..=150).collect();
    for (start, split) in (0..8).flat_map(|start| (0..=150).map(move |split| (start, split))) {
        let mut pair = Pair::new(QueueKind::RcSend, 8, |sq| sq.start = start);
        let (header, body) = bytes.split_at(split);
        let framed = pair.sq.post(Request::send(Payload::framed(header, body))).unwrap();
        let wqe = pair.rig.wqe(framed.counter());
        assert_eq!((&wqe[16..20], &wqe[20..170]), (&[0x80, 0, 0, 150][..], &bytes[..]));

        let units = pair.hex(Request::send(Payload::header_and_gather(header, &[sge(3, 1, 2)])));
        assert_eq!(units.len(), 2 + if split == 0 { 0 } else { (4 + split).div_ceil(16) });
        assert_eq!(units.last().unwrap(), "00000001000000020000000000000003");
    }
}

#[test]
fn a_refused_request_leaves_no_trace() {
    use {PostError::*, QueueKind::*};
    let (datagram, target) = (path().datagram(1, 2).unwrap(), path().dc_target(1, 2).unwrap());
    let (none, plain, masked) =
        (Capabilities::empty(), Capabilities::ATOMICS, Capabilities::MASKED_ATOMICS);
    let (send, word, half) = (Request::send(Payload::EMPTY), sge(8, 8, 1), sge(8, 4, 1));
    let odd = Remote { address: 4, rkey: 1 };
    for (kind, granted, request, refusal) in [
        (RcSend, none, send.to(&datagram), Address),
        (UdSend, none, send, Address),
        (UdSend, none, send.to(&target), Address),
        (DcSend, none, send, Address),
        (DcSend, none, send.to(&datagram), Address),
        (UdSend, none, Request::write(REMOTE, Payload::EMPTY).to(&datagram), SendOnly),
        (RcSend, masked, Request::fetch_add(REMOTE, 1, &word), NotGranted),
        (RcSend, plain, Request::masked_fetch_add(REMOTE, 1u32, 0, &half), NotGranted),
        (RcSend, plain, Request::fetch_add(odd, 1, &word), BadAtomic),
        (RcSend, plain, Request::compare_swap(REMOTE, 1, 2, &half), BadAtomic),
        (RcSend, masked, Request::masked_fetch_add(REMOTE, 1u32, 0, &word), BadAtomic),
        (RcSend, none, Request::send(Payload::inline(&[0; 493])), TooLarge),
        (RcSend, none, Request::send(Payload::inline(&[0; 4096])), TooLarge),
        (RcSend, none, Request::read(REMOTE, &[word; 31]), TooLarge),
    ] {
        let mut pair = Pair::new(kind, 64, |sq| sq.capabilities = granted);
        assert_eq!(pair.sq.post(request), Err(refusal), "{kind:?} {request:?}");
        assert!(pair.sq.is_idle());
        assert_eq!((pair.rig.ring.read(0, 4096), pair.rig.record.word(4)), (vec![0; 4096], 0));
    }
    assert!(Pair::rc(64).sq.post(Request::send(Payload::inline(&[0; 492]))).is_ok());
}

#[test]
fn a_region_names_only_its_own_memory() {
    // SAFETY: no NIC is given these entries.
    let region = unsafe { Region::new(Dma::from_static(vec![0; 64].leak(), 0x5000), 7) };
    assert_eq!(region.sge(60, 4), Ok(sge(0x503c, 4, 7)));
    assert_eq!(region.sge(60, 5), Err(BadMemory::OutOfBounds));
    assert_eq!(region.sge(usize::MAX, 2), Err(BadMemory::OutOfBounds));
    // SAFETY: as above.
    assert_eq!(unsafe { Sge::from_raw(0, 1 << 31, 7) }, None);
}

/// The NIC here completes only what is signalled, and only when the queue is full.
#[test]
fn unsignalled_requests_of_any_size_never_wedge_or_overwrite_the_ring() {
    let mut random = fastrand::Rng::with_seed(1);
    for blocks in [1, 2, 8, 64, 1024, 32_768] {
        let mut pair = Pair::new(QueueKind::RcSend, blocks, |sq| {
            (sq.start, sq.max_wqe_bytes) = (65_000, 1024)
        });
        let mut posted = std::collections::VecDeque::<(Ticket, Vec<u8>)>::new();
        let (mut used, mut signals) = (0, 0);
        for _ in 0..20_000 {
            let data = vec![random.u8(..); random.usize(..=pair.sq.max_wqe_bytes() - 20)];
            let ticket = loop {
                match pair.sq.post(Request::send(Payload::inline(&data))) {
                    Ok(ticket) => break ticket,
                    Err(error) => assert_eq!(error, PostError::Full),
                }
                assert!(usize::from(pair.sq.room()) < (20 + data.len()).div_ceil(64));
                let (ticket, wqe) = posted.pop_front().expect("full, with nothing signalled");
                assert_eq!(pair.rig.wqe(ticket.counter()), wqe);
                assert!(pair.sq.is_outstanding(ticket));
                used -= wqe.len().div_ceil(64);
                if wqe[11] & 8 != 0 {
                    assert_eq!(pair.complete(cqe(SENT, QPN, ticket.counter(), 0)), Ok(ticket));
                    assert!(!pair.sq.is_outstanding(ticket));
                    assert_eq!(usize::from(pair.sq.room()), blocks as usize - used);
                    signals += 1;
                }
            };
            let wqe = pair.rig.wqe(ticket.counter());
            used += wqe.len().div_ceil(64);
            posted.push_back((ticket, wqe));
        }
        assert!(signals > 0 && (blocks < 1024 || signals < 20_000 / 6), "{signals} on {blocks}");
    }
}

#[test]
fn a_completion_for_nothing_outstanding_is_stray() {
    let mut pair = Pair::rc(8);
    let done = pair.sq.post(Request::nop()).unwrap();
    assert_eq!(pair.complete(cqe(SENT, QPN, 0, 0)), Ok(done));
    let posted = pair.sq.post(Request::nop()).unwrap();
    pair.sq.enqueue(Request::nop()).unwrap();
    for (opcode, qpn, counter) in [
        (SENT, QPN, 0),
        (SENT, QPN, 2),
        (SENT, QPN, 9),
        (SENT, QPN, 0x8001),
        (SENT, 5, 1),
        (RECEIVED, QPN, 1),
        (9, QPN, 1),
    ] {
        assert_eq!(pair.complete(cqe(opcode, qpn, counter, 0)), Err(Stray));
    }
    assert!(pair.sq.is_outstanding(posted) && pair.sq.room() == 6);
}

#[test]
fn a_failed_queue_refuses_work_until_it_is_reset() {
    let mut pair = Pair::new(QueueKind::RcSend, 8, |sq| sq.start = 100);
    let tickets = [(); 3].map(|()| pair.sq.post(Request::nop()).unwrap());
    assert_eq!(pair.complete(cqe(SEND_FAILED, QPN, 100, 0)), Ok(tickets[0]));
    assert!(pair.sq.has_failed());
    assert_eq!(pair.sq.post(Request::nop()), Err(PostError::Failed));
    assert_eq!(pair.complete(cqe(SEND_FAILED, QPN, 101, 0)), Ok(tickets[1]));

    pair.cq_rig.plant(2, cqe(SEND_FAILED, QPN, 102, 0));
    pair.sq.reset(&mut pair.cq).unwrap();
    assert!(pair.cq.poll().is_none() && pair.sq.is_idle() && !pair.sq.has_failed());
    assert_eq!(pair.rig.record.word(4), 0);
    assert_eq!(pair.sq.post(Request::nop()).map(Ticket::counter), Ok(0));
}

#[test]
fn a_register_without_halves_takes_eight_bytes_at_one_place() {
    let mut pair = Pair::new(QueueKind::RcSend, 8, |sq| sq.blueflame_bytes = 0);
    for counter in 0..3 {
        pair.sq.post(Request::send(Payload::inline(b"bell"))).unwrap();
        assert_eq!(pair.rig.doorbell.read(0, 8), pair.rig.wqe(counter)[..8]);
    }
}

#[test]
fn a_completion_in_the_middle_of_a_wqe_frees_no_later_one() {
    // As a size, each byte of this payload would be the largest.
    let long = || Request::send(Payload::inline(&[0xff; 200]));
    for (start, named) in [0, 0xfff9].into_iter().flat_map(|start| (0..12).map(move |n| (start, n)))
    {
        let mut pair = Pair::new(QueueKind::RcSend, 16, |sq| sq.start = start);
        let tickets = [(); 4].map(|()| pair.sq.post(long()).unwrap());
        pair.complete(cqe(SENT, QPN, (start as u16).wrapping_add(named), 0)).unwrap();
        let room = named + if named % 4 == 0 { 4 } else { 1 };
        assert_eq!(pair.sq.room(), room, "block {named}");
        (0..room).for_each(|_| _ = pair.sq.post(Request::nop()).unwrap());
        assert_eq!(pair.sq.post(Request::nop()), Err(PostError::Full));
        assert!(pair.sq.is_outstanding(tickets[usize::from(named / 4 + 1)]));
        pair.complete(cqe(SENT, QPN, tickets[3].counter(), 0)).unwrap();
        assert_eq!(pair.sq.room(), 16 - room);
    }
}

/// A board that runs a closure in the middle of a post, as an interrupt would.
#[derive(Default)]
struct Interrupting<'a> {
    in_write_back: RefCell<Option<Box<dyn FnOnce() + 'a>>>,
    in_doorbell: RefCell<Option<Box<dyn FnOnce() + 'a>>>,
}

impl Board for Interrupting<'_> {
    fn ring(&self, _: u64, _: [u8; 8]) -> bool {
        self.in_doorbell.take().into_iter().for_each(|handler| handler());
        false
    }

    unsafe fn write_back(&self, _: NonNull<u8>, _: usize) {
        self.in_write_back.take().into_iter().for_each(|handler| handler());
    }
}

#[test]
fn an_interrupt_posts_without_waiting_for_the_poster_it_suspended() {
    let rig = &*Box::leak(Box::new(Rig::new(QueueKind::RcSend, 8, |sq| sq.blueflame_bytes = 0)));
    let (cq_rig, board) =
        (Rig::plain(QueueKind::Completion, 16), &*Box::leak(Box::<Interrupting>::default()));
    // SAFETY: the rig's descriptor is true.
    let sq = unsafe {
        SharedSendQueue::attach(&rig.descriptor, &mut cq_rig.cq(board), board, Heap::new())
    };
    let sq = &*Box::leak(Box::new(sq.unwrap()));
    let handler = |counter: u16, record: u32| -> Option<Box<dyn FnOnce()>> {
        Some(Box::new(move || {
            assert_eq!(sq.post(Request::nop()).map(Ticket::counter), Ok(counter));
            assert_eq!(rig.record.word(4), record);
        }))
    };
    board.in_write_back.replace(handler(1, 0));
    board.in_doorbell.replace(handler(2, 2));
    assert_eq!(sq.post(Request::nop()).map(Ticket::counter), Ok(0));
    assert_eq!((rig.record.word(4), rig.doorbell.read(0, 8)), (3, rig.wqe(2)[..8].to_vec()));
}

#[test]
fn threads_share_a_queue_across_counter_wrap() {
    const EACH: u32 = 20_000;
    let (rig, cq_rig) =
        (Rig::plain(QueueKind::RcSend, 1024), Rig::plain(QueueKind::Completion, 2048));
    let mut cq = cq_rig.cq(Coherent);
    // SAFETY: the rig's descriptor is true.
    let sq = unsafe { SharedSendQueue::attach(&rig.descriptor, &mut cq, Coherent, Heap::new()) }
        .unwrap();
    let message = |poster: usize, n: u32| {
        [&[poster as u8][..], &n.to_le_bytes().repeat(1 + n as usize % 30)].concat()
    };

    /// Lets the posters go if the NIC's side fails.
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let stopped = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let (sq, _stop) = (&sq, Stop(&stopped));
        for poster in 0..3 {
            let stopped = &stopped;
            scope.spawn(move || {
                for data in (0..EACH).map(|n| message(poster, n)) {
                    while sq.post(Request::send(Payload::inline(&data))).is_err()
                        && !stopped.load(Ordering::Relaxed)
                    {
                        std::thread::yield_now();
                    }
                }
            });
        }
        let (mut next, mut counter, mut planted) = ([0; 3], 0, 0);
        while next != [EACH; 3] {
            if rig.record.word(4) as u16 == counter {
                std::thread::yield_now();
                continue;
            }
            barrier::from_device();
            let wqe = rig.wqe(counter);
            let poster = usize::from(wqe[20]);
            assert!(wqe[20..].starts_with(&message(poster, next[poster])));
            next[poster] += 1;
            if wqe[11] & 8 != 0 {
                cq_rig.plant(planted, cqe(SENT, QPN, counter, 0));
                planted += 1;
                assert_eq!(sq.complete(&cq.poll().unwrap()).map(Ticket::counter), Ok(counter));
            }
            counter = counter.wrapping_add(wqe.len().div_ceil(64) as u16);
        }
    });
}

#[test]
fn a_shared_queue_fails_resets_and_detaches() {
    let (rig, cq_rig) = (Rig::plain(QueueKind::RcSend, 2), Rig::plain(QueueKind::Completion, 4));
    let (mut cq, heap) = (cq_rig.cq(Coherent), Heap::new());
    // SAFETY: the rig's descriptor is true, and only one attempt succeeds.
    let attach = |cq: &mut _| unsafe {
        SharedSendQueue::attach(&rig.descriptor, cq, Coherent, heap.clone())
    };
    heap.fail_after(0);
    assert_eq!((attach(&mut cq).err(), cq.unreserved()), (Some(SetupError::OutOfMemory), 3));
    heap.recover();

    let mut sq = attach(&mut cq).unwrap();
    let tickets = [(); 2].map(|()| sq.post(Request::nop()).unwrap());
    assert_eq!(sq.post(Request::nop()), Err(PostError::Full));
    (0..2).for_each(|n| cq_rig.plant(n, cqe(SEND_FAILED, QPN, n as u16, 0)));
    assert_eq!(sq.complete(&cq.poll().unwrap()), Ok(tickets[0]));
    assert_eq!(tickets.map(|ticket| sq.is_outstanding(ticket)), [false, true]);
    assert_eq!(sq.post(Request::nop()), Err(PostError::Failed));

    sq.reset(&mut cq).unwrap();
    assert!(cq.poll().is_none());
    assert_eq!((sq.post(Request::nop()).map(Ticket::counter), rig.record.word(4)), (Ok(0), 1));
    sq.detach(&mut cq).unwrap();
    assert_eq!((cq.unreserved(), heap.live_chunks()), (3, 0));
}
