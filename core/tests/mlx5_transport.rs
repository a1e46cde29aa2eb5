//! The suites over the mlx5 transport on the model NIC, and what only a NIC can do to a link.

#[path = "nic/network.rs"]
mod network;
mod suite;

macro_rules! suites {
    ($($module:ident: $fixture:ident,)+) => {$(
        mod $module {
            use crate::network::$fixture;

            crate::suite::tests!($fixture: frames, fetches, messages, peers);
        }
    )+};
}

suites! {
    rc: Rc,
    dc: Dc,
    harsh_rc: HarshRc,
    harsh_dc: HarshDc,
}
