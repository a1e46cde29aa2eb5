//! loom's atomics, with two switches in the environment for `loom-tests/weaken`.
//!
//! `LOOM_SITES` prints `site FILE:LINE` for each call that orders memory, when it is first reached.
//! `LOOM_WEAKEN=FILE:LINE:FROM:TO` has the calls on that line use the ordering `TO` for `FROM`.

#![allow(clippy::expect_used, clippy::panic, reason = "a model may panic")]

extern crate std;

use core::panic::Location;
use std::collections::BTreeSet;
use std::string::String;
use std::sync::{LazyLock, Mutex};
use std::vec::Vec;
use std::{env, eprintln};

use loom::sync::atomic;

use super::Ordering::{self, AcqRel, Acquire, Relaxed, Release, SeqCst};

struct Weakening {
    file: String,
    line: u32,
    from: Ordering,
    to: Ordering,
}

static WEAKENING: LazyLock<Option<Weakening>> = LazyLock::new(|| {
    let text = env::var("LOOM_WEAKEN").ok()?;
    let [file, line, from, to] = Vec::from_iter(text.split(':'))[..] else {
        panic!("LOOM_WEAKEN is FILE:LINE:FROM:TO, not {text}");
    };
    let [from, to] = [from, to].map(|name| match name {
        "Relaxed" => Relaxed,
        "Acquire" => Acquire,
        "Release" => Release,
        "AcqRel" => AcqRel,
        "SeqCst" => SeqCst,
        _ => panic!("LOOM_WEAKEN names {name}, which is no ordering"),
    });
    let line = line.parse().expect("LOOM_WEAKEN has a number for its line");
    Some(Weakening { file: file.into(), line, from, to })
});

static SITES: LazyLock<Option<Mutex<BTreeSet<&Location<'_>>>>> =
    LazyLock::new(|| env::var_os("LOOM_SITES").map(|_| Mutex::default()));

/// The ordering that the caller gets for the one that it asks for.
#[track_caller]
fn granted(asked: Ordering) -> Ordering {
    let site = Location::caller();
    if asked != Relaxed
        && let Some(sites) = &*SITES
        && sites.lock().is_ok_and(|mut sites| sites.insert(site))
    {
        eprintln!("site {}:{}", site.file(), site.line());
    }
    match &*WEAKENING {
        Some(it) if (it.line, it.from) == (site.line(), asked) && it.file == site.file() => it.to,
        _ => asked,
    }
}

#[track_caller]
pub(crate) fn fence(order: Ordering) {
    match granted(order) {
        Relaxed => {}
        SeqCst => {
            WORDS.fences.swap(0, Relaxed);
            atomic::fence(SeqCst);
        }
        order => atomic::fence(order),
    }
}

#[derive(Default)]
struct Words {
    /// loom switches threads only at an access, so without one it would never stop before a fence.
    fences: atomic::AtomicU32,
    /// A barrier and a compiler fence both exchange this word, so one of them precedes the other.
    /// Neither pairs with an ordinary fence.
    barriers: atomic::AtomicU32,
}

loom::lazy_static! {
    static ref WORDS: Words = Words::default();
}

#[track_caller]
pub(crate) fn compiler_fence(order: Ordering) {
    if granted(order) == SeqCst {
        modelled_barrier();
    }
}

/// What [`Os::barrier`](crate::transport::shm::Os::barrier) does in a model: it makes other threads'
/// compiler fences count. A model with fences calls it once before its threads start, since loom
/// orders whichever comes first before all the others.
pub fn modelled_barrier() {
    WORDS.barriers.swap(0, AcqRel);
}

/// Passes methods on to loom's atomic, with the orderings that are [`granted`].
macro_rules! forward {
    ($(fn $name:ident($($arg:ident: $type:ty),*; $($order:ident),+) -> $result:ty;)+) => {$(
        #[track_caller]
        #[allow(dead_code, reason = "any of these may be used by the source that ships")]
        pub(crate) fn $name(&self, $($arg: $type,)* $($order: Ordering),+) -> $result {
            self.0.$name($($arg,)* $(granted($order)),+)
        }
    )+};
}

macro_rules! forward_common {
    ($value:ty) => {
        forward! {
            fn load(; order) -> $value;
            fn store(value: $value; order) -> ();
            fn swap(value: $value; order) -> $value;
            fn compare_exchange(old: $value, new: $value; set, fetch) -> Result<$value, $value>;
            fn compare_exchange_weak(old: $value, new: $value; set, fetch) -> Result<$value, $value>;
        }
    };
}

#[derive(Debug)]
pub(crate) struct AtomicPtr<T>(atomic::AtomicPtr<T>);

impl<T> AtomicPtr<T> {
    pub(crate) fn new(value: *mut T) -> Self {
        Self(atomic::AtomicPtr::new(value))
    }

    forward_common!(*mut T);
}

#[derive(Debug, Default)]
pub(crate) struct AtomicU32(atomic::AtomicU32);

impl AtomicU32 {
    pub(crate) fn new(value: u32) -> Self {
        Self(atomic::AtomicU32::new(value))
    }

    forward_common!(u32);
    forward! {
        fn fetch_add(value: u32; order) -> u32;
        fn fetch_sub(value: u32; order) -> u32;
        fn fetch_and(value: u32; order) -> u32;
        fn fetch_or(value: u32; order) -> u32;
    }

    #[track_caller]
    pub(crate) fn fetch_update(
        &self,
        set: Ordering,
        fetch: Ordering,
        update: impl FnMut(u32) -> Option<u32>,
    ) -> Result<u32, u32> {
        self.0.fetch_update(granted(set), granted(fetch), update)
    }
}
