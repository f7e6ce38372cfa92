//! libibverbs and librdmacm themselves.
//!
//! Both are loaded at first use: linking them would double every program's start-up time, and would stop programs
//! where they are not installed.

#![allow(unsafe_code, reason = "calls the verbs libraries")]

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use once_cell::race::OnceBox;
use rdma_sys::{
    ibv_comp_channel, ibv_context, ibv_cq, ibv_device, ibv_device_attr, ibv_mr, ibv_pd, ibv_port_attr, ibv_qp,
    ibv_qp_attr, ibv_qp_init_attr, rdma_cm_event, rdma_cm_id, rdma_conn_param, rdma_event_channel,
};

use crate::sys::fd::Fd;
use crate::sys::lock::{Guard, Lock, Rank};
use crate::sys::private::PrivateFd;
use crate::sys::transient::TransientNumbers;
use crate::sys::{Errno, Result, fd, files, own_fd_table};

pub(super) const SYSFS: &str = "/sys";

/// Held around calls that take the libraries' global mutexes, so that a fork can wait for them.
pub(crate) static LIBRARY: Lock<()> = Lock::new(Rank::Library, ());

/// Call this before a call that may open descriptors. Any call that may meet a new device can.
pub(super) fn begin_opening() -> TransientNumbers {
    // The program's calls wait while `TransientNumbers` exist, so first wait here for any other thread's slow call to
    // end.
    drop(LIBRARY.lock());
    TransientNumbers::begin_long()
}

/// Locks [`LIBRARY`] for one such call.
pub(super) fn lock_to_open() -> (TransientNumbers, Guard<'static, ()>) {
    (begin_opening(), LIBRARY.lock())
}

/// # Safety
/// `library` is from dlopen, the name ends in a NUL, and `F` is a pointer to a function of its type.
unsafe fn find<F>(library: *mut c_void, name: &str) -> Option<F> {
    // SAFETY: the caller gives a live handle and a name that ends in a NUL. `Option<F>` is a nullable function pointer.
    // A failure's message is taken, so that the program does not find it.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr().cast());
        libc::dlerror();
        std::mem::transmute_copy(&address)
    }
}

macro_rules! functions {
    (
        $($name:ident($($argument:ty),*) $(-> $result:ty)?;)*
        $(?$newer:ident($($newer_argument:ty),*) -> $newer_result:ty;)*
    ) => {
        pub(super) struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_argument),*) -> $newer_result>,)*
        }

        impl Functions {
            /// # Safety
            /// `library` is librdmacm, from dlopen. Its dependency libibverbs is searched too.
            unsafe fn look_up(library: *mut c_void) -> Option<Self> {
                // SAFETY: each name has the type that its man page gives.
                unsafe {
                    Some(Self {
                        $($name: find(library, concat!(stringify!($name), "\0"))?,)*
                        $($newer: find(library, concat!(stringify!($newer), "\0")),)*
                    })
                }
            }
        }
    };
}

functions! {
    ibv_get_sysfs_path() -> *const c_char;
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_dontfork_range(*mut c_void, usize) -> c_int;
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, u32);
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    rdma_create_event_channel() -> *mut rdma_event_channel;
    rdma_destroy_event_channel(*mut rdma_event_channel);
    rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, u32) -> c_int;
    rdma_destroy_id(*mut rdma_cm_id) -> c_int;
    rdma_set_option(*mut rdma_cm_id, c_int, c_int, *const c_char, usize) -> c_int;
    rdma_bind_addr(*mut rdma_cm_id, *const libc::sockaddr) -> c_int;
    rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
    rdma_resolve_addr(*mut rdma_cm_id, *const libc::sockaddr, *const libc::sockaddr, c_int) -> c_int;
    rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
    rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    rdma_establish(*mut rdma_cm_id) -> c_int;
    rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
    rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    // Older releases lack these.
    ?ibv_is_fork_initialized() -> c_int;
    ?ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;
}

static FUNCTIONS: OnceBox<Option<Functions>> = OnceBox::new();

/// The `Release` store pairs with the `Acquire` load, so whoever sees it set also sees the loaded providers.
static IS_LOAD_SETTLED: AtomicBool = AtomicBool::new(false);
/// Whether the program may use librdmacm itself. It guards no other memory.
static MAY_BE_SHARED: AtomicBool = AtomicBool::new(false);
/// Whether the process has changed its root. It guards no other memory.
static HAS_NEW_ROOT: AtomicBool = AtomicBool::new(false);

/// Whether [`load`] has nothing more to do.
pub fn is_load_settled() -> bool {
    IS_LOAD_SETTLED.load(Acquire)
}

