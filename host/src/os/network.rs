//! This machine's network devices, and its identity.

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::{fs, io, ptr};

/// One address of a device, or the device alone.
#[derive(Clone, Debug)]
pub(crate) struct Interface {
    pub(crate) device: String,
    pub(crate) is_up: bool,
    /// The address and its network's mask.
    pub(crate) address: Option<(IpAddr, IpAddr)>,
    /// The device's index, if the address is link-local.
    pub(crate) scope: u32,
}

/// # Safety
///
/// `address` is null, or points to a socket address that is as long as its family says.
unsafe fn read_address(address: *const libc::sockaddr) -> Option<(IpAddr, u32)> {
    // SAFETY: the caller's promise.
    unsafe {
        match libc::c_int::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                let address = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some((Ipv4Addr::from(address.sin_addr.s_addr.to_ne_bytes()).into(), 0))
            }
            libc::AF_INET6 => {
                let address = address.cast::<libc::sockaddr_in6>().read_unaligned();
                Some((Ipv6Addr::from(address.sin6_addr.s6_addr).into(), address.sin6_scope_id))
            }
            _ => None,
        }
    }
}

/// Every device of this network namespace, and every address.
pub(crate) fn interfaces() -> io::Result<Vec<Interface>> {
    const UP: u32 = (libc::IFF_UP | libc::IFF_RUNNING) as u32;
    let (mut list, mut interfaces) = (ptr::null_mut(), Vec::new());
    // SAFETY: the call stores one pointer.
    if unsafe { libc::getifaddrs(&raw mut list) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let mut next = list;
    // SAFETY: the list, its names and its addresses last until it is freed below.
    while let Some(entry) = unsafe { next.as_ref() } {
        // SAFETY: as above.
        let (device, address, mask) = unsafe {
            let name = CStr::from_ptr(entry.ifa_name);
            (name, read_address(entry.ifa_addr), read_address(entry.ifa_netmask))
        };
        interfaces.push(Interface {
            device: device.to_string_lossy().into(),
            is_up: entry.ifa_flags & UP == UP,
            address: address.map(|(ip, _)| (ip, mask.map_or(ip, |(mask, _)| mask))),
            scope: address.map_or(0, |(_, scope)| scope),
        });
        next = entry.ifa_next;
    }
    // SAFETY: nothing refers to the list any more.
    unsafe { libc::freeifaddrs(list) };
    Ok(interfaces)
}

/// A number that processes share if they run on one kernel, or zero if that is hidden.
pub(crate) fn machine() -> u64 {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    u128::from_str_radix(&id.trim().replace('-', ""), 16).unwrap_or(0) as u64
}

pub(crate) fn has_rdma_device() -> bool {
    std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some())
}
