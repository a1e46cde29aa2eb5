//! Atomics.

use bellwire::{Atomic, Path, Word};
use bellwire_core::proto::Fetched;

use crate::abi::*;
use crate::datatype::item_bytes;
use crate::endpoint::Endpoint;
use crate::key::RemoteKey;
use crate::request::{Begun, Callback, Ending, OldCallback, Options, Param, Role, blocking};
use crate::rma::Target;
use crate::status::{Outcome, Result, Status};

/// A word of either width.
trait Width: Word {
    /// The role of a request that brings one back.
    fn role(reply: *mut Self) -> Role;
}

impl Width for u32 {
    fn role(reply: *mut Self) -> Role {
        Role::Fetch32(reply)
    }
}

impl Width for u64 {
    fn role(reply: *mut Self) -> Role {
        Role::Fetch64(reply)
    }
}

/// An atomic, and where what it finds goes.
#[derive(Clone, Copy)]
struct Operation<W> {
    atomic: Atomic<W>,
    reply: Option<*mut W>,
}

#[cold]
fn bad_operation() -> Status {
    Status::INVALID_PARAM.because(
        "an atomic takes a known opcode and one word of 4 or 8 bytes, and a compare-and-swap a reply buffer",
    )
}

impl<W: Width> Operation<W> {
    /// For a compare-and-swap, `operand` is what is expected and the reply buffer brings the new value.
    ///
    /// # Safety
    ///
    /// The reply buffer is null, or is lent until the operation ends.
    #[inline(always)]
    unsafe fn new(opcode: u32, operand: W, reply: *mut W) -> Option<Self> {
        let reply = (!reply.is_null()).then_some(reply);
        let atomic = match opcode {
            UCP_ATOMIC_OP_ADD => Atomic::add(operand),
            UCP_ATOMIC_OP_SWAP => Atomic::swap(operand),
            UCP_ATOMIC_OP_CSWAP => {
                // SAFETY: the caller's promise.
                Atomic::compare_swap(operand, unsafe { reply?.read_unaligned() })
            }
            UCP_ATOMIC_OP_AND => Atomic::and(operand),
            UCP_ATOMIC_OP_OR => Atomic::or(operand),
            UCP_ATOMIC_OP_XOR => Atomic::xor(operand),
            _ => return None,
        };
        Some(Self { atomic, reply })
    }

    /// Runs it through the mapping, and returns whether that could be done.
    #[inline(always)]
    fn try_run(self, target: Target<'_>) -> bool {
        target.shortcut(
            #[inline(always)]
            |state, region, offset| {
                let found = state.engine_ref().try_fetch(region, offset, self.atomic);
                // SAFETY: the reply buffer is lent.
                self.reply
                    .zip(found)
                    .inspect(|&(reply, found)| unsafe { reply.write_unaligned(found) });
                found.is_some()
            },
        )
    }

    /// One without a reply has no buffer, so it ends for its caller as soon as it has been started.
    #[inline(never)]
    fn start(self, target: Target<'_>, options: &Options) -> Result<Outcome> {
        let turn = target.endpoint.worker.turn();
        let request =
            turn.open(options, self.reply.map_or(Role::Access, W::role), Some(target.endpoint))?;
        Ok(turn.launch(request, options, |state| {
            let mut ending = Ending::WELL;
            let running = target.start(state, |state, region, offset| {
                if self.reply.is_none() {
                    return state.engine().atomic(region, offset, self.atomic);
                }
                options.allow(region.atomic_path() != Path::Cpu)?;
                Ok(match state.engine().fetch(region, offset, self.atomic)? {
                    Fetched::Later(id) => Some(id),
                    Fetched::Now(found) => {
                        ending.word = found.to_bits();
                        None
                    }
                })
            })?;
            match running {
                Some(id) if self.reply.is_some() => return Ok(Begun::Running(id)),
                Some(id) => state.engine().detach(id)?,
                None => {}
            }
            state.stay_armed();
            Ok(Begun::Ended(ending))
        }))
    }

    #[inline(always)]
    fn run(operation: Option<Self>, target: Target<'_>, options: &Options) -> Outcome {
        match operation {
            Some(operation) if operation.try_run(target) => Outcome::DONE,
            Some(operation) => Outcome::of(|| operation.start(target, options)),
            None => bad_operation().into(),
        }
    }
}

/// Runs an atomic for an older call, which gives the operand by value.
///
/// # Safety
///
/// As for [`Operation::new`], for a word of `bytes`.
#[inline(never)]
unsafe fn run_old(
    target: Target<'_>,
    (opcode, operand, bytes): (u32, u64, usize),
    reply: *mut u8,
    options: &Options,
) -> Outcome {
    // SAFETY: the caller's promise.
    unsafe {
        match bytes {
            4 => Operation::run(
                Operation::new(opcode, operand as u32, reply.cast()),
                target,
                options,
            ),
            8 => Operation::run(Operation::new(opcode, operand, reply.cast()), target, options),
            _ => bad_operation().into(),
        }
    }
}

