//! An open device, and which of its features are safe to use.
//!
//! Each process opens its own context, since librdmacm's fail after a fork or a change of user.

#![allow(unsafe_code, reason = "calls the verbs libraries")]

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Weak};

use once_cell::race::OnceBool;
use rdma_sys::{ibv_context, ibv_cq, ibv_device, ibv_device_attr, ibv_port_attr, ibv_transport_type};

use super::library::{LIBRARY, created, functions, lock_to_open, make_private, may_be_shared, release, succeeded};
use super::maps;
use super::provider::Provider;
use crate::device::Fabric;
use crate::sys::Result;
use crate::sys::lock::{Lock, Rank};
use crate::sys::private::PrivateFd;

/// siw cannot make a queue that would be mapped at offset 0x90000. A first queue of this depth covers that offset.
const SPACER_DEPTH: i32 = 32768;
// From verbs.h.
const TYPE_2_WINDOWS: u32 = 1 << 23 | 1 << 24;
const LINK_LAYER_ETHERNET: u8 = 2;
const FORK_DISABLED: i32 = 0;
const FORK_UNNEEDED: i32 = 2;

/// A context of our own. librdmacm's cached ones give EACCES after a fork or a change of credentials.
pub struct Context {
    pub(super) context: *mut ibv_context,
    descriptors: Vec<PrivateFd>,
    spacer: *mut ibv_cq,
    is_iwarp: bool,
    pub(super) provider: Provider,
    /// How many RDMA reads a queue pair can have under way, in each direction.
    pub(super) most_reads: u8,
    pub(super) may_have_windows: bool,
    pub(super) allocates_windows: OnceBool,
    /// Whether libibverbs withholds registered pages from forked children, as under RDMAV_FORK_SAFE.
    pub(super) withholds_pages: bool,
    fears_fork: bool,
}

// SAFETY: verbs objects may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: libibverbs lets several threads use one context, and the only field that changes through `&self` is atomic.
unsafe impl Sync for Context {}

#[derive(Clone, Copy)]
pub struct Port {
    pub fabric: Fabric,
    /// As `enum ibv_mtu`.
    pub mtu: u8,
    /// Whether the administrator has chosen a lossless class of traffic for it, as RoCE cards need.
    pub needs_own_class: bool,
}

/// The open devices, by the address of their `ibv_device`. Taken only under `LIBRARY`.
static CONTEXTS: Lock<Vec<(usize, Weak<Context>)>> = Lock::new(Rank::Contexts, Vec::new());
/// How many of them would not survive a fork. It guards no other memory.
static FEARING_FORK: AtomicU32 = AtomicU32::new(0);

/// Whether a device has been opened, under a kernel that copies pinned pages at a fork. It guards no other memory.
static NEEDS_NO_FORK_GUARD: AtomicBool = AtomicBool::new(false);

/// Makes a forked child open its own contexts.
pub(super) fn forget_in_child() {
    let inherited = std::mem::take(&mut *CONTEXTS.lock());
    FEARING_FORK.store(0, Relaxed);
    // A child inherits a software device's queues, and they keep the device from being removed. They cannot be told
    // from the program's own, so they are left if it may use verbs itself.
    if !may_be_shared() && inherited.iter().filter_map(|known| known.1.upgrade()).any(|open| open.provider.is_software)
    {
        for queue in maps::device_mappings() {
            // SAFETY: only the parent's lanes know of it, and the child neither uses nor destroys those.
            let _ = unsafe { rustix::mm::munmap(queue.start as *mut _, queue.len()) };
        }
    }
}

/// Whether a fork would break this process's lanes. A card's queues lie in the heap, and before Linux 5.12 the parent's
/// next write moves them to pages that the card does not see.
pub fn fears_fork() -> bool {
    FEARING_FORK.load(Relaxed) != 0
}

/// The result for the program's call of ibv_fork_init. libibverbs refuses once any memory has been registered, also a
/// lane's. Where the kernel has made the call needless, newer releases let it succeed all the same, and so does this.
pub fn outcome_of_fork_init(from_libibverbs: i32) -> i32 {
    if from_libibverbs == libc::EINVAL && NEEDS_NO_FORK_GUARD.load(Relaxed) { 0 } else { from_libibverbs }
}

/// The result of ibv_is_fork_initialized, which older releases lack.
fn fork_status() -> i32 {
    // SAFETY: the function takes no arguments, and libibverbs stays loaded.
    functions().ibv_is_fork_initialized.map_or(FORK_DISABLED, |ask| unsafe { ask() })
}

/// # Safety
/// `device` is live for `'a`.
pub(super) unsafe fn sysfs_folder<'a>(device: *const ibv_device) -> &'a Path {
    // SAFETY: libibverbs ends the path with a NUL, and does not change it.
    Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr((*device).ibdev_path.as_ptr()) }.to_bytes()))
}

