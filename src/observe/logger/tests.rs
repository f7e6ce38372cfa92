use std::ffi::CString;
use std::fs::{Permissions, hard_link, read_to_string, set_permissions, write as write_file};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixDatagram;

use tempfile::TempDir;

use super::*;

/// A folder with a syslog socket of its own.
struct Host {
    folder: TempDir,
    syslog: UnixDatagram,
}

impl Host {
    fn new() -> Host {
        let folder = TempDir::new().unwrap();
        let syslog = UnixDatagram::bind(folder.path().join("syslog")).unwrap();
        syslog.set_nonblocking(true).unwrap();
        Host { folder, syslog }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn log(&self, destination: Destination, message: &str) {
        deliver(&destination, &self.path("syslog"), Level::Warning, format_args!("{message}"));
    }

    fn log_to_file(&self, name: &str, message: &str) {
        self.log(Destination::File(self.path(name)), message);
    }

    fn next_syslog_line(&self) -> String {
        let mut line = [0; 2 * LINE_CAPACITY];
        let length = self.syslog.recv(&mut line).unwrap();
        String::from_utf8(line[..length].to_vec()).unwrap()
    }
}

fn label() -> String {
    format!("sidelane[{}]: warning:", std::process::id())
}

#[test]
fn by_default_only_errors_and_warnings_are_enabled() {
    let enabled = |level| log::Log::enabled(&Options::default(), &log::Metadata::builder().level(level).build());
    assert_eq!([log::Level::Error, log::Level::Warn, log::Level::Info].map(enabled), [true, true, false]);
}

#[test]
fn a_syslog_line_has_its_priority_and_tag() {
    let host = Host::new();
    host.log(Destination::Syslog, "hello");
    assert_eq!(host.next_syslog_line(), format!("<12>{} hello\n", label()));
}

#[test]
fn a_stalled_syslog_drops_lines_and_does_not_block() {
    let host = Host::new();
    let send = || send_to_syslog(&host.path("syslog"), Level::Error, format_args!("x"));
    assert_eq!((0..100_000).find_map(|_| send().err()), Some(Errno::AGAIN));
}

#[test]
fn lines_are_appended_to_a_file_that_only_its_owner_reads() {
    let host = Host::new();
    host.log_to_file("log", "one");
    host.log_to_file("log", "two");
    let text = read_to_string(host.path("log")).unwrap();
    let messages: Vec<_> = text.lines().map(|line| line.split_once("Z ").unwrap().1).collect();
    assert_eq!(messages, [format!("{} one", label()), format!("{} two", label())]);
    assert_eq!(host.path("log").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_linked_file_is_left_alone_and_the_line_goes_to_syslog() {
    let host = Host::new();
    write_file(host.path("other"), "").unwrap();
    symlink("other", host.path("soft")).unwrap();
    hard_link(host.path("other"), host.path("hard")).unwrap();
    for (name, why) in [("soft", "a symbolic link"), ("hard", "a single name")] {
        host.log_to_file(name, "hello");
        let line = host.next_syslog_line();
        assert!(line.contains("hello") && line.contains(why), "{line}");
    }
    assert_eq!(read_to_string(host.path("other")).unwrap(), "");
}

#[test]
fn another_users_file_is_refused() {
    let host = Host::new();
    let file = open_file(&host.path("log")).unwrap();
    assert_eq!(check_file(&file, geteuid().as_raw() + 1), Err(Refusal::ForeignOwner));
}

#[test]
fn the_log_folder_must_be_private() {
    let host = Host::new();
    let user = geteuid().as_raw();
    let open =
        |name, user| open_private_folder(&CString::new(host.path(name).as_os_str().as_bytes()).unwrap(), user).err();
    assert_eq!(open("folder", user), None);
    assert_eq!(open("folder", user + 1), Some(Refusal::SharedFolder));
    symlink("folder", host.path("link")).unwrap();
    assert!(open("link", user).is_some());
    set_permissions(host.path("folder"), Permissions::from_mode(0o777)).unwrap();
    assert_eq!(open("folder", user), Some(Refusal::SharedFolder));
}

#[test]
fn a_message_cannot_forge_a_line_or_drive_a_terminal() {
    let host = Host::new();
    host.log(Destination::Syslog, "a\nb\x1b[2J\u{202e}");
    assert!(host.next_syslog_line().ends_with("a\\nb\\u{1b}[2J\\u{202e}\n"));
}

#[test]
fn a_long_message_is_cut_at_a_character_and_keeps_its_newline() {
    let host = Host::new();
    for padding in ["", "x", "xx"] {
        host.log(Destination::Syslog, &format!("{padding}{}", "\u{20ac}".repeat(1000)));
        let line = host.next_syslog_line();
        assert!(line.ends_with("\u{20ac}\n") && line.len() <= LINE_CAPACITY);
    }
}

#[test]
fn errno_survives_a_line() {
    let host = Host::new();
    let logger = Options { destination: Destination::File(host.path("log")), ..Options::default() };
    let spoiler = fmt::from_fn(|out| write!(out, "{}", std::fs::metadata("/dev/null/x").is_err()));
    assert!(std::fs::metadata("").is_err());
    log::Log::log(&logger, &log::Record::builder().level(log::Level::Error).args(format_args!("{spoiler}")).build());
    assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::ENOENT));
    assert!(std::fs::read_to_string(host.path("log")).unwrap().ends_with("true\n"));
}

#[test]
fn time_stamps_follow_the_calendar() {
    for (seconds, expected) in [
        (0, "1970-01-01T00:00:00.000042Z"),
        (951_868_799, "2000-02-29T23:59:59.000042Z"),
        (1_735_689_599, "2024-12-31T23:59:59.000042Z"),
        (4_107_542_400, "2100-03-01T00:00:00.000042Z"),
    ] {
        assert_eq!(Utc(std::time::UNIX_EPOCH + std::time::Duration::new(seconds, 42_999)).to_string(), expected);
    }
}
