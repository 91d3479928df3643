//! One cgroup confines all user processes, and each command has a cgroup inside it.
//!
//! It is the root of the guest's cgroup namespace, and all that /sys/fs/cgroup shows. So what a
//! program such as dockerd makes there is limited and frozen with the rest.

use crate::error::{Code, Context, Result, check};
use crate::wake::wait_for;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, openat, unlinkat};
use rustix::mount::{UnmountFlags, mount, unmount};
use rustix::process::Pid;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

const ROOT: &str = "/sys/fs/cgroup";
/// The parent of the commands' cgroups.
const PATH: &str = "/sys/fs/cgroup/offshoot";
/// What containers may use. Commands use fewer, since each one slows their start.
const OFFERED_CONTROLLERS: &str = "+cpu +cpuset +io +memory +pids";
const CONTROLLERS: &str = "+cpu +memory +pids";
/// Against 100 for each of the agent's threads.
const CPU_WEIGHT: &str = "25";
const MIN_RESERVE_BYTES: u64 = 32 << 20;
/// A task that has not stopped by then is inside the kernel, and stops before it leaves.
const FREEZE_WAIT: Duration = Duration::from_millis(50);

pub struct UserCgroup {
    directory: File,
    freeze: File,
    events: File,
    cpu_stat: File,
    command_pids_max: String,
}

/// The number after `key` in text made of lines like `key 12`.
pub fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next() == Some(key)).then(|| words.next()?.parse().ok())?
    })
}

/// One of the first fields of an open file.
fn read_field(file: &File, key: &str) -> Option<u64> {
    let mut bytes = [0; 64];
    let length = file.read_at(&mut bytes, 0).ok()?;
    field(std::str::from_utf8(&bytes[..length]).ok()?, key)
}

/// Whether an open `cgroup.events` has this value for the key.
fn has_event(events: &File, key: &str, value: u64) -> bool {
    read_field(events, key) == Some(value)
}

fn await_event(events: &File, key: &str, value: u64, deadline: Instant) {
    while !has_event(events, key, value) && Instant::now() < deadline {
        wait_for(&mut [PollFd::new(events, PollFlags::PRI)], Some(deadline));
    }
}

/// Leaves the agent outside the namespace's root, though in the namespace, which commands inherit.
fn enter_namespace() -> io::Result<()> {
    let mount_root = || mount("cgroup2", ROOT, "cgroup2", crate::boot::INERT, c"");
    mount_root()?;
    fs::write(
        format!("{ROOT}/cgroup.subtree_control"),
        OFFERED_CONTROLLERS,
    )?;
    fs::create_dir(format!("{ROOT}/user"))?;
    let mut outside = File::create(format!("{ROOT}/cgroup.procs"))?;
    fs::write(format!("{ROOT}/user/cgroup.procs"), "0")?;
    // SAFETY: takes no pointer. It holds for this thread and those to come, and there is no other.
    check(unsafe { libc::unshare(libc::CLONE_NEWCGROUP) })?;
    outside.write_all(b"0")?;
    unmount(ROOT, UnmountFlags::DETACH)?;
    Ok(mount_root()?)
}

impl UserCgroup {
    pub fn create() -> Result<Self> {
        let read = |path| fs::read_to_string(path).context(path);
        let available_kib = field(&read("/proc/meminfo")?, "MemAvailable:");
        let threads_max = read("/proc/sys/kernel/threads-max")?
            .trim()
            .parse::<u64>()
            .ok();
        let (Some(available_kib), Some(threads_max)) = (available_kib, threads_max) else {
            return Err(Code::Internal.because("cannot read the kernel's memory and task limits"));
        };
        let available = available_kib * 1024;
        let reserve = (available / 32).max(MIN_RESERVE_BYTES).min(available / 2);
        // Half of what the kernel allows, and under its default of 32768 process ids.
        let pids_max = (threads_max / 2).min(24_576);

        enter_namespace().context("making the cgroup namespace")?;
        fs::create_dir(PATH).context(PATH)?;
        for (name, value) in [
            ("cgroup.subtree_control", CONTROLLERS),
            ("offshoot/cgroup.subtree_control", CONTROLLERS),
            ("cpu.weight", CPU_WEIGHT),
            ("memory.max", &(available - reserve).to_string()),
            ("pids.max", &pids_max.to_string()),
        ] {
            fs::write(format!("{ROOT}/{name}"), value).context(name)?;
        }
        Ok(Self {
            directory: File::open(PATH).context(PATH)?,
            freeze: File::create(format!("{ROOT}/cgroup.freeze")).context("cgroup.freeze")?,
            events: File::open(format!("{ROOT}/cgroup.events")).context("cgroup.events")?,
            cpu_stat: File::open(format!("{ROOT}/cpu.stat")).context("cpu.stat")?,
            // One fork bomb leaves room for the command that looks into it.
            command_pids_max: (pids_max * 3 / 4).to_string(),
        })
    }