/// # Safety
///
/// `operand` leads to a word, and `param` is as `ucp_atomic_op_nbx` asks.
#[inline(always)]
unsafe fn run<W: Width>(
    target: Target<'_>,
    opcode: u32,
    operand: *const u8,
    param: Param,
) -> Outcome {
    #[inline(never)]
    fn in_full<W: Width>(
        operation: Option<Operation<W>>,
        target: Target<'_>,
        param: Param,
    ) -> Outcome {
        Outcome::of(|| operation.ok_or_else(bad_operation)?.start(target, &Options::plain(param)?))
    }
    let reply = param.reply_buffer().unwrap_or_default().cast::<W>();
    // SAFETY: the caller's promise.
    let operation =
        || unsafe { Operation::new(opcode, operand.cast::<W>().read_unaligned(), reply) };
    if param.is_plain() && operation().is_some_and(|operation| operation.try_run(target)) {
        return Outcome::DONE;
    }
    in_full(operation(), target, param)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_op_nbx(
    endpoint: &'static Endpoint,
    opcode: u32,
    operand: *const u8,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    param: Param,
) -> Outcome {
    let target = Target { endpoint, address, key };
    // SAFETY: the caller's promise.
    unsafe {
        match (count, param.datatype().and_then(item_bytes)) {
            (1, Some(8)) => run::<u64>(target, opcode, operand, param),
            (1, Some(4)) => run::<u32>(target, opcode, operand, param),
            _ => bad_operation().into(),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_atomic_post(
    endpoint: &'static Endpoint,
    opcode: u32,
    operand: u64,
    bytes: usize,
    address: u64,
    key: Option<&RemoteKey>,
) -> Status {
    let opcode = match opcode {
        UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_OP_ADD,
        UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_OP_AND,
        UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_OP_OR,
        UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_OP_XOR,
        _ => return bad_operation(),
    };
    let target = Target { endpoint, address, key };
    // SAFETY: there is no reply buffer.
    unsafe { run_old(target, (opcode, operand, bytes), std::ptr::null_mut(), &Options::NONE) }
        .status()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_fetch_nb(
    endpoint: &'static Endpoint,
    opcode: u32,
    operand: u64,
    reply: *mut u8,
    bytes: usize,
    address: u64,
    key: Option<&RemoteKey>,
    callback: OldCallback,
) -> Outcome {
    let opcode = match opcode {
        UCP_ATOMIC_FETCH_OP_FADD => UCP_ATOMIC_OP_ADD,
        UCP_ATOMIC_FETCH_OP_SWAP => UCP_ATOMIC_OP_SWAP,
        UCP_ATOMIC_FETCH_OP_CSWAP => UCP_ATOMIC_OP_CSWAP,
        UCP_ATOMIC_FETCH_OP_FAND => UCP_ATOMIC_OP_AND,
        UCP_ATOMIC_FETCH_OP_FOR => UCP_ATOMIC_OP_OR,
        UCP_ATOMIC_FETCH_OP_FXOR => UCP_ATOMIC_OP_XOR,
        _ => return bad_operation().into(),
    };
    let options = Options::calling(callback, Callback::OldPlain);
    // SAFETY: the caller's promise.
    unsafe { run_old(Target { endpoint, address, key }, (opcode, operand, bytes), reply, &options) }
}

/// Runs an atomic to its end.
fn fetch<W: Width>(target: Target<'_>, atomic: Atomic<W>, reply: Out<W>) -> Status {
    let operation = Operation { atomic, reply: Some(reply.as_mut_ptr()) };
    blocking(target.endpoint.worker, |options| Operation::run(Some(operation), target, options))
}

/// Defines the oldest calls, which have a name for each width.
macro_rules! oldest {
    ($word:ty: $add:ident, $fadd:ident, $swap:ident, $cswap:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $add(
            endpoint: &'static Endpoint,
            operand: $word,
            address: u64,
            key: Option<&RemoteKey>,
        ) -> Status {
            ucp_atomic_post(
                endpoint,
                UCP_ATOMIC_POST_OP_ADD,
                operand.into(),
                size_of::<$word>(),
                address,
                key,
            )
        }

        #[unsafe(no_mangle)]
        extern "C" fn $fadd(
            endpoint: &'static Endpoint,
            operand: $word,
            address: u64,
            key: Option<&RemoteKey>,
            reply: Out<$word>,
        ) -> Status {
            fetch(Target { endpoint, address, key }, Atomic::add(operand), reply)
        }

        #[unsafe(no_mangle)]
        extern "C" fn $swap(
            endpoint: &'static Endpoint,
            new: $word,
            address: u64,
            key: Option<&RemoteKey>,
            reply: Out<$word>,
        ) -> Status {
            fetch(Target { endpoint, address, key }, Atomic::swap(new), reply)
        }

        #[unsafe(no_mangle)]
        extern "C" fn $cswap(
            endpoint: &'static Endpoint,
            expected: $word,
            new: $word,
            address: u64,
            key: Option<&RemoteKey>,
            reply: Out<$word>,
        ) -> Status {
            fetch(Target { endpoint, address, key }, Atomic::compare_swap(expected, new), reply)
        }
    };
}

oldest!(u32: ucp_atomic_add32, ucp_atomic_fadd32, ucp_atomic_swap32, ucp_atomic_cswap32);
oldest!(u64: ucp_atomic_add64, ucp_atomic_fadd64, ucp_atomic_swap64, ucp_atomic_cswap64);
