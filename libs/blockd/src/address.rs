//! A daemon's Unix socket: becoming the only one at it, reaching it, and noticing its removal.

use crate::error::{Context, Error, Result, log_failure};
use crate::layer::files;
use rustix::fs::{FlockOperation, Mode, flock};
use rustix::io::Errno;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

/// A daemon that has just been ended needs a moment to clean up and exit.
const PREDECESSOR_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(20);

/// Becomes the only daemon at `socket`, for as long as the returned file is open.
pub fn claim(socket: &Path) -> Result<File> {
    let path = socket.with_extension("lock");
    let file = File::create(&path).on("create", &path)?;
    let deadline = Instant::now() + PREDECESSOR_TIMEOUT;
    loop {
        match flock(&file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) if Instant::now() < deadline => thread::sleep(RETRY),
            Err(Errno::WOULDBLOCK) => {
                return Err(Error::invalid(format!(
                    "another blockd serves {}",
                    socket.display()
                )));
            }
            locked => return locked.on("lock", &path).map(|()| file),
        }
    }
}

/// A socket's address holds 107 bytes; going through its folder's descriptor lifts the limit.
fn shortened<T>(socket: &Path, reach: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(files::folder(socket))?;
    let short = Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string());
    reach(short.join(socket.file_name().unwrap_or_default()))
}

/// Binds a socket that only our user can reach. Call it before any thread starts.
pub fn bind(socket: &Path) -> Result<UnixListener> {
    files::remove_if_present(socket)?;
    let umask = rustix::process::umask(Mode::from_raw_mode(0o177));
    let listener = shortened(socket, UnixListener::bind);
    rustix::process::umask(umask);
    listener.on("listen on", socket)
}

/// `None` if nothing listens there.
pub fn connect(socket: &Path) -> Result<Option<UnixStream>> {
    use io::ErrorKind::{ConnectionRefused, NotFound};
    match shortened(socket, UnixStream::connect) {
        Err(error) if matches!(error.kind(), NotFound | ConnectionRefused) => Ok(None),
        connected => connected.on("connect to", socket).map(Some),
    }
}

/// The file of a bound socket, which holds its inode and so keeps the number from being reused.
pub struct Place {
    path: PathBuf,
    file: (u64, u64),
}

fn file_at(path: &Path) -> io::Result<(u64, u64)> {
    path.metadata().map(|found| (found.dev(), found.ino()))
}

impl Place {
    pub fn of(socket: &Path) -> Result<Self> {
        let (path, file) = (socket.into(), file_at(socket).on("inspect", socket)?);
        Ok(Self { path, file })
    }

    /// Whether it has been removed or replaced, so that nobody can reach the daemon any more.
    pub fn is_gone(&self) -> bool {
        match file_at(&self.path) {
            Ok(file) => file != self.file,
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        }
    }

    pub fn vacate(&self) {
        if !self.is_gone() {
            log_failure(files::remove_if_present(&self.path));
        }
    }
}
