//! Addresses: opaque, versioned bytes that name a worker.

use std::fmt;
use std::mem::offset_of;
use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};
use std::str::FromStr;
use std::sync::Arc;

use bellwire_core::transport::mlx5;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 3] = *b"BWA";
const VERSION: u8 = 1;
/// The most socket addresses that a worker advertises.
pub(crate) const MAX_SOCKETS: usize = 32;
/// In the byte of the doorway: the address ends with that of an mlx5 port.
const HAS_MLX5: u8 = 0x80;

/// Tells a worker from every other, on any machine and in any namespace.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, FromBytes, Immutable, IntoBytes,
)]
#[repr(C)]
pub(crate) struct WorkerId {
    /// Random.
    pub(crate) context: U64,
    /// Counts the context's workers.
    pub(crate) serial: U32,
}

impl WorkerId {
    /// The worker at an mlx5 address. Firmware may give no name, and is then known by a digest.
    pub(crate) fn behind(port: &[u8; mlx5::ADDRESS_BYTES]) -> Self {
        let mut name = mlx5::name_in(port);
        if name == [0; mlx5::NAME_BYTES] {
            name.copy_from_slice(&hmac_sha256::Hash::hash(port)[..mlx5::NAME_BYTES]);
        }
        zerocopy::transmute!(name)
    }
}

/// Names one worker for all time. A process that is restarted has new ones, whatever its PID, port
/// or role. It holds no secret.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub(crate) WorkerId);

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}.{}", self.0.context, self.0.serial)
    }
}

impl fmt::Debug for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PeerId({self})")
    }
}

pub(crate) type Secret = [u8; 16];

/// Where a context takes shared-memory handshakes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Doorway {
    None = 0,
    Abstract = 1,
    Directory = 2,
}

impl Doorway {
    /// One that this release does not know leads nowhere.
    pub(crate) fn from_byte(byte: u8) -> Self {
        let mut known = [Self::Abstract, Self::Directory].into_iter();
        known.find(|&it| it as u8 == byte).unwrap_or(Self::None)
    }
}

/// What a peer needs to reach a worker. Pass it around as bytes or as text, by any means.
///
/// It holds a secret: whoever has it can connect to the worker and write its shared memory.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address {
    fields: Fields,
    /// The fields, the sockets, and then any mlx5 port.
    bytes: Arc<[u8]>,
}

#[derive(Clone, PartialEq, Eq, Hash, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Fields {
    magic: [u8; 3],
    version: u8,
    /// Of the whole, for callers that are handed a pointer alone.
    len: U16,
    doorway: u8,
    sockets: u8,
    worker: WorkerId,
    secret: Secret,
    /// Tells its kernel from others, unless it is zero.
    machine: U64,
}

/// Where the worker's context takes TCP calls. An IPv4 address is in its mapped form.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Socket {
    ip: [u8; 16],
    port: U16,
    scope: U32,
}

static_assertions::assert_eq_size!(Fields, [u8; 44]);
static_assertions::assert_eq_size!(Socket, [u8; 22]);

const fn len_with(sockets: usize) -> usize {
    size_of::<Fields>() + sockets * size_of::<Socket>()
}

impl From<SocketAddr> for Socket {
    fn from(address: SocketAddr) -> Self {
        let (ip, scope) = match address {
            SocketAddr::V4(address) => (address.ip().to_ipv6_mapped(), 0),
            SocketAddr::V6(address) => (*address.ip(), address.scope_id()),
        };
        Self { ip: ip.octets(), port: address.port().into(), scope: scope.into() }
    }
}

impl From<Socket> for SocketAddr {
    fn from(Socket { ip, port, scope }: Socket) -> Self {
        match Ipv6Addr::from(ip).to_ipv4_mapped() {
            Some(ip) => (ip, port.get()).into(),
            None => SocketAddrV6::new(ip.into(), port.get(), 0, scope.get()).into(),
        }
    }
}

/// Why bytes or text are not an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AddressError {
    /// They are something else altogether.
    #[error("that is not a Bellwire address")]
    Foreign,
    /// Run the same release on both sides.
    #[error("the address has version {theirs}, and this release reads version {ours}")]
    Version {
        /// The version that this release reads.
        ours: u8,
        /// The version of the address.
        theirs: u8,
    },
    /// It was cut short, or has something after it.
    #[error("the address has {found} bytes instead of {expected}")]
    Length {
        /// The length that its start calls for.
        expected: usize,
        /// Its length.
        found: usize,
    },
}

impl Address {
    /// There are at most [`MAX_SOCKETS`] sockets.
    pub(crate) fn new(
        worker: WorkerId,
        secret: Secret,
        doorway: Doorway,
        machine: u64,
        sockets: &[SocketAddr],
    ) -> Self {
        let fields = Fields {
            magic: MAGIC,
            version: VERSION,
            len: U16::new(len_with(sockets.len()) as u16),
            doorway: doorway as u8,
            sockets: sockets.len() as u8,
            worker,
            secret,
            machine: machine.into(),
        };
        let sockets: Vec<Socket> = sockets.iter().map(|&socket| socket.into()).collect();
        Self { bytes: [fields.as_bytes(), sockets.as_bytes()].concat().into(), fields }
    }

