//! Sealed layers, and the stacks made of them.

pub mod blob;
pub mod cache;
pub mod files;
pub mod locate;
pub mod lsmt;
pub mod raw;
pub mod stack;
pub mod sums;
pub mod writer;

mod tar;
mod unwrap;

use crate::error::{Error, Result};
use crate::{BLOCK_BYTES, MAX_VIRTUAL_BYTES};
use blob::Blob;
use lsmt::{ENTRY, Header, Mapping};
use serde::Serialize;
use std::ops::Range;
use std::path::{Path, PathBuf};

/// How much bulk work moves at a time: few system calls, yet it stays in the processor's cache.
pub const CHUNK: usize = 256 << 10;
/// Bounds the index of a layer that others may have made: compressed, a huge one costs them little.
pub const MAX_BLOB_ENTRIES: u64 = 4 << 20;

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
    /// How many entries its file has for `index`.
    pub entries: u64,
    /// The ranges of a blob that opening it takes.
    pub needed: Vec<Range<u64>>,
}

impl Layer {
    /// Opens a node's own layer.
    pub fn open(path: &Path) -> Result<Self> {
        let blob = Blob::open(path)?;
        let trailer = Header::of_sealed(&blob)?;
        Self::load(blob, &trailer)
    }

    fn load(blob: Blob, trailer: &Header) -> Result<Self> {
        let corrupt = |why| Error::corrupt(&blob.path, why);
        // overlaybd gives an upper layer the size 0 to mean that of the layers below.
        let image_end = match trailer.virtual_bytes {
            0 => MAX_VIRTUAL_BYTES,
            stated => stated,
        };
        let warp = || Error::unsupported(&blob.path, "a TurboOCI warp file, with data elsewhere");
        let (mut tagged, mut data_bytes) = (false, 0);
        // Read in pieces, so that memory grows with valid entries and not with a claimed count.
        let mut index: Vec<Mapping> = Vec::new();
        for at in trailer.index().step_by(CHUNK) {
            let mut entries = vec![0; CHUNK.min((trailer.index().end - at) as usize)];
            blob.read(at, &mut entries)?;
            for entry in entries.chunks_exact(ENTRY) {
                let mapping = match Mapping::decode(entry, image_end, trailer.index_at) {
                    Ok(Some(mapping)) => mapping,
                    Ok(None) => continue,
                    Err(lsmt::OUTSIDE_DATA) if lsmt::is_tagged(entry) => return Err(warp()),
                    Err(why) => return Err(corrupt(why)),
                };
                if index.last().is_some_and(|last| last.end() > mapping.start) {
                    return Err(corrupt("its index is out of order"));
                }
                tagged |= lsmt::is_tagged(entry);
                data_bytes += mapping.at.map_or(0, |_| mapping.len);
                append(&mut index, mapping);
            }
        }
        // Nothing marks a warp file, but it maps more data than it holds.
        if tagged && data_bytes > trailer.index_at - BLOCK_BYTES {
            return Err(warp());
        }
        index.shrink_to_fit();
        Ok(Self {
            virtual_bytes: trailer
                .virtual_bytes
                .max(index.last().map_or(0, Mapping::end)),
            blob,
            index,
            entries: trailer.entries,
            needed: Vec::new(),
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
