//! Protection domains, memory regions and windows.

#![allow(unsafe_code, reason = "calls the verbs libraries")]

use std::ops::Range;
use std::sync::Arc;

use rdma_sys::{ibv_access_flags, ibv_mr, ibv_mw, ibv_mw_type, ibv_pd};

use super::context::Context;
use super::library::{created, functions};
use crate::device::{Access, Keys, Region};
use crate::sys::Result;

/// From verbs.h. The card may reorder its writes to memory, which is safe since data is read only after a completion.
/// A device that cannot ignores it.
const RELAXED_ORDERING: u32 = 1 << 20;

/// A protection domain. Each queue pair has its own, so that its keys are useless on any other.
pub struct Domain {
    pub(super) pd: *mut ibv_pd,
    pub(super) device: Arc<Context>,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for Domain {}
// SAFETY: libibverbs lets several threads use one domain, and the fields never change.
unsafe impl Sync for Domain {}

impl Domain {
    pub(super) fn new(device: Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let pd = created(unsafe { (functions().ibv_alloc_pd)(device.context) })?;
        Ok(Arc::new(Self { pd, device }))
    }

    /// Some providers advertise windows that they cannot allocate, and others allocate those that the card lacks.
    fn has_windows(self: &Arc<Self>) -> bool {
        self.device.may_have_windows
            && self.device.allocates_windows.get_or_init(|| MemoryWindow::allocate(self).is_some())
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: every object of the domain holds it, so none is left.
        unsafe { (functions().ibv_dealloc_pd)(self.pd) };
    }
}

pub struct MemoryRegion {
    pub(super) mr: *mut ibv_mr,
    _domain: Arc<Domain>,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for MemoryRegion {}
// SAFETY: a shared reference only reads the keys, which never change.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// # Safety
    /// While the region exists, the device may access the memory as `access` allows.
    pub(super) unsafe fn new(domain: &Arc<Domain>, range: Range<usize>, access: Access) -> Result<Self> {
        const WRITE: u32 = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
        let flags = match access {
            Access::Read => 0,
            Access::LocalWrite => WRITE,
            Access::Windows if domain.has_windows() => WRITE | ibv_access_flags::IBV_ACCESS_MW_BIND.0,
            Access::Windows => WRITE,
            Access::RemoteWrite => WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0,
            Access::Remote => {
                WRITE | (ibv_access_flags::IBV_ACCESS_REMOTE_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_READ).0
            }
        };
        let verbs = functions();
        let start = range.start as *mut _;
        // SAFETY: the domain is live, and the caller lets the device access the range. The kernel checks the range.
        let mr = created(unsafe {
            match verbs.ibv_reg_mr_iova2 {
                Some(register) => register(domain.pd, start, range.len(), start as u64, flags | RELAXED_ORDERING),
                None => (verbs.ibv_reg_mr)(domain.pd, start, range.len(), flags as i32),
            }
        })?;
        Ok(Self { mr, _domain: domain.clone() })
    }
}

impl Region for MemoryRegion {
    #[inline]
    fn keys(&self) -> Keys {
        // SAFETY: the region is live.
        unsafe { Keys { local: (*self.mr).lkey, remote: (*self.mr).rkey } }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: the region is live, and is not used again.
        unsafe { (functions().ibv_dereg_mr)(self.mr) };
    }
}

pub struct MemoryWindow {
    pub(super) mw: *mut ibv_mw,
    _domain: Arc<Domain>,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for MemoryWindow {}

impl MemoryWindow {
    pub(super) fn new(domain: &Arc<Domain>) -> Option<Self> {
        domain.has_windows().then(|| Self::allocate(domain))?
    }

    fn allocate(domain: &Arc<Domain>) -> Option<Self> {
        // SAFETY: the domain is live.
        let mw = unsafe { rdma_sys::ibv_alloc_mw(domain.pd, ibv_mw_type::IBV_MW_TYPE_2) }.filter(|mw| !mw.is_null())?;
        Some(Self { mw, _domain: domain.clone() })
    }

    /// The key of its latest binding.
    pub(super) fn key(&self) -> u32 {
        // SAFETY: the window is live.
        unsafe { (*self.mw).rkey }
    }
}

impl Drop for MemoryWindow {
    fn drop(&mut self) {
        // SAFETY: the window is live, and is not used again.
        unsafe { rdma_sys::ibv_dealloc_mw(self.mw) };
    }
}
