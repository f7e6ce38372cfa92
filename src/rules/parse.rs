//! The grammar: one statement a line.

use std::net::IpAddr;
use std::vec::Drain;

use super::address::{Hosts, Ports, decimal, is_host_name};
use super::mistake::{Flaw, Mistake, Quoted, keyword};
use super::space::is_space;
use super::words::{Word, Words, lines};
use super::{Program, Role, Rule, Verdict};
use crate::observe::logger::Destination;
use crate::observe::text::is_control;

const USE_FORM: &str = "a rule reads `use VERDICT ROLE PROGRAM ADDRESS:PORT`, as in `use both server * *:*`";

/// Gives a host name's addresses, or says why it has none.
pub type Resolver<'a> = dyn FnMut(&str) -> Result<Vec<IpAddr>, String> + 'a;

/// What a line asks for. One `log` line may give several.
#[derive(Debug)]
pub enum Statement<'a> {
    Rule(Rule),
    LogLevel(u8),
    LogDestination(Destination),
    /// The caller validates the name and the value, with the code that it uses for variables.
    Set {
        name: Word<'a>,
        value: Word<'a>,
    },
}

/// Parses a whole file, a line at a time. It goes on after a mistake, so that all of them show at once.
pub fn parse<'a>(
    text: &'a str,
    resolve: &mut Resolver,
    mut take_line: impl FnMut(Drain<Statement<'a>>, Drain<Mistake>),
) {
    let mut parser = Parser { statements: Vec::new(), mistakes: Vec::new(), resolve };
    for words in lines(text) {
        parser.line(words);
        take_line(parser.statements.drain(..), parser.mistakes.drain(..));
    }
}

#[derive(Clone, Copy)]
enum Opening {
    Use,
    Log,
    Set,
    Jdk(Role),
}

const OPENINGS: &[(&str, Opening)] = &[
    ("use", Opening::Use),
    ("log", Opening::Log),
    ("set", Opening::Set),
    ("bind", Opening::Jdk(Role::Server)),
    ("connect", Opening::Jdk(Role::Client)),
];
const VERDICTS: &[(&str, Verdict)] =
    &[("sdp", Verdict::Sdp), ("tcp", Verdict::Tcp), ("both", Verdict::Both), ("eager", Verdict::Eager)];
const ROLES: &[(&str, Role)] =
    &[("server", Role::Server), ("listen", Role::Server), ("client", Role::Client), ("connect", Role::Client)];

#[derive(Clone, Copy)]
enum LogOption {
    Destination,
    MinLevel,
}

#[derive(Clone, Copy)]
enum LogTarget {
    Stderr,
    Syslog,
    File,
}

const LOG_OPTIONS: &[(&str, LogOption)] =
    &[("destination", LogOption::Destination), ("min-level", LogOption::MinLevel)];
const LOG_TARGETS: &[(&str, LogTarget)] =
    &[("stderr", LogTarget::Stderr), ("syslog", LogTarget::Syslog), ("file", LogTarget::File)];

/// A method that returns `None` has recorded why, unless the line was empty.
struct Parser<'a, 'r, 'f> {
    statements: Vec<Statement<'a>>,
    mistakes: Vec<Mistake>,
    resolve: &'r mut Resolver<'f>,
}

impl<'a> Parser<'a, '_, '_> {
    fn line(&mut self, mut words: Words<'a>) -> Option<()> {
        let is_garbled = |c| c == char::REPLACEMENT_CHARACTER || (is_control(c) && !is_space(c));
        let is_plain = words.rest().text.bytes().fold(true, |plain, byte| plain & (b' '..=b'~').contains(&byte));
        if !is_plain && words.rest().text.contains(is_garbled) {
            let word = words.find(|word| word.text.contains(is_garbled))?;
            let cause = format_args!("{} holds a control character or bytes that are not UTF-8", Quoted(word.text));
            return self.reject(word, Flaw::new(cause, "retype the word, and save the file as UTF-8"));
        }
        let first = words.next()?;
        if first.text.starts_with(['/', ';']) {
            let cause = format_args!("unknown statement {}", Quoted(first.text));
            return self.reject(first, Flaw::new(cause, "a comment starts with `#`"));
        }
        match self.field(first, |text| keyword(text, "statement", OPENINGS))? {
            Opening::Use => self.use_rule(words),
            Opening::Jdk(role) => self.jdk_rule(role, words),
            Opening::Log => self.log(words),
            Opening::Set => self.set(words),
        }
    }

    fn use_rule(&mut self, mut words: Words<'a>) -> Option<()> {
        let verdict = self.next(&mut words, "verdict", USE_FORM)?;
        let verdict = self.field(verdict, |text| keyword(text, "verdict", VERDICTS));
        let role = self.next(&mut words, "role", USE_FORM)?;
        let role = self.field(role, |text| keyword(text, "role", ROLES));
        let program = self.next(&mut words, "program", USE_FORM)?;
        if program.text.contains(':') && words.rest().text.is_empty() {
            let fix = "write a program name, or `*` for every program, before the address";
            return self.reject(program, Flaw::new("the program is missing", fix));
        }
        let line = program.line;
        let program = self.field(program, Program::parse);
        let endpoint = self.next(&mut words, "address", USE_FORM)?;
        let (hosts, ports) = self.endpoint(endpoint)?;
        self.end(&words)?;
        let rule = Rule { verdict: verdict?, role: role?, program: program?, hosts: hosts?, ports: ports?, line };
        self.statements.push(Statement::Rule(rule));
        Some(())
    }

