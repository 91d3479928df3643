//! The only way to the bytes of a sealed layer's LSMT file, however that is stored.

use super::raw::Raw;
use super::{files, sums};
use crate::error::{Context, Error, Result};
use crate::supply::BlobName;
use crate::zfile::ZFile;
use crate::{BLOCK, BLOCK_BYTES, MAX_VIRTUAL_BYTES};
use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// Leaves room for the index of a layer that is full.
const MAX_FILE_BYTES: u64 = MAX_VIRTUAL_BYTES + MAX_VIRTUAL_BYTES / 16;

/// Reads whole blocks and checks them against the checksums of the file at `path`.
pub fn read_blocks(
    file: &File,
    path: &Path,
    sums: &[u32],
    at: u64,
    buffer: &mut [u8],
) -> Result<()> {
    // Never a mapping: there a bad sector would be a SIGBUS for the whole node.
    match file.read_exact_at(buffer, at) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
            Err(Error::corrupt(path, "it was cut short"))
        }
        outcome => outcome.on("read", path),
    }?;
    sums::verify(path, sums, at, buffer)
}

enum Content {
    /// A node's own file, and the checksums from its sidecar.
    Own(File, Vec<u32>),
    Plain(Raw),
    Compressed(ZFile),
}

pub struct Blob {
    pub path: PathBuf,
    pub len: u64,
    content: Content,
}

fn check_len(path: &Path, len: u64) -> Result<u64> {
    if (2 * BLOCK_BYTES..=MAX_FILE_BYTES).contains(&len) {
        Ok(len)
    } else {
        Err(Error::corrupt(
            path,
            format!("no layer is {len} bytes long"),
        ))
    }
}

impl Blob {
    /// Opens a node's own layer.
    pub fn open(path: &Path) -> Result<Self> {
        let (file, len) = files::open_regular(path, 0)?;
        Ok(Self {
            path: path.into(),
            len: check_len(path, len)?,
            content: Content::Own(file, sums::load(path, len)?),
        })
    }

    pub fn plain(raw: Raw) -> Result<Self> {
        Ok(Self {
            path: raw.path.clone(),
            len: check_len(&raw.path, raw.len)?,
            content: Content::Plain(raw),
        })
    }

    pub fn compressed(zfile: ZFile) -> Result<Self> {
        Ok(Self {
            path: zfile.raw.path.clone(),
            len: check_len(&zfile.raw.path, zfile.layout.plain_bytes)?,
            content: Content::Compressed(zfile),
        })
    }

    /// Reads any range, and verifies it as far as there are checksums. It may lack chunks.
    pub fn read(&self, at: u64, buffer: &mut [u8]) -> Result<()> {
        let range = at..at + buffer.len() as u64;
        match &self.content {
            Content::Own(file, sums) => self.read_own(file, sums, at, buffer),
            Content::Plain(raw) => {
                raw.touch(&raw.stored(range)?);
                raw.read(at, buffer)
            }
            Content::Compressed(zfile) => {
                zfile.raw.touch(&zfile.stored(range)?);
                zfile.read(at, buffer)
            }
        }
    }

    fn read_own(&self, file: &File, sums: &[u32], at: u64, buffer: &mut [u8]) -> Result<()> {
        let skip = at as usize % BLOCK;
        if skip == 0 && buffer.len() % BLOCK == 0 {
            return read_blocks(file, &self.path, sums, at, buffer);
        }
        let (first, end) = (at - skip as u64, at + buffer.len() as u64);
        let padded_end = end.next_multiple_of(BLOCK_BYTES).min(self.len).max(end);
        let mut blocks = vec![0; (padded_end - first) as usize];
        read_blocks(file, &self.path, sums, first, &mut blocks)?;
        buffer.copy_from_slice(&blocks[skip..skip + buffer.len()]);
        Ok(())
    }

    /// The recorded checksum of the block that starts at `at`, if one does.
    pub fn sum_at(&self, at: u64) -> Option<u32> {
        let Content::Own(_, sums) = &self.content else {
            return None;
        };
        let sum = sums.get(at as usize / BLOCK);
        sum.copied().filter(|_| at % BLOCK_BYTES == 0)
    }

    /// `None` for a local file.
    pub fn name(&self) -> Option<&BlobName> {
        match &self.content {
            Content::Own(..) => None,
            Content::Plain(raw) | Content::Compressed(ZFile { raw, .. }) => raw.blob(),
        }
    }

    /// The stored bytes that a read of `range` needs.
    pub fn stored(&self, range: Range<u64>) -> Result<Range<u64>> {
        match &self.content {
            Content::Own(..) => Ok(range),
            Content::Plain(raw) => raw.stored(range),
            Content::Compressed(zfile) => zfile.stored(range),
        }
    }

    /// The memory that a ZFile's index takes.
    pub fn index_bytes(&self) -> u64 {
        match &self.content {
            Content::Compressed(zfile) => 4 * zfile.layout.blocks,
            _ => 0,
        }
    }
}
