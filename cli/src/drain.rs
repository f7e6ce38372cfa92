//! `sidelane drain` and `sidelane resume`.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Write};
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Gid, Uid};
use sidelane_core::observe::text::Printable;
use sidelane_core::sys::{Errno, drain_mark};

use crate::filter::Filter;
use crate::process::{self, Networks, Process};
use crate::totals::ProcessTotals;

/// A background thread restarts at each change of credentials, and a server may fork while it is being drained.
const TRIES: usize = 3;

#[derive(clap::Args)]
#[command(arg_required_else_help = true)]
pub struct Args {
    /// The processes. With none, the filters pick among all; `--preloaded` picks all that have the library
    #[arg(value_name = "PID")]
    pids: Vec<i32>,
    #[command(flatten)]
    filter: Filter,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Drain,
    Resume,
}

struct Outcome {
    pid: i32,
    name: String,
    result: Result<()>,
}

impl Order {
    /// A resume also covers a process without the library that has inherited the mark, since its children would too.
    fn concerns(self, process: &Process) -> bool {
        process.has_library() || (self == Self::Resume && drain_mark::is_on(process.pid) == Ok(true))
    }
}

pub fn run(Args { pids, filter }: Args, order: Order) -> Result<()> {
    let pids = [pids, filter.pid.clone()].concat();
    ensure!(!pids.is_empty() || filter != Filter::default(), "name a process, or give a filter such as --preloaded");
    filter.warn_of_reason();
    let mut seen = BTreeSet::new();
    let mut outcomes = Vec::new();
    let is_sweep = pids.is_empty();
    for _ in 0..if is_sweep { TRIES } else { 1 } {
        let processes = process::open_all(&pids)?;
        let mut networks = Networks::default();
        // All are picked first, since draining one changes the lanes and the reasons of its peers.
        let is_picked = |process: &&Process| {
            seen.insert(process.pid)
                && (!is_sweep || order.concerns(process))
                && filter.picks(process, networks.of(process))
        };
        let picked: Vec<_> = processes.iter().filter(is_picked).collect();
        if picked.is_empty() && outcomes.is_empty() {
            filter.warn_of_program(&processes, &[]);
            bail!("no process with the library matches");
        }
        outcomes.extend(carry_out(order, &picked));
    }
    // A process that has ended meanwhile needs nothing more.
    outcomes.retain(|outcome| outcome.result.is_ok() || !is_sweep || Process::open(outcome.pid).is_ok());
    tell(order, &outcomes)
}

fn carry_out(order: Order, processes: &[&Process]) -> Vec<Outcome> {
    let marks: Vec<_> = processes.iter().map(|process| mark(order, process)).collect();
    // A background thread that starts from now on reads the mark itself. Those that already run must be told.
    let mut networks = Networks::default();
    let finish = |(process, mark): (&&Process, Result<()>)| Outcome {
        pid: process.pid,
        name: process.short_name(),
        result: mark.and_then(|()| call(order, process.pid, &mut networks)),
    };
    processes.iter().zip(marks).map(finish).collect()
}

/// Prints the outcomes. This comes after all the work, since a closed stdout would end the command by SIGPIPE.
fn tell(order: Order, outcomes: &[Outcome]) -> Result<()> {
    let state = if order == Order::Drain { "drained" } else { "resumed" };
    for Outcome { pid, name, result } in outcomes {
        match result {
            Ok(()) => writeln!(io::stdout(), "{pid} {}: {state}", Printable(name))?,
            Err(error) => eprintln!("sidelane: {}", Printable(format_args!("{pid} {name}: {error:#}"))),
        }
    }
    let failures = outcomes.iter().filter(|outcome| outcome.result.is_err()).count();
    ensure!(failures == 0, "failed for {failures} of {} processes", outcomes.len());
    Ok(())
}

fn mark(order: Order, process: &Process) -> Result<()> {
    ensure!(order.concerns(process), "it does not have the library loaded");
    set_mark(process, order == Order::Drain).context("cannot set its limit on file locks, which is the mark")
}

fn call(order: Order, pid: i32, networks: &mut Networks) -> Result<()> {
    let mut answer = Ok(None);
    for _ in 0..TRIES {
        let process = Process::open(pid)?;
        answer = ProcessTotals::of(&process, networks.of(&process));
        if !answer.as_ref().is_err_and(is_hang_up) {
            break;
        }
        *networks = Networks::default();
    }
    match answer {
        Ok(Some(ProcessTotals { totals, .. })) if totals.drained != (order == Order::Drain) => {
            bail!("it has changed the mark back")
        }
        Ok(_) => Ok(()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            bail!("it does not answer, and will follow once it runs again")
        }
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            bail!("it is in another network namespace, and may be slow to follow; run this there, or as root")
        }
        Err(error) => Err(error.into()),
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof)
}

/// In a container root often lacks CAP_SYS_RESOURCE. A thread with the process's own real ids does not need it.
fn set_mark(process: &Process, is_wanted: bool) -> io::Result<()> {
    let set = || drain_mark::set(process.pid, is_wanted).map_err(|Errno(error)| io::Error::from_raw_os_error(error));
    let as_owner = |(user, group)| {
        rustix::thread::set_thread_res_gid(Gid::from_raw(group), None, None)?;
        rustix::thread::set_thread_res_uid(Uid::from_raw(user), None, None)?;
        set()
    };
    set().or_else(|error| match process.owner().filter(|_| error.kind() == ErrorKind::PermissionDenied) {
        Some(owner) => {
            thread::scope(|scope| scope.spawn(|| as_owner(owner)).join().expect("it only makes system calls"))
        }
        None => Err(error),
    })
}