    pub fn freeze(&self) -> Result<()> {
        self.freeze.write_all_at(b"1", 0).context("freezing")?;
        await_event(&self.events, "frozen", 1, Instant::now() + FREEZE_WAIT);
        Ok(())
    }

    pub fn thaw(&self) -> Result<()> {
        self.freeze.write_all_at(b"0", 0).context("thawing")
    }

    /// The processor time that all user processes have had.
    pub fn cpu_micros(&self) -> u64 {
        read_field(&self.cpu_stat, "usage_usec").unwrap_or(0)
    }

    pub fn has_processes(&self) -> bool {
        has_event(&self.events, "populated", 1)
    }

    /// The cgroup of the command with this serial number, whether or not it exists.
    pub fn child(&'static self, serial: u64) -> Cgroup {
        Cgroup {
            parent: self,
            serial,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Cgroup {
    parent: &'static UserCgroup,
    serial: u64,
}

impl Cgroup {
    fn open(self, name: &str, flags: OFlags) -> io::Result<File> {
        let path = format!("{}/{name}", self.serial);
        Ok(openat(
            &self.parent.directory,
            path,
            flags | OFlags::CLOEXEC,
            Mode::empty(),
        )?
        .into())
    }

    /// Empty once the cgroup is gone.
    fn read(self, name: &str) -> String {
        let mut text = String::new();
        let read = self
            .open(name, OFlags::RDONLY)
            .and_then(|mut f| f.read_to_string(&mut text));
        read.map(|_| text).unwrap_or_default()
    }

    /// Returns its directory.
    pub fn create(self) -> io::Result<File> {
        mkdirat(
            &self.parent.directory,
            self.serial.to_string(),
            Mode::from_raw_mode(0o755),
        )?;
        self.open("pids.max", OFlags::WRONLY)?
            .write_all(self.parent.command_pids_max.as_bytes())?;
        self.open("", OFlags::PATH)
    }

    pub fn pids(self) -> Vec<Pid> {
        let text = self.read("cgroup.procs");
        text.lines()
            .filter_map(|line| Pid::from_raw(line.parse().ok()?))
            .collect()
    }

    pub fn kill(self) {
        // Fails only when the cgroup is gone, and then so are its processes.
        let _ = self
            .open("cgroup.kill", OFlags::WRONLY)
            .and_then(|mut file| file.write_all(b"1"));
    }

    pub fn had_oom_kill(self) -> bool {
        field(&self.read("memory.events"), "oom_kill").is_some_and(|kills| kills > 0)
    }

    /// A file that polls as changed when the last process leaves.
    pub fn events(self) -> io::Result<File> {
        self.open("cgroup.events", OFlags::RDONLY)
    }

    pub fn await_empty(self, deadline: Instant) {
        if let Ok(events) = self.events() {
            await_event(&events, "populated", 0, deadline);
        }
    }

    /// Removes it unless it has processes, and says whether it is gone.
    pub fn remove(self) -> bool {
        match unlinkat(
            &self.parent.directory,
            self.serial.to_string(),
            AtFlags::REMOVEDIR,
        ) {
            Err(rustix::io::Errno::BUSY) => {
                self.events()
                    .is_ok_and(|events| has_event(&events, "populated", 0))
                    && remove_nested(&Path::new(PATH).join(self.serial.to_string())).is_ok()
            }
            _ => true,
        }
    }
}

/// Removes a cgroup along with those that its command made inside it.
fn remove_nested(path: &Path) -> io::Result<()> {
    for entry in fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()? {
        if entry.file_type()?.is_dir() {
            remove_nested(&entry.path())?;
        }
    }
    fs::remove_dir(path)
}
