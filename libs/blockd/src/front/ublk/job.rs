//! A device's requests, and the threads to which they move when they must wait for the supplier.

use super::abi::{self, IoDesc};
use crate::error::{Context, Result, log_failure};
use crate::export::Wait;
use crate::locks::lock;
use rustix::event::{EventfdFlags, eventfd};
use std::io;
use std::mem::take;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::thread;

/// What requests are carried out on.
pub trait Target: Send + Sync + 'static {
    fn read(&self, start: u64, buffer: &mut [u8], wait: Wait) -> Result<()>;
    fn write(&self, start: u64, data: &[u8], wait: Wait) -> Result<()>;
    fn discard(&self, start: u64, len: u64, wait: Wait) -> Result<()>;
    fn flush(&self) -> Result<()>;
}

#[derive(Clone, Copy)]
pub struct Job {
    pub tag: u16,
    pub op: u8,
    start: u64,
    len: usize,
}

impl Job {
    pub fn new(tag: u16, request: IoDesc) -> Self {
        Self {
            tag,
            op: request.op_flags as u8,
            start: request.start_sector.wrapping_mul(512),
            len: request.nr_sectors as usize * 512,
        }
    }

    /// How many bytes it moves.
    pub fn data_len(&self) -> usize {
        match self.op {
            abi::OP_READ | abi::OP_WRITE => self.len,
            _ => 0,
        }
    }

    /// Gives the result for the kernel.
    pub fn run(&self, target: &impl Target, data: &mut [u8], wait: Wait) -> Result<i32> {
        match self.op {
            abi::OP_READ => target.read(self.start, data, wait),
            abi::OP_WRITE => target.write(self.start, data, wait),
            abi::OP_FLUSH => target.flush(),
            abi::OP_DISCARD | abi::OP_WRITE_ZEROES => {
                target.discard(self.start, self.len as u64, wait)
            }
            _ => return Ok(-libc::EOPNOTSUPP),
        }
        .map(|()| data.len() as i32)
    }
}

/// A job that has run, with its data and its result.
type Done = (Job, Vec<u8>, Result<i32>);

/// Jobs come back through this, since only the queue's own thread may commit them.
pub struct Sidings {
    /// Readable when `collect` may have something.
    pub bell: OwnedFd,
    done: Mutex<Vec<Done>>,
}

impl Sidings {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            done: Mutex::default(),
        }))
    }

    /// Runs a job on a thread of its own. The queue's depth bounds how many there are.
    pub fn start(
        self: &Arc<Self>,
        job: Job,
        mut data: Vec<u8>,
        target: &Arc<impl Target>,
    ) -> Result<()> {
        let (sidings, target) = (self.clone(), target.clone());
        let run = move || {
            let result = job.run(&*target, &mut data, Wait::Unless(&|| false));
            lock(&sidings.done).push((job, data, result));
            let rung = rustix::io::write(&sidings.bell, &1u64.to_ne_bytes());
            log_failure(rung.context("wake a ublk queue"));
        };
        let started = thread::Builder::new().spawn(run);
        started.map(drop).context("start a thread")
    }

    pub fn collect(&self) -> Vec<Done> {
        // It fails only if the bell is silent already.
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        take(&mut lock(&self.done))
    }
}
