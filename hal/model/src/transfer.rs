//! Carrying one request across the fabric, and the responder's half of it.

use crate::bus::{Buffers, Span, be};
use crate::cq::{Cqe, Kind, Scattered};
use crate::engine::{Engine, Failure, Progress};
use crate::error::Syndrome;
use crate::keys::Keyed;
use crate::table::Name;
use crate::wqe::{Atomic, Operation, Wqe};
use crate::{Access, Address, Cause, Features, QpState, Transport};

/// A longer message takes several steps, so a driver can see it half done.
const STEP_BYTES: usize = 64 << 10;
/// The steps for which a request looks for its responder again before it fails.
const RETRIES: u8 = 7;
const RNR_FOR_EVER: u8 = 7;
const ROUTING_HEADER_BYTES: usize = 40;

impl Engine {
    /// Moves the head request of the queue pair at `slot` on.
    pub(crate) fn advance(&mut self, slot: usize, wqe: &Wqe) -> Result<Progress, Failure> {
        // Faults spare a request that waits for a receive, or an idle fabric would never settle.
        let blocked = self.qps[slot].request.blocked;
        if !blocked && self.stalls(slot) {
            return Ok(Progress::UnderWay);
        }
        if matches!(wqe.operation, Operation::Nop) {
            return Ok(Progress::Done);
        }
        let severed = !blocked && self.dice.one_in(self.dice.faults.link_failure);
        if let Transport::Ud { .. } = self.qps[slot].config.transport {
            let arrived = !severed && self.deliver_datagram(slot, wqe);
            self.counters.dropped += u64::from(!arrived);
            return Ok(Progress::Done);
        }
        if severed {
            return Err(Cause::LinkFailed.into());
        }
        if self.qps[slot].request.delivered.is_some() {
            return Ok(Progress::Done);
        }
        let responder = match self.route(slot, wqe) {
            Ok(responder) => responder,
            Err(cause) => {
                let request = &mut self.qps[slot].request;
                request.timeouts += 1;
                return if request.timeouts > RETRIES {
                    Err(cause.into())
                } else {
                    Ok(Progress::UnderWay)
                };
            }
        };
        let progress = self.deliver(slot, responder, wqe)?;
        self.qps[slot].request.blocked = progress == Progress::Blocked;
        match progress {
            Progress::Done if self.stalls(slot) => Ok(Progress::UnderWay),
            progress => Ok(progress),
        }
    }

    fn stalls(&mut self, slot: usize) -> bool {
        let steps = &mut self.qps[slot].request.stalled_steps;
        if *steps == 0 {
            *steps = self.dice.delay();
            self.counters.delays += u64::from(*steps != 0);
        } else {
            *steps -= 1;
        }
        *steps != 0
    }

    /// Finds the queue pair that answers this request.
    fn route(&self, slot: usize, wqe: &Wqe) -> Result<usize, Cause> {
        let qp = &self.qps[slot];
        let own = self.port(qp.name);
        let (address, number) = wqe
            .path
            .map(|path| (path.address, path.queue))
            .or(qp.peer)
            .ok_or(Cause::Unreachable)?;
        let nic = self
            .ports
            .iter()
            .position(|port| port.config.address == address)
            .ok_or(Cause::Unreachable)?;
        if !own.link_up || !self.ports[nic].link_up {
            return Err(Cause::LinkFailed);
        }
        let found = self.qps.find(Name { nic: nic as u8, number }).ok();
        let answers = |&found: &usize| {
            let responder = &self.qps[found];
            responder.state == QpState::Ready
                && match (qp.config.transport, responder.config.transport) {
                    (Transport::Rc, Transport::Rc) => {
                        responder.peer == Some((own.config.address, qp.name.number))
                    }
                    (Transport::DcInitiator, Transport::DcTarget { .. }) => true,
                    (Transport::Ud { qkey: own }, Transport::Ud { qkey }) => {
                        // A qkey with its top bit set stands for the sender's own.
                        let named = wqe.path.map_or(0, |path| (path.key >> 32) as u32);
                        qkey == if named >> 31 == 0 { named } else { own }
                    }
                    _ => false,
                }
        };
        found.filter(answers).ok_or(Cause::Unreachable)
    }

