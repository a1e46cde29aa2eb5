//! Queues that are made here and driven by firmware.

use std::io;
use std::sync::Arc;

use bellwire_core::rcache::Access;
use bellwire_core::transport::mlx5::{HANDOVER_BYTES, MAILBOX_BYTES, Server};

use super::control::{Adapter, FRAME_BYTES};
use crate::os::Bell;
use crate::verbs::Fabric;
use crate::{Error, Result};

#[derive(Debug)]
pub(crate) struct Served(Server<Adapter>);

impl Served {
    pub(super) fn new(fabric: &Arc<Fabric>, memory_bytes: usize) -> Result<Self> {
        let make = || {
            let mut adapter = Adapter::new(fabric, &Arc::new(Bell::new()?))?;
            // It has a page of its own, which no peer can read.
            let (mailbox, _) = adapter.allocate(MAILBOX_BYTES, Access::LOCAL_WRITE)?;
            let rights = Access::LOCAL_WRITE | Access::REMOTE_READ;
            let (memory, keys) = adapter.allocate(memory_bytes.max(1), rights)?;
            let (memory, _) = memory.split_at(memory_bytes).map_err(io::Error::other)?;
            Server::new(adapter, FRAME_BYTES, mailbox, memory, keys).map_err(io::Error::other)
        };
        make().map(Self).map_err(Error::system("make mlx5 queues for firmware"))
    }

    pub(super) fn export(&self) -> [u8; HANDOVER_BYTES] {
        self.0.export()
    }

    pub(super) fn serve(&mut self) -> bool {
        self.0.serve()
    }
}