impl Context {
    /// # Safety
    /// `device` is a live device.
    pub(super) unsafe fn open(device: *mut ibv_device) -> Result<Arc<Self>> {
        let (numbers, library) = lock_to_open();
        let known =
            CONTEXTS.lock().iter().filter(|known| known.0 == device as usize).find_map(|known| known.1.upgrade());
        if let Some(open) = known {
            return Ok(open);
        }
        NEEDS_NO_FORK_GUARD.store(fork_status() == FORK_UNNEEDED, Relaxed);
        // SAFETY: the caller passes a live device.
        let context = created(unsafe { (functions().ibv_open_device)(device) })?;
        // No call says whether libibverbs' fork protection is on. This one fails for the unmapped first page only if it
        // is.
        // SAFETY: it touches no memory.
        let withholds_pages = unsafe { (functions().ibv_dontfork_range)(std::ptr::without_provenance_mut(1), 1) } != 0;
        drop(library);
        let mut open = Self {
            context,
            descriptors: Vec::new(),
            spacer: null_mut(),
            // SAFETY: the caller passes a live device, which libibverbs does not change.
            is_iwarp: unsafe { (*device).transport_type } == ibv_transport_type::IBV_TRANSPORT_IWARP,
            provider: Provider::default(),
            most_reads: 0,
            may_have_windows: false,
            allocates_windows: OnceBool::new(),
            withholds_pages,
            fears_fork: false,
        };
        // SAFETY: the context is ours alone so far.
        for fd in unsafe { [&mut (*context).cmd_fd, &mut (*context).async_fd] } {
            open.descriptors.push(make_private(fd)?);
        }
        // This opens a netlink socket to ask for the firmware's version, so `numbers` must still exist.
        open.examine()?;
        drop(numbers);
        let open = Arc::new(open);
        let _library = LIBRARY.lock();
        let mut devices = CONTEXTS.lock();
        devices.retain(|known| known.1.strong_count() != 0);
        devices.push((device as usize, Arc::downgrade(&open)));
        Ok(open)
    }

    /// The device's folder in sysfs.
    pub(super) fn folder(&self) -> &Path {
        // SAFETY: the context is open, so its device is live.
        unsafe { sysfs_folder((*self.context).device) }
    }

    fn examine(&mut self) -> Result<()> {
        // SAFETY: all zeroes is a valid `ibv_device_attr`.
        let mut device: ibv_device_attr = unsafe { std::mem::zeroed() };
        // SAFETY: the context is open, and the result is writable.
        succeeded(unsafe { (functions().ibv_query_device)(self.context, &mut device) })?;
        self.provider = Provider::of(device.vendor_id, || self.folder().join("parent").exists(), release);
        self.most_reads = device.max_qp_rd_atom.min(device.max_qp_init_rd_atom).try_into().unwrap_or(u8::MAX);
        if self.provider.is_soft_iwarp {
            // SAFETY: the context is open.
            self.spacer =
                created(unsafe { (functions().ibv_create_cq)(self.context, SPACER_DEPTH, null_mut(), null_mut(), 0) })?;
        }
        self.may_have_windows =
            !self.is_iwarp && device.device_cap_flags & TYPE_2_WINDOWS != 0 && self.provider.binds_safely;
        let kernel_copies = fork_status() != FORK_DISABLED;
        // A software device's queues are shared mappings.
        self.fears_fork = !(kernel_copies || self.withholds_pages || self.provider.is_software);
        FEARING_FORK.fetch_add(self.fears_fork.into(), Relaxed);
        Ok(())
    }

    pub(super) fn port(&self, number: u8) -> Result<Port> {
        // SAFETY: all zeroes is a valid `ibv_port_attr`.
        let mut port: ibv_port_attr = unsafe { std::mem::zeroed() };
        // SAFETY: the context is open, and the result is writable.
        succeeded(unsafe { (functions().ibv_query_port)(self.context, number, &mut port) })?;
        let fabric = match port.link_layer {
            _ if self.is_iwarp => Fabric::Iwarp,
            LINK_LAYER_ETHERNET => Fabric::Roce,
            _ => Fabric::InfiniBand,
        };
        Ok(Port {
            fabric,
            mtu: port.active_mtu as u8,
            needs_own_class: fabric == Fabric::Roce && !self.provider.is_software,
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _library = LIBRARY.lock();
        if !self.spacer.is_null() {
            // SAFETY: the queue is live, and has no queue pair.
            unsafe { (functions().ibv_destroy_cq)(self.spacer) };
        }
        let _numbers = PrivateFd::disown(&self.descriptors);
        // SAFETY: every object of the context holds the device, so none is left.
        unsafe { (functions().ibv_close_device)(self.context) };
        FEARING_FORK.fetch_sub(self.fears_fork.into(), Relaxed);
    }
}
