//! The model runs what the vendor's driver wrote. `MLX5_VECTORS` names a directory of other vectors.

mod rig;

use std::path::PathBuf;

use bellwire_hal::Board;
use bellwire_nic_model::{
    Access, Address, Doorbells, Fabric, KeyConfig, Nic, NicConfig, Transport,
};
use rig::{Cqe, End, Memory, Ring, causes, op};
use serde_json::Value;

fn vectors(kind: &str) -> Vec<Value> {
    let committed = concat!(env!("CARGO_MANIFEST_DIR"), "/../../core/tests/mlx5_data");
    let directory = std::env::var_os("MLX5_VECTORS").map_or(committed.into(), PathBuf::from);
    let text = std::fs::read_to_string(directory.join("wqe.jsonl")).unwrap();
    let all = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let found: Vec<_> = all.filter(|vector| vector["kind"] == kind).collect();
    assert!(!found.is_empty(), "no {kind} vectors in {directory:?}");
    found
}

fn bytes(value: &Value) -> Vec<u8> {
    let hex = value.as_str().unwrap();
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

fn wide(value: &Value) -> u64 {
    value
        .as_u64()
        .unwrap_or_else(|| u64::from_str_radix(&value.as_str().unwrap()[2..], 16).unwrap())
}

fn word(value: &Value) -> u32 {
    wide(value).try_into().unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The WQE, with noise where the driver left the ring alone.
fn wqe(entry: &Value) -> Vec<u8> {
    let mut wqe = bytes(&entry["wqe"]);
    for range in list(&entry["unwritten"]) {
        wqe[wide(&range[0]) as usize..wide(&range[1]) as usize].fill(0xa7);
    }
    wqe
}

fn sge_bytes(entry: &Value) -> usize {
    list(&entry["sges"]).iter().map(|sge| wide(&sge["len"]) as usize).sum()
}

/// Real memory to put behind the vectors' invented addresses, which span up to 32 MiB each.
struct Backing {
    /// Never written, so any number of sources can overlap in it.
    noise: Memory,
    sources: usize,
    targets: Memory,
    used: usize,
}

impl Backing {
    fn new(largest_bytes: usize) -> Self {
        let (noise, mut random) =
            (Memory::new(largest_bytes + (1 << 16)), fastrand::Rng::with_seed(1));
        let period: Vec<u8> = (0..65_521).map(|_| random.u8(1..)).collect();
        for at in (0..noise.len).step_by(period.len()) {
            noise.write(at, &period[..period.len().min(noise.len - at)]);
        }
        Self { noise, sources: 0, targets: Memory::new(noise.len), used: 0 }
    }

    /// Each call gives other bytes, so whatever an earlier vector left in a target cannot pass.
    fn source(&mut self, len: usize) -> Memory {
        self.sources += 1;
        self.noise.part(self.sources % 65_521, len)
    }

    fn target(&mut self, len: usize) -> Memory {
        self.used += len.next_multiple_of(8);
        self.targets.part(self.used - len.next_multiple_of(8), len)
    }

    /// Registers memory for each SGE of an entry, with no byte and no right to spare.
    fn sges(&mut self, nic: Nic, entry: &Value, written: bool) -> Vec<Memory> {
        let sges = list(&entry["sges"]).iter().map(|sge| {
            let (memory, access) = match wide(&sge["len"]) as usize {
                len if written => (self.target(len), Access::LOCAL_WRITE),
                len => (self.source(len), Access::empty()),
            };
            register(nic, memory, &sge["addr"], &sge["lkey"], access)
        });
        sges.collect()
    }
}

fn register(nic: Nic, memory: Memory, address: &Value, key: &Value, access: Access) -> Memory {
    let mut config = KeyConfig::new(memory.address, memory.len, access);
    (config.device_address, config.key) = (wide(address), Some(word(key)));
    if memory.len != 0 {
        // SAFETY: the memory lives for ever.
        unsafe { nic.register(config) }.unwrap();
    }
    memory
}

fn holds(whole: Memory, parts: &[Memory]) -> bool {
    let mut rest = whole.view();
    parts.iter().all(|part| rest.split_off(..part.len) == Some(part.view())) && rest.is_empty()
}

fn add_nic(fabric: &Fabric, address: Address, doorbells: Doorbells) -> Nic<'_> {
    let mut config = NicConfig::new(address);
    (config.doorbells, config.mtu_bytes) = (doorbells, usize::MAX);
    fabric.add_nic(config).unwrap()
}

/// The queue pair that an address vector names, and no other.
fn responder<'f>(fabric: &'f Fabric, av: &Value) -> End<'f> {
    let address = match av.get("dmac") {
        Some(mac) => Address::Mac(bytes(mac).try_into().unwrap()),
        None => Address::Lid(word(&av["dlid"]) as u16),
    };
    let transport = match av.get("qkey") {
        Some(qkey) => Transport::Ud { qkey: word(qkey) },
        None => Transport::DcTarget { key: wide(&av["dc_key"]) },
    };
    let nic = add_nic(fabric, address, Doorbells::Called);
    End::new(nic, transport, |plan| plan.qp.number = Some(word(&av["dest"])))
}

