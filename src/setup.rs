//! What is the same for all of a process's connections.

#![allow(unsafe_code, reason = "reads libc's environment")]

use std::ffi::{CStr, CString, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8};

use once_cell::race::{OnceBool, OnceBox};

use crate::config::{self, Config, LaneChoice, Misspelling, Settings};
use crate::durations::{self, Timeouts};
use crate::observe::logger;
use crate::observe::text::Printable;
use crate::rules::{Role, Verdict};
use crate::stream::{Policy, Start};
use crate::sys::fd::Fd;
use crate::sys::loader::Object;
use crate::sys::thread::Section;
use crate::sys::{allocator, drain_mark, fd, memory_file, private, process};
use crate::transport::{self, Endpoints};
use crate::wire::Reason;
use crate::wire::inspect::VETO_PREFIX;
use crate::{raw_calls, symbol};

/// The program's name and our variables, from before `main` could clear or overwrite them.
struct Launch {
    program: Vec<u8>,
    variables: Vec<(Vec<u8>, Vec<u8>)>,
}

pub struct Setup {
    config: Result<Config, config::Error>,
    interposer: Option<&'static CStr>,
    second_copy: Option<Object>,
    pub settings: Settings,
    pub report: Option<CString>,
}

static LAUNCH: OnceBox<Launch> = OnceBox::new();
static SETUP: OnceBox<Setup> = OnceBox::new();
// Each of these stands alone, and guards no other memory.
static PID: AtomicI32 = AtomicI32::new(0);
static VETO: AtomicU8 = AtomicU8::new(0);
static IS_CONFINED: AtomicBool = AtomicBool::new(false);
static IS_DRAINED: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    static program_invocation_short_name: *const libc::c_char;
    static environ: *const *const libc::c_char;
}

fn launch() -> &'static Launch {
    LAUNCH.get_or_init(|| {
        note_pid();
        let ours = |entry: &[u8]| {
            [&b"SIDELANE_"[..], b"LIBSDP_", b"SIMPLE_LIBSDP", b"ALWAYS_USE_SDP"]
                .iter()
                .any(|start| entry.starts_with(start))
        };
        // SAFETY: libc keeps both as null or as NUL-terminated strings, and ends the list with a null.
        unsafe {
            let text = |string: *const libc::c_char| (!string.is_null()).then(|| CStr::from_ptr(string).to_bytes());
            // A set-user-ID program's caller must not make it read, or append to, a file of their choice.
            let trusted = !environ.is_null() && libc::getauxval(libc::AT_SECURE) == 0;
            let entries = (0..).take_while(|_| trusted).map_while(|index| text(*environ.add(index)));
            let variables = entries.filter(|entry| ours(entry)).filter_map(|entry| {
                let split = entry.iter().position(|&byte| byte == b'=')?;
                Some((entry[..split].to_vec(), entry[split + 1..].to_vec()))
            });
            Box::new(Launch {
                program: text(program_invocation_short_name).unwrap_or_default().to_vec(),
                variables: variables.collect(),
            })
        }
    })
}

/// Call this as early as possible.
pub fn remember_launch() {
    launch();
}

pub fn program() -> &'static [u8] {
    &launch().program
}

/// One of our variables, as it was when the program started.
pub fn variable(name: &str) -> Option<OsString> {
    let found = launch().variables.iter().find(|variable| variable.0 == name.as_bytes());
    found.map(|variable| OsString::from_vec(variable.1.clone()))
}

/// The process that the library's memory describes.
#[inline]
pub fn pid() -> i32 {
    PID.load(Relaxed)
}

pub fn note_pid() {
    PID.store(process::id(), Relaxed);
}

/// Whether the library must leave the caller to itself. It is confined, or a child that no fork handler ran for. Such a
/// child may share its parent's memory, and may have no thread-local storage, so ask this before touching any.
pub fn stands_aside() -> bool {
    if pid() == 0 {
        note_pid();
    }
    is_confined() || pid() != process::id()
}

/// Whether a later library hooks the calls that a lane would serve. It expects to see them all, as a fiber library does.
pub fn is_interposed() -> bool {
    static IS_SO: OnceBool = OnceBool::new();
    IS_SO.get_or_init(|| interposer().is_some())
}

