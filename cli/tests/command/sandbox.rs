//! A folder with the command and a stand-in library installed in it.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;

pub struct Sandbox {
    root: TempDir,
    executable: PathBuf,
}

impl Sandbox {
    pub fn new() -> Sandbox {
        Sandbox::with_layout("bin", "bin")
    }

    pub fn with_layout(command_folder: &str, library_folder: &str) -> Sandbox {
        let root = TempDir::new_in(fs::canonicalize(env!("CARGO_TARGET_TMPDIR")).unwrap()).unwrap();
        let executable = root.path().join(command_folder).join("sidelane");
        let library = root.path().join(library_folder).join("libsidelane.so");
        for file in [&executable, &library] {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
        }
        // A copy could still be open for writing in another test's child, and fail to run with ETXTBSY.
        fs::hard_link(env!("CARGO_BIN_EXE_sidelane"), &executable).unwrap();
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/command/fake_library.c");
        assert!(Command::new("cc").args(["-shared", "-fPIC", source, "-o"]).arg(library).status().unwrap().success());
        Sandbox { root, executable }
    }

    pub fn path(&self, name: &str) -> String {
        self.root.path().join(name).to_str().unwrap().to_owned()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// `sidelane` with the space-separated `args`.
    pub fn sidelane(&self, args: &str) -> Command {
        let mut command = self.isolated(Command::new(&self.executable));
        command.args(args.split_whitespace());
        command
    }

    /// A shell script, in which `$0` is the command.
    pub fn shell(&self, script: &str) -> Command {
        let mut command = self.isolated(Command::new("sh"));
        command.args(["-c", script]).arg(&self.executable);
        command
    }

    /// Neither the caller's variables nor the machine's rule file reach the command.
    fn isolated(&self, mut command: Command) -> Command {
        command.current_dir(&self.root).env_clear().env("PATH", "/usr/bin:/bin").env("LIBSDP_CONFIG_FILE", "/dev/null");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Outcome {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Outcome { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Outcome {
    pub fn of(command: &mut Command) -> Outcome {
        command.output().unwrap().into()
    }

    /// Asserts success, and gives stdout.
    #[track_caller]
    pub fn succeeded(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    /// Asserts a failure that says `message` and leaves stdout empty.
    #[track_caller]
    pub fn failed(&self, code: i32, message: &str) {
        assert!(self.code == Some(code) && self.stderr.contains(message) && self.stdout.is_empty(), "{self:?}");
    }
}
