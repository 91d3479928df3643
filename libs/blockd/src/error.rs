//! The one error type: a stable code for programs and a message that names the cause.

use crate::supply::Ticket;
use serde::{Deserialize, Serialize};
use std::fmt::{self, Display};
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    NoSpace,
    Corrupt,
    NotFound,
    Invalid,
    Io,
    /// The supplier of blobs did not deliver.
    Unavailable,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    pub code: Code,
    pub message: String,
    /// Chunks that are not at hand. With them, the same call would get further.
    #[serde(skip)]
    pub lacks: Vec<Arc<Ticket>>,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        let message = message.into();
        Self {
            code,
            message,
            lacks: Vec::new(),
        }
    }

    pub fn lacking(lacks: Vec<Arc<Ticket>>) -> Self {
        Self {
            lacks,
            ..Self::new(Code::Unavailable, "part of a blob is not at hand")
        }
    }

    /// Whether `supply::patiently` would wait and try again.
    pub fn would_wait(&self) -> bool {
        !self.lacks.is_empty()
    }

    /// Refuses a kind of layer that may be well formed.
    pub fn unsupported(path: &Path, kind: impl Display) -> Self {
        Self::invalid(format!("{} is not supported: it is {kind}", path.display()))
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::Invalid, message)
    }

    pub fn corrupt(path: &Path, why: impl Display) -> Self {
        Self::new(
            Code::Corrupt,
            format!("{} is corrupt: {why}", path.display()),
        )
    }

    /// What a reader or writer of an export sees.
    pub fn errno(&self) -> i32 {
        match self.code {
            Code::NoSpace => libc::ENOSPC,
            Code::Invalid => libc::EINVAL,
            Code::Corrupt | Code::NotFound | Code::Io | Code::Unavailable => libc::EIO,
        }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Turns a system error into ours, naming the step that failed.
pub trait Context<T>: Sized {
    fn context(self, step: impl Display) -> Result<T>;

    fn on(self, verb: &str, path: &Path) -> Result<T> {
        self.context(format_args!("{verb} {}", path.display()))
    }
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, step: impl Display) -> Result<T> {
        self.map_err(|cause| {
            let cause = cause.into();
            let code = match cause.raw_os_error() {
                Some(libc::ENOSPC | libc::EDQUOT) => Code::NoSpace,
                Some(libc::ENOENT | libc::ESRCH) => Code::NotFound,
                Some(libc::EEXIST | libc::ELOOP | libc::EISDIR | libc::ENOTDIR) => Code::Invalid,
                _ => Code::Io,
            };
            Error::new(code, format!("cannot {step}: {cause}"))
        })
    }
}

/// Reports a panic in `work` as an error, so that whoever waits for it still gets an answer.
pub fn contain<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::new(Code::Io, "blockd hit a bug; see its log")))
}

/// Writes a line to stderr.
pub fn log(message: impl Display) {
    // The pipe is broken once our owner has died, which is when clean-up must go on.
    let _ = writeln!(io::stderr(), "{message}");
}

/// Logs the failure of a step that has no caller to report to.
pub fn log_failure<T>(outcome: Result<T>) {
    if let Err(error) = outcome {
        log(error);
    }
}
