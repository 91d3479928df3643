//! What a front end serves: a disk or a memory image, with bounds checks and counters.

use crate::BLOCK_BYTES;
use crate::disk::Disk;
use crate::error::{Code, Error, Result, contain, log};
use crate::layer::stack::Stack;
use serde_json::{Value, json};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A guest can repeat a failing request for ever, so only an export's first errors are logged.
const LOGGED_ERRORS: u64 = 5;
const MAX_SERVED_RANGES: usize = 4096;

enum Content {
    Disk(Disk),
    /// `served` has a bit for each page that has been read.
    Memory {
        stack: Arc<Stack>,
        served: Vec<AtomicU64>,
    },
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
    content: Content,
    counters: Counters,
}

impl Export {
    pub fn of_disk(disk: Disk, size_bytes: u64) -> Result<Self> {
        Self::new(Content::Disk(disk), size_bytes)
    }

    pub fn of_memory(stack: Arc<Stack>, size_bytes: u64) -> Result<Self> {
        stack.check_size(size_bytes)?;
        let words = (size_bytes / BLOCK_BYTES).div_ceil(64);
        let served = (0..words).map(|_| AtomicU64::new(0)).collect();
        Self::new(Content::Memory { stack, served }, size_bytes)
    }

    fn new(content: Content, size_bytes: u64) -> Result<Self> {
        Ok(Self {
            id: crate::random::name()?,
            size_bytes,
            content,
            counters: Counters::default(),
        })
    }

    pub fn is_memory(&self) -> bool {
        matches!(self.content, Content::Memory { .. })
    }

    pub fn disk(&self) -> Result<&Disk> {
        match &self.content {
            Content::Disk(disk) => Ok(disk),
            Content::Memory { .. } => Err(Error::invalid(format!(
                "export {} is memory, not a disk",
                self.id
            ))),
        }
    }

    pub fn read(&self, start: u64, buffer: &mut [u8]) -> Result<()> {
        let len = buffer.len() as u64;
        self.serve(start, len, || match &self.content {
            Content::Disk(disk) => disk.read(start, buffer),
            Content::Memory { stack, served } => {
                stack.read(start, buffer)?;
                let pages = start / BLOCK_BYTES..(start + len).div_ceil(BLOCK_BYTES);
                let again = pages.filter(|page| {
                    let bit = 1 << (page % 64);
                    served[(page / 64) as usize].fetch_or(bit, Relaxed) & bit != 0
                });
                self.counters
                    .reread_bytes
                    .fetch_add(again.count() as u64 * BLOCK_BYTES, Relaxed);
                Ok(())
            }
        })?;
        self.counters.read_bytes.fetch_add(len, Relaxed);
        Ok(())
    }

    pub fn write(&self, start: u64, data: &[u8]) -> Result<()> {
        self.serve(start, data.len() as u64, || self.disk()?.write(start, data))
            .inspect_err(|_| _ = self.counters.failed_writes.fetch_add(1, Relaxed))?;
        self.counters
            .written_bytes
            .fetch_add(data.len() as u64, Relaxed);
        Ok(())
    }

    pub fn discard(&self, start: u64, len: u64) -> Result<()> {
        self.serve(start, len, || self.disk()?.discard(start, len))
    }

    pub fn flush(&self) -> Result<()> {
        self.serve(0, 0, || self.disk()?.flush())?;
        self.counters.flushes.fetch_add(1, Relaxed);
        Ok(())
    }

    /// The start and length of each run of pages that a memory export has served, in order.
    pub fn served_ranges(&self) -> Result<Vec<(u64, u64)>> {
        let Content::Memory { served, .. } = &self.content else {
            return Err(Error::invalid(format!(
                "export {} is a disk, not memory",
                self.id
            )));
        };
        let mut ranges: Vec<(u64, u64)> = Vec::new();
        for (word, bits) in (0..).zip(served) {
            let mut bits = bits.load(Relaxed);
            while bits != 0 && ranges.len() < MAX_SERVED_RANGES {
                let start = (word * 64 + u64::from(bits.trailing_zeros())) * BLOCK_BYTES;
                bits &= bits - 1;
                match ranges.last_mut() {
                    Some((at, len)) if *at + *len == start => *len += BLOCK_BYTES,
                    _ => ranges.push((start, BLOCK_BYTES)),
                }
            }
        }
        Ok(ranges)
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

    fn serve(&self, start: u64, len: u64, request: impl FnOnce() -> Result<()>) -> Result<()> {
        let outcome = if start.saturating_add(len) <= self.size_bytes {
            contain(request)
        } else {
            Err(Error::invalid(format!(
                "{len} bytes at {start} lie past the end"
            )))
        };
        outcome.inspect_err(|error| {
            if error.code == Code::Corrupt {
                self.counters.corrupt_reads.fetch_add(1, Relaxed);
            }
            if self.counters.errors.fetch_add(1, Relaxed) < LOGGED_ERRORS {
                log(format_args!("export {}: {error}", self.id));
            }
        })
    }
}