    fn deliver(&mut self, slot: usize, responder: usize, wqe: &Wqe) -> Result<Progress, Failure> {
        if let Transport::DcTarget { key } = self.qps[responder].config.transport
            && wqe.path.is_some_and(|path| path.key != key)
        {
            return Err(Failure(Syndrome::RemoteAccess, Cause::WrongDcKey));
        }
        let progress = self.respond(slot, responder, wqe);
        if matches!(progress, Err(Failure(_, cause)) if !matches!(cause, Cause::NoReceive | Cause::Unreachable))
        {
            self.qps[responder].refuse();
        }
        progress
    }

    fn respond(&mut self, slot: usize, responder: usize, wqe: &Wqe) -> Result<Progress, Failure> {
        let len = wqe.local.len();
        let mut remote = match wqe.operation {
            Operation::Write(place) => self.admit(responder, place, len, Access::REMOTE_WRITE)?,
            Operation::Read(place) => self.admit(responder, place, len, Access::REMOTE_READ)?,
            Operation::Atomic(place, atomic) => {
                return self.run_atomic(slot, responder, wqe, place, atomic);
            }
            Operation::Send | Operation::Nop => Buffers::default(),
        };
        let is_send = matches!(wqe.operation, Operation::Send);
        if is_send || wqe.immediate.is_some() {
            let request = &self.qps[slot].request;
            let first_try = request.responder.is_none() && !request.blocked;
            if first_try && self.dice.one_in(self.dice.faults.not_ready) {
                return self.not_ready(slot, Progress::UnderWay);
            }
            let Some(receive) = self.claim(slot, responder)? else {
                return self.not_ready(slot, Progress::Blocked);
            };
            if is_send {
                remote = self.open_receive(slot, responder, receive, len)?;
            }
        }

        let is_read = matches!(wqe.operation, Operation::Read(_));
        let (from, to) = if is_read { (&remote, &wqe.local) } else { (&wqe.local, &remote) };
        let mut scattered = Scattered::new();
        if is_read && self.scatters_reply(slot, wqe)
            || is_send && self.scatters_receive(responder, len)
        {
            scattered.resize_default(len).expect("a scattered payload fits its CQE");
            from.read(&mut scattered);
        } else {
            let moved = &mut self.qps[slot].request.moved_bytes;
            let chunk = len.saturating_sub(*moved).min(STEP_BYTES);
            from.copy_to(to, 0, *moved, chunk);
            *moved += chunk;
            if *moved < len {
                return Ok(Progress::UnderWay);
            }
        }
        let (reply, payload) =
            if is_read { (scattered, Scattered::new()) } else { (Scattered::new(), scattered) };
        if is_send || wqe.immediate.is_some() {
            self.complete_receive(slot, responder, wqe, len, payload);
        }
        self.qps[slot].request.delivered = Some(reply);
        Ok(Progress::Done)
    }

    /// The responder's checks on one-sided access. An empty one names no memory, so needs no key.
    fn admit(
        &self,
        responder: usize,
        place: Keyed,
        len: usize,
        access: Access,
    ) -> Result<Buffers, Failure> {
        let mut buffers = Buffers::default();
        if len != 0 {
            buffers.push(self.admit_span(responder, place, len, access)?);
        }
        Ok(buffers)
    }

    fn admit_span(
        &self,
        responder: usize,
        place: Keyed,
        len: usize,
        access: Access,
    ) -> Result<Span, Failure> {
        let qp = &self.qps[responder];
        if !qp.config.access.contains(access) {
            return Err(Failure(Syndrome::RemoteInvalidRequest, Cause::QueueDenies(access)));
        }
        place
            .resolve(&self.keys, qp.name.nic, len, access)
            .map_err(|cause| Failure(Syndrome::RemoteAccess, cause))
    }

