//! overlaybd's ZFile: a file compressed block by block, so that any part can be read alone.

mod codec;
mod header;
mod writer;

pub use codec::Algorithm;
pub use header::{Layout, is_zfile};
pub use writer::compress;

use crate::bytes::u32_at;
use crate::error::{Code, Error, Result};
use crate::layer::raw::{Raw, copy_overlap};
use crate::recent::{Bytes, Recent};
use crate::supply::together;
use header::HEADER_BYTES;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

/// Few enough blocks that their length together fits 32 bits.
const GROUP_BLOCKS: usize = 4096;
const RECENT_BYTES: usize = 64 << 20;

/// Decompressed blocks of all open files, by `ZFile::id` and block.
static RECENT: LazyLock<Recent<(u64, usize)>> = LazyLock::new(|| Recent::new(RECENT_BYTES));
static OPENED: AtomicU64 = AtomicU64::new(0);

/// Frees blocks that are no longer read. Call it every second or so.
pub fn sweep() {
    RECENT.sweep();
}

pub struct ZFile {
    pub raw: Raw,
    pub layout: Layout,
    id: u64,
    /// Where each group of blocks starts, and where each block ends within its group.
    group_starts: Vec<u64>,
    ends: Vec<u32>,
}

impl ZFile {
    pub fn open(raw: Raw, layout: Layout) -> Result<Self> {
        let corrupt = |why| Err(Error::corrupt(&raw.path, why));
        let mut index = vec![0; 4 * layout.blocks as usize];
        raw.read(layout.index_at, &mut index)?;
        if (layout.index_digest).is_some_and(|stored| stored != header::digest(&index)) {
            return corrupt("its ZFile index fails its checksum");
        }
        let shortest = if layout.has_block_sums { 5 } else { 1 };
        let lengths = shortest..=codec::bound(layout.block_bytes as usize) as u32;
        let (mut group_starts, mut ends) = (Vec::new(), Vec::with_capacity(index.len() / 4));
        let mut at = HEADER_BYTES;
        for group in index.chunks(4 * GROUP_BLOCKS) {
            let mut end = 0;
            for len in group.chunks_exact(4).map(|entry| u32_at(entry, 0)) {
                if !lengths.contains(&len) {
                    return corrupt("a block has an impossible length");
                }
                end += len;
                ends.push(end);
            }
            group_starts.push(at);
            at += u64::from(end);
        }
        if at > layout.index_at {
            return corrupt("its blocks run into its index");
        }
        Ok(Self {
            raw,
            layout,
            id: OPENED.fetch_add(1, Relaxed),
            group_starts,
            ends,
        })
    }

    /// Reads any range of the plain file.
    pub fn read(&self, at: u64, buffer: &mut [u8]) -> Result<()> {
        let blocks = self.blocks_of(at..at.saturating_add(buffer.len() as u64))?;
        together(blocks.map(|block| {
            copy_overlap(&self.block(block)?, self.plain_start(block), buffer, at);
            Ok(())
        }))
    }

    /// What a read of `plain` needs of the store.
    pub fn stored(&self, plain: Range<u64>) -> Result<Range<u64>> {
        match self.blocks_of(plain)? {
            blocks if blocks.is_empty() => Ok(0..0),
            Range { start, end } => self
                .raw
                .stored(self.span(start).start..self.span(end - 1).end),
        }
    }

    fn blocks_of(&self, plain: Range<u64>) -> Result<Range<usize>> {
        let block_bytes = u64::from(self.layout.block_bytes);
        if plain.end > self.layout.plain_bytes {
            Err(Error::corrupt(&self.raw.path, "it was cut short"))
        } else if plain.is_empty() {
            Ok(0..0)
        } else {
            Ok((plain.start / block_bytes) as usize..plain.end.div_ceil(block_bytes) as usize)
        }
    }

    fn plain_start(&self, block: usize) -> u64 {
        let start = block as u64 * u64::from(self.layout.block_bytes);
        start.min(self.layout.plain_bytes)
    }

    /// Where a compressed block lies, with its checksum.
    fn span(&self, block: usize) -> Range<u64> {
        let group = self.group_starts[block / GROUP_BLOCKS];
        let start = match block % GROUP_BLOCKS {
            0 => 0,
            _ => self.ends[block - 1],
        };
        group + u64::from(start)..group + u64::from(self.ends[block])
    }

    fn block(&self, block: usize) -> Result<Bytes> {
        if let Some(plain) = RECENT.get(&(self.id, block)) {
            return Ok(plain);
        }
        let plain = Arc::new(match self.decode(block) {
            // The damage may be in a cached copy only.
            Err(error) if error.code == Code::Corrupt => {
                self.raw.refetch(self.span(block))?;
                self.decode(block)
            }
            outcome => outcome,
        }?);
        RECENT.put((self.id, block), plain.clone());
        Ok(plain)
    }

    fn decode(&self, block: usize) -> Result<Vec<u8>> {
        let corrupt = |why| {
            Err(Error::corrupt(
                &self.raw.path,
                format!("block {block} {why}"),
            ))
        };
        let span = self.span(block);
        let mut packed = vec![0; (span.end - span.start) as usize];
        self.raw.read(span.start, &mut packed)?;
        if self.layout.has_block_sums {
            let len = packed.len() - 4;
            if header::block_sum(&packed[..len]) != u32_at(&packed, len) {
                return corrupt("fails its checksum");
            }
            packed.truncate(len);
        }
        let mut plain = vec![0; (self.plain_start(block + 1) - self.plain_start(block)) as usize];
        if !codec::decompress(self.layout.algorithm, &packed, &mut plain) {
            return corrupt("does not decompress to its length");
        }
        Ok(plain)
    }
}
