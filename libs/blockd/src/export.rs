//! What a front end serves: a disk or a memory image, with bounds checks and counters.

use crate::disk::Disk;
use crate::error::{Code, Error, Result, contain, log};
use crate::layer::stack::Stack;
use crate::served::Served;
use crate::supply::{patiently_unless, read_patiently};
use serde_json::{Value, json};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// A guest can repeat a failing request for ever, so only an export's first errors are logged.
const LOGGED_ERRORS: u64 = 5;

/// What a request does about chunks that are not at hand.
#[derive(Clone, Copy)]
pub enum Wait<'a> {
    /// It returns an error that `would_wait`, and counts for nothing.
    No,
    /// It waits until they come, the export closes, or this says that its caller is gone.
    Unless(&'a dyn Fn() -> bool),
}

enum Content {
    Disk(Disk),
    Memory { stack: Arc<Stack>, served: Served },
}

#[derive(Default)]
struct Counters {
    read_bytes: AtomicU64,
    reread_bytes: AtomicU64,
    written_bytes: AtomicU64,
    flushes: AtomicU64,
    errors: AtomicU64,
    corrupt_reads: AtomicU64,
    failed_writes: AtomicU64,
}

pub struct Export {
    pub id: String,
    pub size_bytes: u64,
    is_memory: bool,
    /// Unset while it is vacant: a device and a VMM can be made for it before its layers are known.
    content: OnceLock<Content>,
    counters: Counters,
    abandoned: AtomicBool,
}

impl Export {
    pub fn vacant(is_memory: bool, size_bytes: u64) -> Result<Self> {
        Stack::default().check_size(size_bytes)?;
        Ok(Self {
            id: crate::random::name()?,
            size_bytes,
            is_memory,
            content: OnceLock::new(),
            counters: Counters::default(),
            abandoned: AtomicBool::new(false),
        })
    }

    pub fn fill_with_disk(&self, disk: Disk) -> Result<()> {
        self.fill(Content::Disk(disk))
    }

    pub fn fill_with_memory(&self, stack: Arc<Stack>) -> Result<()> {
        stack.check_size(self.size_bytes)?;
        let served = Served::default();
        self.fill(Content::Memory { stack, served })
    }

    fn fill(&self, content: Content) -> Result<()> {
        let taken = |_| Error::invalid(format!("export {} is not vacant", self.id));
        self.content.set(content).map_err(taken)
    }

    fn content(&self) -> Result<&Content> {
        let vacant = || Error::invalid(format!("export {} is vacant", self.id));
        self.content.get().ok_or_else(vacant)
    }

    pub fn is_memory(&self) -> bool {
        self.is_memory
    }

    pub fn disk(&self) -> Result<&Disk> {
        match self.content()? {
            Content::Disk(disk) => Ok(disk),
            Content::Memory { .. } => Err(Error::invalid(format!(
                "export {} is memory, not a disk",
                self.id
            ))),
        }
    }

    /// Ends every wait for the supplier, and with it what a front end's removal may wait for.
    pub fn abandon(&self) {
        self.abandoned.store(true, Relaxed);
    }

    pub fn read(&self, start: u64, buffer: &mut [u8], wait: Wait) -> Result<()> {
        let len = buffer.len() as u64;
        let read = |start, buffer: &mut [u8]| match self.content()? {
            Content::Disk(disk) => disk.read(start, buffer),
            Content::Memory { stack, served } => {
                stack.read(start, buffer)?;
                let again = served.add(start, buffer.len() as u64);
                self.counters.reread_bytes.fetch_add(again, Relaxed);
                Ok(())
            }
        };
        self.serve(start, len, || match wait {
            Wait::No => read(start, buffer),
            Wait::Unless(gone) => read_patiently(&self.or_closed(gone), start, buffer, &read),
        })?;
        self.counters.read_bytes.fetch_add(len, Relaxed);
        Ok(())
    }

    pub fn write(&self, start: u64, data: &[u8], wait: Wait) -> Result<()> {
        let write = || self.repeat(wait, || self.disk()?.write(start, data));
        self.serve(start, data.len() as u64, write)
            .inspect_err(|error| {
                let failed = u64::from(!error.would_wait());
                self.counters.failed_writes.fetch_add(failed, Relaxed);
            })?;
        self.counters
            .written_bytes
            .fetch_add(data.len() as u64, Relaxed);
        Ok(())
    }

    pub fn discard(&self, start: u64, len: u64, wait: Wait) -> Result<()> {
        let discard = || self.repeat(wait, || self.disk()?.discard(start, len));
        self.serve(start, len, discard)
    }

    pub fn flush(&self) -> Result<()> {
        self.serve(0, 0, || self.disk()?.flush())?;
        self.counters.flushes.fetch_add(1, Relaxed);
        Ok(())
    }

    /// The start and length of each run of blocks that was read of the sealed layers, in order.
    pub fn served_ranges(&self) -> Result<Vec<(u64, u64)>> {
        match self.content()? {
            Content::Disk(disk) => disk.served_ranges(),
            Content::Memory { served, .. } => Ok(served.ranges()),
        }
    }

    /// The paths of its sealed layers and of its tops, each from the lowest up.
    pub fn stack(&self) -> Result<Value> {
        let (stack, tops) = match self.content.get() {
            Some(Content::Disk(disk)) => disk.stack()?,
            Some(Content::Memory { stack, .. }) => (stack.clone(), Vec::new()),
            None => Default::default(),
        };
        let layers = Vec::from_iter(stack.layers.iter().map(|layer| &layer.blob.path));
        Ok(json!({ "layers": layers, "tops": tops }))
    }

    pub fn stats(&self) -> Value {
        let counters = &self.counters;
        json!({
            "id": self.id,
            "kind": if self.is_memory() { "memory" } else { "disk" },
            "readBytes": counters.read_bytes,
            "rereadBytes": counters.reread_bytes,
            "writtenBytes": counters.written_bytes,
            "flushes": counters.flushes,
            "errors": counters.errors,
            "corruptReads": counters.corrupt_reads,
            "failedWrites": counters.failed_writes,
        })
    }

    fn or_closed(&self, gone: &dyn Fn() -> bool) -> impl Fn() -> bool {
        move || self.abandoned.load(Relaxed) || gone()
    }

    fn repeat(&self, wait: Wait, attempt: impl Fn() -> Result<()>) -> Result<()> {
        match wait {
            Wait::No => attempt(),
            Wait::Unless(gone) => patiently_unless(&self.or_closed(gone), attempt),
        }
    }

    fn serve(&self, start: u64, len: u64, request: impl FnOnce() -> Result<()>) -> Result<()> {
        // Kernels and VMMs probe a new disk. That fails, so no cache keeps it, and is nobody's fault.
        self.content()?;
        let outcome = if start.saturating_add(len) <= self.size_bytes {
            contain(request)
        } else {
            Err(Error::invalid(format!(
                "{len} bytes at {start} lie past the end"
            )))
        };
        outcome.inspect_err(|error| {
            if error.would_wait() {
                return;
            }
            if error.code == Code::Corrupt {
                self.counters.corrupt_reads.fetch_add(1, Relaxed);
            }
            if self.counters.errors.fetch_add(1, Relaxed) < LOGGED_ERRORS {
                log(format_args!("export {}: {error}", self.id));
            }
        })
    }
}
