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
use crate::recent::Recent;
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
    /// A bit for each block that has been read whole.
    seen: Vec<AtomicU64>,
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
            seen: ends.chunks(64).map(|_| AtomicU64::new(0)).collect(),
            group_starts,
            ends,
        })
    }

    /// Reads any range of the plain file.
    pub fn read(&self, at: u64, buffer: &mut [u8]) -> Result<()> {
        let blocks = self.blocks_of(at..at.saturating_add(buffer.len() as u64))?;
        together(blocks.map(|block| self.read_block(block, at, buffer)))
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

    /// Fills the part of `buffer`, which starts at `at`, that a block holds.
    fn read_block(&self, block: usize, at: u64, buffer: &mut [u8]) -> Result<()> {
        let (start, end) = (self.plain_start(block), self.plain_start(block + 1));
        if let Some(plain) = RECENT.get(&(self.id, block)) {
            copy_overlap(&plain, start, buffer, at);
            return Ok(());
        }
        // Keeping a block costs more than decompressing it, and most that are read whole are never
        // read again: the kernel keeps memory's pages. So those are kept from their second read.
        let (seen, bit) = (&self.seen[block / 64], 1 << (block % 64));
        if at <= start && end - at <= buffer.len() as u64 && seen.load(Relaxed) & bit == 0 {
            self.load(
                block,
                &mut buffer[(start - at) as usize..(end - at) as usize],
            )?;
            seen.fetch_or(bit, Relaxed);
            return Ok(());
        }
        let mut plain = vec![0; (end - start) as usize];
        self.load(block, &mut plain)?;
        copy_overlap(&plain, start, buffer, at);
        RECENT.put((self.id, block), Arc::new(plain));
        Ok(())
    }

    fn load(&self, block: usize, plain: &mut [u8]) -> Result<()> {
        match self.decode(block, plain) {
            // The damage may be in a cached copy only.
            Err(error) if error.code == Code::Corrupt => {
                self.raw.refetch(self.span(block))?;
                self.decode(block, plain)
            }
            outcome => outcome,
        }
    }

    fn decode(&self, block: usize, plain: &mut [u8]) -> Result<()> {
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
        if !codec::decompress(self.layout.algorithm, &packed, plain) {
            return corrupt("does not decompress to its length");
        }
        Ok(())
    }
}
