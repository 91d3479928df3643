//! The sidecar: a CRC32C for each 4 KiB of a layer's file.

use super::files;
use crate::bytes::{u32_at, u64_at};
use crate::error::{Code, Context, Error, Result};
use crate::{BLOCK, BLOCK_BYTES};
use crc32c::{crc32c, crc32c_append};
use std::io::Read;
use std::path::Path;

const MAGIC: &[u8; 8] = b"OFSHSUMS";
const VERSION: u32 = 1;
const HEADER: usize = 24;
const READ_CHUNK: usize = 64 << 10;

/// The checksum of each block of `bytes`. The last may be short.
pub fn of(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.chunks(BLOCK).map(crc32c)
}

/// Checks `bytes`, read at the block-aligned offset `at` of `path`, against the file's `sums`.
pub fn verify(path: &Path, sums: &[u32], at: u64, bytes: &[u8]) -> Result<()> {
    let mut blocks = (at as usize / BLOCK..).zip(of(bytes));
    match blocks.find(|(block, sum)| sums.get(*block) != Some(sum)) {
        Some((block, _)) => Err(Error::corrupt(
            path,
            format!("block {block} fails its checksum"),
        )),
        None => Ok(()),
    }
}

pub fn store(layer: &Path, file_bytes: u64, sums: &[u32]) -> Result<()> {
    let mut bytes = Vec::with_capacity(HEADER + 4 * sums.len() + 4);
    bytes.extend(MAGIC);
    bytes.extend(VERSION.to_le_bytes());
    bytes.extend((BLOCK as u32).to_le_bytes());
    bytes.extend(file_bytes.to_le_bytes());
    bytes.extend(sums.iter().flat_map(|sum| sum.to_le_bytes()));
    bytes.extend(crc32c(&bytes).to_le_bytes());
    let path = files::sidecar(layer);
    std::fs::write(&path, bytes).on("write", &path)
}

/// Loads the checksums of a layer whose file is `file_bytes` long.
pub fn load(layer: &Path, file_bytes: u64) -> Result<Vec<u32>> {
    let path = files::sidecar(layer);
    let (mut file, len) = files::open_regular(&path, 0).map_err(|error| match error.code {
        Code::NotFound => Error::corrupt(layer, "its .sums sidecar is missing"),
        _ => error,
    })?;
    let blocks = file_bytes.div_ceil(BLOCK_BYTES) as usize;
    if len != (HEADER + 4 * blocks + 4) as u64 {
        return Err(Error::corrupt(
            &path,
            "its length does not match the layer's",
        ));
    }
    let mut header = [0; HEADER];
    file.read_exact(&mut header).on("read", &path)?;
    if !header.starts_with(MAGIC) || u32_at(&header, 8) != VERSION {
        return Err(Error::corrupt(&path, "it is not a version 1 sidecar"));
    }
    if u32_at(&header, 12) != BLOCK as u32 || u64_at(&header, 16) != file_bytes {
        return Err(Error::corrupt(&path, "it describes another file"));
    }

    let mut sums = Vec::new();
    sums.try_reserve_exact(blocks)
        .on("hold the checksums of", layer)?;
    let mut own_sum = crc32c(&header);
    let mut buffer = vec![0; READ_CHUNK.min(4 * blocks)];
    while sums.len() < blocks {
        let chunk = &mut buffer[..READ_CHUNK.min(4 * (blocks - sums.len()))];
        file.read_exact(chunk).on("read", &path)?;
        own_sum = crc32c_append(own_sum, chunk);
        sums.extend(chunk.chunks_exact(4).map(|sum| u32_at(sum, 0)));
    }
    let mut stored = [0; 4];
    file.read_exact(&mut stored).on("read", &path)?;
    if u32::from_le_bytes(stored) != own_sum {
        return Err(Error::corrupt(&path, "it fails its own checksum"));
    }
    Ok(sums)
}
