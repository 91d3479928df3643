//! A ZFile's header and trailer, and its checksums.

use super::codec::Algorithm;
use crate::bytes::{put, u32_at, u64_at};
use crate::error::{Error, Result};
use crate::layer::raw::Raw;
use std::ops::Range;
use std::path::Path;

pub const HEADER: usize = 512;
pub const HEADER_BYTES: u64 = HEADER as u64;
const MAX_BLOCK_BYTES: u32 = 64 << 10;
const MIN_BLOCK_BYTES: u32 = 512;
/// An index of 32 MiB: enough for 32 GiB in blocks of 4 KiB.
pub const MAX_BLOCKS: u64 = 8 << 20;

const MAGIC: &[u8; 24] =
    b"ZFile\0\x01\0\x74\x75\x6a\x69\x2e\x79\x79\x66\x40\x41\x6c\x69\x62\x61\x62\x61";
const STRUCT_BYTES: u32 = 96;
const DIGEST_AT: usize = 28;
const IS_HEADER: u32 = 1;
const IS_DATA_FILE: u32 = 1 << 1;
const SEALED: u32 = 1 << 2;
/// The header was written again at the end, and says all that the trailer does.
const OVERWRITTEN: u32 = 1 << 3;
const HAS_DIGESTS: u32 = 1 << 4;
const INDEX_COMPRESSED: u32 = 1 << 5;
const BLOCK_SEED: u32 = 100_007;

/// overlaybd's CRC32C inverts neither its seed nor its result, as the standard one does.
fn checksum(seed: u32, bytes: &[u8]) -> u32 {
    !crc32c::crc32c_append(!seed, bytes)
}

/// Of a header, a trailer or the index.
pub fn digest(bytes: &[u8]) -> u32 {
    checksum(0, bytes)
}

/// Of a block as compressed.
pub fn block_sum(bytes: &[u8]) -> u32 {
    checksum(BLOCK_SEED, bytes)
}

pub fn is_zfile(head: &[u8]) -> bool {
    head.starts_with(MAGIC)
}

/// What a trailer says.
#[derive(Clone, Copy)]
pub struct Layout {
    pub algorithm: Algorithm,
    pub block_bytes: u32,
    pub has_block_sums: bool,
    pub plain_bytes: u64,
    pub blocks: u64,
    pub index_at: u64,
    /// Early versions of the format have none.
    pub index_digest: Option<u32>,
}

impl Layout {
    pub fn index(&self) -> Range<u64> {
        self.index_at..self.index_at.saturating_add(4 * self.blocks)
    }

    pub fn read(raw: &Raw) -> Result<Self> {
        let corrupt = |why| Err(Error::corrupt(&raw.path, why));
        let read_at = |at| {
            let mut fields = [0; HEADER];
            raw.read(at, &mut fields)?;
            check(&raw.path, fields)
        };
        let (mut fields, mut flags) = read_at(0)?;
        if flags & IS_HEADER == 0 {
            return corrupt("its ZFile header is a trailer");
        }
        if flags & OVERWRITTEN == 0 {
            (fields, flags) = read_at(raw.len - HEADER_BYTES)?;
            if flags & (IS_HEADER | IS_DATA_FILE | SEALED) != IS_DATA_FILE | SEALED {
                return corrupt("it is not a sealed ZFile");
            }
        }
        let layout = Self::decode(&fields, flags)
            .map_err(|kind| Error::unsupported(&raw.path, format!("a ZFile {kind}")))?;
        if layout.blocks != layout.plain_bytes.div_ceil(layout.block_bytes.into()) {
            return corrupt("its count of blocks does not fit its size");
        }
        if layout.index_at < HEADER_BYTES || layout.index().end > raw.len {
            return corrupt("its ZFile index lies outside the file");
        }
        Ok(layout)
    }

    /// The error names a kind of ZFile that we do not read.
    fn decode(fields: &[u8; HEADER], flags: u32) -> std::result::Result<Self, String> {
        let (blocks, block_bytes) = (u64_at(fields, 48), u32_at(fields, 72));
        if fields[78] != 0 || u32_at(fields, 84) != 0 {
            return Err("with a dictionary".into());
        }
        if flags & INDEX_COMPRESSED != 0 {
            return Err("with a compressed index".into());
        }
        if !(MIN_BLOCK_BYTES..=MAX_BLOCK_BYTES).contains(&block_bytes) {
            return Err(format!("with blocks of {block_bytes} bytes"));
        }
        if blocks > MAX_BLOCKS {
            return Err(format!("of more than {MAX_BLOCKS} blocks"));
        }
        Ok(Self {
            algorithm: match fields[76] {
                0 => return Err("compressed with LZO".into()),
                1 => Algorithm::Lz4,
                2 => Algorithm::Zstd,
                other => return Err(format!("compressed with algorithm {other}")),
            },
            block_bytes,
            has_block_sums: fields[88] != 0,
            plain_bytes: u64_at(fields, 56),
            blocks,
            index_at: u64_at(fields, 40),
            index_digest: (flags & HAS_DIGESTS != 0).then(|| u32_at(fields, 64)),
        })
    }

    pub fn header(&self) -> [u8; HEADER] {
        // Only the trailer has the sizes.
        let (plain_bytes, blocks) = (0, 0);
        Self {
            plain_bytes,
            blocks,
            ..*self
        }
        .encode(IS_HEADER)
    }

    pub fn trailer(&self) -> [u8; HEADER] {
        self.encode(SEALED)
    }

    fn encode(&self, role: u32) -> [u8; HEADER] {
        let flags = role | IS_DATA_FILE | HAS_DIGESTS;
        let mut fields = [0; HEADER];
        put(&mut fields, 0, MAGIC);
        put(&mut fields, 24, STRUCT_BYTES.to_le_bytes());
        put(&mut fields, 32, flags.to_le_bytes());
        put(&mut fields, 40, self.index_at.to_le_bytes());
        put(&mut fields, 48, self.blocks.to_le_bytes());
        put(&mut fields, 56, self.plain_bytes.to_le_bytes());
        put(
            &mut fields,
            64,
            self.index_digest.unwrap_or(0).to_le_bytes(),
        );
        put(&mut fields, 72, self.block_bytes.to_le_bytes());
        fields[76] = self.algorithm as u8;
        fields[88] = self.has_block_sums.into();
        let digest = digest(&fields);
        put(&mut fields, DIGEST_AT, digest.to_le_bytes());
        fields
    }
}

/// Checks a header or trailer, and gives it with its flags.
fn check(path: &Path, mut fields: [u8; HEADER]) -> Result<([u8; HEADER], u32)> {
    let (stored, flags) = (u32_at(&fields, DIGEST_AT), u32_at(&fields, 32));
    put(&mut fields, DIGEST_AT, [0; 4]);
    if !is_zfile(&fields) {
        Err(Error::corrupt(path, "its ZFile trailer is missing"))
    } else if flags & HAS_DIGESTS != 0 && digest(&fields) != stored {
        let why = "its ZFile header or trailer fails its checksum";
        Err(Error::corrupt(path, why))
    } else {
        Ok((fields, flags))
    }
}
