//! The stored bytes of a layer that has no sidecar, or the part of them that a tar wraps.

use crate::error::{Context, Error, Result};
use crate::supply::{BlobName, Supplier, chunks_of, together};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub enum Store {
    File(File),
    Blob(Arc<Supplier>, BlobName),
}

#[derive(Clone)]
pub struct Raw {
    pub path: PathBuf,
    pub len: u64,
    store: Arc<Store>,
    /// Where this part starts in the store.
    base: u64,
}

impl Raw {
    pub fn new(path: &Path, store: Store, len: u64) -> Self {
        Self {
            path: path.into(),
            len,
            store: Arc::new(store),
            base: 0,
        }
    }

    pub fn part(&self, range: Range<u64>) -> Result<Self> {
        let stored = self.stored(range)?;
        Ok(Self {
            base: stored.start,
            len: stored.end - stored.start,
            ..self.clone()
        })
    }

    pub fn blob(&self) -> Option<&BlobName> {
        match &*self.store {
            Store::File(_) => None,
            Store::Blob(_, name) => Some(name),
        }
    }

    /// Where a range of this part lies in the store. Every access is checked here.
    pub fn stored(&self, range: Range<u64>) -> Result<Range<u64>> {
        if range.start > range.end || range.end > self.len {
            return Err(Error::corrupt(&self.path, "it was cut short"));
        }
        Ok(self.base + range.start..self.base + range.end)
    }

    pub fn read(&self, at: u64, buffer: &mut [u8]) -> Result<()> {
        let stored = self.stored(at..at.saturating_add(buffer.len() as u64))?;
        let (supplier, name) = match &*self.store {
            Store::File(file) => {
                let read = file.read_exact_at(buffer, stored.start);
                return read.on("read", &self.path);
            }
            Store::Blob(supplier, name) => (supplier, name),
        };
        together(chunks_of(&stored).map(|number| {
            let start = name.bytes_of(number..number + 1).start;
            copy_overlap(&supplier.chunk(name, number)?, start, buffer, stored.start);
            Ok(())
        }))
    }

    /// Lacks whatever a read of `range` would.
    pub fn want(&self, range: Range<u64>) -> Result<()> {
        self.each_chunk(range, |supplier, name, number| {
            supplier.touch(name, number..number + 1);
            supplier.chunk(name, number).map(drop)
        })
    }

    /// Says that the bytes of `range` are wrong. It succeeds once they have been fetched anew.
    pub fn refetch(&self, range: Range<u64>) -> Result<()> {
        self.each_chunk(range, Supplier::refetch)
    }

    /// Marks a range of the store as in use, for the node's cache.
    pub fn touch(&self, stored: &Range<u64>) {
        if let Store::Blob(supplier, name) = &*self.store {
            supplier.touch(name, chunks_of(stored));
        }
    }

    fn each_chunk(
        &self,
        range: Range<u64>,
        step: impl Fn(&Arc<Supplier>, &BlobName, u64) -> Result<()>,
    ) -> Result<()> {
        let chunks = chunks_of(&self.stored(range)?);
        match &*self.store {
            Store::File(_) => Ok(()),
            Store::Blob(supplier, name) => together(chunks.map(|it| step(supplier, name, it))),
        }
    }
}

/// Copies what two overlapping pieces of one file have in common, given where each starts.
pub fn copy_overlap(from: &[u8], from_at: u64, to: &mut [u8], to_at: u64) {
    let start = from_at.max(to_at);
    let from = &from[(start - from_at) as usize..];
    let to = &mut to[(start - to_at) as usize..];
    let len = from.len().min(to.len());
    to[..len].copy_from_slice(&from[..len]);
}
