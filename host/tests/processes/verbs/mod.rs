//! What is particular to RDMA, and a program that names it where there is none.

#[cfg(feature = "verbs")]
mod fabric;
#[cfg(feature = "verbs")]
mod traffic;

use bellwire::TransportKind::{Tcp, Verbs};
use bellwire::{Context, Error, Settings};

fn settings() -> Settings {
    Settings::default().net_devices(["lo"])
}

fn complaint(settings: Settings) -> String {
    Context::with_settings(settings).and_then(|context| context.worker()).unwrap_err().to_string()
}

#[test]
#[cfg(not(feature = "verbs"))]
fn a_build_without_the_feature_says_so() {
    let why = "verbs is unsupported: this build leaves out the `verbs` feature";
    assert_eq!(complaint(settings().transports([Verbs])), why);
    assert_eq!(complaint(settings().rdma_devices(["mlx5_0"])), why);
}

#[test]
fn without_a_device_only_a_program_that_insists_on_one_fails() {
    // No port has this entry, where there are ports at all.
    let settings = settings().rdma_gid_index(255);
    let insisted = Context::with_settings(settings.clone().transports([Verbs]));
    let Err(Error::Unsupported { transport: Verbs, why, .. }) = insisted else {
        panic!("{insisted:?}");
    };
    assert_eq!(
        complaint(settings.clone().transports([Verbs])),
        format!("verbs is unsupported: {why}")
    );
    let context = Context::with_settings(settings.transports([Verbs, Tcp])).unwrap();
    let (mut worker, other) = (context.worker().unwrap(), context.worker().unwrap());
    let peer = worker.connect(other.address()).unwrap();
    let path = worker.explain(peer).unwrap();
    assert!(path.transport == Tcp && path.passed_over.contains(&(Verbs, why)), "{path}");
}
