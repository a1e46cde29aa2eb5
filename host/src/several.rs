//! Following several operations at once: waiting for any or all of them, sets, and callbacks.

use std::collections::HashMap;
use std::fmt;
use std::sync::mpsc::{self, Receiver, Sender};

use bellwire_core::proto::RequestId;

use crate::duties::Duty;
use crate::request::sealed;
use crate::{Handle, Pending, Result, Worker};

/// Names an operation that has been handed to [`Worker::then`] or to a [`RequestSet`]. Once that
/// has ended, cancelling it does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(u64, Option<RequestId>);

impl Handle for Ticket {}

impl sealed::Tracked for Ticket {
    fn track(&self) -> (u64, Option<RequestId>) {
        (self.0, self.1)
    }
}

/// Operations of any kinds, which [`Worker::wait_next`] gives out in the order in which they end.
/// Neither adding nor taking one takes longer when there are more. Dropping it drops them.
///
/// ```
/// # let mut worker = bellwire::Context::new()?.worker()?;
/// # let peer = worker.connect(&worker.address().clone())?;
/// let mut set = bellwire::RequestSet::new(&worker);
/// for tag in 0..3 {
///     let receive = worker.start_recv(tag, vec![0u64]);
///     set.insert(&mut worker, receive, |(result, number)| result.map(|_| number[0]));
/// }
/// worker.send(peer, 2, &[20u64])?;
/// assert_eq!(worker.wait_next(&mut set)?.transpose()?, Some(20));
/// assert_eq!(set.len(), 2);
/// # Ok::<(), bellwire::Error>(())
/// ```
pub struct RequestSet<T> {
    members: HashMap<usize, Member<T>>,
    next_key: usize,
    reports: Sender<usize>,
    ended: Receiver<usize>,
    ticket: Ticket,
}

type Member<T> = Box<dyn FnOnce(&mut Worker) -> T + Send>;

impl<T> RequestSet<T> {
    /// An empty set for this worker's operations.
    pub fn new(worker: &Worker) -> Self {
        let (reports, ended) = mpsc::channel();
        let ticket = Ticket(worker.orphanage.number, None);
        Self { members: HashMap::new(), next_key: 0, reports, ended, ticket }
    }

    /// Adds an operation, with what turns its output into the set's.
    pub fn insert<R: Pending>(
        &mut self,
        worker: &mut Worker,
        request: R,
        convert: impl FnOnce(R::Output) -> T + Send + 'static,
    ) -> Ticket {
        worker.id_of(&self.ticket);
        let (key, id) = (self.next_key, worker.id_of(&request));
        self.next_key = key.wrapping_add(1);
        self.members.insert(key, Box::new(|worker| convert(worker.wait(request))));
        match id {
            Some(id) => _ = worker.on_end(id, Duty::Report(self.reports.clone(), key)),
            None => _ = self.reports.send(key),
        }
        Ticket(self.ticket.0, id)
    }

    /// How many operations it holds.
    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    fn take_ended(&mut self, worker: &mut Worker) -> Option<Member<T>> {
        worker.id_of(&self.ticket);
        worker.collect_ends();
        self.members.remove(&self.ended.try_recv().ok()?)
    }
}

impl<T> fmt::Debug for RequestSet<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestSet").field("len", &self.len()).finish()
    }
}

impl Worker {
    /// Waits until one of `requests` has ended, and returns the position of the first that has, or
    /// `None` if there are none. Each call looks at them all; a [`RequestSet`] does not.
    ///
    /// ```
    /// # use bellwire::Pending;
    /// # let mut worker = bellwire::Context::new()?.worker()?;
    /// # let peer = worker.connect(&worker.address().clone())?;
    /// let receive = worker.start_recv(1, vec![0u8; 8]);
    /// let send = worker.start_send(peer, 2, vec![1.5f64]);
    /// assert_eq!(worker.wait_any::<dyn Pending>(&[&receive, &send])?, Some(1));
    /// # Ok::<(), bellwire::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a [deadline](Self::with_deadline) or an [`Interrupter`](crate::Interrupter) ends the call.
    /// The operations go on.
    pub fn wait_any<R: Pending + ?Sized>(&mut self, requests: &[&R]) -> Result<Option<usize>> {
        let first_ended = |worker: &Self| requests.iter().position(|&it| worker.has_ended(it));
        if let found @ Some(_) = first_ended(self) {
            return Ok(found);
        }
        for &request in requests {
            if let Some(id) = self.id_of(request) {
                self.engine.watch(id)?;
            }
        }
        let mut seen = self.duties.unclaimed;
        let ready = |worker: &mut Self| {
            worker.collect_ends();
            let has_news = seen != worker.duties.unclaimed;
            seen = worker.duties.unclaimed;
            has_news.then(|| first_ended(worker))?
        };
        Ok((!requests.is_empty()).then(|| self.block_within(ready)).transpose()?)
    }

    /// Waits until all of `requests` have ended, so that [`wait`](Self::wait) returns at once for each.
    ///
    /// # Errors
    ///
    /// As for [`wait_any`](Self::wait_any).
    pub fn wait_all<'a, R: Pending + ?Sized>(
        &mut self,
        requests: impl IntoIterator<Item = &'a R>,
    ) -> Result<()> {
        for request in requests {
            self.block_within(|worker| worker.has_ended(request).then_some(()))?;
        }
        Ok(())
    }

    /// Waits until an operation in `set` has ended, and takes it out. Returns `None` if it is empty.
    ///
    /// # Errors
    ///
    /// As for [`wait_any`](Self::wait_any).
    pub fn wait_next<T>(&mut self, set: &mut RequestSet<T>) -> Result<Option<T>> {
        if set.is_empty() {
            return Ok(None);
        }
        Ok(Some(self.block_within(|worker| set.take_ended(worker))?(self)))
    }

    /// Makes some progress, and then is a [`wait_next`](Self::wait_next) that does not wait.
    pub fn try_next<T>(&mut self, set: &mut RequestSet<T>) -> Option<T> {
        self.progress();
        set.take_ended(self).map(|member| member(self))
    }

    /// Has `callback` called with what [`wait`](Self::wait) would give, by a later call that makes
    /// progress, blocking calls included.
    ///
    /// It may use the worker freely, but no other callback runs until it has returned. If it panics,
    /// the panic goes on from [`progress`](Self::progress). If it puts another worker in this one's
    /// place, the process aborts. If the worker is dropped first, it is never called.
    ///
    /// ```
    /// # let mut worker = bellwire::Context::new()?.worker()?;
    /// # let peer = worker.connect(&worker.address().clone())?;
    /// let question = worker.start_recv(1, vec![0u32]);
    /// worker.then(question, |worker, (result, number)| {
    ///     let _ = result.and_then(|from| worker.send(from.peer, 2, &[number[0] + 1]));
    /// });
    /// worker.send(peer, 1, &[41u32])?;
    /// assert_eq!(worker.recv_vec(2)?.1, 42u32.to_ne_bytes());
    /// # Ok::<(), bellwire::Error>(())
    /// ```
    pub fn then<R: Pending>(
        &mut self,
        request: R,
        callback: impl FnOnce(&mut Self, R::Output) + Send + 'static,
    ) -> Ticket {
        let id = self.id_of(&request);
        let callback = Box::new(|worker: &mut Self| {
            let output = worker.wait(request);
            callback(worker, output);
        });
        match id {
            Some(id) => _ = self.on_end(id, Duty::Call(callback)),
            None => self.duties.call_soon(callback),
        }
        Ticket(self.orphanage.number, id)
    }
}
