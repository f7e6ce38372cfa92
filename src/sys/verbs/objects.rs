//! Devices, protection domains, memory regions and windows.

use std::sync::{Arc, Weak};

use once_cell::race::OnceBool;
use rdma_sys::{ibv_access_flags, ibv_context, ibv_device, ibv_mr, ibv_mw, ibv_mw_type, ibv_pd};

use super::{LIBRARY, created, functions, make_private};
use crate::sys::Result;
use crate::sys::lock::Lock;
use crate::sys::private::PrivateFd;

/// A context of our own. librdmacm's cached ones give EACCES after a fork or a change of credentials.
pub(super) struct Device {
    pub context: *mut ibv_context,
    descriptors: Vec<PrivateFd>,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// The open devices, by the address of their `ibv_device`. Taken only under `LIBRARY`.
static DEVICES: Lock<Vec<(usize, Weak<Device>)>> = Lock::new(Vec::new());

/// Makes a forked child open its own contexts.
pub(crate) fn forget_devices() {
    DEVICES.lock().clear();
}

impl Device {
    /// # Safety
    /// `device` is a live device.
    unsafe fn open(device: *mut ibv_device) -> Result<Arc<Self>> {
        let library = LIBRARY.lock();
        let known =
            DEVICES.lock().iter().filter(|known| known.0 == device as usize).find_map(|known| known.1.upgrade());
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
        let mut devices = DEVICES.lock();
        devices.retain(|known| known.1.strong_count() != 0);
        devices.push((device as usize, Arc::downgrade(&open)));
        Ok(open)
    }
}

impl Drop for Device {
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
    pub(super) device: Arc<Device>,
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
        let device = unsafe { Device::open(device) }?;
        // SAFETY: the context is open.
        let pd = created(unsafe { (functions().ibv_alloc_pd)(device.context) })?;
        Ok(Arc::new(Self { pd, device, has_windows: OnceBool::new() }))
    }

    /// The access that lets a region take windows, on a device that has them.
    pub fn window_access(self: &Arc<Self>) -> u32 {
        if self.has_windows.get_or_init(|| Window::new(self).is_some()) {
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

/// Registered memory. Dropping it revokes the peer's access.
pub struct Region {
    pub(super) mr: *mut ibv_mr,
    _domain: Arc<Domain>,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// Memory that the device only reads.
    pub const SOURCE: u32 = 0;
    /// Memory that receives land in.
    pub const INBOX: u32 = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
    /// Memory that the peer writes to.
    pub const TARGET: u32 = Self::INBOX | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;

    /// # Safety
    /// While the region exists, the device may access the memory as `access` allows.
    pub unsafe fn new(domain: &Arc<Domain>, start: *mut u8, len: usize, access: u32) -> Result<Self> {
        // SAFETY: the caller's promise. The kernel checks the range.
        let mr = created(unsafe { (functions().ibv_reg_mr)(domain.pd, start.cast(), len, access as i32) })?;
        Ok(Self { mr, _domain: domain.clone() })
    }

    #[inline]
    pub fn local_key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { (*self.mr).lkey }
    }

    pub fn remote_key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { (*self.mr).rkey }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the region is live, and is not used again.
        unsafe { (functions().ibv_dereg_mr)(self.mr) };
    }
}

/// A type 2 memory window: the peer's access to part of a region, which a work request opens and another ends.
pub struct Window {
    pub(super) mw: *mut ibv_mw,
    _domain: Arc<Domain>,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for Window {}

impl Window {
    pub fn new(domain: &Arc<Domain>) -> Option<Self> {
        // SAFETY: the domain is live.
        let allocate = || unsafe { rdma_sys::ibv_alloc_mw(domain.pd, ibv_mw_type::IBV_MW_TYPE_2) };
        let mw = (domain.has_windows.get() != Some(false)).then(allocate)?.filter(|mw| !mw.is_null())?;
        Some(Self { mw, _domain: domain.clone() })
    }

    /// The key of its latest binding.
    pub fn key(&self) -> u32 {
        // SAFETY: the window is live.
        unsafe { (*self.mw).rkey }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: the window is live, and is not used again.
        unsafe { rdma_sys::ibv_dealloc_mw(self.mw) };
    }
}
