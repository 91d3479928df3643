//! How threads share state and wake one another.

use crate::error::{Context, Result};
use rustix::event::{EventfdFlags, PollFd, Timespec, epoll, eventfd, poll};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Locks even after a panic elsewhere: PID 1 has to carry on.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Wakes a thread that polls it.
pub struct Bell(OwnedFd);

impl Bell {
    pub fn new() -> Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map(Self)
            .context("eventfd")
    }

    pub fn ring(&self) {
        // Fails only after 2^64 rings that nobody heard.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        // Fails only when it is silent already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn timespec(span: Duration) -> Timespec {
    Timespec {
        tv_sec: span.as_secs() as i64,
        tv_nsec: span.subsec_nanos().into(),
    }
}

/// Waits until one of `fds` is ready or the deadline passes. May return early.
pub fn wait_for(fds: &mut [PollFd], deadline: Option<Instant>) {
    let timeout = deadline.map(|at| timespec(at.saturating_duration_since(Instant::now())));
    // An interrupted poll reports nothing as ready, and callers loop.
    let _ = poll(fds, timeout.as_ref());
}

/// What a descriptor in the event loop belongs to.
#[derive(Clone, Copy)]
pub enum Source {
    Bell,
    Channel,
    Listener,
    Orphans,
    Tunnel,
    Leftover,
}

/// The event loop's set of descriptors.
pub struct Poller(OwnedFd);

impl Poller {
    pub fn new() -> Result<Self> {
        epoll::create(epoll::CreateFlags::CLOEXEC)
            .map(Self)
            .context("epoll")
    }

    pub fn add(&self, fd: impl AsFd, source: Source, flags: epoll::EventFlags) -> Result<()> {
        let token = (source as u64) << 32 | fd.as_fd().as_raw_fd() as u64;
        epoll::add(&self.0, fd, epoll::EventData::new_u64(token), flags).context("epoll")
    }

    /// Closing a descriptor does this too, but not while a starting child holds a copy of it.
    pub fn remove(&self, fd: impl AsFd) {
        // Fails only if it was never added.
        let _ = epoll::delete(&self.0, fd);
    }

    /// Calls `ready` for each event that comes within the timeout.
    pub fn wait(&self, timeout: Option<Duration>, mut ready: impl FnMut(Source, RawFd)) {
        use Source::*;
        const SOURCES: [Source; 6] = [Bell, Channel, Listener, Orphans, Tunnel, Leftover];
        let mut events = [std::mem::MaybeUninit::uninit(); 32];
        // An interrupted wait is one with no events.
        if let Ok((events, _)) = epoll::wait(&self.0, &mut events, timeout.map(timespec).as_ref()) {
            for event in events {
                let token = { event.data }.u64();
                ready(SOURCES[(token >> 32) as usize], token as RawFd);
            }
        }
    }
}