/// The name of that library, which is empty if the loader does not know it.
fn interposer() -> Option<&'static CStr> {
    macro_rules! definitions {
        ($($name:ident)*) => { [$(symbol!($name)),*] };
    }
    let second_copy = second_copy();
    definitions!(read readv recv recvfrom recvmsg write writev send sendto sendmsg poll select epoll_wait)
        .into_iter()
        .map(|next| Object::at(next))
        .find(|home| !home.is_some_and(|home| home.is_libc() || Some(home) == second_copy))
        .map(|home| home.map_or(c"", |home| home.name()))
}

/// This library as it is loaded from another path, or this one if there is none.
fn second_copy() -> Option<Object> {
    Object::at(symbol!(sidelane_instance))
}

/// Whether code in the process can reach a socket past the hooks. If so, all later connections are vetoed.
///
/// The first call takes milliseconds, and so may one after a dlopen. The caller must hold none of the library's locks.
pub fn has_raw_calls() -> bool {
    let setup = get();
    let has_some = !setup.settings.trusts_raw_calls && raw_calls::scan(setup.second_copy).is_some();
    if has_some {
        let _ = VETO.compare_exchange(0, Reason::RawCalls as u8, Relaxed, Relaxed);
    }
    has_some
}

/// Keeps all later connections on TCP.
pub fn veto(reason: Reason) {
    VETO.store(reason as u8, Relaxed);
}

/// Tells `sidelane stat` of a veto under which there is no background thread to ask.
pub fn show_veto(reason: Reason) {
    let _section = Section::enter();
    let _ = memory_file::show_in_maps(&[VETO_PREFIX, reason.name()].concat());
}

pub fn vetoed() -> Option<Reason> {
    let lacks_resources = || private::is_crowded() || allocator::is_starved();
    Reason::from_code(VETO.load(Relaxed)).or_else(|| lacks_resources().then_some(Reason::NoResources))
}

/// Whether the process is to have no lanes for now, as of the last [`reread_drain_mark`].
pub fn is_drained() -> bool {
    IS_DRAINED.load(Relaxed)
}

/// Returns whether [`is_drained`] has changed. Where the mark cannot be read, it stays as it is.
pub fn reread_drain_mark() -> bool {
    drain_mark::is_on(drain_mark::OWN).is_ok_and(|is_on| IS_DRAINED.swap(is_on, Relaxed) != is_on)
}

/// From here on the library follows no socket, and makes no system call that it can do without.
pub fn note_confinement() {
    IS_CONFINED.store(true, Relaxed);
    crate::sys::fault::retire();
    #[cfg(feature = "churn")]
    crate::sys::jitter::stop();
}

#[inline]
pub fn is_confined() -> bool {
    IS_CONFINED.load(Relaxed)
}

/// The configuration, which is read at the first socket.
#[inline]
pub fn get() -> &'static Setup {
    SETUP.get_or_init(load)
}

#[cold]
fn load() -> Box<Setup> {
    let _section = Section::enter();
    #[cfg(feature = "churn")]
    if let Some(seed) = variable("SIDELANE_CHURN") {
        let seed = seed.to_string_lossy().parse().expect("SIDELANE_CHURN is a number");
        crate::sys::jitter::start(seed, variable("SIDELANE_CHURN_FAULTS").is_some());
    }
    let interposer = is_interposed().then(interposer).flatten();
    if interposer.is_some() {
        veto(Reason::Interposed);
        show_veto(Reason::Interposed);
    }
    let config = Config::from_variables(&variable).map(|config| config.for_program(program()));
    let report = match &config {
        Ok(config) => {
            logger::init(&config.log);
            config.report.clone().map(OsString::from)
        }
        Err(error) => {
            logger::init(&logger::Options::default());
            let _ = fd::write(Fd::STDERR, format!("sidelane: {error}; using TCP\n").as_bytes());
            variable("SIDELANE_REPORT")
        }
    };
    for misspelling in launch().variables.iter().filter_map(|variable| Misspelling::of(&variable.0)) {
        log::warn!("{misspelling}");
    }
    let settings = config.as_ref().map(|config| config.settings.clone()).unwrap_or_default();
    if settings.lane == LaneChoice::Off {
        IS_DRAINED.store(true, Relaxed);
        let _ = drain_mark::set(drain_mark::OWN, true);
    }
    reread_drain_mark();
    let report = report.and_then(|path| CString::new(path.as_bytes()).ok());
    Box::new(Setup { config, interposer, second_copy: second_copy(), settings, report })
}

