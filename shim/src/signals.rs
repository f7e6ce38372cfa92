//! Setting signal handlers.

use libc::sighandler_t;
use sidelane_core::next;
use sidelane_core::process::signals::{self, Flavour};

hooks! {
    fn sigaction | __sigaction(signal: i32, new: *const libc::sigaction, old: *mut libc::sigaction) -> i32 => |_| {
        let before = signals::set_action(signal, new.as_ref().copied())?;
        if let Some(old) = old.as_mut() {
            *old = before;
        }
        Ok(0)
    };
    fn signal | bsd_signal | ssignal(signal: i32, handler: sighandler_t) -> isize
        => |_| signals::set_handler(signal, handler, Flavour::Bsd);
    fn sysv_signal | __sysv_signal(signal: i32, handler: sighandler_t) -> isize
        => |_| signals::set_handler(signal, handler, Flavour::SystemV);
    fn siginterrupt(signal: i32, interrupts: i32) -> i32 => |_| signals::set_interrupting(signal, interrupts != 0);
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sigset(signal: i32, handler: sighandler_t) -> sighandler_t {
    signals::set_disposition(signal, || next!(sigset(i32, sighandler_t) -> sighandler_t)(signal, handler))
}