/// What one request reads and writes.
struct Effect<'v> {
    request: &'v Value,
    local: Vec<Memory>,
    remote: Memory,
    /// The room for a routing header, in front of a datagram.
    header: Memory,
    old_word: u64,
}

impl<'v> Effect<'v> {
    fn prepare(request: &'v Value, requester: Nic, responder: &End, backing: &mut Backing) -> Self {
        let op = request["op"].as_str().unwrap();
        let mut local =
            backing.sges(requester, request, matches!(op, "rdma_read" | "cswap" | "fetch_add"));
        if let Some(inline) = request.get("inline").map(bytes) {
            local.push(Memory::new(inline.len()));
            local[0].write(0, &inline);
        }
        let len = local.iter().map(|memory| memory.len).sum();
        let gap = if request["av"].get("qkey").is_some() { 40 } else { 0 };
        let whole = if op == "rdma_read" { backing.source(len) } else { backing.target(gap + len) };
        // Half of the compare-swaps find what they compare with.
        let old_word = request.get("compare").map_or(u64::MAX - 5, |compare| wide(compare) & !1);
        let access = match op {
            "rdma_read" => Access::REMOTE_READ,
            "cswap" | "fetch_add" => {
                whole.write(0, &old_word.to_ne_bytes());
                Access::LOCAL_WRITE | Access::REMOTE_ATOMIC
            }
            _ => Access::LOCAL_WRITE | Access::REMOTE_WRITE,
        };
        let mut receive = responder.buffer.data(0, 1);
        if request.get("rkey").is_some() {
            register(responder.nic, whole, &request["raddr"], &request["rkey"], access);
        } else if whole.len != 0 {
            receive = whole.register(responder.nic, Access::LOCAL_WRITE).data(0, whole.len as u32);
        }
        match (op, request["av"].get("dc_key")) {
            ("send" | "send_imm" | "write_imm", None) => responder.receive(receive),
            ("send" | "send_imm" | "write_imm", Some(_)) => responder.receive_shared(0, 1, receive),
            _ => {}
        }
        Self { request, local, remote: whole.part(gap, len), header: whole.part(0, gap), old_word }
    }

    fn check(&self, qpn: u32, received: &mut impl Iterator<Item = Cqe>) {
        let Self { request, local, remote, header, old_word: old } = self;
        let op = request["op"].as_str().unwrap();
        if let "cswap" | "fetch_add" = op {
            let new = match op {
                "fetch_add" => old.wrapping_add(wide(&request["add"])),
                _ if wide(&request["compare"]) == *old => wide(&request["swap"]),
                _ => *old,
            };
            assert_eq!(
                (remote.view(), local[0].view()),
                (&new.to_ne_bytes()[..], &old.to_be_bytes()[..])
            );
            return;
        }
        assert!(holds(*remote, local), "wrong bytes");

        let kinds = ["write_imm", "send", "send_imm"];
        let Some((opcode, _)) = (1..).zip(kinds).find(|&(_, kind)| kind == op) else { return };
        let (cqe, av) = (received.next().unwrap(), &request["av"]);
        assert_eq!((cqe.summary().0, cqe.field(25..28)), (opcode, qpn));
        assert_eq!(cqe.field(44..48) as usize, header.len + remote.len);
        assert_eq!(cqe.field(36..40), request.get("imm").map_or(0, word));
        assert_eq!(cqe.field(63..64) & 2 != 0, request["solicited"] == true);
        assert_eq!(
            cqe.field(24..25),
            av.get("sl").map_or(0, word) | av.get("dgid").map_or(0, |_| 0x10)
        );
        if let (40, Some(gid)) = (header.len, av.get("dgid")) {
            let first = 6 << 28 | word(&av["traffic_class"]) << 20 | word(&av["flow_label"]);
            let header = header.view();
            assert_eq!((rig::be(&header[..4]), header[7].into()), (first, word(&av["hop_limit"])));
            assert_eq!(header[24..], bytes(gid));
        }
    }
}