impl Setup {
    /// How a connection starts, or why it stays on TCP.
    pub fn judge(&self, role: Role, address: std::net::SocketAddr, is_sdp_family: bool) -> Result<Start, Reason> {
        let verdict = match &self.config {
            _ if is_sdp_family => Some(Verdict::Sdp),
            Ok(config) => config.verdict(role, address),
            Err(_) => return Err(Reason::BadConfig),
        };
        let (word, start) = match verdict {
            None => ("no rule", Err(Reason::NoRule)),
            Some(Verdict::Tcp) => ("tcp", Err(Reason::Rule)),
            Some(Verdict::Both) if self.settings.eager => ("both", Ok(Start::Eager)),
            Some(Verdict::Both) => ("both", Ok(Start::Lazy)),
            Some(Verdict::Eager) => ("eager", Ok(Start::Eager)),
            Some(Verdict::Sdp) => ("sdp", Ok(Start::Required)),
        };
        let target = if verdict.is_some() { logger::MATCH } else { logger::NO_MATCH };
        let role = if role == Role::Client { "client" } else { "server" };
        log::debug!(target: target, "{role} {} {address}: {word}", Printable(String::from_utf8_lossy(program())));
        start.map(|start| if is_drained() { Start::Lazy } else { start })
    }

    /// What in the process's set-up has given a connection this reason.
    pub fn detail(&self, reason: Reason, endpoints: Endpoints) -> Option<String> {
        match (reason, &self.config) {
            (Reason::BadConfig, Err(error)) => Some(error.to_string()),
            (Reason::Rule | Reason::NoRule, Ok(config)) => {
                config.place_of(config.decide(endpoints.role, endpoints.in_order().1))
            }
            (Reason::Interposed, _) => self.interposer.map(|name| name.to_string_lossy().into_owned()),
            (Reason::RawCalls, _) => raw_calls::culprit().map(|file| file.to_string_lossy().into_owned()),
            _ => None,
        }
    }

    /// Whether the rules want lanes for connections that are accepted at this address.
    pub fn wants_lanes_at(&self, address: std::net::SocketAddr) -> bool {
        let verdict = self.config.as_ref().ok().and_then(|config| config.verdict(Role::Server, address));
        verdict.is_some_and(|verdict| verdict != Verdict::Tcp)
    }

    /// See [`Config::may_wait_on`].
    pub fn may_wait_on(&self, port: u16) -> bool {
        self.config.as_ref().is_ok_and(|config| config.may_wait_on(port))
    }

    pub fn policy(&self, start: Start, endpoints: Option<Endpoints>) -> Policy {
        let settings = &self.settings;
        // A lane across a network takes several round trips, and loads libraries the first time.
        let is_quick = endpoints.is_some_and(|ends| transport::is_quick(settings.lane, &ends));
        let slowness = if is_quick { 1 } else { 10 };
        let timeouts = |Timeouts { switch, stall, end }| Timeouts {
            switch,
            stall: settings.stall_time.unwrap_or(stall),
            end: settings.stall_time.map_or(end, |time| time / 10),
        };
        let timeouts_on_host = timeouts(durations::ON_HOST);
        Policy {
            start,
            first_wait: if start == Start::Required {
                settings.handshake_timeout
            } else {
                settings.eager_wait * slowness
            },
            timeouts: if is_quick { timeouts_on_host } else { timeouts(durations::ON_NETWORK) },
            timeouts_on_host,
            handshake_timeout: settings.handshake_timeout,
            ring_size: settings.ring_size,
            switch_bytes: settings.switch_bytes,
            switch_calls: settings.switch_calls,
            switch_age: settings.switch_age,
        }
    }
}
