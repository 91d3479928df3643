//! What an operation hands back to the event loop.

use crate::error::{Code, Result, invalid};
use serde::Serialize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

/// The most that one read returns, for each stream.
pub const MAX_CHUNK_BYTES: usize = 512 << 10;
const MAX_WAIT_MS: u64 = 24 * 3_600_000;
const MAX_ID_BYTES: usize = 1024;

pub struct Reply {
    /// JSON text.
    pub result: String,
    pub payload: Vec<u8>,
}

impl Reply {
    pub fn new(result: impl Serialize) -> Self {
        Self::with_payload(result, Vec::new())
    }

    pub fn with_payload(result: impl Serialize, payload: Vec<u8>) -> Self {
        Self {
            result: serde_json::to_string(&result).expect("results are plain data"),
            payload,
        }
    }

    pub fn empty() -> Self {
        Self {
            result: "{}".into(),
            payload: Vec::new(),
        }
    }
}

pub type Job = Box<dyn FnOnce() -> Result<Reply> + Send>;
/// Is told whether its wait is over, and gives None to be asked again. It must not block.
pub type Attempt = Box<dyn FnMut(bool) -> Result<Option<Step>>>;

pub enum Step {
    Done(Reply),
    /// A long poll: tried whenever anything happens, and there is room for its reply.
    Wait(Duration, Attempt),
    /// Work on the image's files, which may hang.
    Files(Job),
    /// Reading a command's output from disk, kept apart so that hung files cannot hold it up.
    Output(Job),
}

impl Step {
    pub fn wait(
        wait_ms: u64,
        attempt: impl FnMut(bool) -> Result<Option<Step>> + 'static,
    ) -> Result<Self> {
        Ok(Self::Wait(
            Duration::from_millis(wait_ms.min(MAX_WAIT_MS)),
            Box::new(attempt),
        ))
    }
}

/// Turns a panic into a failure of the one request.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Code::Internal.because("the agent panicked; see the console")))
}

pub fn check_chunk(bytes: usize) -> Result<()> {
    if bytes > MAX_CHUNK_BYTES {
        return Err(invalid(format_args!(
            "a read takes at most {MAX_CHUNK_BYTES} bytes"
        )));
    }
    Ok(())
}

pub fn check_id(id: &str) -> Result<()> {
    if id.is_empty() || id.len() > MAX_ID_BYTES {
        return Err(invalid(format_args!(
            "an id or a name has 1 to {MAX_ID_BYTES} bytes"
        )));
    }
    Ok(())
}

/// How many bytes of a write at `offset` a stream that has taken `taken` bytes has seen before.
pub fn already_taken(offset: u64, taken: u64, length: usize) -> Result<usize> {
    match taken.checked_sub(offset) {
        Some(seen) => Ok(seen.min(length as u64) as usize),
        None => Err(invalid(format_args!(
            "offset {offset} leaves a gap after {taken}"
        ))),
    }
}
