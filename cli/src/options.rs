//! The options that `run`, `ttcp` and `doctor` share. Each one only sets a variable.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use sidelane_core::config::{Config, Misspelling};

use crate::launch::Environment;
use crate::warn;

#[derive(clap::Args)]
#[group(id = "lane_options")]
#[command(next_help_heading = "Lane options")]
pub struct LaneOptions {
    /// The rule file [default: $SIDELANE_CONFIG, $LIBSDP_CONFIG_FILE, /etc/sidelane.conf, /etc/libsdp.conf, /etc/ofed/libsdp.conf]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Which lane to use; auto is shm for a peer on this host, else rdma; off starts the program drained
    #[arg(long, value_parser = ["auto", "rdma", "shm", "off"], ignore_case = true)]
    lane: Option<String>,
    /// Buffer the first bytes briefly for the lane, so that even tiny exchanges use it
    #[arg(long)]
    eager: bool,
    /// Append one JSON line to FILE for each connection that closes
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

impl LaneOptions {
    /// The variables that these options set.
    pub fn variables(&self) -> Result<Environment> {
        let mut environment = Environment::default();
        if let Some(lane) = &self.lane {
            environment.set("SIDELANE_LANE", lane);
        }
        if self.eager {
            environment.set("SIDELANE_EAGER", "1");
        }
        let files =
            [("SIDELANE_CONFIG", &self.config), ("LIBSDP_CONFIG_FILE", &None), ("SIDELANE_REPORT", &self.report)];
        for (variable, option) in files {
            // Absolute, since the program's children read the variables again, perhaps from another directory.
            let inherited = || environment.get(variable).filter(|value| !value.is_empty()).map(PathBuf::from);
            if let Some(path) = option.clone().or_else(inherited) {
                environment.set(variable, path::absolute(path).context("cannot find the current directory")?);
            }
        }
        Ok(environment)
    }

    /// The environment that preloads the library with these options.
    ///
    /// Fails on whatever the library would reject, because there a mistake can only mean a fall back to TCP.
    pub fn environment(&self) -> Result<Environment> {
        let mut environment = self.variables()?;
        if let Some(report) = Config::from_variables(&|name| environment.get(name))?.report {
            check_writable(&report).with_context(|| format!("cannot write the report to {}", report.display()))?;
        }
        environment.preload()?;
        Ok(environment)
    }

    /// Warns of settings that are valid, but almost surely not what the user meant.
    pub fn warn_of_slips(&self) -> Result<()> {
        misspellings().for_each(warn);
        let environment = self.variables()?;
        if let Some(complaint) = lack_of_lanes(&Config::from_variables(&|name| environment.get(name))?) {
            warn(format_args!(
                "{complaint}; add `use both server * *:*` and `use both client * *:*` above any rule that hides them"
            ));
        }
        Ok(())
    }
}

pub fn misspellings() -> impl Iterator<Item = Misspelling> {
    env::vars_os().filter_map(|(name, _)| Misspelling::of(name.as_bytes()))
}

/// Says so if the rule file keeps every connection on TCP.
pub fn lack_of_lanes(config: &Config) -> Option<String> {
    let file = config.file().filter(|_| !config.allows_a_lane())?;
    Some(format!("no rule in {} can give a lane, so every connection stays on TCP", file.display()))
}

/// Only checks access: the library creates the file.
fn check_writable(file: &Path) -> Result<()> {
    ensure!(!file.is_dir(), "it is a directory");
    let target = if file.exists() { file } else { file.parent().unwrap_or(file) };
    let target = CString::new(target.as_os_str().as_bytes())?;
    // SAFETY: the path is NUL-terminated and outlives the call.
    ensure!(unsafe { libc::access(target.as_ptr(), libc::W_OK) } == 0, io::Error::last_os_error());
    Ok(())
}
