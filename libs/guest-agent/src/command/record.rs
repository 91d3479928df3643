//! One command, as the event loop and the command's supervisor share it.

use super::listing::Listing;
use super::signal;
use super::spec::{Size, Spec, Stdin};
use super::spool::{LIMITS, Spool};
use crate::cgroup::Cgroup;
use crate::error::{Context, Error, Result};
use crate::step::Reply;
use crate::wake::{Bell, lock};
use rustix::process::Pid;
use serde::Serialize;
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Exited,
    Signalled,
    Timeout,
    OutOfMemory,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Exit {
    pub outcome: Outcome,
    pub exit_code: Option<i32>,
    pub signal: Option<String>,
    pub duration_ms: u64,
}

#[derive(Clone, Default)]
pub enum Phase {
    #[default]
    Starting,
    /// Waits for a thaw, or for its turn in a named shell.
    Queued,
    /// Its pid is not reaped, and so is safe to signal.
    Running,
    /// Its process is gone, and its exit is about to be published.
    Reaped,
    Ended(Exit),
    /// It never ran.
    Refused(Error),
}

#[derive(Default)]
pub struct Input {
    pub buffer: VecDeque<u8>,
    /// Bytes accepted so far, the start's payload included.
    pub taken: u64,
    pub closed: bool,
}

/// How far each of stdout and stderr has come.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub total: u64,
    /// A read has asked for this offset, so all before it has arrived.
    pub acknowledged: u64,
    pub sent: u64,
    /// Lossless output is waiting for a reader.
    pub stalled: bool,
}

/// Its lock is never held across anything that blocks.
#[derive(Default)]
pub struct State {
    pub phase: Phase,
    pub pid: Option<Pid>,
    pub input: Input,
    pub streams: [Progress; 2],
    /// Wakes the supervisor.
    pub bell: Option<Arc<Bell>>,
    pub size: Option<Size>,
    pub terminal: Option<Arc<OwnedFd>>,
    /// A fatal signal that came before there was a process.
    pub early_signal: Option<i32>,
    pub listing: Option<Listing>,
    /// Outputs that background processes may still write to.
    pub leftover_outputs: Vec<Arc<OwnedFd>>,
    /// The bytes of memory and of disk that its output takes, once it has ended.
    pub footprint: (usize, u64),
}

impl State {
    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Ended(_) | Phase::Refused(_))
    }

    pub fn exit(&self) -> Option<Exit> {
        if let Phase::Ended(exit) = &self.phase {
            Some(exit.clone())
        } else {
            None
        }
    }

    pub fn raw_pid(&self) -> Option<i32> {
        self.pid.map(|pid| pid.as_raw_nonzero().get())
    }

    pub fn wake_supervisor(&self) {
        self.bell.iter().for_each(|bell| bell.ring());
    }
}

pub struct Command {
    pub id: String,
    pub fingerprint: u64,
    pub lossless: bool,
    pub cgroup: Cgroup,
    pub state: Mutex<State>,
    /// Locked across disk I/O, so the event loop only ever tries these.
    pub spools: [Mutex<Spool>; 2],
}

#[derive(Default, Serialize)]
struct Span {
    offset: u64,
    length: usize,
    total: u64,
}

#[derive(Serialize)]
struct Output {
    pid: Option<i32>,
    stdout: Span,
    stderr: Span,
    exit: Option<Exit>,
}

impl Command {
    pub fn new(spec: &Spec, fingerprint: u64, input: Vec<u8>, cgroup: Cgroup) -> Self {
        let closed = spec.stdin == Stdin::Closed;
        let input = Input {
            taken: input.len() as u64,
            buffer: input.into(),
            closed,
        };
        let listing = Some(Listing::new(spec));
        Self {
            id: spec.id.clone(),
            fingerprint,
            lossless: spec.lossless,
            cgroup,
            state: Mutex::new(State {
                input,
                size: spec.pty,
                listing,
                ..State::default()
            }),
            spools: [(); 2].map(|()| Mutex::new(Spool::new(LIMITS))),
        }
    }

    /// With `tree`, this also reaches what an ended command left in the background.
    pub fn signal(&self, number: i32, tree: bool) {
        let mut state = lock(&self.state);
        match (&state.phase, state.pid) {
            (Phase::Starting | Phase::Queued, _) if signal::is_fatal(number) => {
                state.early_signal = Some(number);
                state.wake_supervisor();
            }
            (Phase::Running, Some(pid)) if !tree || number == libc::SIGKILL => {
                signal::send(pid, number)
            }
            _ => {}
        }
        drop(state);
        if tree && number == libc::SIGKILL {
            self.cgroup.kill();
        } else if tree {
            self.cgroup
                .pids()
                .into_iter()
                .for_each(|pid| signal::send(pid, number));
        }
    }

    /// The reply to a read. Unless it `may_block`, it is None when that could take the disk.
    pub fn output(
        &self,
        offsets: [u64; 2],
        max_bytes: usize,
        may_block: bool,
    ) -> Result<Option<Reply>> {
        // The exit is looked at first, so that totals which come with one are final.
        let (pid, exit) = {
            let state = lock(&self.state);
            (state.raw_pid(), state.exit())
        };
        let mut payload = Vec::new();
        let mut spans = [Span::default(), Span::default()];
        for ((spool, offset), span) in self.spools.iter().zip(offsets).zip(&mut spans) {
            let spool = match spool.try_lock() {
                Ok(spool) if may_block || spool.disk_bytes() == 0 => spool,
                Err(_) if may_block => lock(spool),
                _ => return Ok(None),
            };
            let before = payload.len();
            let offset = spool
                .read(offset, max_bytes, &mut payload)
                .context("reading output")?;
            *span = Span {
                offset,
                length: payload.len() - before,
                total: spool.total(),
            };
        }
        for (stream, span) in lock(&self.state).streams.iter_mut().zip(&spans) {
            stream.sent = stream.sent.max(span.offset + span.length as u64);
        }
        let [stdout, stderr] = spans;
        Ok(Some(Reply::with_payload(
            Output {
                pid,
                stdout,
                stderr,
                exit,
            },
            payload,
        )))
    }
}
