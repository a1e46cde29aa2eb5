//! Requests for operations that the caller carries out itself.

use super::request::{Flags, State};
use super::{EndpointId, Envelope, Platform, RequestId, Worker};
use crate::Error;

impl<P: Platform> Worker<P> {
    /// Starts a request for an operation of the caller's own, which can be watched, interrupted and
    /// given a deadline like any other. Whatever ends it first, [`end_custom`](Self::end_custom)
    /// must follow.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`].
    pub fn start_custom(&mut self) -> Result<RequestId, Error> {
        let envelope = Envelope { peer: EndpointId::NONE, tag: 0, len: 0 };
        let (index, request) =
            self.requests.open_for(&mut self.arbiter, envelope, Flags::empty())?;
        request.state = State::Custom;
        Ok(request.id(index))
    }

    /// Says that such an operation is over. `result` counts unless it has been interrupted.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`].
    pub fn end_custom(&mut self, id: RequestId, result: Result<(), Error>) -> Result<(), Error> {
        let request = self.requests.find(id).filter(|request| request.state == State::Custom);
        request.ok_or(Error::StaleHandle)?;
        self.end(id.index(), result);
        Ok(())
    }

    /// Starts a request for an operation that the caller makes of other requests. Since those have
    /// its buffers, an [`interruption`](Self::interruption) does not end it: only
    /// [`end_compound`](Self::end_compound) does, or the loss of the transport.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`].
    #[inline]
    pub(crate) fn start_compound(&mut self) -> Result<RequestId, Error> {
        let (index, request) = self.requests.open(&mut self.arbiter)?;
        (request.state, request.detail, request.peer) = (State::Custom, 1, EndpointId::NONE);
        Ok(request.id(index))
    }

    /// Why a compound request should end, if it has been interrupted or its deadline has passed.
    #[inline]
    pub fn interruption(&mut self, id: RequestId) -> Option<Error> {
        self.requests.find(id).filter(|request| request.is_stopped())?.result.err()
    }

    /// Ends a compound request, unless it has ended. `word` is the tag of its completion.
    #[inline]
    pub(crate) fn end_compound(&mut self, id: RequestId, word: u64, result: Result<(), Error>) {
        if let Some(request) = self.requests.find(id).filter(|it| it.state == State::Custom) {
            (request.state, request.tag, request.len) = (State::Idle, word, 0);
            self.report(id.index(), result);
        }
    }
}
