//! One NIC: its control plane, and the board through which a driver rings it.

use core::sync::atomic::Ordering::Relaxed;

use bellwire_hal::{Board, Uar};

use crate::bus::{Span, be};
use crate::cq::CompletionQueue;
use crate::doorbell::Register;
use crate::engine::Engine;
use crate::keys::Key;
use crate::qp::{QueuePair, Receiver, Request, Sender, Source};
use crate::receive::ReceiveQueue;
use crate::ring::{Ring, Shape};
use crate::table::{Name, Object};
use crate::{
    Access, Address, CqConfig, Doorbells, Fabric, KeyConfig, QpConfig, QpState, Receives, Refused,
    RingConfig, Transport,
};

/// A handle on one NIC of a [`Fabric`]. It is also the [`Board`] for that NIC's queues.
///
/// Every method that returns [`Refused`] does so for a number that names nothing, a full table, or
/// a request that breaks a rule given with its arguments.
#[derive(Clone, Copy, Debug)]
pub struct Nic<'f> {
    pub(crate) fabric: &'f Fabric,
    pub(crate) index: u8,
    pub(crate) address: Address,
    pub(crate) doorbells: Doorbells,
}

impl<'f> Nic<'f> {
    /// An address to give a driver as its UAR page, unless doorbells are
    /// [polled](Doorbells::Polled). Nothing is mapped there. Any page-aligned address would do.
    pub const UAR: u64 = 0x1000;

