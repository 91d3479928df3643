//! Keeps a top's unwritten data small, so that a flush is quick however much was written.

use crate::error::{Context, Error, Result, log_failure};
use crate::locks::lock;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::thread;
use std::time::Duration;

const START_BYTES: u64 = 8 << 20;
const LIMIT_BYTES: u64 = 32 << 20;
const MAX_THROTTLE: Duration = Duration::from_secs(10);

/// Writes a file's dirty pages to its device and waits, but asks for no cache flush.
pub fn write_out(file: &File) -> io::Result<()> {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE
        | libc::SYNC_FILE_RANGE_WRITE
        | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    // SAFETY: the call takes no pointer, and the descriptor is open while `file` is borrowed.
    match unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, flags) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[derive(Default)]
struct Backlog {
    bytes: u64,
    draining: bool,
}

/// A top's file, with a thread that writes it back for as long as there is a backlog.
pub struct Writeback {
    pub file: File,
    path: PathBuf,
    backlog: Mutex<Backlog>,
    progress: Condvar,
    /// The kernel reports a failed writeback once and drops the data, so we must remember it.
    failure: OnceLock<Error>,
}

impl Writeback {
    pub fn new(file: File, path: &Path) -> Arc<Self> {
        Arc::new(Self {
            file,
            path: path.into(),
            backlog: Mutex::default(),
            progress: Condvar::new(),
            failure: OnceLock::new(),
        })
    }

    /// Counts a write, and holds the writer back while storage is too far behind.
    pub fn pace(self: &Arc<Self>, bytes: u64) {
        let mut backlog = lock(&self.backlog);
        backlog.bytes += bytes;
        if backlog.bytes >= START_BYTES && !backlog.draining {
            let this = self.clone();
            let started = thread::Builder::new().spawn(move || this.drain());
            backlog.draining = started.is_ok();
            log_failure(started.context("start writeback"));
        }
        let behind = |backlog: &mut Backlog| backlog.draining && backlog.bytes > LIMIT_BYTES;
        // Only the wait matters: whichever way it ends, the write has been made.
        drop(
            self.progress
                .wait_timeout_while(backlog, MAX_THROTTLE, behind),
        );
    }

    pub fn sync(&self) -> Result<()> {
        self.record(self.file.sync_data());
        self.check()
    }

    /// Fails if any write to storage ever has.
    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    fn drain(&self) {
        let mut backlog = lock(&self.backlog);
        while backlog.bytes >= START_BYTES {
            let bytes = backlog.bytes;
            drop(backlog);
            self.record(write_out(&self.file));
            backlog = lock(&self.backlog);
            backlog.bytes -= bytes;
            self.progress.notify_all();
        }
        backlog.draining = false;
    }

    fn record(&self, outcome: io::Result<()>) {
        if let Err(error) = outcome.on("write back", &self.path) {
            self.failure.get_or_init(|| error);
        }
    }
}
