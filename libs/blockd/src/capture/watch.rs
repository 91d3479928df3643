//! Marks a process's pages so that the kernel notes the next write to each, in `pagemap`.
//!
//! This is userfaultfd's asynchronous write protection, of Linux 6.7. Only the process itself can
//! make the descriptor. It keeps that to its end, so a mark is never stale and we keep no state.

use super::inject::syscall_in;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::LazyLock;
use std::{fs, io};

/// Any user may make one that handles no fault of the kernel's, and this one handles none at all.
const FLAGS: u64 = libc::O_CLOEXEC as u64 | 1;
const UFFDIO_API: libc::Ioctl = 0xc018_aa3f;
const UFFDIO_REGISTER: libc::Ioctl = 0xc020_aa00;
const UFFDIO_WRITEPROTECT: libc::Ioctl = 0xc018_aa06;
const API: u64 = 0xaa;
const FEATURE_WP_ASYNC: u64 = 1 << 15;
const REGISTER_MODE_WP: u64 = 2;
const MODE_WP: u64 = 1;

/// Whether this kernel can do it.
pub static CAN_WATCH: LazyLock<bool> = LazyLock::new(|| {
    // SAFETY: the call takes no pointer.
    let fd = unsafe { libc::syscall(libc::SYS_userfaultfd, FLAGS) } as i32;
    // SAFETY: the kernel has just made the descriptor, and nothing else owns it.
    fd >= 0 && Watch(unsafe { OwnedFd::from_raw_fd(fd) }).enable().is_ok()
});

pub struct Watch(OwnedFd);

impl Watch {
    /// The process's own, if it has been given one.
    pub fn find(pid: i32) -> io::Result<Option<Self>> {
        let is_ours = |entry: &fs::DirEntry| {
            fs::read_link(entry.path()).is_ok_and(|to| to.as_os_str() == "anon_inode:[userfaultfd]")
        };
        let found = fs::read_dir(format!("/proc/{pid}/fd"))?
            .flatten()
            .find(is_ours);
        let number = found.and_then(|entry| entry.file_name().to_str()?.parse().ok());
        number.map(|number| Self::copy(pid, number)).transpose()
    }

    pub fn begin(pid: i32, mappings: impl Iterator<Item = Range<u64>>) -> io::Result<Self> {
        let number = syscall_in(pid, libc::SYS_userfaultfd, FLAGS)?;
        let watch = Self::copy(pid, number as i32)?;
        watch.enable()?;
        for Range { start, end } in mappings {
            watch.control(UFFDIO_REGISTER, [start, end - start, REGISTER_MODE_WP, 0])?;
        }
        Ok(watch)
    }

    pub fn mark(&self, Range { start, end }: Range<u64>) -> io::Result<()> {
        self.control(UFFDIO_WRITEPROTECT, [start, end - start, MODE_WP, 0])
    }

    fn copy(pid: i32, number: i32) -> io::Result<Self> {
        let pid = Pid::from_raw(pid).ok_or(io::ErrorKind::InvalidInput)?;
        let process = pidfd_open(pid, PidfdFlags::empty())?;
        Ok(Self(pidfd_getfd(
            process,
            number,
            PidfdGetfdFlags::empty(),
        )?))
    }

    fn enable(&self) -> io::Result<()> {
        self.control(UFFDIO_API, [API, FEATURE_WP_ASYNC, 0, 0])
    }

    fn control(&self, request: libc::Ioctl, mut fields: [u64; 4]) -> io::Result<()> {
        // SAFETY: none of the three requests reads or writes more than these four words.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), request, fields.as_mut_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
