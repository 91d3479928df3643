//! Ends a build step, so that the disk can be sealed as a layer.
//!
//! The agent does its own part as it starts this tool: it takes its additions out of the image,
//! and drops the output that it has stored there.

use crate::error::{Code, Context, Result, check, invalid};
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

const KILL_WAIT: Duration = Duration::from_secs(120);
const FIFREEZE: libc::Ioctl = 0xc004_5877;
const FITHAW: libc::Ioctl = 0xc004_5878;
const PF_KTHREAD: u64 = 0x0020_0000;

pub fn run(words: &[OsString]) -> Result<()> {
    if !words.is_empty() {
        return Err(invalid("it takes no arguments"));
    }
    // On any other machine, what follows would end everybody's work.
    if !crate::boot::is_guest() {
        return Err(Code::WrongState.because("it runs only as root in an Offshoot guest"));
    }
    kill_others()?;
    empty("/dev/shm")?;
    let root = File::open("/").context("/")?;
    // A filesystem that the step mounted from a file writes to the root filesystem too.
    rustix::fs::sync();
    rustix::fs::syncfs(&root).context("writing to the disk")?;
    for request in [FIFREEZE, FITHAW] {
        // SAFETY: neither request reads its argument.
        check(unsafe { libc::ioctl(root.as_raw_fd(), request, 0) })
            .context("emptying the journal")?;
    }
    Ok(())
}

fn kill_others() -> Result<()> {
    let deadline = Instant::now() + KILL_WAIT;
    while let Some(pid) = find_other()? {
        if Instant::now() > deadline {
            return Err(Code::WrongState.because(format_args!("process {pid} does not end")));
        }
        // SAFETY: takes no pointer. It spares PID 1, the kernel's threads and this process.
        unsafe { libc::kill(-1, libc::SIGKILL) };
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

fn find_other() -> Result<Option<u32>> {
    let entries = fs::read_dir("/proc").context("/proc")?.flatten();
    Ok(entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|&pid| pid != 1 && pid != std::process::id())
        .find(|pid| fs::read(format!("/proc/{pid}/stat")).is_ok_and(|stat| is_user_task(&stat))))
}

/// The flags are the seventh field after the name, which may hold any bytes.
fn is_user_task(stat: &[u8]) -> bool {
    let fields = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    let fields = String::from_utf8_lossy(fields);
    let flags = fields.split_whitespace().nth(6);
    flags.is_some_and(|flags| flags.parse().is_ok_and(|n: u64| n & PF_KTHREAD == 0))
}

fn empty(directory: &str) -> Result<()> {
    for entry in fs::read_dir(directory).context(directory)? {
        let path = entry.context(directory)?.path();
        fs::remove_file(&path)
            .or_else(|_| fs::remove_dir_all(&path))
            .context(path.display())?;
    }
    Ok(())
}
