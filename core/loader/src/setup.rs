//! What a loader is asked to make.

use bellwire_core::mlx5::Capabilities;
use bellwire_nic_model::Fabric;

/// The sizes and features of a port.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Setup {
    /// Whether the port has a DC target and initiators, and not RC queue pairs. The default is RC.
    pub dc: bool,
    /// The port's secret. The default is 1.
    pub secret: u64,
    /// The most RC queue pairs or DC initiators. The default is 8.
    pub queues: u32,
    /// The blocks of each send queue: a power of two, at least 8. The default is 64.
    pub send_blocks: u32,
    /// The entries of the shared receive queue, a power of two. The default is 128.
    pub receives: u32,
    /// The frame buffers for sending. The default is 32.
    pub send_buffers: u32,
    /// The size of a frame buffer, as in the transport's settings. The default is theirs.
    pub buffer_bytes: u32,
    /// Each queue is granted those that apply to it. The default is none.
    pub capabilities: Capabilities,
    /// 64, the default, or 128.
    pub cqe_bytes: u32,
    /// Where every counter starts. The default is 0.
    pub start: u32,
    /// If not, the NIC has its own copy of the loader's memory, which only the board brings into
    /// step, and twice as much is needed. The default is that it is.
    pub coherent: bool,
    /// Whether the transport may register memory. The default is that it may.
    pub registers: bool,
    /// Lets the NIC work while a transport that is being dropped waits for it, up to 10,000 times.
    /// The default steps the fabric, and loses that step's interrupts.
    pub wait: fn(&'static Fabric),
}

impl Setup {
    /// The defaults.
    #[must_use]
    pub const fn new() -> Self {
        Self {
            dc: false,
            secret: 1,
            queues: 8,
            send_blocks: 64,
            receives: 128,
            send_buffers: 32,
            buffer_bytes: 8256,
            capabilities: Capabilities::empty(),
            cqe_bytes: 64,
            start: 0,
            coherent: true,
            registers: true,
            wait: |fabric| _ = fabric.step(),
        }
    }

    /// Enough memory for the port and all its queues.
    #[must_use]
    pub const fn memory_bytes(&self) -> usize {
        // A queue also has a record, a register, and padding.
        let send = (self.queues as usize + 1) * (self.send_blocks as usize * 64 + 1088);
        let rings =
            self.completions() as usize * self.cqe_bytes as usize + self.receives as usize * 32;
        let rest = self.buffers_bytes() + self.most_qps() * 4 + 8192;
        let bytes = (send + rings + rest).next_multiple_of(4096);
        if self.coherent { bytes } else { 2 * bytes }
    }

    /// With those for datagrams and the DC target.
    pub(crate) const fn most_qps(&self) -> usize {
        self.queues as usize + 2
    }

    pub(crate) const fn completions(&self) -> u32 {
        ((self.queues + 1) * self.send_blocks + self.receives).next_power_of_two()
    }

    pub(crate) const fn buffers_bytes(&self) -> usize {
        (self.receives + self.send_buffers) as usize * self.buffer_bytes as usize
    }
}

impl Default for Setup {
    fn default() -> Self {
        Self::new()
    }
}
