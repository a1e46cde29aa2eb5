//! The model NIC as the adapter of the mock kernel, `benches/mlx5/uverbs-mock.c`.
//!
//! It learns of queues and keys as an adapter would, from what the vendor's libraries tell the kernel,
//! and never from Bellwire. It follows doorbell records, since the mock's UAR is plain memory.

use std::collections::HashMap;
use std::ffi::{CStr, c_int};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, ptr, thread};

use bellwire_nic_model::{
    Access, Address, Cause, CqConfig, Doorbells, Fabric, Faults, Features, KeyConfig, Nic,
    NicConfig, QpConfig, Receives, Refused, RingConfig, Transport,
};

/// `enum uverbs_mock_kind`.
pub(crate) const MR: u32 = 2;
const CQ: u32 = 3;
pub(crate) const QP: u32 = 4;
const SRQ: u32 = 5;

/// `enum ibv_qp_type`, `enum ibv_qp_state`, and a flag of the kernel's driver.
pub(crate) const RC: u32 = 2;
const RESET: u32 = 0;
const READY_TO_SEND: u32 = 3;
const ERROR: u32 = 6;
const SCATTER_CQE: u32 = 2;

/// `struct uverbs_mock_object`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Object {
    kind: u32,
    pub(crate) number: u32,
    pub(crate) addr: u64,
    dbrec: u64,
    pub(crate) length: u64,
    iova: u64,
    dc_key: u64,
    user_handle: u64,
    pd: u32,
    send_cq: u32,
    recv_cq: u32,
    srq: u32,
    access: u32,
    flags: u32,
    stride: u32,
    rq_count: u32,
    user_index: u32,
    pub(crate) service: u32,
    state: u32,
    dest_qpn: u32,
    qkey: u32,
    channel: i32,
    events: u32,
    dest_lid: u32,
    dest_gid: [u8; 16],
    doorbell: u64,
    pub(crate) path_mtu: u32,
    pub(crate) sq_psn: u32,
    pub(crate) rq_psn: u32,
}

#[derive(Default)]
struct Kernel {
    objects: HashMap<u32, Object>,
    /// How many of each completion queue's events have been passed on.
    events: HashMap<u32, u32>,
    faults: Vec<String>,
}

static FABRIC: Fabric = Fabric::new();
static KERNEL: LazyLock<Mutex<Kernel>> = LazyLock::new(Mutex::default);
static NIC: LazyLock<Nic<'static>> = LazyLock::new(plug_in);

fn kernel() -> MutexGuard<'static, Kernel> {
    KERNEL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// # Safety
///
/// `T` is the type that the mock's header gives the function.
unsafe fn mock<T: Copy>(name: &CStr) -> T {
    // SAFETY: the name is a C string.
    let function = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    assert!(!function.is_null(), "run this under the mock kernel, as .ci/steps/71-mlx5 does");
    // SAFETY: the caller's promise.
    unsafe { mem::transmute_copy(&function) }
}

/// The mock's second port is RoCE.
pub(crate) fn is_roce() -> bool {
    std::env::var("BELLWIRE_RDMA_DEVICES").is_ok_and(|port| port.ends_with(":2"))
}

fn plug_in() -> Nic<'static> {
    let address = if is_roce() { Address::Mac([2, 0, 192, 0, 2, 1]) } else { Address::Lid(1) };
    let mut config = NicConfig::new(address);
    config.doorbells = Doorbells::Polled;
    FABRIC.set_faults(Faults::lossless(1));
    type Observe = extern "C" fn(extern "C" fn(&Object, c_int));
    // SAFETY: those are their types.
    let (observe, raise) = unsafe {
        let observe = mock::<Observe>(c"uverbs_mock_observe");
        (observe, mock::<extern "C" fn(u32) -> c_int>(c"uverbs_mock_cq_event"))
    };
    observe(follow);
    thread::spawn(move || {
        loop {
            let step = FABRIC.step();
            if step.interrupts != 0 {
                new_events().into_iter().for_each(|cq| _ = raise(cq));
            }
            if !step.busy {
                thread::sleep(Duration::from_micros(50));
            }
        }
    });
    FABRIC.add_nic(config).unwrap()
}

fn new_events() -> Vec<u32> {
    let mut raised = Vec::new();
    for (&cq, passed) in &mut kernel().events {
        let events = NIC.events(cq).unwrap();
        raised.extend((mem::replace(passed, events)..events).map(|_| cq));
    }
    raised
}

extern "C" fn follow(object: &Object, is_gone: c_int) {
    let mut kernel = kernel();
    let followed = match is_gone {
        0 => kernel.change(object),
        _ => kernel.destroy(object),
    };
    kernel.faults.extend(followed.err().map(|why| format!("{why}: {object:x?}")));
}