    /// Atomic among the fabric's requests, and as on hardware not against a CPU.
    fn run_atomic(
        &mut self,
        slot: usize,
        responder: usize,
        wqe: &Wqe,
        place: Keyed,
        atomic: Atomic,
    ) -> Result<Progress, Failure> {
        if atomic.masked && !self.qps[responder].config.features.contains(Features::MASKED_ATOMICS)
        {
            return Err(Failure(Syndrome::RemoteInvalidRequest, Cause::NotGranted));
        }
        if !place.address.is_multiple_of(atomic.width as u64) {
            return Err(Failure(Syndrome::RemoteInvalidRequest, Cause::Misaligned(place.address)));
        }
        let word = self.admit_span(responder, place, atomic.width, Access::REMOTE_ATOMIC)?;
        let old = match atomic.width {
            4 => u32::from_ne_bytes(word.bytes(0)).into(),
            _ => u64::from_ne_bytes(word.bytes(0)),
        };
        match (atomic.apply(old), atomic.width) {
            (new, _) if new == old => {}
            (new, 4) => word.write(&(new as u32).to_ne_bytes()),
            (new, _) => word.write(&new.to_ne_bytes()),
        }

        let big_endian = &old.to_be_bytes()[8 - atomic.width..];
        let mut reply = Scattered::new();
        if self.scatters_reply(slot, wqe) {
            reply.extend(big_endian.iter().copied());
        } else if atomic.width == 8
            && self.qps[slot].config.features.contains(Features::HOST_ORDER_REPLIES)
        {
            wqe.local.write(&old.to_ne_bytes());
        } else {
            wqe.local.write(big_endian);
        }
        self.qps[slot].request.delivered = Some(reply);
        Ok(Progress::Done)
    }

    fn scatters_reply(&self, slot: usize, wqe: &Wqe) -> bool {
        let qp = &self.qps[slot];
        wqe.signalled
            && qp.config.features.contains(Features::SCATTER_REPLIES)
            && qp.sender.is_some_and(|sender| self.cqs[sender.cq].can_scatter(wqe.local.len()))
    }

    fn scatters_receive(&self, responder: usize, len: usize) -> bool {
        let qp = &self.qps[responder];
        qp.config.features.contains(Features::SCATTER_RECEIVES)
            && qp.receiver.as_ref().is_some_and(|receiver| self.cqs[receiver.cq].can_scatter(len))
    }

    /// The receive that this request fills: the one that it has begun, or the next.
    fn claim(&mut self, slot: usize, responder: usize) -> Result<Option<u16>, Failure> {
        let (requester, begun) = (self.qps[slot].name, self.qps[slot].request.responder.is_some());
        let Some(receiver) = &mut self.qps[responder].receiver else { return Ok(None) };
        let receive = match receiver.filling.get(&requester) {
            Some(&receive) => receive,
            // The responder was reset in the middle of the message.
            None if begun => return Err(Cause::Unreachable.into()),
            None if receiver.filling.is_full() => return Ok(None),
            None => {
                let queue = receiver.queue(&mut self.srqs);
                let taken = queue.take();
                let Some(receive) =
                    taken.map_err(|cause| Failure(Syndrome::RemoteOperation, cause))?
                else {
                    return Ok(None);
                };
                self.counters.receive_wraps += u64::from(queue.taken == 0);
                let _ = receiver.filling.insert(requester, receive);
                receive
            }
        };
        self.qps[slot].request.responder = Some(self.qps[responder].name);
        Ok(Some(receive))
    }

    fn not_ready(&mut self, slot: usize, wait: Progress) -> Result<Progress, Failure> {
        self.counters.not_ready += 1;
        let qp = &mut self.qps[slot];
        if qp.config.rnr_retries == RNR_FOR_EVER {
            return Ok(wait);
        }
        qp.request.rnr_retries += 1;
        if qp.request.rnr_retries > qp.config.rnr_retries {
            Err(Cause::NoReceive.into())
        } else {
            Ok(Progress::UnderWay)
        }
    }

