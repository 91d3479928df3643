//! What outlives a command whose children stay in the background: its outputs and its cgroup.

use crate::cgroup::Cgroup;
use crate::wake::{Poller, Source};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use std::collections::BTreeMap;
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

enum Leftover {
    /// Read and thrown away, so that a writer neither blocks nor gets SIGPIPE.
    Output(Arc<OwnedFd>),
    Cgroup {
        cgroup: Cgroup,
        events: File,
    },
}

pub struct Leftovers {
    poller: &'static Poller,
    by_fd: BTreeMap<RawFd, Leftover>,
}

impl Leftovers {
    pub fn new(poller: &'static Poller) -> Self {
        Self {
            poller,
            by_fd: BTreeMap::new(),
        }
    }

    pub fn adopt(&mut self, cgroup: Cgroup, outputs: Vec<Arc<OwnedFd>>) {
        // Even with the cgroup empty, a process that left it may hold an output.
        for output in outputs {
            if self
                .poller
                .add(&output, Source::Leftover, EventFlags::IN)
                .is_ok()
            {
                self.by_fd
                    .insert(output.as_raw_fd(), Leftover::Output(output));
            }
        }
        if cgroup.remove() {
            return;
        }
        // Unwatched, it stays behind as an empty directory.
        let Ok(events) = cgroup.events() else { return };
        let watched = self
            .poller
            .add(&events, Source::Leftover, EventFlags::PRI | EventFlags::ET);
        if watched.is_ok() && !cgroup.remove() {
            self.by_fd
                .insert(events.as_raw_fd(), Leftover::Cgroup { cgroup, events });
        }
    }

    pub fn notice_event(&mut self, fd: RawFd) {
        let finished = match self.by_fd.get(&fd) {
            Some(Leftover::Output(output)) => !discard(output),
            Some(Leftover::Cgroup { cgroup, .. }) => cgroup.remove(),
            None => false,
        };
        if finished {
            match self.by_fd.remove(&fd) {
                Some(Leftover::Output(output)) => self.poller.remove(output),
                Some(Leftover::Cgroup { events, .. }) => self.poller.remove(events),
                None => {}
            }
        }
    }
}

/// Returns whether it still has a writer. Not inlined, to keep its buffer off the loop's stack.
#[inline(never)]
fn discard(output: &OwnedFd) -> bool {
    match rustix::io::read(output, &mut [MaybeUninit::uninit(); 32 << 10]) {
        Ok((bytes, _)) => !bytes.is_empty(),
        Err(errno) => errno == Errno::AGAIN,
    }
}
