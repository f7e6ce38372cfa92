//! Man pages and shell completions, made from the command line's own description.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap_complete::Shell;

/// Write the man pages and the shell completions
#[derive(clap::Args)]
pub struct Args {
    /// Where to write them, in folders named as under /usr/share
    folder: PathBuf,
}

const COMPLETIONS: [(Shell, &str, &str); 3] = [
    (Shell::Bash, "bash-completion/completions", "sidelane"),
    (Shell::Zsh, "zsh/vendor-completions", "_sidelane"),
    (Shell::Fish, "fish/vendor_completions.d", "sidelane.fish"),
];

pub fn run(args: Args, mut command: clap::Command) -> Result<()> {
    let folder = |name| fs::create_dir_all(args.folder.join(name)).map(|()| args.folder.join(name));
    let mut write = || {
        clap_mangen::generate_to(command.clone(), folder("man/man1")?)?;
        COMPLETIONS.into_iter().try_for_each(|(shell, place, name)| {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, "sidelane", &mut script);
            fs::write(folder(place)?.join(name), script)
        })
    };
    write().with_context(|| format!("cannot write to {}", args.folder.display()))
}