    /// The fabric that it is plugged into.
    pub fn fabric(&self) -> &'f Fabric {
        self.fabric
    }

    /// Its place in the order in which NICs were added, from zero.
    pub fn index(&self) -> usize {
        self.index.into()
    }

    /// Where it is on the fabric.
    pub fn address(&self) -> Address {
        self.address
    }

    fn name(&self, number: u32) -> Name {
        Name { nic: self.index, number }
    }

    /// Raises or cuts the link. A reliable request fails once it has found it down for eight steps.
    pub fn set_link(&self, up: bool) {
        self.fabric.engine.lock().ports[self.index()].link_up = up;
    }

    /// Registers memory, and returns the key for both local and remote use.
    ///
    /// # Safety
    ///
    /// Until the key is deregistered or the fabric takes its last step, any step may read the
    /// range, and write it if the rights allow. So it stays valid, and no reference to a part is
    /// live while a request names that part.
    pub unsafe fn register(&self, config: KeyConfig) -> Result<u32, Refused> {
        let KeyConfig { address, len, access, device_address, key } = config;
        if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
            && !access.contains(Access::LOCAL_WRITE)
        {
            return Err(Refused::Invalid("remote writes and atomics need LOCAL_WRITE too"));
        }
        // SAFETY: the caller's promise, and `deregister` drops the span.
        let memory = unsafe { Span::new(address, len, 1) }
            .filter(|_| len != 0 && device_address.checked_add(len as u64).is_some())
            .ok_or(Refused::Invalid("the range is null, empty or wraps round"))?;
        let engine = &mut *self.fabric.engine.lock();
        let held = engine.keys.iter().filter(|(name, _)| name.nic == self.index).count();
        if held >= engine.ports[self.index()].config.max_keys {
            return Err(Refused::Full(Key::KIND));
        }
        Ok(engine.keys.insert(self.index, key, Key { memory, device_address, access })?.1.number)
    }

    /// Ends a key. The NIC does not touch its memory again, even for a transfer under way.
    pub fn deregister(&self, key: u32) -> Result<(), Refused> {
        let keys = &mut self.fabric.engine.lock().keys;
        keys.find(self.name(key)).map(|slot| keys.remove(slot))
    }

    /// Creates a completion queue, and returns its number.
    ///
    /// # Safety
    ///
    /// The ring and its record are valid memory to which no reference is live. They stay so until
    /// the queue is destroyed and the doorbells begun by then have returned, or the fabric's last
    /// use.
    pub unsafe fn create_cq(&self, config: CqConfig) -> Result<u32, Refused> {
        // SAFETY: the caller's promise, and `destroy_cq` drops the queue.
        let cq = unsafe { CompletionQueue::new(config) }?;
        let arm_word = cq.ring.record.part(4, 4);
        let cqs = &mut self.fabric.engine.lock().cqs;
        let (slot, name) = cqs.insert(self.index, config.number, cq)?;
        self.fabric.cq_doorbells[slot].open(name, Some(arm_word), 0);
        Ok(name.number)
    }

    /// Destroys a completion queue that no queue pair uses.
    pub fn destroy_cq(&self, cq: u32) -> Result<(), Refused> {
        let engine = &mut *self.fabric.engine.lock();
        let slot = engine.cqs.find(self.name(cq))?;
        if engine.qps.iter().any(|(_, qp)| {
            qp.sender.is_some_and(|sender| sender.cq == slot)
                || qp.receiver.as_ref().is_some_and(|receiver| receiver.cq == slot)
        }) {
            return Err(Refused::InUse(CompletionQueue::KIND, cq));
        }
        self.fabric.cq_doorbells[slot].close();
        engine.cqs.remove(slot);
        Ok(())
    }

    /// How many events a completion queue has raised, which is what its next arm word must count.
    /// An interrupt handler may ask.
    pub fn events(&self, cq: u32) -> Result<u32, Refused> {
        let doorbell = Register::find(&self.fabric.cq_doorbells, self.name(cq));
        doorbell.map(Register::events).ok_or(Refused::Unknown(CompletionQueue::KIND, cq))
    }

    /// Creates a shared receive queue, and returns its number: `number`, if that is given. Its
    /// first receive is in the slot of the ring's first counter.
    ///
    /// # Safety
    ///
    /// As for [`create_cq`](Self::create_cq).
    pub unsafe fn create_srq(&self, ring: RingConfig, number: Option<u32>) -> Result<u32, Refused> {
        // SAFETY: the caller's promise, and `destroy_srq` drops the queue.
        let srq = unsafe { ReceiveQueue::new(ring, true) }?;
        Ok(self.fabric.engine.lock().srqs.insert(self.index, number, srq)?.1.number)
    }

    /// Destroys a shared receive queue that no queue pair uses.
    pub fn destroy_srq(&self, srq: u32) -> Result<(), Refused> {
        let engine = &mut *self.fabric.engine.lock();
        let slot = engine.srqs.find(self.name(srq))?;
        let mut receivers = engine.qps.iter().filter_map(|(_, qp)| qp.receiver.as_ref());
        if receivers.any(|receiver| matches!(receiver.source, Source::Shared(used) if used == slot))
        {
            return Err(Refused::InUse(ReceiveQueue::KIND, srq));
        }
        drop(receivers);
        engine.srqs.remove(slot);
        Ok(())
    }

    /// Creates a queue pair in [`QpState::Reset`], and returns its number.
    ///
    /// # Safety
    ///
    /// As for [`create_cq`](Self::create_cq), for each ring.
    pub unsafe fn create_qp(&self, config: QpConfig) -> Result<u32, Refused> {
        check(&config).map_err(Refused::Invalid)?;
        let engine = &mut *self.fabric.engine.lock();
        let sender = config.send.map(|(ring, cq)| {
            let (cq, next) = (engine.cqs.find(self.name(cq))?, ring.first as u16);
            // SAFETY: the caller's promise, and `destroy_qp` drops the queue.
            let ring = unsafe { Ring::new(ring, &Shape::work_queue(64..=64)) }?;
            Ok(Sender { ring, cq, next, freed: next })
        });
        let receiver = config.receive.map(|(receives, cq)| {
            let source = match receives {
                // SAFETY: as above.
                Receives::Own(ring) => Source::Own(unsafe { ReceiveQueue::new(ring, false) }?),
                Receives::Shared(srq) => Source::Shared(engine.srqs.find(self.name(srq))?),
            };
            Ok(Receiver {
                source,
                cq: engine.cqs.find(self.name(cq))?,
                filling: Default::default(),
            })
        });
        let (sender, receiver) = (sender.transpose()?, receiver.transpose()?);
        let (name, state, request) = (self.name(0), QpState::Reset, Request::default());
        let qp = QueuePair { name, config, state, peer: None, sender, receiver, request };
        let (slot, name) = engine.qps.insert(self.index, config.number, qp)?;
        engine.qps[slot].name = name;
        if let Some(Sender { ring, next, .. }) = sender {
            let record = self.has_send_record().then_some(ring.record);
            self.fabric.send_doorbells[slot].open(name, record, next);
        }
        Ok(name.number)
    }

    /// Makes a new or reset RC queue pair ready, with queue pair `peer_qp` at `peer` as its other
    /// end. That one must be connected back before either sends.
    pub fn connect(&self, qp: u32, peer: Address, peer_qp: u32) -> Result<(), Refused> {
        if core::mem::discriminant(&peer) != core::mem::discriminant(&self.address) {
            return Err(Refused::Invalid("InfiniBand and RoCE ports cannot be connected"));
        }
        self.make_ready(qp, Some((peer, peer_qp)))
    }

    /// Makes a new or reset UD or DC queue pair ready.
    pub fn enable(&self, qp: u32) -> Result<(), Refused> {
        self.make_ready(qp, None)
    }

    fn make_ready(&self, qp: u32, peer: Option<(Address, u32)>) -> Result<(), Refused> {
        self.with_qp(qp, |engine, slot| {
            let qp = &mut engine.qps[slot];
            if qp.state != QpState::Reset {
                return Err(Refused::Invalid("the queue pair must be reset first"));
            }
            if peer.is_some() != (qp.config.transport == Transport::Rc) {
                return Err(Refused::Invalid("RC takes `connect`, and the others `enable`"));
            }
            (qp.state, qp.peer) = (QpState::Ready, peer);
            Ok(())
        })?
    }

    /// A queue pair's state.
    pub fn state(&self, qp: u32) -> Result<QpState, Refused> {
        self.with_qp(qp, |engine, slot| engine.qps[slot].state)
    }

    /// Stops a queue pair. The following steps flush its work.
    pub fn fail(&self, qp: u32) -> Result<(), Refused> {
        self.with_qp(qp, |engine, slot| engine.qps[slot].state = QpState::Failed)
    }

    /// Stops a queue pair, and flushes at once the receives that it was filling. It stands for
    /// waiting for an adapter's "last WQE reached".
    pub fn drain(&self, qp: u32) -> Result<(), Refused> {
        self.with_qp(qp, |engine, slot| {
            engine.qps[slot].state = QpState::Failed;
            while engine.flush_receives(slot) {}
        })
    }

    /// Drops a queue pair's work without completions, and zeroes its counters. Before it is made
    /// ready again the driver zeroes its own, and purges its completion queues. A shared receive
    /// that it was filling is lost, unless it was [drained](Self::drain) first.
    pub fn reset(&self, qp: u32) -> Result<(), Refused> {
        self.with_qp(qp, |engine, slot| {
            engine.end_request(slot);
            let qp = &mut engine.qps[slot];
            (qp.state, qp.peer) = (QpState::Reset, None);
            if let Some(sender) = &mut qp.sender {
                (sender.next, sender.freed) = (0, 0);
            }
            if let Some(receiver) = &mut qp.receiver {
                receiver.filling.clear();
                if let Source::Own(queue) = &mut receiver.source {
                    queue.rewind();
                }
            }
            self.fabric.send_doorbells[slot].rewind();
        })
    }

    /// Destroys a queue pair, dropping its work as [`reset`](Self::reset) does.
    pub fn destroy_qp(&self, qp: u32) -> Result<(), Refused> {
        self.with_qp(qp, |engine, slot| {
            engine.end_request(slot);
            self.fabric.send_doorbells[slot].close();
            engine.qps.remove(slot);
        })
    }

    fn with_qp<T>(
        &self,
        qp: u32,
        change: impl FnOnce(&mut Engine, usize) -> T,
    ) -> Result<T, Refused> {
        let engine = &mut *self.fabric.engine.lock();
        engine.qps.find(self.name(qp)).map(|slot| change(engine, slot))
    }
}

