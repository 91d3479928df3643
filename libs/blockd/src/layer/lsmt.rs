//! overlaybd's LSMT encoding: header, trailer and index entries.

use super::blob::Blob;
use crate::bytes::{put, u32_at, u64_at};
use crate::error::{self, Error};
use crate::{BLOCK, BLOCK_BYTES, MAX_VIRTUAL_BYTES};
use std::ops::Range;

pub const ENTRY: usize = 16;
pub const OUTSIDE_DATA: &str = "a mapping points outside the data";
const SECTOR_BYTES: u64 = 512;
/// The longest whole number of blocks that fits an entry's 14-bit count of sectors.
const MAX_ENTRY_BYTES: u64 = 2047 * BLOCK_BYTES;
/// overlaybd pads indexes with entries at this offset.
const PADDING_SECTOR: u64 = (1 << 50) - 1;
const MOFFSET_MASK: u64 = (1 << 55) - 1;
const ZEROED: u64 = 1 << 55;

const MAGIC: &[u8; 24] =
    b"LSMT\0\x01\x02\0\x65\x7e\x63\xd2\x94\x44\x08\x4c\xa2\xd2\xc8\xec\x4f\xcf\xae\x8a";
const STRUCT_BYTES: u32 = 390;
const NIL_UUID: &str = "00000000-0000-0000-0000-000000000000";
const IS_HEADER: u32 = 1;
const IS_DATA_FILE: u32 = 1 << 1;
const SEALED: u32 = 1 << 2;
const INFO_VALID: u32 = 1 << 5;

pub fn is_lsmt(head: &[u8]) -> bool {
    head.starts_with(MAGIC)
}

/// Whether an entry has a tag. In a warp file that means data in another file; elsewhere nothing.
pub fn is_tagged(entry: &[u8]) -> bool {
    entry[ENTRY - 1] != 0
}

/// A range of the image and where its bytes are in the layer's file. All in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub start: u64,
    pub len: u64,
    /// `None` for a range that reads as zeros and hides the layers below.
    pub at: Option<u64>,
}

impl Mapping {
    pub fn end(&self) -> u64 {
        self.start + self.len
    }

    /// The part within `start..end`, which must overlap this mapping.
    pub fn clip(&self, start: u64, end: u64) -> Self {
        let start = start.max(self.start);
        Self {
            start,
            len: end.min(self.end()) - start,
            at: self.at.map(|at| at + (start - self.start)),
        }
    }

    /// Whether `next` follows on directly, in the image and in the file.
    pub fn continues_as(&self, next: &Self) -> bool {
        self.end() == next.start && self.at.map(|at| at + self.len) == next.at
    }

    /// This mapping as index entries; a long one takes several.
    pub fn encode(self) -> impl Iterator<Item = [u8; ENTRY]> {
        let starts = (self.start..self.end()).step_by(MAX_ENTRY_BYTES as usize);
        starts.map(move |start| {
            let part = self.clip(start, start + MAX_ENTRY_BYTES);
            let low = (part.start / SECTOR_BYTES) | ((part.len / SECTOR_BYTES) << 50);
            // overlaybd wants even a zeroed entry to point into the data section.
            let zeroed = ZEROED | (BLOCK_BYTES / SECTOR_BYTES);
            let high = part.at.map_or(zeroed, |at| at / SECTOR_BYTES);
            (u128::from(low) | (u128::from(high) << 64)).to_le_bytes()
        })
    }

    /// Decodes an entry, which must lie within the image and the data section. `None` is padding.
    pub fn decode(
        entry: &[u8],
        virtual_bytes: u64,
        data_end: u64,
    ) -> Result<Option<Self>, &'static str> {
        let (low, high) = (u64_at(entry, 0), u64_at(entry, 8));
        if low & PADDING_SECTOR == PADDING_SECTOR {
            return Ok(None);
        }
        let mapping = Self {
            start: (low & PADDING_SECTOR) * SECTOR_BYTES,
            len: (low >> 50) * SECTOR_BYTES,
            at: (high & ZEROED == 0).then_some((high & MOFFSET_MASK) * SECTOR_BYTES),
        };
        if mapping.len == 0 || mapping.end() > virtual_bytes {
            return Err("a mapping is empty or lies outside the image");
        }
        let outside = |at: u64| at < BLOCK_BYTES || at.saturating_add(mapping.len) > data_end;
        if mapping.at.is_some_and(outside) {
            return Err(OUTSIDE_DATA);
        }
        Ok(Some(mapping))
    }
}

/// The fields of a header or trailer that we use.
#[derive(Clone, Copy, Debug, Default)]
pub struct Header {
    pub is_trailer: bool,
    pub sealed: bool,
    pub index_at: u64,
    pub entries: u64,
    pub virtual_bytes: u64,
}

impl Header {
    /// The trailer of a sealed file, whose index lies within that file.
    pub fn of_sealed(blob: &Blob) -> error::Result<Self> {
        let corrupt = |why| Error::corrupt(&blob.path, why);
        let header_at = |at| {
            let mut block = [0; BLOCK];
            blob.read(at, &mut block)?;
            Self::decode(&block).map_err(corrupt)
        };
        let trailer_at = blob.len - BLOCK_BYTES;
        let (header, trailer) = (header_at(0)?, header_at(trailer_at)?);
        if header.is_trailer || !trailer.is_trailer || !trailer.sealed {
            return Err(corrupt("it is not sealed"));
        }
        if trailer.index_at < BLOCK_BYTES || trailer.index().end > trailer_at {
            return Err(corrupt("its index lies outside the file"));
        }
        Ok(trailer)
    }

    pub fn index(&self) -> Range<u64> {
        let len = self.entries.saturating_mul(ENTRY as u64);
        self.index_at..self.index_at.saturating_add(len)
    }

    pub fn encode(&self, uuid: &str) -> [u8; BLOCK] {
        let role = if self.is_trailer { 0 } else { IS_HEADER };
        let state = if self.sealed { SEALED | INFO_VALID } else { 0 };
        let mut block = [0; BLOCK];
        put(&mut block, 0, MAGIC);
        put(&mut block, 24, STRUCT_BYTES.to_le_bytes());
        put(&mut block, 28, (IS_DATA_FILE | role | state).to_le_bytes());
        put(&mut block, 32, self.index_at.to_le_bytes());
        put(&mut block, 40, self.entries.to_le_bytes());
        put(&mut block, 48, self.virtual_bytes.to_le_bytes());
        put(&mut block, 56, uuid);
        // No parent is named: compaction changes what lies under a layer without altering it.
        put(&mut block, 93, NIL_UUID);
        put(&mut block, 132, [1, 1]);
        block
    }

    pub fn decode(block: &[u8; BLOCK]) -> Result<Self, &'static str> {
        let flags = u32_at(block, 28);
        if !is_lsmt(block) || flags & IS_DATA_FILE == 0 {
            return Err("it is not an LSMT data file");
        }
        if block[132] > 1 {
            return Err("its LSMT version is unknown");
        }
        if u64_at(block, 48) > MAX_VIRTUAL_BYTES {
            return Err("its virtual size is over 1 TiB");
        }
        Ok(Self {
            is_trailer: flags & IS_HEADER == 0,
            sealed: flags & SEALED != 0,
            index_at: u64_at(block, 32),
            entries: u64_at(block, 40),
            virtual_bytes: u64_at(block, 48),
        })
    }
}