    /// The memory of a claimed receive. If that is at fault, both ends hear of it.
    fn open_receive(
        &mut self,
        slot: usize,
        responder: usize,
        receive: u16,
        len: usize,
    ) -> Result<Buffers, Failure> {
        let qp = &mut self.qps[responder];
        let receiver = qp.receiver.as_mut().ok_or(Cause::NoReceive)?;
        let buffers = receiver.queue(&mut self.srqs).buffers(receive, len, &self.keys, qp.name.nic);
        buffers.map_err(|cause| {
            self.fail_receive(responder, self.qps[slot].name, cause.local_syndrome());
            match cause {
                Cause::BadLength { .. } => Failure(Syndrome::RemoteInvalidRequest, cause),
                _ => Failure(Syndrome::RemoteOperation, cause),
            }
        })
    }

    fn complete_receive(
        &mut self,
        slot: usize,
        responder: usize,
        wqe: &Wqe,
        len: usize,
        scattered: Scattered,
    ) {
        let requester = self.qps[slot].name;
        let source_lid = match self.port(requester).config.address {
            Address::Lid(lid) => lid,
            Address::Mac(_) => 0,
        };
        let qp = &mut self.qps[responder];
        let Some(receiver) = &mut qp.receiver else { return };
        let Some(receive) = receiver.filling.remove(&requester) else { return };
        let kind = match (wqe.operation, wqe.immediate) {
            (Operation::Send, None) => Kind::Send,
            (Operation::Send, Some(_)) => Kind::SendWithImmediate,
            _ => Kind::WriteWithImmediate,
        };
        let flags =
            wqe.path.map_or(0, |path| u8::from(path.route.is_some()) << 4 | path.service_level);
        let cqe = Cqe {
            len: len as u32,
            scattered,
            immediate: wqe.immediate.unwrap_or_default(),
            solicited: wqe.solicited,
            source_lid,
            source: u32::from(flags) << 24 | requester.number,
            ..Cqe::new(kind, qp.name.number, qp.config.user_index, receive)
        };
        let cq = receiver.cq;
        self.complete(cq, cqe);
    }

    /// Whether the datagram arrived. Its sender never learns.
    fn deliver_datagram(&mut self, slot: usize, wqe: &Wqe) -> bool {
        let Ok(responder) = self.route(slot, wqe) else { return false };
        let len = ROUTING_HEADER_BYTES + wqe.local.len();
        let landing = self.claim(slot, responder).and_then(|receive| {
            receive.map(|receive| self.open_receive(slot, responder, receive, len)).transpose()
        });
        let buffers = match landing {
            Ok(Some(buffers)) => buffers,
            Ok(None) => return false,
            Err(Failure(_, cause)) => {
                self.qps[responder].state = QpState::Failed;
                self.reject(self.qps[slot].name, cause);
                return false;
            }
        };
        if let Some(route) = wqe.path.and_then(|path| path.route) {
            let source = self.port(self.qps[slot].name).config.address;
            buffers.write(&routing_header(&route, source, wqe.local.len()));
        }
        wqe.local.copy_to(&buffers, ROUTING_HEADER_BYTES, 0, wqe.local.len());
        self.complete_receive(slot, responder, wqe, len, Scattered::new());
        true
    }
}

/// An IPv6 header. The source's GID is its address behind the link-local prefix.
fn routing_header(route: &[u8; 22], source: Address, len: usize) -> [u8; ROUTING_HEADER_BYTES] {
    let flow_label = be(&route[2..6]) as u32 & 0xf_ffff;
    let mut header = [0; ROUTING_HEADER_BYTES];
    header[..4].copy_from_slice(&(6 << 28 | u32::from(route[0]) << 20 | flow_label).to_be_bytes());
    header[4..6].copy_from_slice(&(len as u16).to_be_bytes());
    header[6..10].copy_from_slice(&[0x1b, route[1], 0xfe, 0x80]);
    match source {
        Address::Lid(lid) => header[22..24].copy_from_slice(&lid.to_be_bytes()),
        Address::Mac(mac) => header[18..24].copy_from_slice(&mac),
    }
    header[24..].copy_from_slice(&route[6..]);
    header
}
