//! The system calls, and the libraries, that cannot reach a socket past the hooks.

use std::ffi::CStr;

use libc::*;

/// None of these moves, awaits, closes, copies or changes a socket, starts a process, or changes credentials.
#[rustfmt::skip]
const CALLS: &[c_long] = &[
    // Questions about a socket.
    SYS_getsockopt, SYS_getsockname, SYS_getpeername,
    // Memory.
    SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_msync, SYS_mincore, SYS_mlock, SYS_mlock2,
    SYS_munlock, SYS_mbind, SYS_get_mempolicy, SYS_set_mempolicy, SYS_move_pages, SYS_migrate_pages, SYS_membarrier,
    SYS_pkey_alloc, SYS_pkey_free, SYS_pkey_mprotect, SYS_process_vm_readv,
    // Threads.
    SYS_futex, SYS_futex_waitv, SYS_set_robust_list, SYS_get_robust_list, SYS_set_tid_address, SYS_rseq, SYS_getcpu,
    SYS_sched_yield, SYS_sched_getaffinity, SYS_sched_setaffinity, SYS_sched_getparam, SYS_sched_getscheduler,
    SYS_getpriority, SYS_setpriority, SYS_exit, SYS_exit_group, SYS_wait4, SYS_waitid,
    // Signals.
    SYS_kill, SYS_tkill, SYS_tgkill, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigpending, SYS_rt_sigtimedwait,
    SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo, SYS_sigaltstack, SYS_restart_syscall,
    // Time.
    SYS_clock_gettime, SYS_clock_getres, SYS_clock_nanosleep, SYS_nanosleep, SYS_gettimeofday, SYS_times,
    SYS_timerfd_settime, SYS_timerfd_gettime,
    // Questions about the process and the host.
    SYS_getpid, SYS_getppid, SYS_gettid, SYS_getpgid, SYS_getsid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid,
    SYS_getresuid, SYS_getresgid, SYS_getgroups, SYS_capget, SYS_getrusage, SYS_uname, SYS_sysinfo, SYS_getrandom,
    // Files. A socket refuses a position.
    SYS_openat, SYS_openat2, SYS_memfd_create, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev, SYS_lseek, SYS_fstat,
    SYS_newfstatat, SYS_statx, SYS_statfs, SYS_fstatfs, SYS_faccessat, SYS_faccessat2, SYS_readlinkat, SYS_getdents64,
    SYS_getcwd, SYS_chdir, SYS_fchdir, SYS_mkdirat, SYS_unlinkat, SYS_linkat, SYS_symlinkat, SYS_renameat2, SYS_fchmod,
    SYS_fchmodat, SYS_utimensat, SYS_umask, SYS_ftruncate, SYS_fallocate, SYS_fsync, SYS_fdatasync, SYS_flock,
];

#[cfg(target_arch = "x86_64")]
const OLDER_CALLS: &[c_long] =
    &[SYS_arch_prctl, SYS_time, SYS_getrlimit, SYS_open, SYS_stat, SYS_lstat, SYS_access, SYS_readlink];
#[cfg(not(target_arch = "x86_64"))]
const OLDER_CALLS: &[c_long] = &[];

/// The hooks stand in front of glibc, liburing and this library. The others use no socket of the program's.
const LIBRARIES: &str = "libc libm libpthread librt libanl libresolv libnsl libutil libnss_files libnss_dns libnss_compat \
    ld-linux-x86-64 ld-linux-aarch64 linux-vdso liburing liburing-ffi libsidelane \
    libgomp libitm libasan libhwasan liblsan libtsan libubsan libclang_rt";

pub fn is_call(number: u32) -> bool {
    CALLS.contains(&number.into()) || OLDER_CALLS.contains(&number.into())
}

/// A Python wheel puts a hash in the name of each library that it brings, as in libgomp-a34b3233.so.1.
pub fn is_library(path: &CStr) -> bool {
    let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    let mut stem = name.split(|&byte| byte == b'.').next().unwrap_or_default();
    while let Some((rest, [b'-', hash @ ..])) = stem.split_last_chunk::<9>()
        && hash.iter().all(u8::is_ascii_hexdigit)
    {
        stem = rest;
    }
    LIBRARIES.split(' ').any(|known| known.as_bytes() == stem)
}
