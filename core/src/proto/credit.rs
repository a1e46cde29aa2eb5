//! Credits, which bound what a sender can park at a receiver.
//!
//! The wire is always drained, since stalling it would deadlock programs that receive out of order.
//! Instead each message spends one message credit, and byte credit for what the receiver may have
//! to store. The receiver grants again what it no longer holds. The message that it wants may be
//! behind all that it holds, so while it is waiting for anything it also grants past the window,
//! slowly, up to a limit for the whole worker.

use core::mem;

use super::message::SMALL_BYTES;
use super::outgoing::send_words;
use super::wire::{FIRST_CREDIT, Frame, MAX_EAGER_BYTES};
use super::{Config, Platform, Worker};
use crate::Violation;
use crate::memory::ChunkSource;
use crate::timer::Wheel;
use crate::trace::Event;
use crate::transport::Link;
use bellwire_hal::Clock;

/// What a starved sender gets every [`SLOW_GRANT_NS`] from a receiver that is waiting.
const SLOW_GRANT: Credit = Credit { messages: 256, bytes: MAX_EAGER_BYTES as u32 };
const SLOW_GRANT_NS: u64 = 1_000_000;
/// How often a receiver that is not waiting looks again.
const RECHECK_NS: u64 = 20_000_000;
pub(super) const TIMER_RESOLUTION_NS: u64 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Credit {
    pub(super) messages: u32,
    pub(super) bytes: u32,
}

/// The byte credit for storing `len` bytes, which are at most [`MAX_EAGER_BYTES`].
#[inline(always)]
pub(super) fn cost_bytes(len: usize) -> u32 {
    if len <= SMALL_BYTES {
        0
    } else {
        (len as u32).checked_next_power_of_two().unwrap_or(u32::MAX)
    }
}

impl Credit {
    /// What is left after a message that stores `len` bytes, if it is affordable.
    #[inline(always)]
    pub(super) fn less(self, len: usize) -> Option<Self> {
        Some(Self {
            messages: self.messages.checked_sub(1)?,
            bytes: self.bytes.checked_sub(cost_bytes(len))?,
        })
    }

    /// What is left after a message of `len` bytes, if that is at least `mark`.
    #[inline(always)]
    pub(super) fn plenty_after(self, len: usize, mark: Credit) -> Option<Credit> {
        let Credit { messages, bytes } = self;
        let bytes = match len {
            _ if len <= SMALL_BYTES => bytes,
            ..=MAX_EAGER_BYTES => {
                bytes.checked_sub(cost_bytes(len)).filter(|&left| left >= mark.bytes)?
            }
            _ => return None,
        };
        (messages > mark.messages).then(|| Credit { messages: messages.wrapping_sub(1), bytes })
    }

    pub(super) fn plus(self, more: Self) -> Self {
        Self {
            messages: self.messages.saturating_add(more.messages),
            bytes: self.bytes.saturating_add(more.bytes),
        }
    }
}

/// The receiver's account of one sender.
#[derive(Debug)]
pub(super) struct Ledger {
    /// Granted, and not spent by any message that has arrived.
    pub(super) allowed: Credit,
    pub(super) held_messages: u32,
    held_bytes: u64,
}

impl Ledger {
    pub(super) fn new(allowed: Credit) -> Self {
        Self { allowed, held_messages: 0, held_bytes: 0 }
    }

    #[inline(always)]
    pub(super) fn spend(&mut self, len: usize) -> Result<(), Violation> {
        if len > MAX_EAGER_BYTES {
            return Err(Violation::BadLength);
        }
        self.allowed = self.allowed.less(len).ok_or(Violation::NoCredit)?;
        Ok(())
    }

    #[inline]
    pub(super) fn hold(&mut self, len: usize) {
        self.held_messages = self.held_messages.wrapping_add(1);
        self.held_bytes = self.held_bytes.wrapping_add(cost_bytes(len).into());
    }

    #[inline]
    pub(super) fn let_go(&mut self, len: usize) {
        self.held_messages = self.held_messages.wrapping_sub(1);
        self.held_bytes = self.held_bytes.wrapping_sub(cost_bytes(len).into());
    }

    /// Whether it is time to think about a grant.
    #[inline(always)]
    pub(super) fn is_below(&self, mark: Credit) -> bool {
        self.allowed.messages < mark.messages || self.allowed.bytes < mark.bytes
    }

    /// Whether the sender may be unable to send.
    fn is_starved(&self) -> bool {
        self.is_below(Credit { messages: 1, bytes: MAX_EAGER_BYTES as u32 })
    }

