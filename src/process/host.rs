//! Finds the cgroups that we are in, and how much memory they and the host allow.

use std::fs;
use std::path::{Path, PathBuf};

use procfs::process::MountInfo;
use procfs::{FromRead, ProcessCGroup, ProcessCGroups};

/// Past `memory.high` the kernel throttles us, which is as bad as a hard limit.
const LIMIT_FILES: &[&str] = &["memory.max", "memory.high", "memory.limit_in_bytes"];

/// Gives the least of RAM and every cgroup limit above us, of either version.
pub fn host_memory() -> Option<u64> {
    memory_under(Path::new("/"))
}

fn memory_under(root: &Path) -> Option<u64> {
    let groups = own_cgroups(root, governs_memory);
    let files = groups.iter().flat_map(|folder| LIMIT_FILES.iter().map(|file| folder.join(file)));
    let limits = files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok());
    let ram = kibibyte_field(&fs::read_to_string(root.join("proc/meminfo")).unwrap_or_default(), "MemTotal:");
    limits.filter(|limit| *limit < 1 << 62).chain(ram).min()
}

/// Lists the folders of the cgroups that may count our memory, each before those above it.
pub(super) fn memory_cgroups() -> Vec<PathBuf> {
    own_cgroups(Path::new("/"), governs_memory)
}

/// Gives the folder of our cgroup of version 2.
pub(super) fn unified_cgroup() -> Option<PathBuf> {
    own_cgroups(Path::new("/"), is_unified).into_iter().next()
}

/// Lists the folders of our cgroup and of those above it, in each of the chosen hierarchies.
fn own_cgroups(root: &Path, is_chosen: fn(&MountInfo, &ProcessCGroup) -> bool) -> Vec<PathBuf> {
    let read = |file| fs::read_to_string(root.join(file)).unwrap_or_default();
    let groups =
        ProcessCGroups::from_read(read("proc/self/cgroup").as_bytes()).map(|groups| groups.0).unwrap_or_default();
    let folders = |mount: MountInfo| {
        let group = groups.iter().find(|group| is_chosen(&mount, group))?;
        let top = root.join(mount.mount_point.strip_prefix("/").ok()?);
        // In a container, only the part of the hierarchy from `mount.root` down is mounted.
        let ours = Path::new(&group.pathname).strip_prefix(&mount.root).ok()?;
        Some(ours.ancestors().map(|folder| top.join(folder)).collect::<Vec<_>>())
    };
    let mounts = read("proc/self/mountinfo");
    mounts.lines().filter_map(|line| MountInfo::from_line(line).ok()).filter_map(folders).flatten().collect()
}

fn is_unified(mount: &MountInfo, group: &ProcessCGroup) -> bool {
    mount.fs_type == "cgroup2" && group.hierarchy == 0
}

fn governs_memory(mount: &MountInfo, group: &ProcessCGroup) -> bool {
    let is_memory_mount = mount.fs_type == "cgroup" && mount.super_options.contains_key("memory");
    is_unified(mount, group) || (is_memory_mount && group.controllers.iter().any(|name| name == "memory"))
}

/// Reads the number from a line such as `oom_kill 2`.
pub(super) fn counter(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

/// Reads a size in bytes from a line such as `MemTotal:  16384 kB`.
pub(super) fn kibibyte_field(text: &str, name: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name))?;
    value.split_whitespace().next()?.parse::<u64>().ok()?.checked_mul(1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    const RAM: (&str, &str) = ("proc/meminfo", "MemTotal:       16 kB\nMemFree: 1 kB\n");
    const V2: (&str, &str) = ("proc/self/mountinfo", "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
    const V1_UNLIMITED: &str = "9223372036854771712\n";

    fn memory(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in files {
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        memory_under(root.path())
    }

    #[test]
    fn v2_gives_the_tightest_limit_above_us_and_not_a_neighbours() {
        let mut files = vec![
            RAM,
            V2,
            ("proc/self/cgroup", "0::/user.slice/app.slice/us.service\n"),
            ("sys/fs/cgroup/user.slice/memory.max", "4096\n"),
            ("sys/fs/cgroup/user.slice/app.slice/memory.max", "max\n"),
            ("sys/fs/cgroup/user.slice/app.slice/us.service/memory.max", "8192\n"),
            ("sys/fs/cgroup/user.slice/other.slice/memory.max", "1\n"),
        ];
        assert_eq!(memory(&files), Some(4096));
        files.push(("sys/fs/cgroup/user.slice/app.slice/memory.high", "2048\n"));
        assert_eq!(memory(&files), Some(2048));
    }

    #[test]
    fn v1_is_read_from_the_memory_controller_alone() {
        let mounts = "31 24 0:27 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n\
                      32 24 0:28 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n";
        let files = [
            RAM,
            ("proc/self/mountinfo", mounts),
            ("proc/self/cgroup", "5:cpu:/elsewhere\n4:memory:/jobs/us\n0::/\n"),
            ("sys/fs/cgroup/memory/elsewhere/memory.limit_in_bytes", "1\n"),
            ("sys/fs/cgroup/memory/jobs/memory.limit_in_bytes", "4096\n"),
            ("sys/fs/cgroup/memory/jobs/us/memory.limit_in_bytes", V1_UNLIMITED),
        ];
        assert_eq!(memory(&files), Some(4096));
    }

    #[test]
    fn a_container_that_sees_only_its_own_group_finds_its_limit() {
        let files = |limit| {
            [
                ("proc/self/mountinfo", "32 24 0:28 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"),
                ("proc/self/cgroup", "4:memory:/docker/abc\n"),
                ("sys/fs/cgroup/memory/memory.limit_in_bytes", limit),
            ]
        };
        assert_eq!(memory(&files("4096\n")), Some(4096));
        assert_eq!(memory(&files(V1_UNLIMITED)), None);
    }

    #[test]
    fn ram_bounds_a_looser_limit_and_nothing_readable_gives_nothing() {
        let loose = [RAM, V2, ("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.max", "999999\n")];
        assert_eq!(memory(&loose), Some(16384));
        assert_eq!(memory(&[]), None);
    }
}
