//! What `run --summary` says once the program has ended.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;
use sidelane_core::config::Config;
use sidelane_core::observe::Counts;
use sidelane_core::observe::report::Line;
use sidelane_core::observe::text::Printable;
use tempfile::TempDir;

use crate::launch::Environment;
use crate::reasons::{self, Advice, Cure};

/// How many different details of one reason are shown.
const MOST_DETAILS: usize = 3;

/// The report file that the summary is made from.
pub struct Report {
    path: PathBuf,
    /// Where this run's lines begin.
    start: u64,
    /// Removed with the report, so that a process that outlives the run cannot make the file again.
    pub folder: Option<TempDir>,
}

#[derive(Default)]
struct Group {
    connections: u64,
    bytes: Counts,
    programs: BTreeSet<String>,
    details: BTreeSet<String>,
}

impl Report {
    /// Uses the report that the user asked for, or else has the library write a temporary one.
    pub fn arrange(environment: &mut Environment) -> Result<Self> {
        if let Some(path) = Config::from_variables(&|name| environment.get(name))?.report {
            let status = fs::metadata(&path).ok();
            ensure!(
                status.as_ref().is_none_or(fs::Metadata::is_file),
                "--summary needs the report to be a regular file"
            );
            return Ok(Self { path, start: status.map_or(0, |status| status.len()), folder: None });
        }
        let report = Self::temporary().context("cannot make a temporary file for the summary")?;
        environment.set("SIDELANE_REPORT", &report.path);
        Ok(report)
    }

    /// The program may change its user, so anyone may append who knows the file's random name.
    fn temporary() -> io::Result<Self> {
        let folder = TempDir::with_prefix("sidelane-")?;
        fs::set_permissions(&folder, Permissions::from_mode(0o711))?;
        let (file, path) = tempfile::Builder::new().prefix("report-").rand_bytes(24).tempfile_in(&folder)?.keep()?;
        file.set_permissions(Permissions::from_mode(0o622))?;
        Ok(Self { path: path::absolute(path)?, start: 0, folder: Some(folder) })
    }

    fn groups(&self) -> io::Result<BTreeMap<(String, Option<String>), Group>> {
        let mut groups = BTreeMap::<_, Group>::new();
        let mut file = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(groups),
            file => file?,
        };
        file.seek(SeekFrom::Start(self.start))?;
        for line in BufReader::new(file).split(b'\n') {
            let Ok(report) = serde_json::from_slice::<Line>(&line?) else { continue };
            let group = groups.entry((report.lane.into(), report.reason.map(Into::into))).or_default();
            group.connections += 1;
            group.bytes = group.bytes.saturating_add(report.sent).saturating_add(report.received);
            group.programs.insert(report.program.into());
            group.details.extend(report.detail.filter(|_| group.details.len() < MOST_DETAILS));
        }
        Ok(groups)
    }

    pub fn summarise(self, was_killed: bool) -> String {
        let mut lines = match self.groups() {
            Ok(groups) if groups.is_empty() => vec!["no TCP connection was reported".to_owned()],
            Ok(groups) => {
                groups.iter().flat_map(|((lane, reason), group)| group.lines(lane, reason.as_deref())).collect()
            }
            Err(error) => vec![format!("cannot read {}: {error}", self.path.display())],
        };
        if was_killed {
            lines.push("a signal killed the program, so the connections that it still had are not counted".to_owned());
        }
        lines.iter().map(|line| format!("sidelane: {}\n", Printable(line))).collect()
    }
}

impl Group {
    fn lines(&self, lane: &str, reason: Option<&str>) -> Vec<String> {
        let way = if reason.is_some() && lane != "tcp" { format!("{lane}, then tcp") } else { lane.to_owned() };
        let noun = if self.connections == 1 { "connection" } else { "connections" };
        let programs = self.programs.iter().map(String::as_str).collect::<Vec<_>>().join(", ");
        let paths = self.bytes.by_path().into_iter().filter(|&(_, count)| count != 0);
        let bytes: String = paths.map(|(path, count)| format!(", {} by {path}", HumanBytes(count))).collect();
        let mut lines = vec![format!("{way}: {} {noun} of {programs}{bytes}", self.connections)];
        if let Some(reason) = reason {
            let Advice { cause, cure: Cure { cure, cost } } = reasons::advice(reason);
            lines.extend([format!("  {reason}: {cause}"), format!("  cure: {cure}"), format!("  cost: {cost}")]);
            lines.extend(self.details.iter().map(|detail| format!("  detail: {detail}")));
        }
        lines
    }
}