    /// The part of the window that is neither granted nor held.
    fn spare(&self, window: Credit) -> Credit {
        let held_bytes = u32::try_from(self.held_bytes).unwrap_or(u32::MAX);
        Credit {
            messages: window
                .messages
                .saturating_sub(self.allowed.messages)
                .saturating_sub(self.held_messages),
            bytes: window.bytes.saturating_sub(self.allowed.bytes).saturating_sub(held_bytes),
        }
    }
}

#[derive(Debug)]
pub(super) struct Credits<S: ChunkSource> {
    window: Credit,
    /// Half the window.
    pub(super) low_mark: Credit,
    limit_bytes: usize,
    /// Whether the user has looked for a message in vain since the last slow grant.
    pub(super) has_missed: bool,
    /// A timer for each link whose sender is starved.
    pub(super) timers: Wheel<S>,
}

impl<S: ChunkSource> Credits<S> {
    pub(super) fn new(source: S, config: &Config) -> Self {
        let messages = config.credit_messages.clamp(FIRST_CREDIT.messages, 1 << 24);
        let bytes = config.credit_bytes.clamp(FIRST_CREDIT.bytes as usize, 1 << 30) as u32;
        Self {
            window: Credit { messages, bytes },
            low_mark: Credit { messages: messages / 2, bytes: bytes / 2 },
            limit_bytes: config.unexpected_limit,
            has_missed: false,
            timers: Wheel::new(source, TIMER_RESOLUTION_NS),
        }
    }
}

impl<P: Platform> Worker<P> {
    /// Grants what the window has to spare, if that is worth a frame.
    #[inline(never)]
    pub(super) fn review_credit(&mut self, link: Link) {
        let window = self.credits.window;
        let Some(endpoint) = self.endpoints.at(link).filter(|endpoint| endpoint.is_alive()) else {
            return;
        };
        if endpoint.owes_credit {
            return;
        }
        let spare = endpoint.ledger.spare(window);
        if spare.messages >= window.messages / 4 || spare.bytes >= window.bytes / 4 {
            self.grant(link, spare);
        }
        let is_starved =
            self.endpoints.at(link).is_some_and(|endpoint| endpoint.ledger.is_starved());
        if is_starved && !self.credits.timers.is_set(link) {
            self.look_again(link, SLOW_GRANT_NS);
        }
    }

    fn grant(&mut self, link: Link, credit: Credit) {
        let Some(endpoint) = self.endpoints.at(link) else { return };
        match send_words(&mut self.transport, link, Frame::Credit(credit), []) {
            Some(()) => {
                endpoint.ledger.allowed = endpoint.ledger.allowed.plus(credit);
                let Credit { messages, bytes } = credit;
                self.observer.note(&self.clock, Event::Granted { link, messages, bytes });
            }
            None => endpoint.owes_credit = true,
        }
    }

    fn look_again(&mut self, link: Link, after_ns: u64) {
        // The timer was reserved with the endpoint.
        let _ = self.credits.timers.set(link, self.clock.now_ns().saturating_add(after_ns));
        self.until_tick = 1;
    }

    /// Serves the starved senders whose time has come.
    pub(super) fn grant_slowly(&mut self, now_ns: u64) {
        let mut is_waiting = None;
        while let Some(link) = self.credits.timers.expire(now_ns) {
            let Some(endpoint) =
                self.endpoints.at(link).filter(|endpoint| endpoint.ledger.is_starved())
            else {
                continue;
            };
            let is_waiting = *is_waiting.get_or_insert_with(|| {
                mem::take(&mut self.credits.has_missed) || self.requests.pending != 0
            });
            if is_waiting
                && self.messages.total_bytes < self.credits.limit_bytes
                && !endpoint.owes_credit
            {
                let allowed = endpoint.ledger.allowed;
                let messages = SLOW_GRANT.messages.saturating_sub(allowed.messages);
                self.grant(
                    link,
                    Credit { messages, bytes: SLOW_GRANT.bytes.saturating_sub(allowed.bytes) },
                );
            } else {
                self.look_again(link, RECHECK_NS);
            }
        }
    }

    pub(super) fn on_credit(&mut self, link: Link, credit: Credit) {
        if let Some(endpoint) = self.endpoints.at(link) {
            endpoint.credit = endpoint.credit.plus(credit);
            let Credit { messages, bytes } = credit;
            self.observer.note(&self.clock, Event::Credited { link, messages, bytes });
            self.resume(link);
        }
    }
}
