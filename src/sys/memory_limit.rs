//! How much memory this process may use: the host's, or less if one of its cgroups says so.

use std::path::Path;

use super::files;

/// In bytes, or `None` without /proc.
pub fn usable_memory() -> Option<u64> {
    usable_by(|path| files::text(path))
}

fn usable_by(read: impl Fn(&Path) -> String) -> Option<u64> {
    let host = read(Path::new("/proc/meminfo"));
    let kibibytes: u64 = host.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse().ok()?;
    let memberships = read(Path::new("/proc/self/cgroup"));
    let limits = memberships.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (root, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let limit = |group| read(&Path::new(root).join(group).join(file)).trim().parse::<u64>().ok();
        Path::new(group).ancestors().filter_map(limit).min()
    });
    limits.chain([kibibytes.saturating_mul(1024)]).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn usable_with(files: &[(&str, &str)]) -> Option<u64> {
        let host = [("/proc/meminfo", "MemTotal:    4096 kB\nMemFree: 1 kB\n")];
        let read =
            |path: &Path| files.iter().chain(&host).find(|file| Path::new(file.0) == path).map(|file| file.1.into());
        usable_by(|path| read(path).unwrap_or_default())
    }

    #[test]
    fn the_least_of_the_host_and_of_every_cgroup_above_the_process_counts() {
        let unit = ("/proc/self/cgroup", "0::/system.slice/a.service\n");
        assert_eq!(usable_with(&[]), Some(4 << 20));
        assert_eq!(usable_with(&[unit, ("/sys/fs/cgroup/system.slice/a.service/memory.max", "max\n")]), Some(4 << 20));
        assert_eq!(usable_with(&[unit, ("/sys/fs/cgroup/system.slice/memory.max", "1000\n")]), Some(1000));
        assert_eq!(usable_with(&[("/proc/self/cgroup", "0::/\n"), ("/sys/fs/cgroup/memory.max", "9\n")]), Some(9));
    }

    #[test]
    fn a_container_under_cgroup_v1_has_its_limit_at_the_root() {
        let groups = ("/proc/self/cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n");
        assert_eq!(usable_with(&[groups, ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "70\n")]), Some(70));
    }
}
