//! Starting other programs. glibc's own exec and spawn functions call no hook on their way, so each has its own.

use std::ffi::{c_char, c_void};

use libc::FILE;
use sidelane_core::process::spawn::{FileActions, spawn, spawn_or_fail};
use sidelane_core::socket::quiesce::{exec, is_at_work};
use sidelane_core::sys::fd::Fd;

type Text = *const c_char;
type List = *const Text;

fn is_of_concern() -> bool {
    is_at_work() || sidelane_core::sys::fault::hides_ignored_signal()
}

hooks! {
    fn execve | execvpe(path: Text, arguments: List, environment: List) -> i32, if is_of_concern() => |real| exec(real);
    fn execv | execvp(path: Text, arguments: List) -> i32, if is_of_concern() => |real| exec(real);
    fn fexecve(fd: Fd, arguments: List, environment: List) -> i32, if is_of_concern() => |real| exec(real);
    fn execveat(folder: i32, path: Text, arguments: List, environment: List, flags: i32) -> i32, if is_of_concern() => |real| exec(real);

    // glibc has these from 2.39. Their failure is an error number.
    fn pidfd_spawn | pidfd_spawnp(
        child: *mut i32, path: Text, actions: *const FileActions, attributes: *const c_void, arguments: List, environment: List,
    ) -> i32 => |real| spawn_or_fail(actions, real).or(Ok(libc::ENOSYS as usize));
    // It only passes the call on. It is part of the library's exported interface, so programs that are linked with the
    // library may look for it here.
    fn posix_spawn_file_actions_adddup2(actions: *mut c_void, fd: i32, target: i32) -> i32 => |mut real| real();
    fn system(command: Text) -> i32, if !command.is_null() => |real| spawn(real);
    fn popen | _IO_popen(command: Text, mode: Text) -> *mut FILE => |real| spawn(real);
    fn wordexp(words: Text, result: *mut c_void, flags: i32) -> i32, if flags & WRDE_NOCMD == 0 && runs_command(words)
        => |real| spawn(real);
}

versioned_hooks! {
    fn posix_spawn | posix_spawnp[_, _, actions, ..] => |real| spawn_or_fail(actions as *const FileActions, real);
}

const WRDE_NOCMD: i32 = 1 << 2;

unsafe fn runs_command(words: Text) -> bool {
    std::ffi::CStr::from_ptr(words).to_bytes().iter().any(|byte| b"`(".contains(byte))
}

unsafe extern "C" fn execl_with(path: Text, arguments: List) -> i32 {
    execv(path, arguments)
}

unsafe extern "C" fn execlp_with(path: Text, arguments: List) -> i32 {
    execvp(path, arguments)
}

/// The environment follows the null that ends the arguments.
unsafe extern "C" fn execle_with(path: Text, arguments: List) -> i32 {
    let count = (0..).take_while(|&index| !arguments.add(index).read().is_null()).count();
    execve(path, arguments, arguments.add(count + 1).read().cast())
}

listed!(execl => execl_with);
listed!(execlp => execlp_with);
listed!(execle => execle_with);
