//! Builds a configuration from a file and from variables, and gathers every problem on the way.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{self, Path, PathBuf};

use super::error::{Error, Problem};
use super::settings::{SETTERS, variable_for};
use super::{Config, file};
use crate::observe::logger::Destination;
use crate::rules::{self, Flaw, Mistake, Resolver, Statement, keyword};

/// Gives a variable's value.
pub type Variables<'a> = dyn Fn(&str) -> Option<OsString> + 'a;

/// Mistakes beyond this many are only counted, to bound the memory that a bad file costs each preloaded process.
const MOST_LISTED: usize = 100;

#[derive(Default)]
pub(super) struct Loader {
    config: Config,
    problems: Vec<Problem>,
    unlisted: usize,
}

impl Loader {
    /// Reads the file that the variables name, or else the first of `defaults`, and then the variables themselves.
    pub fn environment(mut self, variables: &Variables, defaults: &[&str]) -> Loader {
        // `NAME= program` is the shell's way to clear a variable for one command.
        let value = |name: &str| variables(name).filter(|value| !value.is_empty());
        let named = value("SIDELANE_CONFIG").or_else(|| value("LIBSDP_CONFIG_FILE")).map(PathBuf::from);
        if let Some(path) = named.or_else(|| file::first_present(defaults)) {
            self = self.file(&path, file::read_shared(&path), &mut file::resolve);
        }
        for (name, set) in SETTERS {
            let variable = variable_for(name);
            if let Some(text) = value(&variable)
                && let Err(flaw) = set(&mut self.config.settings, text.to_string_lossy().trim())
            {
                self.reject(variable, flaw);
            }
        }
        if let Some(text) = value("SIDELANE_LOG") {
            self.log_variable(&text.to_string_lossy());
        }
        self.config.report = value("SIDELANE_REPORT").map(|path| absolute(path.into()));
        // libsdp asks only whether these are set, so an empty value counts.
        self.config.forced_by = ["SIMPLE_LIBSDP", "ALWAYS_USE_SDP"].into_iter().find(|name| variables(name).is_some());
        self
    }

    pub fn file(mut self, path: &Path, content: Result<impl AsRef<[u8]>, Flaw>, resolve: &mut Resolver) -> Loader {
        let origin = path.display().to_string();
        self.config.file = Some(path.into());
        match content.and_then(|bytes| self.text(&rules::decode(bytes.as_ref(), path)?, resolve)) {
            Ok(mistakes) => self.problems.extend(mistakes.into_iter().map(|Mistake { place, flaw }| Problem {
                origin: origin.clone(),
                place: Some(place),
                flaw,
            })),
            Err(flaw) => self.reject(origin, flaw),
        }
        self
    }

    pub fn finish(self) -> Result<Config, Error> {
        if self.problems.is_empty() {
            Ok(self.config)
        } else {
            Err(Error { problems: self.problems, unlisted: self.unlisted })
        }
    }

    /// Applies the statements and gives their mistakes, or fails if this is no rule file at all.
    fn text(&mut self, text: &str, resolve: &mut Resolver) -> Result<Vec<Mistake>, Flaw> {
        if text.contains('\0') {
            return Err(Flaw::new(
                "the rule file is not text: it holds NUL bytes",
                "check the path, or save it as UTF-8",
            ));
        }
        // A host often has a line for each of its ports, and each look-up may cross the network.
        let mut answers = BTreeMap::new();
        let mut resolve_once = |host: &str| answers.entry(host.to_owned()).or_insert_with(|| resolve(host)).clone();
        let mut mistakes = Vec::new();
        rules::parse(text, &mut resolve_once, |statements, found| {
            mistakes.extend(found.chain(statements.filter_map(|statement| self.apply(statement).err())));
            self.unlisted += mistakes.drain(mistakes.len().min(MOST_LISTED)..).count();
        });
        mistakes.sort_by_key(|mistake| (mistake.place.line, mistake.place.column));
        Ok(mistakes)
    }

    fn apply(&mut self, statement: Statement) -> Result<(), Mistake> {
        match statement {
            Statement::Rule(rule) => self.config.rules.push(rule),
            Statement::LogLevel(level) => self.config.log.min_level = level,
            Statement::LogDestination(Destination::File(path)) if path.components().count() > 1 => {
                self.config.log.destination = Destination::File(absolute(path));
            }
            Statement::LogDestination(destination) => self.config.log.destination = destination,
            Statement::Set { name, value } => {
                let set = keyword(name.text, "setting", SETTERS).map_err(|flaw| name.blame(flaw))?;
                set(&mut self.config.settings, value.text).map_err(|flaw| value.blame(flaw))?;
            }
        }
        Ok(())
    }

    /// SIDELANE_LOG holds what would follow `log` in a file.
    fn log_variable(&mut self, options: &str) {
        let line = format!("log {}", options.replace(['\n', '\r'], " "));
        let flaws = match self.text(&line, &mut file::resolve) {
            Ok(mistakes) => mistakes.into_iter().map(|mistake| mistake.flaw).collect(),
            Err(flaw) => vec![flaw],
        };
        flaws.into_iter().for_each(|flaw| self.reject("SIDELANE_LOG".into(), flaw));
    }

    fn reject(&mut self, origin: String, flaw: Flaw) {
        self.problems.push(Problem { origin, place: None, flaw });
    }
}

/// The program may change its directory before the first line is written.
fn absolute(path: PathBuf) -> PathBuf {
    path::absolute(&path).unwrap_or(path)
}
