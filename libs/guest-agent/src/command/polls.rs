//! The long polls on a command: reading its output and writing its input.

use super::record::{Command, Phase};
use crate::error::{Code, Result};
use crate::step::{Reply, Step, already_taken, check_chunk};
use crate::wake::lock;
use serde::Deserialize;
use serde_json::json;
use std::sync::Arc;

/// As much as one payload, so that a write to an empty buffer is always whole.
const INPUT_BUFFER_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Until {
    Output,
    End,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Read {
    pub id: String,
    pub stdout_offset: u64,
    pub stderr_offset: u64,
    pub max_bytes: usize,
    pub wait_ms: u64,
    pub until: Until,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Write {
    pub id: String,
    offset: Option<u64>,
    #[serde(default)]
    close: bool,
    #[serde(default)]
    wait_ms: u64,
}

pub fn read(command: Arc<Command>, read: Read) -> Result<Step> {
    let Read {
        max_bytes, until, ..
    } = read;
    check_chunk(max_bytes)?;
    let offsets = [read.stdout_offset, read.stderr_offset];
    if command.lossless {
        let mut state = lock(&command.state);
        for (stream, offset) in state.streams.iter_mut().zip(offsets) {
            let offset = offset.min(stream.total);
            if offset > stream.acknowledged {
                (stream.acknowledged, stream.stalled) = (offset, false);
            }
        }
        state.wake_supervisor();
    }
    Step::wait(read.wait_ms, move |expired| {
        let state = lock(&command.state);
        let ready = match &state.phase {
            Phase::Refused(error) => return Err(error.clone()),
            Phase::Ended(_) => true,
            // However short the wait, the caller learns whether the command could start.
            Phase::Starting => false,
            // A stalled command cannot end until this reader has been given something.
            _ => {
                expired
                    || state.streams.iter().zip(offsets).any(|(stream, offset)| {
                        stream.total > offset && (until == Until::Output || stream.stalled)
                    })
            }
        };
        drop(state);
        if !ready {
            return Ok(None);
        }
        if let Some(reply) = command.output(offsets, max_bytes, false)? {
            return Ok(Some(Step::Done(reply)));
        }
        let command = command.clone();
        Ok(Some(Step::Output(Box::new(move || {
            let reply = command.output(offsets, max_bytes, true)?;
            reply.ok_or_else(|| Code::Internal.because("the output could not be read"))
        }))))
    })
}

pub fn write(command: Arc<Command>, write: Write, payload: Vec<u8>) -> Result<Step> {
    let mut accepted = 0;
    Step::wait(write.wait_ms, move |expired| {
        let mut state = lock(&command.state);
        let input = &mut state.input;
        if let Some(offset) = write.offset {
            accepted = already_taken(offset, input.taken, payload.len())?;
        }
        if accepted < payload.len() && input.closed {
            return Err(Code::WrongState.because("the command's input is closed"));
        }
        let length =
            (payload.len() - accepted).min(INPUT_BUFFER_BYTES.saturating_sub(input.buffer.len()));
        input.buffer.extend(&payload[accepted..][..length]);
        input.taken += length as u64;
        accepted += length;
        let whole = accepted == payload.len();
        input.closed |= whole && write.close;
        let offset = input.taken;
        if length > 0 || (whole && write.close) {
            state.wake_supervisor();
        }
        let reply = || {
            Step::Done(Reply::new(
                json!({ "offset": offset, "accepted": accepted }),
            ))
        };
        Ok((whole || expired).then(reply))
    })
}
