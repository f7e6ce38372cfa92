//! Device contexts, protection domains, memory regions and windows.

#![allow(unsafe_code, reason = "calls the verbs libraries")]

use std::ops::Range;
use std::sync::{Arc, Weak};

use once_cell::race::OnceBool;
use rdma_sys::{ibv_access_flags, ibv_context, ibv_device, ibv_mr, ibv_mw, ibv_mw_type, ibv_pd};

use super::library::{LIBRARY, created, functions, make_private};
use crate::device::{Access, Keys, Region};
use crate::sys::Result;
use crate::sys::lock::Lock;
use crate::sys::private::PrivateFd;

/// A context of our own. librdmacm's cached ones give EACCES after a fork or a change of credentials.
pub(super) struct Context {
    pub context: *mut ibv_context,
    descriptors: Vec<PrivateFd>,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// The open devices, by the address of their `ibv_device`. Taken only under `LIBRARY`.
static CONTEXTS: Lock<Vec<(usize, Weak<Context>)>> = Lock::new(Vec::new());

/// Makes a forked child open its own contexts.
pub(crate) fn forget_contexts() {
    CONTEXTS.lock().clear();
}

impl Context {
    /// # Safety
    /// `device` is a live device.
    unsafe fn open(device: *mut ibv_device) -> Result<Arc<Self>> {
        let library = LIBRARY.lock();
        let known =
            CONTEXTS.lock().iter().filter(|known| known.0 == device as usize).find_map(|known| known.1.upgrade());
        if let Some(open) = known {
            return Ok(open);
        }
        // SAFETY: the caller's promise.
        let context = created(unsafe { (functions().ibv_open_device)(device) })?;
        drop(library);
        let mut open = Self { context, descriptors: Vec::new() };
        // SAFETY: the context is ours alone so far.
        for fd in unsafe { [&mut (*context).cmd_fd, &mut (*context).async_fd] } {
            open.descriptors.push(make_private(fd)?);
        }
        let open = Arc::new(open);
        let _library = LIBRARY.lock();
        let mut devices = CONTEXTS.lock();
        devices.retain(|known| known.1.strong_count() != 0);
        devices.push((device as usize, Arc::downgrade(&open)));
        Ok(open)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _library = LIBRARY.lock();
        for descriptor in &self.descriptors {
            descriptor.disown();
        }
        // SAFETY: every object of the context holds the device, so none is left.
        unsafe { (functions().ibv_close_device)(self.context) };
    }
}

/// A protection domain. Each connection has its own, so that its keys are useless on any other.
pub struct Domain {
    pub(super) pd: *mut ibv_pd,
    pub(super) device: Arc<Context>,
    has_windows: OnceBool,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Domain {
    /// # Safety
    /// `device` is a live device.
    pub(super) unsafe fn new(device: *mut ibv_device) -> Result<Arc<Self>> {
        // SAFETY: the caller's promise.
        let device = unsafe { Context::open(device) }?;
        // SAFETY: the context is open.
        let pd = created(unsafe { (functions().ibv_alloc_pd)(device.context) })?;
        Ok(Arc::new(Self { pd, device, has_windows: OnceBool::new() }))
    }

    /// The access that lets a region take windows, on a device that has them.
    fn window_access(self: &Arc<Self>) -> u32 {
        if self.has_windows.get_or_init(|| MemoryWindow::new(self).is_some()) {
            ibv_access_flags::IBV_ACCESS_MW_BIND.0
        } else {
            0
        }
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
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// # Safety
    /// While the region exists, the device may access the memory as `access` allows.
    pub(super) unsafe fn new(domain: &Arc<Domain>, range: Range<usize>, access: Access) -> Result<Self> {
        const WRITE: u32 = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
        let flags = match access {
            Access::Read => 0,
            Access::LocalWrite => WRITE,
            Access::Windows => WRITE | domain.window_access(),
            Access::RemoteWrite => WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0,
        };
        // SAFETY: the caller's promise. The kernel checks the range.
        let mr = created(unsafe { (functions().ibv_reg_mr)(domain.pd, range.start as _, range.len(), flags as i32) })?;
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
        // SAFETY: the domain is live.
        let allocate = || unsafe { rdma_sys::ibv_alloc_mw(domain.pd, ibv_mw_type::IBV_MW_TYPE_2) };
        let mw = (domain.has_windows.get() != Some(false)).then(allocate)?.filter(|mw| !mw.is_null())?;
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
