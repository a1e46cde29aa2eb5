//! Puts, gets and atomics that the NIC runs.

use std::ptr::NonNull;

use bellwire_core::mlx5::Capabilities;
use bellwire_core::region::Atomic;
use bellwire_core::transport::mlx5::Keys;
use bellwire_core::transport::{Access, AccessError, Event, Key, Transport};
use bellwire_core::{Error, Fault};
use bellwire_nic_model::KeyConfig;

use crate::network::Network;
use crate::suite::bench::{Bench, End};
use crate::suite::buffer::noise;

crate::for_both! {
    puts_and_gets_need_no_help_from_the_owner,
    every_atomic_matches_the_cpu,
    atomics_are_used_only_where_granted,
    a_refused_key_is_stale_and_the_rest_end_with_the_link,
}

/// An initiator, and a stopped peer's registered memory.
struct Target<const IS_DC: bool> {
    bench: Bench<Network<IS_DC, true>>,
    end: End,
    key: Key,
    address: u64,
    _memory: Vec<u64>,
}

impl<const IS_DC: bool> Target<IS_DC> {
    fn new(capabilities: Capabilities, len: usize) -> Self {
        let mut bench = Bench::<Network<IS_DC, true>>::new();
        bench.fixture.plan.setup.capabilities = capabilities;
        let (a, b) = (bench.add(), bench.add());
        let (end, _) = bench.join(a, b);
        bench.settle();
        let mut memory = vec![0u64; len.div_ceil(8)];
        let address = memory.as_mut_ptr().expose_provenance() as u64;
        let config = KeyConfig::new(address, len, bellwire_nic_model::Access::all());
        // SAFETY: the memory is dropped after the fabric, and only the NIC touches it.
        let key = unsafe { bench.fixture.nics[b].register(config) }.unwrap();
        let key = Keys { local: key, remote: key }.to_device_key();
        Self { bench, end, key, address, _memory: memory }
    }

    /// Starts each as soon as there is room, and polls only the initiator until all have ended.
    fn run(&mut self, accesses: &[(Key, Access)]) -> Result<Vec<Result<u64, Error>>, AccessError> {
        let (mut started, mut is_full) = (0, false);
        let mut results = vec![None; accesses.len()];
        for _ in 0..100_000 {
            let transport = self.bench.transport(self.end.node);
            while let Some(&(key, access)) = accesses.get(started).filter(|_| !is_full) {
                // SAFETY: the callers' buffers outlast this call, which waits for each end.
                match unsafe {
                    transport.access(self.end.link, key, self.address, access, started as u32)
                } {
                    Ok(()) => started += 1,
                    Err(AccessError::Full) => is_full = true,
                    Err(error) => return Err(error),
                }
            }
            match transport.poll() {
                Some(Event::Room(_)) => is_full = false,
                Some(Event::Accessed(token, result)) => {
                    assert_eq!(results[token as usize].replace(result), None)
                }
                _ => {}
            }
            if results.iter().all(Option::is_some) {
                assert_eq!(transport.stats().loans, 0);
                return Ok(results.into_iter().flatten().collect());
            }
            self.bench.fixture.fabric.step();
        }
        panic!("waited in vain: {results:?}");
    }

    fn one(&mut self, access: Access) -> Result<u64, AccessError> {
        Ok(self.run(&[(self.key, access)])?[0].unwrap())
    }
}

const BOTH: Capabilities = Capabilities::ATOMICS.union(Capabilities::MASKED_ATOMICS);

fn puts_and_gets_need_no_help_from_the_owner<const IS_DC: bool>() {
    let mut target = Target::<IS_DC>::new(Capabilities::all(), 9 << 20);
    for len in [1, 8, 64, 172, 173, 5000, 9 << 20] {
        let bytes = noise(len, len.min((1 << 20) + 1)).repeat(9);
        let (bytes, mut landed) = (&bytes[..len], vec![0; len]);
        target.one(Access::Put(bytes.into())).unwrap();
        target.one(Access::Get(NonNull::from(&mut landed[..]))).unwrap();
        assert!(landed == bytes, "wrong bytes in {len}");
    }
}

/// Many more at once than the queue has room for, which must also stay in order.
fn every_atomic_matches_the_cpu<const IS_DC: bool>() {
    macro_rules! check {
        ($word:ty, $capabilities:expr) => {
            let mut target = Target::<IS_DC>::new($capabilities, size_of::<$word>());
            let (mut random, mut word) = (fastrand::Rng::with_seed(1), 0 as $word);
            let (accesses, before): (Vec<_>, Vec<_>) = (0..280)
                .map(|number| {
                    let (old, operand) = (word, random.u64(..) as $word);
                    let atomic;
                    (atomic, word) = match number % 7 {
                        0 => (Atomic::add(operand), old.wrapping_add(operand)),
                        1 => (Atomic::and(operand), old & operand),
                        2 => (Atomic::or(operand), old | operand),
                        3 => (Atomic::xor(operand), old ^ operand),
                        4 => (Atomic::swap(operand), operand),
                        5 => (Atomic::compare_swap(old, operand), operand),
                        _ => (Atomic::compare_swap(old ^ 1, operand), old),
                    };
                    ((target.key, Access::Atomic(atomic.erased())), Ok(u64::from(old)))
                })
                .unzip();
            assert_eq!(target.run(&accesses), Ok(before));
        };
    }
    for capabilities in [BOTH, BOTH | Capabilities::HOST_ORDER_REPLIES] {
        check!(u32, capabilities);
        check!(u64, capabilities);
    }
}

fn atomics_are_used_only_where_granted<const IS_DC: bool>() {
    let (plain, masked) = (Access::Atomic(Atomic::add(1)), Access::Atomic(Atomic::xor(1)));
    for (granted, runs) in [
        (Capabilities::empty(), [false; 2]),
        (Capabilities::ATOMICS, [true, false]),
        (BOTH, [true; 2]),
        (BOTH | Capabilities::SCATTER_TO_CQE, [false; 2]),
    ] {
        let mut target = Target::<IS_DC>::new(granted, 8);
        assert_eq!([plain, masked].map(|access| target.one(access).is_ok()), runs);
    }
}

fn a_refused_key_is_stale_and_the_rest_end_with_the_link<const IS_DC: bool>() {
    let mut target = Target::<IS_DC>::new(BOTH, 8);
    let (put, add) = (Access::Put(noise(0, 8).into()), Access::Atomic(Atomic::add(1)));
    let results = target.run(&[(target.key, put), ([77, 0], add), (target.key, put)]);
    assert_eq!(results, Ok(vec![Ok(0), Err(Error::StaleKey), Err(Fault::RemoteAccess.into())]));
}
