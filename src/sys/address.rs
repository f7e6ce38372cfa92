//! Socket addresses in the kernel's form.

#![allow(unsafe_code, reason = "socket addresses are C unions")]

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage, socklen_t};

#[derive(Clone, Copy)]
pub struct Address {
    storage: sockaddr_storage,
    pub len: socklen_t,
}

impl Address {
    /// Room for the kernel to store any address.
    pub fn empty() -> Self {
        // SAFETY: all zeroes is a valid `sockaddr_storage`.
        Self { storage: unsafe { std::mem::zeroed() }, len: size_of::<sockaddr_storage>() as socklen_t }
    }

    fn of<T: Copy>(address: T, len: usize) -> Self {
        const { assert!(size_of::<T>() <= size_of::<sockaddr_storage>()) };
        let mut whole = Self { len: len as socklen_t, ..Self::empty() };
        // SAFETY: the storage is large and aligned enough for any address.
        unsafe { whole.as_mut_ptr().cast::<T>().write(address) };
        whole
    }

    /// Copies an address that the program passed, or as much of it as any family uses.
    ///
    /// # Safety
    /// `address` is readable for `len` bytes.
    pub unsafe fn read(address: *const sockaddr, len: socklen_t) -> Self {
        let mut copy = Self::empty();
        copy.len = copy.len.min(len);
        // SAFETY: the caller's promise, and the length fits the storage.
        unsafe { std::ptr::copy_nonoverlapping(address.cast::<u8>(), copy.as_mut_ptr().cast(), copy.len as usize) };
        copy
    }

    /// Whether [`Address::read`] may be given these.
    pub fn is_readable(address: *const sockaddr, len: socklen_t) -> bool {
        !address.is_null()
            && super::fault::check_readable(address.cast::<u8>(), Self::empty().len.min(len) as usize).is_ok()
    }

    pub fn family(&self) -> i32 {
        self.storage.ss_family.into()
    }

    pub fn set_family(&mut self, family: i32) {
        self.storage.ss_family = family as _;
    }

    pub fn as_ptr(&self) -> *const sockaddr {
        (&raw const self.storage).cast()
    }

    pub fn as_mut_ptr(&mut self) -> *mut sockaddr {
        (&raw mut self.storage).cast()
    }

    /// The IP address and port, [`unmapped`].
    pub fn to_ip(self) -> Option<SocketAddr> {
        match self.family() {
            libc::AF_INET => {
                // SAFETY: the storage is initialised, and large and aligned enough.
                let v4 = unsafe { self.as_ptr().cast::<sockaddr_in>().read() };
                Some((Ipv4Addr::from(v4.sin_addr.s_addr.to_ne_bytes()), u16::from_be(v4.sin_port)).into())
            }
            libc::AF_INET6 => {
                // SAFETY: as above.
                let v6 = unsafe { self.as_ptr().cast::<sockaddr_in6>().read() };
                let (ip, port) = (Ipv6Addr::from(v6.sin6_addr.s6_addr), u16::from_be(v6.sin6_port));
                Some(unmapped(SocketAddrV6::new(ip, port, 0, v6.sin6_scope_id).into()))
            }
            _ => None,
        }
    }
}

/// Turns `::ffff:a.b.c.d` into IPv4 and drops the flow label, so that both ends of a connection agree.
pub fn unmapped(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V6(v6) => match v6.ip().to_ipv4_mapped() {
            Some(v4) => (v4, v6.port()).into(),
            None => SocketAddrV6::new(*v6.ip(), v6.port(), 0, v6.scope_id()).into(),
        },
        v4 => v4,
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        match address {
            SocketAddr::V4(v4) => {
                let raw = sockaddr_in {
                    sin_family: libc::AF_INET as _,
                    sin_port: v4.port().to_be(),
                    sin_addr: libc::in_addr { s_addr: u32::from_ne_bytes(v4.ip().octets()) },
                    sin_zero: [0; 8],
                };
                Self::of(raw, size_of_val(&raw))
            }
            SocketAddr::V6(v6) => {
                let raw = sockaddr_in6 {
                    sin6_family: libc::AF_INET6 as _,
                    sin6_port: v6.port().to_be(),
                    sin6_flowinfo: 0,
                    sin6_addr: libc::in6_addr { s6_addr: v6.ip().octets() },
                    sin6_scope_id: v6.scope_id(),
                };
                Self::of(raw, size_of_val(&raw))
            }
        }
    }
}
