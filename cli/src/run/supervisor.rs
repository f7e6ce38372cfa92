//! Supervises the program as a child: forwards signals to it, and exits with its status.

use std::ffi::c_int;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{io, mem, ptr};

use rustix::process::{Resource, Rlimit, Signal, getpid, getppid, getsid, set_parent_process_death_signal, setrlimit};

pub struct Child(libc::pid_t);

fn all_signals() -> libc::sigset_t {
    // SAFETY: all zeroes is a valid set, and it is writable.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigfillset(&mut set);
        set
    }
}

/// Gives `None` in the child, which has the signal mask and dispositions that this process was given.
pub fn fork() -> io::Result<Option<Child>> {
    let parent = getpid();
    // SAFETY: the command has one thread, and the sets outlive the calls.
    unsafe {
        let mut mask = mem::zeroed();
        libc::sigprocmask(libc::SIG_BLOCK, &all_signals(), &mut mask);
        // While SIGCHLD is ignored, the kernel discards a child's status.
        let disposition = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        match libc::fork() {
            -1 => return Err(io::Error::last_os_error()),
            0 => {}
            child => return Ok(Some(Child(child))),
        }
        // SIGKILL is the one signal that cannot be passed on.
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() != Some(parent) {
            libc::raise(libc::SIGKILL);
        }
        libc::signal(libc::SIGCHLD, disposition);
        libc::sigprocmask(libc::SIG_SETMASK, &mask, ptr::null_mut());
    }
    Ok(None)
}

impl Child {
    pub fn wait(self) -> ExitStatus {
        let leads_session = getsid(None) == Ok(getpid());
        // SAFETY: all zeroes is a valid `siginfo_t`, and every pointer is to a local that outlives its call.
        unsafe {
            // Whoever reads the program's output must see it end when the program closes it.
            libc::close(0);
            libc::close(1);
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
            loop {
                let mut origin = mem::zeroed::<libc::siginfo_t>();
                let mut status = 0;
                let signal = libc::sigwaitinfo(&all_signals(), &mut origin);
                if libc::waitpid(self.0, &mut status, libc::WNOHANG) == self.0 {
                    return ExitStatus::from_raw(status);
                }
                // A terminal signals the whole group by itself, but tells only a session's leader that it has hung up.
                let is_for_us_alone = match origin.si_code {
                    ..=libc::SI_USER => origin.si_pid() != self.0,
                    _ => leads_session && signal == libc::SIGHUP,
                };
                if signal > 0 && is_for_us_alone {
                    libc::kill(self.0, signal);
                }
                if matches!(signal, libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU) {
                    deliver(signal);
                }
            }
        }
    }
}

/// Lets `signal` act on this process.
fn deliver(signal: c_int) {
    // SAFETY: all zeroes is an empty set, and it outlives the calls.
    unsafe {
        let mut only = mem::zeroed();
        libc::sigaddset(&mut only, signal);
        libc::raise(signal);
        libc::sigprocmask(libc::SIG_UNBLOCK, &only, ptr::null_mut());
        libc::sigprocmask(libc::SIG_BLOCK, &only, ptr::null_mut());
    }
}

pub fn end_as(status: ExitStatus) -> ! {
    if let Some(signal) = status.signal() {
        // A core dump of this process would replace the program's.
        let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
        // SAFETY: SIG_DFL is a valid disposition, and runs none of this process's code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
        deliver(signal);
    }
    std::process::exit(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)))
}
