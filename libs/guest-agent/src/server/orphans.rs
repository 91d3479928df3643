//! Reaps the processes that PID 1 inherits.

use crate::error::{Context, Result, check};
use crate::wake::{Poller, Source};
use rustix::event::epoll::EventFlags;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;

/// A fork bomb makes orphans as fast as they are reaped.
const REAPS_PER_TURN: usize = 64;

pub struct Orphans(OwnedFd);

impl Orphans {
    /// Must come before any thread starts, since threads inherit the signal mask.
    pub fn new(poller: &Poller) -> Result<Self> {
        // SAFETY: all zeros is the empty set, which outlives each call that is given it; the
        // descriptor is new, and nothing else owns it.
        let signals = unsafe {
            let mut set: libc::sigset_t = std::mem::zeroed();
            libc::sigaddset(&mut set, libc::SIGCHLD);
            libc::sigprocmask(libc::SIG_BLOCK, &set, null_mut());
            let fd = libc::signalfd(-1, &set, libc::SFD_NONBLOCK | libc::SFD_CLOEXEC);
            OwnedFd::from_raw_fd(check(fd).context("signalfd")?)
        };
        poller.add(&signals, Source::Orphans, EventFlags::IN)?;
        Ok(Self(signals))
    }

    /// Returns whether more may be waiting.
    pub fn reap(&self) -> bool {
        // No signal is pending when this continues an earlier turn.
        let _ = rustix::io::read(&self.0, &mut [0; size_of::<libc::signalfd_siginfo>()]);
        // Orphans become children of the main thread. Commands are children of the threads that
        // supervise them, and __WNOTHREAD leaves their exit status to those.
        let flags = libc::WNOHANG | libc::__WNOTHREAD | libc::__WALL;
        // SAFETY: the status pointer may be null.
        (0..REAPS_PER_TURN).all(|_| unsafe { libc::waitpid(-1, null_mut(), flags) } > 0)
    }
}