    /// The last colon starts the port, unless what follows it shows that it is part of an IPv6 address.
    fn endpoint(&mut self, endpoint: Word<'a>) -> Option<(Option<Hosts>, Option<Ports>)> {
        if let Some((hosts, ports)) = endpoint.text.rfind(':').map(|colon| endpoint.split_around(colon)) {
            let parsed = Hosts::parse(hosts.text);
            if (parsed.is_ok() && !ports.text.contains('/')) || Hosts::parse(endpoint.text).is_err() {
                return Some((self.field(hosts, |_| parsed), self.field(ports, Ports::parse)));
            }
        }
        let cause = format_args!("{} has no port", Quoted(endpoint.text));
        self.reject(endpoint, Flaw::new(cause, "add `:PORT`, or `:*` for every port, with no space"))
    }

    fn jdk_rule(&mut self, role: Role, mut words: Words<'a>) -> Option<()> {
        let form = "a JDK line reads `bind ADDRESS PORT` or `connect ADDRESS PORT`, as in `connect 192.0.2.0/24 *`";
        let host = self.next(&mut words, "address", form)?;
        let ports = self.next(&mut words, "port", form)?;
        // Checked before the look-up, so that a stray sentence starting with "connect" is not sent to the name server.
        self.end(&words)?;
        let hosts = if is_host_name(host.text) { self.look_up(host) } else { self.field(host, Hosts::parse) };
        let ports = self.field(ports, Ports::parse);
        let verdict = Verdict::Sdp;
        let program = Program::Any;
        let rule = Rule { verdict, role, program, hosts: hosts?, ports: ports?, line: host.line };
        self.statements.push(Statement::Rule(rule));
        Some(())
    }

    fn look_up(&mut self, host: Word<'a>) -> Option<Hosts> {
        match (self.resolve)(host.text) {
            Ok(addresses) => Some(Hosts::Named { name: host.text.into(), addresses: addresses.into() }),
            Err(why) => {
                let cause = format_args!("cannot resolve {}: {why}", Quoted(host.text));
                self.reject(host, Flaw::new(cause, "check the name, or write the host's address"))
            }
        }
    }

    fn log(&mut self, mut words: Words<'a>) -> Option<()> {
        loop {
            let statement = match self.keyword(&mut words, "log option", LOG_OPTIONS)? {
                LogOption::MinLevel => Statement::LogLevel(self.log_level(&mut words)?),
                LogOption::Destination => Statement::LogDestination(self.log_destination(&mut words)?),
            };
            self.statements.push(statement);
            if words.rest().text.is_empty() {
                return Some(());
            }
        }
    }

    fn log_level(&mut self, words: &mut Words<'a>) -> Option<u8> {
        let fix = "write a number from 1 (everything) to 9 (errors only), or 10 for silence";
        let level = self.next(words, "level", fix)?;
        self.field(level, |text| {
            decimal(text).ok_or_else(|| Flaw::new(format_args!("{} is not a log level", Quoted(text)), fix))
        })
    }

    fn log_destination(&mut self, words: &mut Words<'a>) -> Option<Destination> {
        Some(match self.keyword(words, "log destination", LOG_TARGETS)? {
            LogTarget::Stderr => Destination::Stderr,
            LogTarget::Syslog => Destination::Syslog,
            LogTarget::File => Destination::File(self.next(words, "file name", "write `file NAME`")?.text.into()),
        })
    }

    fn set(&mut self, mut words: Words<'a>) -> Option<()> {
        let form = "a setting reads `set NAME VALUE`, as in `set ring-size 1M`";
        let name = self.next(&mut words, "setting's name", form)?;
        if name.text.contains('=') || words.rest().text.starts_with('=') {
            return self.reject(name, Flaw::new("a setting takes no `=`", form));
        }
        // The value is all the rest, so that a space may stand before its unit.
        let value = words.rest();
        self.next(&mut words, "value", form)?;
        self.statements.push(Statement::Set { name, value });
        Some(())
    }

    fn next(&mut self, words: &mut Words<'a>, what: &str, fix: &str) -> Option<Word<'a>> {
        words.next().or_else(|| self.reject(words.rest(), Flaw::new(format_args!("the {what} is missing"), fix)))
    }

    fn keyword<T: Copy>(&mut self, words: &mut Words<'a>, what: &str, choices: &[(&str, T)]) -> Option<T> {
        let word = words.next().unwrap_or(words.rest());
        self.field(word, |text| keyword(text, what, choices))
    }

    fn end(&mut self, words: &Words<'a>) -> Option<()> {
        let extra = words.rest();
        if extra.text.is_empty() {
            return Some(());
        }
        let cause = format_args!("unexpected {} after the rule", Quoted(extra.text));
        let fix = match extra.text.eq_ignore_ascii_case("eager") {
            true => "`eager` is a verdict, as in `use eager client * *:6379`",
            false => "write one statement a line, and start a comment with `#`",
        };
        self.reject(extra, Flaw::new(cause, fix))
    }

    fn field<T>(&mut self, word: Word<'a>, parse: impl FnOnce(&str) -> Result<T, Flaw>) -> Option<T> {
        parse(word.text).map_or_else(|flaw| self.reject(word, flaw), Some)
    }

    fn reject<T>(&mut self, word: Word<'a>, flaw: Flaw) -> Option<T> {
        self.mistakes.push(word.blame(flaw));
        None
    }
}
