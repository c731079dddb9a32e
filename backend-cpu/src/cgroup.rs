//! The memory that Linux's control groups leave a process: the limits of its container, its job or its systemd unit.
//!
//! `sysinfo` does not serve here. It takes all cached files for used, or else knows only the anonymous memory of the
//! innermost group, and it finds no limit at all where that group has none of its own to read.

use std::fs;
use std::path::{Path, PathBuf};

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Memory {
    pub total: u64,
    pub free: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Version {
    V1,
    V2,
}

/// Holds the `machine`'s memory to each group that has this process in it. `process` is its folder in `/proc`.
pub fn within_limits(machine: Memory, process: &Path) -> Memory {
    let [groups, mounts] = ["cgroup", "mountinfo"].map(|name| read(&process.join(name)));
    let mut memory = machine;
    for (version, top, own) in mounts.lines().filter_map(|mount| locate(mount, &groups)) {
        // A group's limit is shared by all groups below it, so each is held against its own count.
        for group in own.ancestors().take_while(|group| group.starts_with(&top)) {
            let Some((limit, held)) = limit_and_held(version, group) else { continue };
            memory = Memory { total: memory.total.min(limit), free: memory.free.min(limit.saturating_sub(held)) };
        }
    }
    memory
}

/// If this line of `mountinfo` is of groups that limit memory: its folder, and that of the process's own group.
fn locate(mount: &str, groups: &str) -> Option<(Version, PathBuf, PathBuf)> {
    let has_memory = |controllers: &str| controllers.split(',').any(|name| name == "memory");
    let (place, file_system) = mount.split_once(" - ")?;
    let version = match file_system.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => Version::V2,
        ["cgroup", _, options] if has_memory(options) => Version::V1,
        _ => return None,
    };
    let own = groups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let is_this = if version == Version::V1 { has_memory(controllers) } else { controllers.is_empty() };
        is_this.then_some(Path::new(path))
    })?;
    // A container may have only its own part of the tree mounted. The names of systemd's units have backslashes.
    let unescaped = |path: &str| PathBuf::from(path.replace(r"\040", " ").replace(r"\134", r"\"));
    let mut paths = place.split(' ').skip(3).map(unescaped);
    let (part, top) = (paths.next()?, paths.next()?);
    let own = top.join(own.strip_prefix(part).unwrap_or(Path::new("")));
    Some((version, top, own))
}

/// A group's limit, and the bytes in it that the kernel cannot take back. It can take cached files and its own caches.
/// Shared memory and the files of a tmpfs are called cached too, but are on neither list of files.
fn limit_and_held(version: Version, group: &Path) -> Option<(u64, u64)> {
    let number = |file: &str| read(&group.join(file)).trim().parse::<u64>().ok();
    let statistics = read(&group.join("memory.stat"));
    let statistic =
        |key: &str| statistics.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok());
    let (limit, used, caches) = match version {
        Version::V1 => (
            // The statistic also knows of groups above those that are mounted.
            statistic("hierarchical_memory_limit").or(number("memory.limit_in_bytes")),
            number("memory.usage_in_bytes"),
            [statistic("total_active_file"), statistic("total_inactive_file"), number("memory.kmem.usage_in_bytes")],
        ),
        // A group without a limit says `max`, or lacks the file.
        Version::V2 => (
            number("memory.max"),
            number("memory.current"),
            ["active_file", "inactive_file", "slab_reclaimable"].map(statistic),
        ),
    };
    Some((limit?, used.unwrap_or(0).saturating_sub(caches.into_iter().flatten().sum())))
}