/// Loads the libraries and the devices' providers, once. No handle can be made before this has returned true.
pub fn load() -> bool {
    if !is_load_settled() {
        // This waits for the loader's lock. Whoever has it may be a constructor that is about to need `LIBRARY`.
        // SAFETY: a null name only asks for the program's own handle.
        unsafe { libc::dlopen(std::ptr::null(), libc::RTLD_LAZY) };
        // Without the lock, a second thread could find librdmacm loaded by the first, and think that the program had
        // loaded it.
        let _library = LIBRARY.lock();
        if !is_load_settled() {
            own_fd_table::run(|| _ = FUNCTIONS.get_or_init(|| Box::new(open_libraries())));
            if FUNCTIONS.get().and_then(Option::as_ref).is_some_and(|verbs| lists_devices(sysfs_of(verbs))) {
                own_fd_table::run(|| _ = load_providers(functions()));
            }
            IS_LOAD_SETTLED.store(true, Release);
        }
    }
    FUNCTIONS.get().is_some_and(Option::is_some)
}

fn open_libraries() -> Option<Functions> {
    const NAME: &CStr = c"librdmacm.so.1";
    // SAFETY: the name ends in a NUL.
    let open = |flags| Some(unsafe { libc::dlopen(NAME.as_ptr(), libc::RTLD_NOW | flags) }).filter(|it| !it.is_null());
    if HAS_NEW_ROOT.load(Relaxed) {
        return None;
    }
    MAY_BE_SHARED.store(false, Relaxed);
    let programs = open(libc::RTLD_NOLOAD).inspect(|_| MAY_BE_SHARED.store(true, Relaxed));
    // SAFETY: the handle is from a dlopen of librdmacm.
    programs.or_else(|| open(0)).and_then(|library| unsafe { Functions::look_up(library) })
}

/// Loads the devices' providers, and gives the number of devices that have one.
fn load_providers(verbs: &Functions) -> usize {
    let mut count = 0;
    // SAFETY: the list is freed once, if there is one.
    unsafe { (verbs.ibv_get_device_list)(&mut count).as_mut().map(|list| (verbs.ibv_free_device_list)(list)) };
    count as usize
}

/// How many devices have a provider installed.
pub fn provided_devices() -> usize {
    if load() { load_providers(functions()) } else { 0 }
}

/// The process is about to change its root. Others may write to the new one, so nothing is ever loaded from there.
pub fn before_new_root() {
    if !HAS_NEW_ROOT.load(Relaxed) && lists_devices(Path::new(SYSFS)) {
        load();
    }
    let _library = LIBRARY.lock();
    HAS_NEW_ROOT.store(true, Relaxed);
}

pub fn has_new_root() -> bool {
    HAS_NEW_ROOT.load(Relaxed)
}

pub(super) fn may_be_shared() -> bool {
    MAY_BE_SHARED.load(Relaxed)
}

pub(super) fn note_sharing() {
    MAY_BE_SHARED.store(true, Relaxed);
}

fn sysfs_of(verbs: &Functions) -> &'static Path {
    // SAFETY: it gives a string that lasts for good.
    Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr((verbs.ibv_get_sysfs_path)()) }.to_bytes()))
}

/// Where libibverbs looks for devices.
pub fn sysfs() -> &'static Path {
    if load() { sysfs_of(functions()) } else { Path::new(SYSFS) }
}

pub(super) fn lists_devices(sysfs: &Path) -> bool {
    let entries = files::entries(sysfs.join("class/infiniband_verbs"), usize::MAX);
    entries.iter().filter_map(|path| path.file_name()).any(|name| name.as_bytes().starts_with(b"uverbs"))
}

/// Whether the kernel has any RDMA device. Asking libibverbs instead can print warnings on the program's stderr.
pub fn has_devices() -> bool {
    lists_devices(sysfs())
}

/// rdma-core's release and its patch level, from a file name such as libibverbs.so.1.14.39.0.
pub(super) fn release() -> Option<(u32, u32)> {
    // dladdr would take the loader's lock, so this reads /proc.
    let address = functions().ibv_open_device as usize;
    let maps = files::text("/proc/self/maps");
    let holds_it = |line: &&str| {
        let bound = |text| usize::from_str_radix(text, 16).unwrap_or(0);
        line.split(' ')
            .next()
            .and_then(|range| range.split_once('-'))
            .is_some_and(|(from, to)| (bound(from)..bound(to)).contains(&address))
    };
    let mut numbers =
        maps.lines().find(holds_it)?.rsplit_once("libibverbs.so.")?.1.split(['.', ' ']).skip(2).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

pub(super) fn functions() -> &'static Functions {
    FUNCTIONS.get().and_then(Option::as_ref).expect("a verbs handle exists only once the libraries are loaded")
}

/// The result of a function that returns null and sets errno on failure.
pub(super) fn created<T>(object: *mut T) -> Result<*mut T> {
    if object.is_null() { Err(Errno::last()) } else { Ok(object) }
}

/// The result of a function that returns either an error number, or -1 with errno set.
pub(super) fn succeeded(returned: c_int) -> Result<()> {
    match returned {
        0 => Ok(()),
        1.. => Err(Errno(returned)),
        _ => Err(Errno::last()),
    }
}

/// Moves a descriptor that a C structure holds into the library's private range. On failure it stays as it was.
pub(super) fn make_private(fd: &mut c_int) -> Result<PrivateFd> {
    let private = PrivateFd::duplicate(Fd(*fd))?;
    let _ = fd::close(Fd(std::mem::replace(fd, private.get().0)));
    Ok(private)
}
