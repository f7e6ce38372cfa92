//! Socket addresses in the kernel's form.

#![allow(unsafe_code, reason = "socket addresses are C unions")]

use std::net::{SocketAddr, SocketAddrV6};

use libc::{sockaddr, sockaddr_storage, socklen_t};
use rustix::net::SocketAddrAny;

/// An address as a program passes it. Unlike a [`SocketAddrAny`], it may be too short for its family, or empty.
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

    /// Copies an address that the program passed, or as much of it as any family uses.
    ///
    /// # Safety
    /// `address` is readable for `len` bytes.
    pub unsafe fn read(address: *const sockaddr, len: socklen_t) -> Self {
        let mut copy = Self::empty();
        copy.len = copy.len.min(len);
        // SAFETY: `copy.len` is at most `len`, for which `address` is readable, and at most the size of the storage.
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
        // SAFETY: the whole storage is initialised, with zeros after the address. rustix would panic at a short `len`.
        let whole = unsafe { SocketAddrAny::read(self.as_ptr().cast(), size_of::<sockaddr_storage>() as socklen_t) };
        whole.try_into().ok().map(unmapped)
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
        let encoded = SocketAddrAny::from(address);
        // SAFETY: a `SocketAddrAny` holds `addr_len` initialised bytes.
        unsafe { Self::read(encoded.as_ptr().cast(), encoded.addr_len()) }
    }
}
