//! The loader's side of a handover.

use bellwire_hal::{Coherent, Dma};

use super::handover::{Grant, HANDOVER_BYTES, Handover, MAGIC, Place, VERSION, address_of};
use super::mailbox::{Command, Mailbox, Reply, verb};
use super::{Control, ControlError, Keys, SetupError};

/// Hands a control plane's port to firmware, and then serves that firmware's calls to it.
///
/// The firmware is [`Hosted`](super::Hosted). Dropping the server destroys the queues.
#[derive(Debug)]
pub struct Server<C> {
    control: C,
    mailbox: Mailbox,
    handover: Handover,
}

impl<C: Control> Server<C> {
    /// Opens the port, whose frame buffers have `buffer_bytes` each.
    ///
    /// `mailbox` is [`MAILBOX_BYTES`](super::MAILBOX_BYTES) of coherent memory, aligned to 128.
    /// `memory` is the firmware's, for long messages, and `keys` let the NIC write it and peers read
    /// it.
    ///
    /// # Errors
    ///
    /// If the mailbox is unfit, or the port cannot be opened.
    pub fn new(
        mut control: C,
        buffer_bytes: u32,
        mailbox: Dma,
        memory: Dma,
        keys: Keys,
    ) -> Result<Self, SetupError> {
        let (address, mailbox) = (address_of(&mailbox), Mailbox::new(mailbox)?);
        mailbox.clear(&Coherent);
        let port = control.open()?;
        let handover = Handover {
            magic: MAGIC,
            version: VERSION.into(),
            has_target: u16::from(port.target.is_some()).into(),
            place: Place::new(&port.location),
            secret: port.secret.into(),
            target: port.target.unwrap_or(0).into(),
            buffer_bytes: buffer_bytes.into(),
            buffers: Grant::new(&port.buffers, Keys { local: port.buffers.lkey(), remote: 0 }),
            memory: Grant::new(&memory, keys),
            mailbox: address,
            queues: [port.completions, port.receives, port.datagrams].map(|queue| queue.to_bytes()),
        };
        Ok(Self { control, mailbox, handover })
    }

    /// The descriptors, keys and secret, as versioned bytes for one [`Hosted::attach`].
    ///
    /// [`Hosted::attach`]: super::Hosted::attach
    pub fn export(&self) -> [u8; HANDOVER_BYTES] {
        zerocopy::transmute!(self.handover)
    }

    /// Answers the firmware's call, and returns whether there was one. The firmware waits meanwhile.
    pub fn serve(&mut self) -> bool {
        let Some(command) = self.mailbox.peek(&Coherent) else { return false };
        let reply = self.run(&command);
        self.mailbox.answer(&Coherent, reply);
        true
    }

    fn run(&mut self, command: &Command) -> Reply {
        let (control, qpn, peer) = (&mut self.control, command.qpn.get(), command.peer());
        let number = match command.verb.get() {
            verb::CREATE => return Ok(control.create()?.to_bytes()),
            verb::PATH => return Ok(padded(&control.path(&peer.location)?.to_bytes())),
            verb::ENABLE => control.connect(qpn, None).map(|()| 0)?,
            verb::CONNECT => control.connect(qpn, Some(&peer)).map(|()| 0)?,
            verb::RESET => {
                control.reset(qpn);
                0
            }
            verb::TAKE_EVENTS => control.take_events(),
            verb::LINGER => control.linger().into(),
            _ => return Err(ControlError::Refused),
        };
        Ok(padded(&number.to_le_bytes()))
    }
}

fn padded(bytes: &[u8]) -> [u8; 64] {
    core::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
}
