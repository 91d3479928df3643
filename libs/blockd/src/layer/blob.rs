//! The only way to a sealed layer's bytes. Other kinds of storage plug in as a `Source`.

use super::{files, sums};
use crate::error::{Context, Error, Result};
use crate::{BLOCK, BLOCK_BYTES, MAX_VIRTUAL_BYTES};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// Leaves room for the index of a layer that is full.
const MAX_FILE_BYTES: u64 = MAX_VIRTUAL_BYTES + MAX_VIRTUAL_BYTES / 16;

/// Supplies the plain bytes of an LSMT file. It need not be trusted: `Blob` verifies them.
pub trait Source: Send + Sync {
    fn fill(&self, at: u64, buffer: &mut [u8]) -> io::Result<()>;
}

impl Source for File {
    // Never a mapping: there a bad sector would be a SIGBUS for the whole node.
    fn fill(&self, at: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(buffer, at)
    }
}

/// Reads whole blocks and checks them against the checksums of the file at `path`.
pub fn read_blocks(
    source: &dyn Source,
    path: &Path,
    sums: &[u32],
    at: u64,
    buffer: &mut [u8],
) -> Result<()> {
    match source.fill(at, buffer) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
            Err(Error::corrupt(path, "it was cut short"))
        }
        outcome => outcome.on("read", path),
    }?;
    sums::verify(path, sums, at, buffer)
}

pub struct Blob {
    pub path: PathBuf,
    pub len: u64,
    source: Box<dyn Source>,
    sums: Vec<u32>,
}

impl Blob {
    pub fn open(path: &Path) -> Result<Self> {
        let (file, len) = files::open_regular(path, 0)?;
        if !(2 * BLOCK_BYTES..=MAX_FILE_BYTES).contains(&len) {
            return Err(Error::corrupt(
                path,
                format!("no layer is {len} bytes long"),
            ));
        }
        Ok(Self {
            path: path.into(),
            len,
            source: Box::new(file),
            sums: sums::load(path, len)?,
        })
    }

    /// Reads and verifies any range of the file.
    pub fn read(&self, at: u64, buffer: &mut [u8]) -> Result<()> {
        let skip = at as usize % BLOCK;
        if skip == 0 && buffer.len() % BLOCK == 0 {
            return read_blocks(&*self.source, &self.path, &self.sums, at, buffer);
        }
        let (first, end) = (at - skip as u64, at + buffer.len() as u64);
        let padded_end = end.next_multiple_of(BLOCK_BYTES).min(self.len).max(end);
        let mut blocks = vec![0; (padded_end - first) as usize];
        read_blocks(&*self.source, &self.path, &self.sums, first, &mut blocks)?;
        buffer.copy_from_slice(&blocks[skip..skip + buffer.len()]);
        Ok(())
    }

    /// The recorded checksum of the block that starts at `at`, if one does.
    pub fn sum_at(&self, at: u64) -> Option<u32> {
        let sum = self.sums.get(at as usize / BLOCK);
        sum.copied().filter(|_| at % BLOCK_BYTES == 0)
    }
}
