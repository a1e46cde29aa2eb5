//! The queues against what the vendor's driver wrote and understood, as `benches/mlx5/record.c`
//! recorded it. `MLX5_VECTORS` names a directory with vectors from another seed.

mod mlx5_rig;

use std::path::PathBuf;

use bellwire_core::mlx5::*;
use bellwire_hal::Coherent;
use mlx5_rig::{Rig, sge};
use serde_json::Value;

/// The recorder's shared receive queues have this many slots, which its vectors do not say.
const SRQ_SLOTS: u32 = 8;

fn vectors(file: &str, kind: &str) -> Vec<Value> {
    let shipped = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mlx5_data");
    let path = PathBuf::from(std::env::var_os("MLX5_VECTORS").unwrap_or(shipped.into())).join(file);
    let text = std::fs::read_to_string(&path).unwrap_or_else(|e| panic!("{}: {e}", path.display()));
    let mut all: Vec<Value> =
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for vector in &all {
        let tested = ["send", "recv", "srq_recv", "cq_doorbell", "cqe"];
        assert!(tested.contains(&vector["kind"].as_str().unwrap()), "untested kind in {vector}");
    }
    all.retain(|vector| vector["kind"] == kind);
    assert!(!all.is_empty(), "no `{kind}` vectors in {}", path.display());
    all
}

fn number<T: TryFrom<u64, Error: std::fmt::Debug>>(value: &Value) -> T {
    let number = match value.as_str() {
        Some(text) => u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap(),
        None => value.as_u64().unwrap(),
    };
    number.try_into().unwrap()
}

