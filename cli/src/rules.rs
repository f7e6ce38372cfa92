//! `sidelane rules`.

use std::env;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use sidelane_core::config::{Config, Decision};
use sidelane_core::observe::text::Printable;
use sidelane_core::rules::{Finding, Role, Verdict, lint};

use crate::options::{lack_of_lanes, misspellings};
use crate::warn;

/// Check a rule file, or ask what it decides
#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the mistakes in a rule file, and the rules that can never match
    Check {
        file: PathBuf,
        /// Print the file as it was understood, with every setting
        #[arg(long)]
        print: bool,
    },
    /// Print the verdict on a connection, then the rule that gave it
    Explain(Question),
}

#[derive(clap::Args)]
pub struct Question {
    /// The rule file [default: $SIDELANE_CONFIG, $LIBSDP_CONFIG_FILE, /etc/sidelane.conf, /etc/libsdp.conf, /etc/ofed/libsdp.conf]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The program; as in a rule, only its base name counts
    #[arg(long, value_name = "NAME")]
    program: PathBuf,
    /// Which end the program is
    #[arg(ignore_case = true)]
    role: End,
    /// A client's destination, or a server's local address
    #[arg(value_name = "ADDR:PORT", value_parser = parse_endpoint)]
    endpoint: SocketAddr,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum End {
    #[value(alias = "connect")]
    Client,
    #[value(alias = "listen")]
    Server,
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Check { file, print } => check(&file, print),
        Command::Explain(question) => explain(&question),
    }
}

fn check(path: &Path, print: bool) -> Result<()> {
    let config = Config::from_file(path)?;
    let file = Printable(path.display());
    for finding in lint(config.rules()) {
        match finding {
            Finding::Shadowed { rule, by } => eprintln!(
                "{file}:{}: warning: `{rule}` is unreachable: line {}, `{by}`, matches first; move it up or delete it",
                rule.line, by.line
            ),
            Finding::ProgramIsPath(rule) => eprintln!(
                "{file}:{}: warning: `{rule}` is unreachable: programs are matched by base name; leave the folder out",
                rule.line
            ),
            Finding::NoCatchAll(role) => eprintln!(
                "{file}: note: no catch-all {role} rule, so unmatched connections stay on TCP; \
                 for libsdp's default, end with `use both {role} * *:*`"
            ),
        }
    }
    lack_of_lanes(&config).into_iter().for_each(|complaint| eprintln!("{file}: warning: {}", Printable(complaint)));
    let mut out = io::stdout().lock();
    if print {
        config.rules().iter().try_for_each(|rule| writeln!(out, "{rule}"))?;
        writeln!(out, "log {}\n{}", Printable(&config.log), config.settings)?;
    } else {
        let count = config.rules().len();
        writeln!(out, "{file}: ok, {count} {}", if count == 1 { "rule" } else { "rules" })?;
    }
    Ok(())
}

fn explain(question: &Question) -> Result<()> {
    let Question { config, program, role, endpoint } = question;
    misspellings().for_each(warn);
    let variables = |name: &str| match config {
        Some(path) if name == "SIDELANE_CONFIG" => Some(path.into()),
        _ => env::var_os(name),
    };
    let program = program.file_name().unwrap_or(program.as_os_str());
    let config = Config::from_variables(&variables)?.for_program(program.as_bytes());
    let role = match role {
        End::Client => Role::Client,
        End::Server => Role::Server,
    };
    let decision = config.decide(role, *endpoint);
    let file = config.file().unwrap_or(Path::new("")).display();
    let why = match decision {
        Decision::Forced(variable) => format!("because {variable} is set"),
        Decision::NoFile => "because there is no rule file".to_owned(),
        Decision::Rule(rule) => format!("by {file}:{}: {rule}", rule.line),
        Decision::NoMatch => format!("because no rule in {file} matches {role} {} {endpoint}", program.display()),
    };
    Ok(writeln!(io::stdout(), "{} {}", decision.verdict().unwrap_or(Verdict::Tcp), Printable(why))?)
}

/// Takes IPv6 with brackets, or without them as in a rule.
fn parse_endpoint(text: &str) -> Result<SocketAddr, &'static str> {
    let unbracketed = || {
        let (ip, port) = text.rsplit_once(':')?;
        Some(SocketAddr::new(ip.parse::<IpAddr>().ok()?, port.parse().ok()?))
    };
    text.parse()
        .ok()
        .or_else(unbracketed)
        .ok_or("write an IP address and a port, as in 192.0.2.1:80 or [2001:db8::1]:80")
}