fn check(config: &QpConfig) -> Result<(), &'static str> {
    match (config.transport, config.send, config.receive) {
        _ if config.user_index >> 24 != 0 => Err("the user index has 24 bits"),
        _ if config.rnr_retries > 7 => Err("the RNR retry count is at most 7"),
        (Transport::DcInitiator, Some(_), None) => Ok(()),
        (Transport::DcInitiator, ..) => Err("a DC initiator has a send ring and no receives"),
        (Transport::DcTarget { .. }, None, Some((Receives::Shared(_), _))) => Ok(()),
        (Transport::DcTarget { .. }, ..) => Err("a DC target has shared receives and no send ring"),
        _ => Ok(()),
    }
}

impl Board for Nic<'_> {
    fn ring(&self, register: u64, word: [u8; 8]) -> bool {
        if self.doorbells == Doorbells::Polled {
            return false;
        }
        let arms = register % 4096 == Uar::CQ_DOORBELL;
        let (doorbells, number) = match arms {
            true => (&self.fabric.cq_doorbells[..], be(&word[5..]) as u32),
            false => (&self.fabric.send_doorbells[..], be(&word[4..7]) as u32),
        };
        match Register::find(doorbells, self.name(number)) {
            Some(doorbell) if arms => doorbell.arm(be(&word[..4]) as u32),
            Some(doorbell) => doorbell.ring_send(word),
            None => self.fabric.strays[self.index()].store(number + 1, Relaxed),
        }
        true
    }

    fn has_send_record(&self) -> bool {
        self.doorbells != Doorbells::CalledWithoutRecord
    }
}