impl Kernel {
    fn change(&mut self, object: &Object) -> Result<(), Refused> {
        let Object { number, addr, length, dbrec, stride, .. } = *object;
        self.objects.insert(number, *object);
        let ring = RingConfig::new(addr, length as u32, stride, dbrec);
        let is_running = NIC.state(number).is_ok();
        // SAFETY: the kernel is told before libmlx5 frees a queue. The model touches only the bytes of
        // a key that a request names, and Bellwire answers for those.
        unsafe {
            match (object.kind, object.state) {
                (MR, _) => {
                    let access = Access::from_bits_truncate(object.access as u8);
                    let mut key = KeyConfig::new(addr, length as usize, access);
                    (key.device_address, key.key) = (object.iova, Some(number));
                    NIC.register(key).map(drop)
                }
                (CQ, _) => {
                    let mut cq = CqConfig::new(ring);
                    cq.number = Some(number);
                    NIC.create_cq(cq).map(|_| _ = self.events.insert(number, 0))
                }
                (SRQ, _) => NIC.create_srq(ring, Some(number)).map(drop),
                (QP, READY_TO_SEND) => self.check_psns(object).and(start(object)),
                (QP, ERROR) if is_running => self.check_doorbell(object).and(NIC.drain(number)),
                (QP, RESET) if is_running => NIC.destroy_qp(number),
                _ => Ok(()),
            }
        }
    }

    fn destroy(&mut self, object: &Object) -> Result<(), Refused> {
        let number = object.number;
        let destroyed = match object.kind {
            MR => NIC.deregister(number),
            CQ => self.check_doorbell(object).and(NIC.destroy_cq(number)),
            SRQ => NIC.destroy_srq(number),
            QP if NIC.state(number).is_ok() => NIC.destroy_qp(number),
            _ => Ok(()),
        };
        self.objects.remove(&number);
        self.events.remove(&number);
        destroyed
    }

    /// The model numbers no packets, so the two ends are compared here.
    fn check_psns(&self, qp: &Object) -> Result<(), Refused> {
        let is_its_peer =
            |it: &&Object| (it.kind, it.state, it.dest_qpn) == (QP, READY_TO_SEND, qp.number);
        let peer = self.objects.get(&qp.dest_qpn).filter(is_its_peer);
        let agree = peer.is_none_or(|it| (it.sq_psn, it.rq_psn) == (qp.rq_psn, qp.sq_psn));
        agree.then_some(()).ok_or(Refused::Invalid("its peer has other sequence numbers"))
    }

    /// A queue whose record says that it has been posted to or armed must have rung its register.
    fn check_doorbell(&self, queue: &Object) -> Result<(), Refused> {
        // SAFETY: the queue has not been destroyed, nor its device closed.
        let (record, register) = unsafe {
            let record = ptr::with_exposed_provenance::<u32>(queue.dbrec as usize + 4);
            let register = ptr::with_exposed_provenance::<u64>(queue.doorbell as usize);
            (record.read_volatile(), register.read_volatile())
        };
        (record == 0 || register != 0).then_some(()).ok_or(Refused::Invalid("it was never rung"))
    }
}

/// # Safety
///
/// As for [`Nic::create_qp`].
unsafe fn start(qp: &Object) -> Result<(), Refused> {
    let is_rc = qp.service == RC;
    let mut config =
        QpConfig::new(if is_rc { Transport::Rc } else { Transport::Ud { qkey: qp.qkey } });
    let ring = qp.addr + u64::from(qp.rq_count * qp.stride);
    config.send = Some((RingConfig::new(ring, qp.length as u32, 64, qp.dbrec + 4), qp.send_cq));
    config.receive = Some((Receives::Shared(qp.srq), qp.recv_cq));
    (config.number, config.user_index) = (Some(qp.number), qp.user_index);
    config.access = Access::from_bits_truncate(qp.access as u8);
    config.features = Features::HOST_ORDER_REPLIES;
    config.features.set(Features::SCATTER_RECEIVES, qp.flags & SCATTER_CQE != 0);
    // SAFETY: the caller's promise.
    unsafe { NIC.create_qp(config) }?;
    let [.., a, b, c, d] = qp.dest_gid;
    match is_rc {
        false => NIC.enable(qp.number),
        true if is_roce() => NIC.connect(qp.number, Address::Mac([2, 0, a, b, c, d]), qp.dest_qpn),
        true => NIC.connect(qp.number, Address::Lid(qp.dest_lid as u16), qp.dest_qpn),
    }
}

/// The adapter, which one test has at a time.
pub(crate) struct Device(#[expect(dead_code)] MutexGuard<'static, ()>);

impl Device {
    pub(crate) fn take() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        NIC.set_link(true);
        Self(turn)
    }

    pub(crate) fn nic(&self) -> Nic<'static> {
        *NIC
    }

    /// The kernel's objects of one kind.
    pub(crate) fn all(&self, kind: u32) -> Vec<Object> {
        kernel().objects.values().filter(|object| object.kind == kind).copied().collect()
    }

    /// Stops the adapter, and has the kernel report that.
    pub(crate) fn die(&self) {
        self.all(QP).iter().for_each(|qp| _ = NIC.destroy_qp(qp.number));
        // SAFETY: that is its type.
        unsafe { mock::<extern "C" fn()>(c"uverbs_mock_fatal")() };
    }
}

/// Whatever a test has made is gone, and the adapter has refused nothing but lost peers and old keys.
impl Drop for Device {
    fn drop(&mut self) {
        let (mut faults, left) = {
            let mut kernel = kernel();
            (mem::take(&mut kernel.faults), kernel.objects.clone())
        };
        while let Some(rejection) = FABRIC.take_rejection() {
            use Cause::{LinkFailed, UnknownKey, Unreachable};
            let is_expected = matches!(rejection.cause, Unreachable | LinkFailed | UnknownKey(_));
            faults.extend((!is_expected).then(|| rejection.to_string()));
        }
        assert!(
            thread::panicking() || (faults.is_empty() && left.is_empty()),
            "{faults:?} {left:x?}"
        );
    }
}
