//! The VMMs of a run folder, by the records that `libs/vmm` keeps in `jails/ID`.

use crate::error::{Code, Context, Result};
use rustix::process::{Pid, Signal, kill_process_group};
use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

const EXIT_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(10);

/// The leader of a jail's process group. Ids are reused, so its start time must match too.
struct Leader {
    pid: Pid,
    start_time: String,
}

fn start_time(stat: &str) -> Option<&str> {
    stat.rsplit_once(')')?.1.split(' ').nth(20)
}

impl Leader {
    fn read(jail: &Path) -> Option<Self> {
        let record = fs::read_to_string(jail.join("process")).ok()?;
        let (boot, stat) = record.strip_suffix('\n')?.split_once('\n')?;
        let this_boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let pid = stat.split(' ').next()?.parse().ok();
        let pid = Pid::from_raw(pid.filter(|pid| *pid > 1 && boot == this_boot.trim())?)?;
        let start_time = start_time(stat)?.into();
        Some(Self { pid, start_time })
    }

    fn exists(&self) -> bool {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid.as_raw_nonzero()));
        stat.is_ok_and(|stat| start_time(&stat) == Some(&self.start_time))
    }
}

struct Jail {
    /// `None` until its process has recorded itself.
    leader: Option<Leader>,
    cgroups: Vec<PathBuf>,
}

/// It remembers what it has read, so that it can end VMMs whose folder has been removed.
pub struct Jails {
    dir: PathBuf,
    known: HashMap<PathBuf, Jail>,
}

impl Jails {
    pub fn new(run_dir: &Path) -> Self {
        let (dir, known) = (run_dir.join("jails"), HashMap::new());
        Self { dir, known }
    }

    pub fn scan(&mut self) {
        let mut earlier = std::mem::take(&mut self.known);
        // A folder that cannot be listed leaves us with what we knew.
        for entry in fs::read_dir(&self.dir).into_iter().flatten().flatten() {
            let path = entry.path();
            let jail = earlier.remove(&path).filter(|jail| jail.leader.is_some());
            let jail = jail.unwrap_or_else(|| {
                let leader = Leader::read(&path);
                let cgroups = fs::read_to_string(path.join("cgroups")).unwrap_or_default();
                let cgroups = cgroups.lines().map(PathBuf::from).collect();
                Jail { leader, cgroups }
            });
            self.known.insert(path, jail);
        }
        earlier.retain(|_, jail| {
            jail.leader.as_ref().is_some_and(Leader::exists)
                || jail.cgroups.iter().any(|dir| dir.exists())
        });
        self.known.extend(earlier);
    }

    pub fn signal(&self, signal: Signal) {
        let leaders = self.known.values().filter_map(|jail| jail.leader.as_ref());
        for leader in leaders.filter(|leader| leader.exists()) {
            // It fails only if the group has ended since we looked.
            let _ = kill_process_group(leader.pid, signal);
        }
    }

    /// Removes the cgroups and folders of jails whose processes have been killed.
    pub fn remove(self) -> Result<()> {
        let deadline = Instant::now() + EXIT_TIMEOUT;
        let remove = |(path, jail): (PathBuf, Jail)| {
            for dir in &jail.cgroups {
                remove_cgroup(dir, deadline)?;
            }
            match fs::remove_dir_all(&path).on("remove", &path) {
                Err(error) if error.code == Code::NotFound => Ok(()),
                removed => removed,
            }
        };
        let outcomes: Vec<_> = self.known.into_iter().map(remove).collect();
        outcomes.into_iter().collect()
    }
}

fn remove_cgroup(dir: &Path, deadline: Instant) -> Result<()> {
    loop {
        match fs::remove_dir(dir) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            Err(error) if error.kind() == ErrorKind::ResourceBusy && Instant::now() < deadline => {
                thread::sleep(RETRY);
            }
            removed => return removed.on("remove", dir),
        }
    }
}
