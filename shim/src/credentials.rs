//! Changes of credentials, namespaces and permitted system calls.

use std::ffi::{c_char, c_void};

use libc::{c_ulong, gid_t};
use sidelane_core::process::{confined, quiesced};

/// Whether these arguments of prctl install a filter, and do not only probe for the feature.
pub fn confines(option: i32, mode: c_ulong, filter: c_ulong) -> bool {
    option == libc::PR_SET_SECCOMP && (mode == libc::SECCOMP_MODE_STRICT.into() || filter != 0)
}

hooks! {
    fn setuid | seteuid | setgid | setegid(id: u32) -> i32 => |real| quiesced(real);
    fn setreuid | setregid(real_id: u32, effective_id: u32) -> i32 => |real| quiesced(real);
    fn setresuid | setresgid(real_id: u32, effective_id: u32, saved_id: u32) -> i32 => |real| quiesced(real);
    fn setfsuid | setfsgid(id: u32) -> i32 => |real| quiesced(real);
    fn setgroups(count: usize, groups: *const gid_t) -> i32 => |real| quiesced(real);
    fn initgroups(user: *const c_char, group: gid_t) -> i32 => |real| quiesced(real);
    fn capset(header: *mut c_void, sets: *const c_void) -> i32 => |real| quiesced(real);
    fn unshare(flags: i32) -> i32 => |real| quiesced(real);
    fn setns(fd: i32, kind: i32) -> i32 => |real| quiesced(real);
    fn prctl(option: i32, a: c_ulong, b: c_ulong, c: c_ulong, d: c_ulong) -> i32, if changes_credentials(option) || confines(option, a, b)
        => |real| if confines(option, a, b) { confined(real) } else { quiesced(real) };
}

/// Each of these gives the calling thread new credentials, and leaves other threads with the old.
pub fn changes_credentials(option: i32) -> bool {
    use libc::{PR_CAP_AMBIENT, PR_CAPBSET_DROP, PR_SET_KEEPCAPS, PR_SET_SECUREBITS};
    matches!(option, PR_SET_KEEPCAPS | PR_CAPBSET_DROP | PR_SET_SECUREBITS | PR_CAP_AMBIENT)
}