fn bytes(value: &Value) -> Vec<u8> {
    let text = value.as_str().unwrap();
    (0..text.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap())
        .collect()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn sges(vector: &Value) -> Vec<Sge> {
    let entry = |e: &Value| sge(number(&e["addr"]), number(&e["len"]), number(&e["lkey"]));
    list(&vector["sges"]).iter().map(entry).collect()
}

/// Compares a WQE wherever the vendor's driver wrote it.
fn assert_wqe(rig: &Rig, offset: usize, vector: &Value) {
    let expected = bytes(&vector["wqe"]);
    let mut ours = rig.ring.read(offset, expected.len());
    for range in list(&vector["unwritten"]) {
        ours[number::<usize>(&range[0])..number(&range[1])].fill(0);
    }
    assert_eq!(ours, expected, "{vector}");
}

/// Compares all of a register or a UAR page, so that a store to the wrong place fails too.
fn assert_uar(rig: &Rig, vector: &Value) {
    let mut expected = vec![0; rig.doorbell.size()];
    let stored = bytes(&vector["uar"]);
    expected[number(&vector["uar_offset"])..][..stored.len()].copy_from_slice(&stored);
    assert_eq!(rig.doorbell.read(0, expected.len()), expected, "{vector}");
}

fn address(av: &Value) -> AddressVector {
    let route = av.get("dgid").map(|gid| {
        let mut route = Route::new(bytes(gid).try_into().unwrap());
        route.source_gid_index = number(&av["sgid_index"]);
        route.flow_label = number(&av["flow_label"]);
        route.hop_limit = number(&av["hop_limit"]);
        route.traffic_class = number(&av["traffic_class"]);
        route
    });
    let level = number(&av["sl"]);
    let path = match av.get("dmac") {
        Some(mac) => Path::roce(bytes(mac).try_into().unwrap(), level, route.unwrap()),
        None => Path::infiniband(number(&av["dlid"]), number(&av["src_path_bits"]), level, route),
    };
    let vector = match av.get("dc_key") {
        Some(key) => path.unwrap().dc_target(number(&av["dest"]), number(key)),
        None => path.unwrap().datagram(number(&av["dest"]), number(&av["qkey"])),
    };
    vector.unwrap()
}

fn submit(sq: &mut SendQueue, wr: &Value, ring: bool) -> Ticket {
    let (list, inline) = (sges(wr), wr.get("inline").map(bytes));
    let payload = inline.as_deref().map_or(Payload::gather(&list), Payload::inline);
    let remote = || Remote { address: number(&wr["raddr"]), rkey: number(&wr["rkey"]) };
    let field = |name| number::<u64>(&wr[name]);
    let mut request = match wr["op"].as_str().unwrap() {
        "send" => Request::send(payload),
        "send_imm" => Request::send_with_immediate(payload, number(&wr["imm"])),
        "rdma_write" => Request::write(remote(), payload),
        "write_imm" => Request::write_with_immediate(remote(), payload, number(&wr["imm"])),
        "rdma_read" => Request::read(remote(), &list),
        "cswap" => Request::compare_swap(remote(), field("compare"), field("swap"), &list[0]),
        "fetch_add" => Request::fetch_add(remote(), field("add"), &list[0]),
        other => panic!("unknown operation {other}"),
    };
    let to = wr.get("av").map(address);
    if let Some(to) = &to {
        request = request.to(to);
    }
    if wr["signaled"] == true {
        request = request.signalled();
    }
    if wr["solicited"] == true {
        request = request.solicited();
    }
    if wr["fence"] == true {
        request = request.fenced(Fence::Replies);
    }
    if ring { sq.post(request) } else { sq.enqueue(request) }.unwrap()
}

/// A batch ends either with a `post` or with a `ring`, and both must do what the vendor's does.
fn replay_send(vector: &Value, end_with_post: bool) {
    let wrs = list(&vector["wrs"]);
    let (kind, capabilities) = match vector["transport"].as_str().unwrap() {
        "rc" => (QueueKind::RcSend, Capabilities::ATOMICS),
        "dci" => (QueueKind::DcSend, Capabilities::ATOMICS),
        _ => (QueueKind::UdSend, Capabilities::empty()),
    };
    // A NOP just before the recorded work brings BlueFlame to the same half.
    let nops = number::<u32>(&vector["doorbells_before"]) % 2;
    let rig = Rig::new(kind, number(&vector["wqe_cnt"]), |sq| {
        (sq.number, sq.capabilities) = (number(&vector["qpn"]), capabilities);
        (sq.start, sq.max_wqe_bytes) = (number::<u32>(&wrs[0]["pi"]).wrapping_sub(nops), 1024);
    });
    let cq_rig = Rig::plain(QueueKind::Completion, rig.descriptor.entries * 2);
    let mut sq = rig.sq(&mut cq_rig.cq(Coherent));
    sq.set_signal_interval(None);
    for _ in 0..nops {
        sq.post(Request::nop()).unwrap();
    }
    rig.doorbell.write(0, &[0; 512]);
    rig.ring.write(0, &vec![0; rig.ring.size()]);

    for (index, wr) in wrs.iter().enumerate() {
        let ticket = submit(&mut sq, wr, end_with_post && index + 1 == wrs.len());
        assert_eq!(ticket.counter(), number::<u16>(&wr["pi"]), "{vector}");
    }
    sq.ring();
    assert_eq!(rig.record.read(0, 8), [vec![0; 4], bytes(&vector["dbrec"])].concat(), "{vector}");
    assert_uar(&rig, vector);
    let mut written = 0;
    for wr in wrs {
        assert_wqe(&rig, number::<usize>(&wr["pi"]) * 64, wr);
        written += bytes(&wr["wqe"]).len().next_multiple_of(64);
    }
    let rest =
        rig.ring.read(number::<usize>(&wrs[0]["pi"]) * 64 + written, rig.ring.size() - written);
    assert!(rest.iter().all(|&byte| byte == 0), "a store outside the WQEs of {vector}");
}

#[test]
fn sends() {
    for vector in vectors("wqe.jsonl", "send") {
        replay_send(&vector, true);
        replay_send(&vector, false);
    }
}

fn receive_rig(kind: QueueKind, slots: u32, vector: &Value) -> (Rig, Rig) {
    let rig = Rig::new(kind, slots, |rq| {
        (rq.stride, rq.start) = (number(&vector["stride"]), number(&vector["pi"]));
    });
    (rig, Rig::plain(QueueKind::Completion, slots * 2))
}

fn assert_receive(rig: &Rig, slot: u16, vector: &Value) {
    assert_eq!(slot, number::<u16>(&vector["slot"]), "{vector}");
    assert_wqe(rig, usize::from(slot) * rig.descriptor.stride as usize, vector);
    assert_eq!(rig.record.read(0, 8), [bytes(&vector["dbrec"]), vec![0; 4]].concat(), "{vector}");
}

#[test]
fn receives() {
    for vector in vectors("wqe.jsonl", "recv") {
        let (rig, cq_rig) = receive_rig(QueueKind::Receive, number(&vector["wqe_cnt"]), &vector);
        let slot = rig.rq(&mut cq_rig.cq(Coherent)).post(&sges(&vector)).unwrap();
        assert_receive(&rig, slot, &vector);
    }
}

#[test]
fn shared_receives() {
    for vector in vectors("wqe.jsonl", "srq_recv") {
        let (rig, cq_rig) = receive_rig(QueueKind::SharedReceive, SRQ_SLOTS, &vector);
        let mut srq = rig.srq(&mut cq_rig.cq(Coherent));
        assert_receive(&rig, srq.post(&sges(&vector)).unwrap(), &vector);
        assert_eq!(srq.next_slot(), Some(number(&vector["next_slot"])), "{vector}");
    }
}

#[test]
fn cq_doorbells() {
    for vector in vectors("wqe.jsonl", "cq_doorbell") {
        // The last completion is really polled, so that the record is the one that `poll` stores.
        let polled: u32 = number(&vector["polled"]);
        let last = polled.wrapping_sub(1);
        let rig = Rig::new(QueueKind::Completion, 16, |cq| {
            (cq.number, cq.start) = (number(&vector["cqn"]), last);
        });
        let mut cq = rig.cq(Coherent);
        rig.plant(last, mlx5_rig::cqe(mlx5_rig::RECEIVED, 1, 0, 0));
        assert!(cq.poll().is_some());
        (0..number::<u32>(&vector["events"])).for_each(|_| cq.acknowledge_event());
        cq.arm(if vector["solicited_only"] == true { Wake::Solicited } else { Wake::Always });
        assert_eq!(rig.record.read(0, 8), bytes(&vector["dbrec"]), "{vector}");
        assert_uar(&rig, &vector);
    }
}

/// The `ibv_wc_status` of a syndrome.
fn verbs_status(syndrome: Syndrome) -> u8 {
    match syndrome {
        Syndrome::LocalLength => 1,
        Syndrome::LocalOperation => 2,
        Syndrome::LocalProtection => 4,
        Syndrome::Flushed => 5,
        Syndrome::WindowBind => 6,
        Syndrome::BadResponse => 7,
        Syndrome::LocalAccess => 8,
        Syndrome::RemoteInvalidRequest => 9,
        Syndrome::RemoteAccess => 10,
        Syndrome::RemoteOperation => 11,
        Syndrome::RetriesExceeded => 12,
        Syndrome::ReceiverNotReady => 13,
        Syndrome::RemoteAborted => 16,
        Syndrome::Unknown(_) => 21,
        other => panic!("verbs has no status for {other:?}"),
    }
}

/// A completion in the recorder's terms, with a buffer of `capacity` bytes for scattered data.
fn describe(completion: &Completion<'_>, capacity: usize) -> Result<Value, Failure> {
    let operation = completion.operation()?;
    let mut wc = serde_json::json!({ "status": 0 });
    wc["opcode"] = Value::from(match operation {
        Operation::Send => "send",
        Operation::Write => "rdma_write",
        Operation::Read => "rdma_read",
        Operation::CompareSwap => "cswap",
        Operation::FetchAdd => "fetch_add",
        Operation::Receive => "recv",
        Operation::ReceiveOfWrite => "recv_write_imm",
        other => panic!("the recorder posts no {other:?}"),
    });
    if !matches!(operation, Operation::Send | Operation::Write) {
        wc["byte_len"] = completion.byte_len().into();
    }
    if let Some(immediate) = completion.immediate() {
        wc["imm"] = immediate.into();
    }
    if let Some(key) = completion.invalidated_key() {
        wc["invalidated_rkey"] = key.into();
    }
    if completion.is_receive() {
        let source = completion.source();
        (wc["src_qp"], wc["slid"]) = (source.qpn.into(), source.lid.into());
        (wc["sl"], wc["dlid_path_bits"]) = (source.service_level.into(), source.path_bits.into());
        wc["grh"] = source.has_route_header.into();
    }
    if let Some(scattered) = completion.scattered()? {
        let mut buffer = vec![0; capacity];
        let len = scattered.copy_to(&mut buffer)?;
        wc["data"] =
            buffer[..len].iter().map(|byte| format!("{byte:02x}")).collect::<String>().into();
    }
    Ok(wc)
}

/// Posts the work that the completion is said to end, and has that queue match the two.
fn assert_matched(completion: &Completion<'_>, vector: &Value) {
    let index: u16 = number(&vector["wc"]["wqe_index"]);
    let rig = |kind| {
        Rig::new(kind, SRQ_SLOTS, |queue| {
            (queue.number, queue.start) = (number(&vector["wc"]["qpn"]), index.into());
        })
    };
    let cq_rig = Rig::plain(QueueKind::Completion, 16);
    let cq = &mut cq_rig.cq(Coherent);
    if completion.is_send() {
        let rig = rig(QueueKind::RcSend);
        let mut sq = rig.sq(cq);
        let ticket = sq.post(Request::nop()).unwrap();
        assert_eq!(sq.complete(completion), Ok(ticket), "{vector}");
    } else if vector["srq"] == true {
        let rig = rig(QueueKind::SharedReceive);
        let mut srq = rig.srq(cq);
        assert_eq!((srq.post(&[]), srq.complete(completion)), (Ok(index), Ok(index)), "{vector}");
    } else {
        let rig = rig(QueueKind::Receive);
        let mut rq = rig.rq(cq);
        let slot = rq.post(&[]).unwrap();
        assert_eq!(rq.complete(completion), Ok(slot), "{vector}");
    }
}

#[test]
fn completions() {
    for vector in vectors("cqe.jsonl", "cqe") {
        let (slot, index) = (bytes(&vector["cqe"]), number(&vector["ci"]));
        let rig = Rig::new(QueueKind::Completion, number(&vector["cqe_cnt"]), |cq| {
            (cq.stride, cq.start) = (slot.len() as u32, index);
        });
        let mut cq = rig.cq(Coherent);
        rig.ring.write(index as usize * slot.len(), &slot);
        let completion = cq.poll();
        assert_eq!(vector["polled"], u8::from(completion.is_some()), "{vector}");
        assert_eq!(rig.record.read(0, 4), bytes(&vector["dbrec"]), "{vector}");
        let Some(completion) = completion else { continue };
        if let Err(failure) = completion.operation() {
            assert_eq!(failure.syndrome.code(), Some(slot[slot.len() - 9]), "{vector}");
        }

        let mut wc = describe(&completion, vector.get("capacity").map_or(0, number))
            .unwrap_or_else(|Failure { syndrome, vendor_code, .. }| {
                serde_json::json!({ "status": verbs_status(syndrome), "vendor_err": vendor_code })
            });
        (wc["qpn"], wc["wqe_index"]) = (completion.qpn().into(), completion.counter().into());
        let mut expected = vector["wc"].clone();
        expected.as_object_mut().unwrap().remove("status_text");
        assert_eq!(wc, expected, "{vector}");
        assert_matched(&completion, &vector);
    }
}
