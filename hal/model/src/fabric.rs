//! The fabric as a whole: what steps it, and what it reports.

use core::fmt;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use spin::mutex::TicketMutex;

use crate::doorbell::Register;
use crate::engine::{Engine, MAX_CQS, MAX_NICS, MAX_QPS, Port};
use crate::faults::Dice;
use crate::table::Name;
use crate::{Cause, Counters, Faults, Nic, NicConfig, Refused, Rejection};

/// NICs and the network between them. The [crate](crate) has an example.
///
/// It does nothing until it is [stepped](Self::step). Steps and the control plane take turns on a
/// spin lock, so an interrupt handler must not call either; doorbells and [`Nic::events`] take none.
pub struct Fabric {
    /// A ticket lock, so that a core that steps in a tight loop cannot starve the control plane.
    pub(crate) engine: TicketMutex<Engine>,
    pub(crate) send_doorbells: [Register; MAX_QPS],
    pub(crate) cq_doorbells: [Register; MAX_CQS],
    /// For each NIC, one more than the number in a doorbell that named no queue.
    pub(crate) strays: [AtomicU32; MAX_NICS],
}

/// What one [`Fabric::step`] did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// Work moved, or is only delayed. If not, further steps do nothing until a driver acts.
    pub busy: bool,
    /// The bit at a NIC's [`index`](Nic::index) is set if one of its completion queues raised an
    /// event. A board turns that into an interrupt.
    pub interrupts: u64,
}

impl Fabric {
    /// A fabric with no NICs and no faults.
    #[must_use]
    pub const fn new() -> Self {
        Self {
            engine: TicketMutex::new(Engine::new()),
            send_doorbells: [const { Register::new() }; MAX_QPS],
            cq_doorbells: [const { Register::new() }; MAX_CQS],
            strays: [const { AtomicU32::new(0) }; MAX_NICS],
        }
    }

    /// Plugs a NIC in, with its link up.
    ///
    /// # Errors
    ///
    /// [`Refused::Taken`] if another has its address, or [`Refused::Full`].
    pub fn add_nic(&self, config: NicConfig) -> Result<Nic<'_>, Refused> {
        let ports = &mut self.engine.lock().ports;
        if ports.iter().any(|port| port.config.address == config.address) {
            return Err(Refused::Taken("NIC"));
        }
        let index = ports.len() as u8;
        ports.push(Port { config, link_up: true }).map_err(|_| Refused::Full("NIC"))?;
        Ok(Nic { fabric: self, index, address: config.address, doorbells: config.doorbells })
    }

    /// Replaces the faults, and starts their random sequence afresh.
    pub fn set_faults(&self, faults: Faults) {
        self.engine.lock().dice = Dice::new(faults);
    }

    /// Gives each queue a turn of at most 16 WQEs, and of each moves at most 64 KiB.
    pub fn step(&self) -> Step {
        let (engine, mut step) = (&mut *self.engine.lock(), Step::default());
        for (nic, stray) in (0..).zip(&self.strays[..engine.ports.len()]) {
            if stray.load(Relaxed) != 0 {
                engine
                    .reject(Name { nic, number: stray.swap(0, Relaxed) - 1 }, Cause::StrayDoorbell);
            }
        }
        for slot in engine.qps.slots() {
            if engine.qps.name(slot).is_some() {
                step.busy |= engine.serve(slot, &self.send_doorbells[slot]);
            }
        }
        for (slot, doorbell) in engine.cqs.slots().zip(&self.cq_doorbells) {
            if let Some(name) = engine.cqs.name(slot)
                && engine.notify(slot, name, doorbell)
            {
                doorbell.raise_event();
                step.interrupts |= 1 << name.nic;
            }
        }
        step
    }

    /// Steps until nothing is busy, and returns the interrupts of all those steps.
    pub fn settle(&self) -> u64 {
        let mut interrupts = 0;
        loop {
            let step = self.step();
            interrupts |= step.interrupts;
            if !step.busy {
                return interrupts;
            }
        }
    }

    /// The oldest failure not yet taken. The log holds 16; flushed work is not logged.
    pub fn take_rejection(&self) -> Option<Rejection> {
        self.engine.lock().rejections.pop_front()
    }

    /// What the fabric has done so far.
    pub fn counters(&self) -> Counters {
        self.engine.lock().counters
    }
}

impl Default for Fabric {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fabric").finish_non_exhaustive()
    }
}