/// Empty where the system has no such file.
fn read(file: &Path) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned()
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    const MACHINE: Memory = Memory { total: 1000, free: 900 };
    const V1: &str = "cgroup cgroup rw,memory";
    const V2: &str = "cgroup2 cgroup2 rw,nsdelegate";
    /// What version 1 says for no limit.
    const UNLIMITED: u64 = 0x7fff_ffff_ffff_f000;

    /// The folder of a process, with a mount of control groups in it.
    struct Tree(tempfile::TempDir);

    impl Tree {
        fn new(groups: &str, mounted_part: &str, file_system: &str) -> Self {
            let tree = Self(tempfile::tempdir().unwrap());
            let folder = tree.0.path().display();
            let mounts = format!(
                "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n\
                 30 20 0:30 / {folder}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n\
                 31 20 0:31 {mounted_part} {folder}/the\\040groups rw,nosuid shared:9 - {file_system}\n"
            );
            fs::write(tree.0.path().join("mountinfo"), mounts).unwrap();
            fs::write(tree.0.path().join("cgroup"), groups).unwrap();
            tree
        }

        fn group(self, path: &str, files: &[(&str, &dyn ToString)]) -> Self {
            let group = self.0.path().join("the groups").join(path);
            fs::create_dir_all(&group).unwrap();
            for (name, text) in files {
                fs::write(group.join(format!("memory.{name}")), text.to_string() + "\n").unwrap();
            }
            self
        }

        fn v1(self, path: &str, limit: u64, used: u64, statistics: &str) -> Self {
            self.group(path, &[("limit_in_bytes", &limit), ("usage_in_bytes", &used), ("stat", &statistics)])
        }

        fn v2(self, path: &str, limit: &str, used: u64, statistics: &str) -> Self {
            self.group(path, &[("max", &limit), ("current", &used), ("stat", &statistics)])
        }

        fn total_and_free(&self) -> (u64, u64) {
            let Memory { total, free } = within_limits(MACHINE, self.0.path());
            (total, free)
        }
    }

    fn container() -> Tree {
        Tree::new("0::/\n", "/", V2)
    }

    #[test]
    fn without_a_lower_limit_the_machine_counts() {
        assert_eq!(within_limits(MACHINE, tempfile::tempdir().unwrap().path()), MACHINE);
        assert_eq!(container().v2("", "max", 50, "anon 50").total_and_free(), (1000, 900));
        assert_eq!(container().v2("", "4000", 50, "anon 50").total_and_free(), (1000, 900));
        assert_eq!(container().v2("", "990", 50, "anon 50").total_and_free(), (990, 900));
        assert_eq!(Tree::new("4:memory:/\n", "/", V1).v1("", UNLIMITED, 50, "").total_and_free(), (1000, 900));
    }

    #[test]
    fn cached_files_are_free_and_shared_memory_is_not() {
        let statistics = "anon 30\nfile 160\nshmem 60\ninactive_file 70\nactive_file 30\nslab_reclaimable 10";
        assert_eq!(container().v2("", "200", 200, statistics).total_and_free(), (200, 110));

        let statistics = "inactive_file 1\nactive_file 1\ntotal_cache 160\ntotal_rss 30\ntotal_shmem 60\n\
                          total_inactive_file 70\ntotal_active_file 30";
        let tree = Tree::new("4:memory:/\n", "/", V1).v1("", 200, 200, statistics);
        assert_eq!(tree.group("", &[("kmem.usage_in_bytes", &10)]).total_and_free(), (200, 110));
    }

    #[test]
    fn a_group_over_its_limit_or_without_statistics_promises_nothing_that_it_uses() {
        assert_eq!(container().v2("", "200", 210, "anon 210").total_and_free(), (200, 0));
        assert_eq!(container().group("", &[("max", &200), ("current", &150)]).total_and_free(), (200, 50));
    }

    #[test]
    fn the_other_steps_of_a_job_count_against_its_limit() {
        let job = || Tree::new("0::/job/step\n", "/", V2).v2("job", "400", 310, "anon 310").v2("other", "5", 5, "");
        assert_eq!(job().v2("job/step", "max", 10, "anon 10").total_and_free(), (400, 90));
        assert_eq!(job().v2("job/step", "200", 10, "anon 10").total_and_free(), (200, 90));
        assert_eq!(job().v2("job/step", "50", 10, "anon 10").total_and_free(), (50, 40));
        // A group has no files of memory unless its parent hands that controller down.
        assert_eq!(job().group("job/step", &[]).total_and_free(), (400, 90));

        let job = Tree::new("5:cpu,cpuacct:/other\n4:memory:/job/step\n0::/other\n", "/", V1).v1("other", 5, 5, "");
        let job = job.v1("", UNLIMITED, 500, "").v1("job", 400, 310, "").v1("job/step", UNLIMITED, 10, "");
        assert_eq!(job.total_and_free(), (400, 90));
    }

    #[test]
    fn a_container_may_see_only_its_own_part_of_the_tree() {
        let container = || Tree::new("4:memory:/pod/a\\x2db/inner\n", r"/pod/a\134x2db", V1).v1("..", 5, 5, "");
        assert_eq!(container().v1("", 400, 30, "").v1("inner", 200, 10, "").total_and_free(), (200, 190));
        assert_eq!(container().v1("", UNLIMITED, 30, "hierarchical_memory_limit 300").total_and_free(), (300, 270));
    }
}
