//! libibverbs and librdmacm themselves.
//!
//! Both are loaded at first use: linking them would double every program's start-up time, and would stop programs
//! where they are not installed.

#![allow(unsafe_code, reason = "calls the verbs libraries")]

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use once_cell::race::OnceBox;
use rdma_sys::{
    ibv_comp_channel, ibv_context, ibv_cq, ibv_device, ibv_mr, ibv_pd, ibv_qp, ibv_qp_attr, ibv_qp_init_attr,
    rdma_cm_event, rdma_cm_id, rdma_conn_param, rdma_event_channel,
};

use crate::sys::fd::Fd;
use crate::sys::lock::Lock;
use crate::sys::private::PrivateFd;
use crate::sys::{Errno, Result, fd};

/// Held around calls that take the libraries' global mutexes, so that a fork can wait for them.
pub(crate) static LIBRARY: Lock<()> = Lock::new(());

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(super) struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Functions {
            /// # Safety
            /// `library` is librdmacm, from dlopen. Its dependency libibverbs is searched too.
            unsafe fn look_up(library: *mut c_void) -> Option<Self> {
                // SAFETY: each name ends in a NUL, and has the type that its man page gives.
                unsafe {
                    Some(Self {
                        $($name: std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>>(
                            libc::dlsym(library, concat!(stringify!($name), "\0").as_ptr().cast()),
                        )?,)*
                    })
                }
            }
        }
    };
}

functions! {
    ibv_get_sysfs_path() -> *const c_char;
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
}

static FUNCTIONS: OnceBox<Option<Functions>> = OnceBox::new();

/// Loads the libraries, once. No handle can be made before this has returned true.
pub fn load() -> bool {
    const NAME: &CStr = c"librdmacm.so.1";
    let loaded = FUNCTIONS.get_or_init(|| {
        let _library = LIBRARY.lock();
        // SAFETY: the name ends in a NUL.
        let library = unsafe { libc::dlopen(NAME.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        // SAFETY: it is librdmacm.
        Box::new((!library.is_null()).then(|| unsafe { Functions::look_up(library) }).flatten())
    });
    loaded.is_some()
}

/// Where libibverbs looks for devices.
pub fn sysfs() -> &'static Path {
    // SAFETY: it gives a string that lasts for good.
    let text = load().then(|| unsafe { CStr::from_ptr((functions().ibv_get_sysfs_path)()) });
    Path::new(OsStr::from_bytes(text.unwrap_or(c"/sys").to_bytes()))
}

/// Whether the kernel has any RDMA device. Asking libibverbs instead can print warnings on the program's stderr.
pub fn has_devices() -> bool {
    let mut entries = std::fs::read_dir(sysfs().join("class/infiniband_verbs")).into_iter().flatten().flatten();
    entries.any(|entry| entry.file_name().as_encoded_bytes().starts_with(b"uverbs"))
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
