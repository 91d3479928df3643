//! Sealed layers, and the stacks made of them.

pub mod blob;
pub mod cache;
pub mod files;
pub mod lsmt;
pub mod stack;
pub mod sums;
pub mod writer;

use crate::error::{Error, Result};
use crate::{BLOCK, BLOCK_BYTES};
use blob::Blob;
use lsmt::{ENTRY, Header, Mapping};
use serde::Serialize;
use std::path::{Path, PathBuf};

/// How much bulk work moves at a time: few system calls, yet it stays in the processor's cache.
pub const CHUNK: usize = 256 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LayerInfo {
    pub path: PathBuf,
    pub data_bytes: u64,
    /// Data and zeroed ranges together.
    pub mapped_bytes: u64,
    pub file_bytes: u64,
    pub virtual_bytes: u64,
}

impl LayerInfo {
    fn new(path: &Path, index: &[Mapping], file_bytes: u64, virtual_bytes: u64) -> Self {
        let data = index.iter().filter(|mapping| mapping.at.is_some());
        Self {
            path: path.into(),
            data_bytes: data.map(|mapping| mapping.len).sum(),
            mapped_bytes: index.iter().map(|mapping| mapping.len).sum(),
            file_bytes,
            virtual_bytes,
        }
    }
}

/// An open sealed layer. Its index is sorted, free of overlaps and within bounds.
pub struct Layer {
    pub blob: Blob,
    pub index: Vec<Mapping>,
    pub virtual_bytes: u64,
}

impl Layer {
    pub fn open(path: &Path) -> Result<Self> {
        let blob = Blob::open(path)?;
        let corrupt = |why| Error::corrupt(path, why);
        let header_at = |at| {
            let mut block = [0; BLOCK];
            blob.read(at, &mut block)?;
            Header::decode(&block).map_err(corrupt)
        };
        let trailer_at = blob.len - BLOCK_BYTES;
        let (header, trailer) = (header_at(0)?, header_at(trailer_at)?);
        if header.is_trailer || !trailer.is_trailer || !trailer.sealed {
            return Err(corrupt("it is not sealed"));
        }
        let index_end = trailer
            .index_at
            .saturating_add(trailer.entries.saturating_mul(ENTRY as u64));
        if trailer.index_at < BLOCK_BYTES || index_end > trailer_at {
            return Err(corrupt("its index lies outside the file"));
        }

        // Read in pieces, so that memory grows with valid entries and not with a claimed count.
        let mut index: Vec<Mapping> = Vec::new();
        for at in (trailer.index_at..index_end).step_by(CHUNK) {
            let mut entries = vec![0; CHUNK.min((index_end - at) as usize)];
            blob.read(at, &mut entries)?;
            for entry in entries.chunks_exact(ENTRY) {
                let decoded = Mapping::decode(entry, trailer.virtual_bytes, trailer.index_at);
                let Some(mapping) = decoded.map_err(corrupt)? else {
                    continue;
                };
                if index.last().is_some_and(|last| last.end() > mapping.start) {
                    return Err(corrupt("its index is out of order"));
                }
                append(&mut index, mapping);
            }
        }
        index.shrink_to_fit();
        Ok(Self {
            blob,
            index,
            virtual_bytes: trailer.virtual_bytes,
        })
    }

    pub fn info(&self) -> LayerInfo {
        LayerInfo::new(
            &self.blob.path,
            &self.index,
            self.blob.len,
            self.virtual_bytes,
        )
    }

    /// Checks every block of the file, mapped or not.
    pub fn verify(&self) -> Result<()> {
        let mut buffer = vec![0; CHUNK];
        (0..self.blob.len).step_by(CHUNK).try_for_each(|at| {
            self.blob
                .read(at, &mut buffer[..CHUNK.min((self.blob.len - at) as usize)])
        })
    }
}

fn append(index: &mut Vec<Mapping>, mapping: Mapping) {
    match index.last_mut() {
        Some(last) if last.continues_as(&mapping) => last.len += mapping.len,
        _ => index.push(mapping),
    }
}