    /// The same with an mlx5 port, of which it has none yet.
    pub(crate) fn with_mlx5(self, port: &[u8; mlx5::ADDRESS_BYTES]) -> Self {
        let Self { mut fields, bytes } = self;
        fields.doorway |= HAS_MLX5;
        fields.len += port.len() as u16;
        let sockets = &bytes[size_of::<Fields>()..];
        Self { bytes: [fields.as_bytes(), sockets, port].concat().into(), fields }
    }

    /// The address of firmware on a ConnectX, from the bytes that its transport gives.
    ///
    /// # Errors
    ///
    /// [`AddressError::Length`]. Their content is judged when a worker connects.
    pub fn from_mlx5(bytes: &[u8]) -> Result<Self, AddressError> {
        let wrong_length =
            AddressError::Length { expected: mlx5::ADDRESS_BYTES, found: bytes.len() };
        let port = bytes.try_into().map_err(|_| wrong_length)?;
        Ok(Self::new(WorkerId::behind(port), Secret::default(), Doorway::None, 0, &[])
            .with_mlx5(port))
    }

    /// The part to which firmware on a ConnectX connects, if the worker has
    /// [`mlx5`](crate::Settings::mlx5) on.
    pub fn mlx5(&self) -> Option<&[u8]> {
        self.bytes.get(len_with(self.fields.sockets.into())..).filter(|port| !port.is_empty())
    }

    /// The address as bytes. There are fewer than 1024, and their number depends on the machine.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The worker that it leads to.
    pub fn peer_id(&self) -> PeerId {
        PeerId(self.fields.worker)
    }

    /// Where the worker takes TCP connections. The scope of a link-local address is the number of a
    /// device on the worker's own machine.
    pub fn sockets(&self) -> impl Iterator<Item = SocketAddr> {
        let sockets = self.bytes[size_of::<Fields>()..].chunks(size_of::<Socket>());
        let sockets = sockets.take(self.fields.sockets.into());
        sockets.filter_map(|bytes| Socket::read_from_bytes(bytes).ok()).map(SocketAddr::from)
    }

    /// Reads what [`as_bytes`](Self::as_bytes) gave.
    ///
    /// # Errors
    ///
    /// [`AddressError`] says what is wrong with them.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, AddressError> {
        let wrong_length = |expected| AddressError::Length { expected, found: bytes.len() };
        match bytes.strip_prefix(&MAGIC) {
            None if !MAGIC.starts_with(bytes) => return Err(AddressError::Foreign),
            Some(&[theirs, ..]) if theirs != VERSION => {
                return Err(AddressError::Version { ours: VERSION, theirs });
            }
            _ => {}
        }
        let byte = |offset: usize| bytes.get(offset).copied().unwrap_or(0);
        let sockets = byte(offset_of!(Fields, sockets)).into();
        let has_mlx5 = byte(offset_of!(Fields, doorway)) & HAS_MLX5 != 0;
        let expected = len_with(sockets) + if has_mlx5 { mlx5::ADDRESS_BYTES } else { 0 };
        let fields = Fields::read_from_prefix(bytes).ok().filter(|_| bytes.len() == expected);
        let (fields, _) = fields.ok_or(wrong_length(expected))?;
        if usize::from(fields.len.get()) != expected || sockets > MAX_SOCKETS {
            return Err(AddressError::Foreign);
        }
        Ok(Self { fields, bytes: bytes.into() })
    }

    /// Whether the two are known to run on different kernels.
    pub(crate) fn is_on_another_machine_than(&self, other: &Self) -> bool {
        let machines = [self, other].map(|address| address.fields.machine.get());
        machines[0] != machines[1] && !machines.contains(&0)
    }

    /// The same for all workers on one kernel, and 0 for those that reach no other.
    pub(crate) fn machine(&self) -> u64 {
        self.fields.machine.get()
    }

    pub(crate) fn worker(&self) -> WorkerId {
        self.fields.worker
    }

    pub(crate) fn secret(&self) -> Secret {
        self.fields.secret
    }

    pub(crate) fn doorway(&self) -> Doorway {
        Doorway::from_byte(self.fields.doorway & !HAS_MLX5)
    }
}

/// The bytes in hexadecimal, for an argument or a variable.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.as_bytes()))
    }
}

/// Reads what `Display` wrote, in either case and with any white space around it.
impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        Self::from_bytes(&hex::decode(text.trim()).map_err(|_| AddressError::Foreign)?)
    }
}

/// Leaves out the secret.
impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({})", self.peer_id())
    }
}
