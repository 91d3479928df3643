//! The failures that the host is told about.

use serde::Serialize;
use std::fmt::Display;
use std::io;

const MAX_MESSAGE_CHARS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    NotFound,
    AlreadyExists,
    InvalidArgument,
    PermissionDenied,
    NoSpace,
    LimitExceeded,
    WrongState,
    ConnectionRefused,
    Internal,
}

#[derive(Clone, Debug, Serialize)]
pub struct Error {
    pub code: Code,
    pub message: String,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Code {
    /// An error with this code. A long message loses its middle, since the cause comes last.
    pub fn because(self, message: impl Display) -> Error {
        let mut message = message.to_string();
        let starts = || message.char_indices().map(|(at, _)| at);
        let half = MAX_MESSAGE_CHARS / 2;
        if let (Some(from), Some(to)) = (starts().nth(half), starts().nth_back(half)) {
            if from < to {
                message.replace_range(from..to, "…");
            }
        }
        Error {
            code: self,
            message,
        }
    }

    fn of(error: &io::Error) -> Self {
        use libc::*;
        match error.raw_os_error() {
            Some(ENOENT | ESRCH) => Self::NotFound,
            Some(EEXIST | ENOTEMPTY) => Self::AlreadyExists,
            Some(EINVAL | EISDIR | ENOTDIR | ELOOP | ENAMETOOLONG | ENOTSUP | ERANGE) => {
                Self::InvalidArgument
            }
            Some(EACCES | EPERM | EROFS) => Self::PermissionDenied,
            Some(ENOSPC | EDQUOT) => Self::NoSpace,
            Some(EAGAIN | ENOMEM | EMFILE | ENFILE | EFBIG | E2BIG | EMLINK) => Self::LimitExceeded,
            Some(EBUSY | ETXTBSY | EPIPE | ECONNRESET | ENOTCONN) => Self::WrongState,
            Some(ECONNREFUSED) => Self::ConnectionRefused,
            None if error.kind() == io::ErrorKind::InvalidInput => Self::InvalidArgument,
            _ => Self::Internal,
        }
    }
}

pub fn invalid(message: impl Display) -> Error {
    Code::InvalidArgument.because(message)
}

/// Names the step or the path that a system call failed on.
pub trait Context<T> {
    fn context(self, what: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, what: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let text = error.to_string();
            let cause = text.split(" (os error").next().unwrap_or(&text);
            Code::of(&error).because(format_args!("{what}: {cause}"))
        })
    }
}

/// The result of a libc call that returns -1 on failure.
pub fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
