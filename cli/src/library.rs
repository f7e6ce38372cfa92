//! Where `libsidelane.so` is.

use std::hash::{DefaultHasher, Hasher};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

pub const NAME: &str = "libsidelane.so";

/// The library itself after `cargo install`, which installs only executables. Otherwise empty: see build.rs.
const EMBEDDED: &[u8] = include_bytes!(env!("SIDELANE_EMBEDDED"));

pub fn folder() -> Result<PathBuf> {
    match EMBEDDED {
        [] => installed(),
        library => unpack(library, &cache()?),
    }
}

/// Beside the executable, as in a build tree, or in ../lib, as under a prefix.
fn installed() -> Result<PathBuf> {
    let executable = env::current_exe().context("cannot find this executable")?;
    let beside = executable.parent().unwrap_or(&executable).to_owned();
    let lib = beside.with_file_name("lib");
    let missing = || format!("cannot find {NAME} in {} or {}; `make` builds it", beside.display(), lib.display());
    [&beside, &lib].into_iter().find(|folder| folder.join(NAME).is_file()).cloned().with_context(missing)
}

fn cache() -> Result<PathBuf> {
    let named = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    let cache = named.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(cache.context("there is no home to unpack the library in; set XDG_CACHE_HOME")?.join("sidelane"))
}

/// It must be a real file: a child that closes its descriptors could not load a memfd.
fn unpack(library: &[u8], cache: &Path) -> Result<PathBuf> {
    let mut hash = DefaultHasher::new();
    hash.write(library);
    let folder = cache.join(format!("{:016x}", hash.finish()));
    let write = || -> Result<()> {
        fs::DirBuilder::new().recursive(true).mode(0o755).create(&folder)?;
        for status in [fs::metadata(cache)?, fs::metadata(&folder)?] {
            let is_ours = status.uid() == rustix::process::geteuid().as_raw() && status.mode() & 0o022 == 0;
            ensure!(is_ours, "another user can write there; set XDG_CACHE_HOME");
        }
        if !fs::read(folder.join(NAME)).is_ok_and(|found| found == library) {
            // Renamed into place, since other runs may be loading it.
            let mut file = tempfile::NamedTempFile::new_in(&folder)?;
            file.write_all(library)?;
            file.as_file().set_permissions(fs::Permissions::from_mode(0o644))?;
            file.persist(folder.join(NAME))?;
        }
        Ok(())
    };
    write().with_context(|| format!("cannot unpack {NAME} in {}", folder.display()))?;
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_is_unpacked_apart_and_a_damaged_copy_is_replaced() {
        let home = tempfile::tempdir().unwrap();
        let cache = home.path().join("sidelane");
        let file = unpack(b"one", &cache).unwrap().join(NAME);
        fs::write(&file, "damaged").unwrap();
        assert_eq!(unpack(b"one", &cache).unwrap().join(NAME), file);
        assert_ne!(unpack(b"two", &cache).unwrap().join(NAME), file);
        assert_eq!(fs::read(file).unwrap(), b"one");
    }

    #[test]
    fn a_cache_that_others_can_write_is_refused() {
        let cache = tempfile::tempdir().unwrap();
        fs::set_permissions(&cache, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(format!("{:#}", unpack(b"one", cache.path()).unwrap_err()).contains("another user"));
    }
}
