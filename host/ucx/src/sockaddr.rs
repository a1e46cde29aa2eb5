//! Socket addresses, to and from C's form.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};

use libc::{AF_INET, AF_INET6, in_addr, in6_addr, sockaddr_in, sockaddr_in6, sockaddr_storage};

use crate::abi::ucs_sock_addr_t;
use crate::status::{Result, Status};

/// Reads an address by its family. Programs that run on UCX pass lengths of all sorts.
///
/// # Safety
///
/// It is null, or is a whole address of its family.
pub(crate) unsafe fn read(ucs_sock_addr_t { addr, .. }: ucs_sock_addr_t) -> Result<SocketAddr> {
    // SAFETY: the caller's promise, and the family comes first.
    let family = (!addr.is_null()).then(|| unsafe { addr.cast::<u16>().read_unaligned() });
    match family.map(i32::from) {
        Some(AF_INET) => {
            // SAFETY: the caller's promise.
            let it = unsafe { addr.cast::<sockaddr_in>().read_unaligned() };
            Ok((Ipv4Addr::from(it.sin_addr.s_addr.to_ne_bytes()), u16::from_be(it.sin_port)).into())
        }
        Some(AF_INET6) => {
            // SAFETY: the caller's promise.
            let it = unsafe { addr.cast::<sockaddr_in6>().read_unaligned() };
            let (ip, port) = (it.sin6_addr.s6_addr.into(), u16::from_be(it.sin6_port));
            Ok(SocketAddrV6::new(ip, port, it.sin6_flowinfo, it.sin6_scope_id).into())
        }
        _ => Err(Status::INVALID_PARAM.because("the socket address is neither IPv4 nor IPv6")),
    }
}

pub(crate) fn store(address: SocketAddr) -> sockaddr_storage {
    // SAFETY: it is made of numbers.
    let mut storage: sockaddr_storage = unsafe { std::mem::zeroed() };
    let out = &raw mut storage;
    match address {
        SocketAddr::V4(address) => {
            let it = sockaddr_in {
                sin_family: AF_INET as _,
                sin_port: address.port().to_be(),
                sin_addr: in_addr { s_addr: u32::from_ne_bytes(address.ip().octets()) },
                sin_zero: [0; 8],
            };
            // SAFETY: the storage has the size and the alignment for any address.
            unsafe { out.cast::<sockaddr_in>().write(it) };
        }
        SocketAddr::V6(address) => {
            let it = sockaddr_in6 {
                sin6_family: AF_INET6 as _,
                sin6_port: address.port().to_be(),
                sin6_flowinfo: address.flowinfo(),
                sin6_addr: in6_addr { s6_addr: address.ip().octets() },
                sin6_scope_id: address.scope_id(),
            };
            // SAFETY: as above.
            unsafe { out.cast::<sockaddr_in6>().write(it) };
        }
    }
    storage
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_comes_back_whole() {
        for text in ["192.0.2.7:258", "[fe80::1%3]:7000"] {
            let storage = store(text.parse().unwrap());
            // SAFETY: it is a whole address.
            let back =
                unsafe { read(ucs_sock_addr_t { addr: (&raw const storage).cast(), addrlen: 0 }) };
            assert_eq!(back.unwrap().to_string(), text);
        }
    }
}