fn run_send(vector: &Value, doorbells: Doorbells, backing: &mut Backing) {
    let (fabric, requests) = (Fabric::new(), list(&vector["wrs"]));
    let av = &requests[0]["av"];
    let address = if av["link"] == "roce_v2" { Address::Mac([0; 6]) } else { Address::Lid(0) };
    let transport = match vector["transport"].as_str().unwrap() {
        "rc" => Transport::Rc,
        "ud" => Transport::Ud { qkey: word(&av["qkey"]) },
        _ => Transport::DcInitiator,
    };
    let requester = End::new(add_nic(&fabric, address, doorbells), transport, |plan| {
        plan.qp.number = Some(word(&vector["qpn"]));
        plan.sends = Ring::new(word(&vector["wqe_cnt"]), 64, word(&requests[0]["pi"]));
    });
    let responder = if transport == Transport::Rc {
        let responder = End::new(add_nic(&fabric, Address::Lid(1), doorbells), transport, |_| {});
        requester.connect(&responder);
        responder
    } else {
        responder(&fabric, av)
    };

    backing.used = 0;
    let prepare = |request| Effect::prepare(request, requester.nic, &responder, backing);
    let effects: Vec<_> = requests.iter().map(prepare).collect();
    requests.iter().for_each(|request| requester.sends.put(&wqe(request)));
    requester.sends.record.write(0, &bytes(&vector["dbrec"]));
    requester.ring(&bytes(&vector["uar"]));
    assert_eq!(causes(&fabric), []);

    let mut received = responder.cq.drain().into_iter();
    effects.iter().for_each(|effect| effect.check(requester.qp, &mut received));
    assert_eq!(received.len(), 0);
    let signalled = requests.iter().filter(|request| request["signaled"] == true);
    let expected: Vec<_> =
        signalled.map(|request| (0, word(&request["pi"]) % 0x1_0000, 0)).collect();
    assert_eq!(requester.cq.summaries(), expected);
}

#[test]
fn every_send_wqe_has_its_effect() {
    let vectors = vectors("send");
    let total = |vector: &Value| list(&vector["wrs"]).iter().map(sge_bytes).sum::<usize>();
    let mut backing = Backing::new(vectors.iter().map(total).max().unwrap());
    for (vector, doorbells) in
        vectors.iter().zip([Doorbells::Called, Doorbells::Polled].iter().cycle())
    {
        println!("vector {}", vector["id"]);
        run_send(vector, *doorbells, &mut backing);
    }
}

#[test]
fn every_receive_wqe_is_filled_to_its_last_byte() {
    let vectors = [vectors("recv"), vectors("srq_recv")].concat();
    let mut backing = Backing::new(vectors.iter().map(sge_bytes).max().unwrap());
    let shared_slots =
        vectors.iter().filter_map(|vector| vector.get("next_slot")).map(word).max().unwrap() + 1;
    for (vector, excess) in vectors.iter().flat_map(|vector| [(vector, 0), (vector, 1)]) {
        println!("vector {}", vector["id"]);
        let (fabric, shared) = (Fabric::new(), vector["kind"] == "srq_recv");
        let entries = vector.get("wqe_cnt").map_or(shared_slots.next_power_of_two(), word);
        let [sender, receiver] = rig::pair(&fabric, |plan| {
            plan.receives = Ring::new(entries, word(&vector["stride"]), word(&vector["pi"]));
            plan.shared = shared;
        });
        backing.used = 0;
        let parts = backing.sges(receiver.nic, vector, true);
        receiver.receives.entry(word(&vector["slot"])).write(0, &wqe(vector));
        receiver.receives.record.write(0, &bytes(&vector["dbrec"]));

        let message = backing.source(sge_bytes(vector) + excess);
        let gather = (message.len != 0)
            .then(|| message.register(sender.nic, Access::empty()).data(0, message.len as u32));
        sender.post(op::SEND, gather.as_slice());
        assert_eq!(causes(&fabric).len(), excess);
        let counter = word(&vector[if shared { "slot" } else { "pi" }]) % 0x1_0000;
        if excess == 0 {
            assert_eq!(receiver.cq.summaries(), [(2, counter, 0)]);
            assert!(holds(message, &parts));
        } else {
            assert_eq!(receiver.cq.summaries(), [(14, counter, 0x01)]);
        }
    }
}

#[test]
fn every_arm_doorbell_asks_for_the_right_event() {
    for vector in vectors("cq_doorbell") {
        let fabric = Fabric::new();
        let [sender, receiver] = rig::pair(&fabric, |plan| {
            plan.cq = Ring::new(4, 64, word(&vector["polled"]));
            plan.cq_number = Some(word(&vector["cqn"]));
        });
        receiver.cq.ring.record.write(0, &bytes(&vector["dbrec"]));
        receiver.nic.ring(
            Nic::UAR + wide(&vector["uar_offset"]),
            bytes(&vector["uar"]).try_into().unwrap(),
        );
        assert_eq!(fabric.settle(), 0);
        let woken = [0, 0x02].map(|flags| {
            receiver.receive(receiver.buffer.data(0, 1));
            sender.submit(&sender.wqe(op::SEND, flags, &[]));
            fabric.settle() == 1 << receiver.nic.index()
        });
        assert_eq!(woken, [vector["solicited_only"] == false, vector["solicited_only"] == true]);
    }
}
