//! Handlers of active messages, and what they do with their data.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use bellwire::View;

use super::inbox::{Arrival, Handler, Loss, OldHandler};
use crate::abi::*;
use crate::block::Block;
use crate::datatype::Data;
use crate::request::{Options, Param, Role};
use crate::state::State;
use crate::status::{Outcome, Result, Status};
use crate::tag::recv_claimed;
use crate::worker::{Turn, Worker};

/// The longest payload that a handler may be shown without being able to keep it. UCX does the same with
/// what fits in one element of its ring, which is more.
const STACK_BYTES: usize = 32;

#[repr(align(16))]
struct Room([MaybeUninit<u8>; STACK_BYTES]);

#[cold]
fn cannot_keep() {
    log::error!("a handler cannot keep data that comes without `UCP_AM_RECV_ATTR_FLAG_DATA`");
}

#[cold]
pub(super) fn bad_id(id: u32) -> Status {
    Status::INVALID_PARAM.because(format!("{id} is over 65535, the last id of an active message"))
}

impl Turn {
    /// A shortcut to [`take_active`](Self::take_active) for a short message, which goes on the stack.
    #[inline(always)]
    pub(crate) fn take_bare_active(&self) -> bool {
        let mut room = Room([MaybeUninit::uninit(); STACK_BYTES]);
        let bare = self.with(
            #[inline(always)]
            |state| state.next_bare(&mut room.0),
        );
        let Some((handler, argument, len)) = bare else { return false };
        let param = ucp_am_recv_param_t { recv_attr: 0, reply_ep: ptr::null() };
        let data = room.0.as_mut_ptr().cast();
        if handler(argument, ptr::null(), 0, data, len, &param) == Status::INPROGRESS {
            cannot_keep();
        }
        true
    }

    /// Takes the engine's next active message, and runs its handler if it is its turn.
    #[inline(never)]
    pub(crate) fn take_active(&self) {
        match self.with(
            #[inline(always)]
            |state| state.next_arrival(),
        ) {
            Ok(Some(arrival)) => self.handle(arrival),
            Ok(None) => {}
            Err(loss) => self.with(|state| state.note_loss(loss)),
        }
    }

    /// Handles the messages that were waiting for a payload, and returns how many.
    pub(crate) fn deliver_backlog(&self) -> u32 {
        let mut count = 0;
        while let Some(next) = self.with(State::next_waiting) {
            next.map_or_else(|loss| self.with(|it| it.note_loss(loss)), |it| self.handle(it));
            count += 1;
        }
        count
    }

    #[inline(always)]
    fn handle(&self, Arrival { block, header, header_len, id, peer, trailer }: Arrival) {
        let wants_reply = trailer.has(UCP_AM_SEND_FLAG_REPLY);
        let reply_ep = match wants_reply {
            true => self.reply_endpoint(peer, trailer.endpoint.get()).handle(),
            false => ptr::null(),
        };
        let (data, len, is_claimed) =
            (block.start().as_ptr(), block.len.get(), block.claim.get().is_some());
        block.is_in_handler.set(true);
        let status = match self.with(|state| state.inbox.handler(id)) {
            Some(Handler::Current(handler, argument) | Handler::OfBlocks(handler, argument)) => {
                let kind = match is_claimed || trailer.has(UCP_AM_SEND_FLAG_RNDV) {
                    true => UCP_AM_RECV_ATTR_FLAG_RNDV,
                    false => UCP_AM_RECV_ATTR_FLAG_DATA,
                };
                let recv_attr =
                    kind | if wants_reply { UCP_AM_RECV_ATTR_FIELD_REPLY_EP } else { 0 };
                handler(
                    argument,
                    header,
                    header_len,
                    data,
                    len,
                    &ucp_am_recv_param_t { recv_attr, reply_ep },
                )
            }
            Some(Handler::Old(handler, argument)) if !is_claimed => {
                handler(argument, data, len, reply_ep, UCP_CB_PARAM_FLAG_DATA)
            }
            _ => {
                self.with(|state| state.note_loss(Loss::NoHandler(id)));
                Status::OK
            }
        };
        block.is_in_handler.set(false);
        if status.0 < 0
            && let Some(message) = block.claim.take()
        {
            // The claim was made here, so it is not stale.
            let _ = self.with(|state| state.engine().decline(message, status.0.cast_unsigned()));
        }
        if status != Status::INPROGRESS || block.is_released.get() {
            self.with(|state| state.release(block));
        }
    }

    /// Receives a message whose bytes are in its block.
    fn copy_out(&self, block: Block, data: Data, options: &Options) -> Result<Outcome> {
        let request = self.open(options, Role::Receive, None)?;
        // SAFETY: the block has that many bytes of the message.
        let status = data.fill(unsafe { View::from_raw(block.start().as_ptr(), block.len.get()) });
        request.set_info(0, block.len.get());
        Ok(self.end_in_call(request, options, status))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_recv_handler(
    worker: &'static Worker,
    param: Input<ucp_am_handler_param_t>,
) -> Status {
    Status::of(|| {
        let missing = || Status::INVALID_PARAM.because("a handler needs its `id` and its `cb`");
        let (id, handler) = param.id().zip(param.cb()).ok_or_else(missing)?;
        let id = id.try_into().map_err(|_| bad_id(id))?;
        let keeps = param.flags().is_some_and(|flags| flags & UCP_AM_FLAG_PERSISTENT_DATA != 0);
        let needs_blocks = keeps || worker.am_alignment > align_of::<Room>();
        let form = if needs_blocks { Handler::OfBlocks } else { Handler::Current };
        let handler = handler.map(|it| form(it, param.arg().unwrap_or_default()));
        worker.turn().with(|state| state.inbox.set_handler(id, handler));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_handler(
    worker: &'static Worker,
    id: u16,
    handler: Option<OldHandler>,
    argument: *mut c_void,
    _flags: u32,
) -> Status {
    let handler = handler.map(|handler| Handler::Old(handler, argument));
    worker.turn().with(|state| state.inbox.set_handler(id, handler));
    Status::OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: &'static Worker,
    block: Block,
    buffer: *mut u8,
    count: usize,
    param: Param,
) -> Outcome {
    // SAFETY: the caller's promise.
    let (data, turn) = (unsafe { Data::of(buffer, count, param) }, worker.turn());
    if block.is_released.get() {
        return Status::INVALID_PARAM.because("the message has been received or released").into();
    }
    let outcome = Outcome::of(|| {
        let options = Options::untagged(param)?;
        match block.claim.take() {
            Some(message) => Ok(recv_claimed(worker, data, message, &options)),
            None => turn.copy_out(block, data, &options),
        }
    });
    turn.with(|state| state.release(block));
    outcome
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_data_release(worker: &'static Worker, block: Block) {
    worker.turn().with(|state| state.release(block));
}
