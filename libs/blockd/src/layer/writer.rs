//! Writes sealed layers. Nothing here syncs.

use super::lsmt::{ENTRY, Header, Mapping};
use super::{CHUNK, LayerInfo, append, files, sums};
use crate::error::{Context, Result, log_failure};
use crate::{BLOCK, BLOCK_BYTES};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// Completes a file whose data is in place, without reading or moving that data. `block_sums`
/// has an item for every block before the index, starting with a placeholder for the header.
/// After a failure the data is intact and the call can be repeated.
pub fn seal(
    file: &File,
    path: &Path,
    index: &[Mapping],
    mut block_sums: Vec<u32>,
    virtual_bytes: u64,
) -> Result<LayerInfo> {
    let mut tail: Vec<u8> = index
        .iter()
        .flat_map(|mapping| mapping.encode())
        .flatten()
        .collect();
    let header = Header {
        is_trailer: false,
        sealed: true,
        index_at: block_sums.len() as u64 * BLOCK_BYTES,
        entries: (tail.len() / ENTRY) as u64,
        virtual_bytes,
    };
    let uuid = uuid_of(&block_sums[1..], &tail, virtual_bytes);
    let head = header.encode(&uuid);
    tail.resize(tail.len().next_multiple_of(BLOCK), 0);
    tail.extend(
        Header {
            is_trailer: true,
            ..header
        }
        .encode(&uuid),
    );
    block_sums[0] = crc32c::crc32c(&head);
    block_sums.extend(sums::of(&tail));
    let file_bytes = header.index_at + tail.len() as u64;

    file.write_all_at(&tail, header.index_at)
        .on("write the index of", path)?;
    if file.metadata().on("inspect", path)?.len() > file_bytes {
        file.set_len(file_bytes).on("trim", path)?;
    }
    sums::store(path, file_bytes, &block_sums)?;
    // Last, so that a header says "sealed" only when the rest has been written.
    file.write_all_at(&head, 0)
        .on("write the header of", path)?;
    Ok(LayerInfo::new(path, index, file_bytes, virtual_bytes))
}

/// A version 8 UUID that follows from a layer's content (FNV-1a, by words), so that equal layers
/// are equal files, and are stored once.
fn uuid_of(data_sums: &[u32], index: &[u8], virtual_bytes: u64) -> String {
    let sums = data_sums.iter().copied().chain(sums::of(index));
    let words = sums.map(u128::from).chain([virtual_bytes.into()]);
    let mix = |hash: u128, word: u128| (hash ^ word).wrapping_mul((1 << 88) | 0x13b);
    let hash = words.fold(0x6c62_272e_07bb_0142_62b8_2175_6295_c58d, mix);
    crate::random::uuid_text(8, &format!("{hash:032x}"))
}

/// Builds a layer from ranges given in rising order. Dropped unfinished, it removes its files.
pub struct LayerWriter {
    path: PathBuf,
    file: File,
    virtual_bytes: u64,
    index: Vec<Mapping>,
    /// One for each block of the file so far.
    sums: Vec<u32>,
    /// Data that follows those blocks and is not written yet.
    buffer: Vec<u8>,
    finished: bool,
}

impl LayerWriter {
    pub fn create(path: &Path, virtual_bytes: u64) -> Result<Self> {
        Ok(Self {
            path: path.into(),
            file: files::create(path)?,
            virtual_bytes,
            index: Vec::new(),
            sums: vec![0],
            buffer: Vec::new(),
            finished: false,
        })
    }

    /// Adds whole sectors of data.
    pub fn data(&mut self, start: u64, bytes: &[u8]) -> Result<()> {
        let at = Some((self.sums.len() * BLOCK + self.buffer.len()) as u64);
        append(
            &mut self.index,
            Mapping {
                start,
                len: bytes.len() as u64,
                at,
            },
        );
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() >= CHUNK {
            self.write_whole_blocks()
        } else {
            Ok(())
        }
    }

    pub fn zeroed(&mut self, start: u64, len: u64) {
        append(
            &mut self.index,
            Mapping {
                start,
                len,
                at: None,
            },
        );
    }

    pub fn finish(mut self) -> Result<LayerInfo> {
        self.buffer
            .resize(self.buffer.len().next_multiple_of(BLOCK), 0);
        self.write_whole_blocks()?;
        let sums = std::mem::take(&mut self.sums);
        let info = seal(
            &self.file,
            &self.path,
            &self.index,
            sums,
            self.virtual_bytes,
        )?;
        self.finished = true;
        Ok(info)
    }

    fn write_whole_blocks(&mut self) -> Result<()> {
        let blocks = &self.buffer[..self.buffer.len() / BLOCK * BLOCK];
        let at = self.sums.len() as u64 * BLOCK_BYTES;
        self.file.write_all_at(blocks, at).on("write", &self.path)?;
        self.sums.extend(sums::of(blocks));
        self.buffer.drain(..blocks.len());
        Ok(())
    }
}

impl Drop for LayerWriter {
    fn drop(&mut self) {
        if !self.finished {
            log_failure(files::remove(&self.path));
        }
    }
}
