//! An export as the contents of a block device.

use super::abi::{self, Params};
use super::erofs;
use super::job::Target;
use super::keeper::Channel;
use super::queue::MAX_TRANSFER_BYTES;
use crate::BLOCK;
use crate::error::Result;
use crate::export::{Export, Wait};
use crate::locks::lock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

const MAX_DISCARD_SECTORS: u32 = (1 << 30) / 512;
/// The guest caches its disk and so do the layers, so the device's own cache is emptied after
/// this much traffic.
const TRIM_AFTER_BYTES: usize = 32 << 20;

/// What a device and its queue's thread both know.
pub struct Link {
    pub withdrawn: AtomicBool,
    pub keeper: Channel,
}

pub struct Contents {
    export: Arc<Export>,
    /// What precedes the export's bytes: a filesystem's metadata for memory, nothing for a disk.
    prefix: Vec<u8>,
    link: Arc<Link>,
    /// The bytes since the last trim, and the end of the highest request so far. A trim stops
    /// there, or it would chase a writer.
    traffic: Mutex<(usize, u64)>,
}

impl Contents {
    pub fn new(export: Arc<Export>, link: Arc<Link>) -> Self {
        let prefix = if export.is_memory() {
            erofs::metadata(&export.id, export.size_bytes)
        } else {
            Vec::new()
        };
        Self {
            export,
            prefix,
            link,
            traffic: Mutex::default(),
        }
    }

    pub fn params(&self) -> Params {
        let block_shift = BLOCK.ilog2() as u8;
        let memory = Params {
            len: size_of::<Params>() as u32,
            types: abi::PARAM_BASIC,
            attrs: abi::ATTR_READ_ONLY,
            logical_bs_shift: 9,
            physical_bs_shift: block_shift,
            io_opt_shift: block_shift,
            io_min_shift: block_shift,
            max_sectors: MAX_TRANSFER_BYTES / 512,
            dev_sectors: (self.prefix.len() as u64 + self.export.size_bytes) / 512,
            ..Params::default()
        };
        if self.export.is_memory() {
            return memory;
        }
        Params {
            types: abi::PARAM_BASIC | abi::PARAM_DISCARD,
            attrs: abi::ATTR_VOLATILE_CACHE,
            discard_granularity: BLOCK as u32,
            max_discard_sectors: MAX_DISCARD_SECTORS,
            max_write_zeroes_sectors: MAX_DISCARD_SECTORS,
            max_discard_segments: 1,
            ..memory
        }
    }

    fn count_traffic(&self, start: u64, bytes: usize) {
        let (untrimmed_bytes, reached) = &mut *lock(&self.traffic);
        *reached = (*reached).max(start + bytes as u64);
        *untrimmed_bytes += bytes;
        if *untrimmed_bytes >= TRIM_AFTER_BYTES && !self.export.is_memory() {
            *untrimmed_bytes = 0;
            self.link.keeper.trim(*reached);
        }
    }
}

impl Target for Contents {
    fn read(&self, start: u64, buffer: &mut [u8], wait: Wait) -> Result<()> {
        self.count_traffic(start, buffer.len());
        let prefix = self.prefix.get(start as usize..).unwrap_or_default();
        let (head, rest) = buffer.split_at_mut(prefix.len().min(buffer.len()));
        head.copy_from_slice(&prefix[..head.len()]);
        // A vacant export is mounted too, and would fail even an empty read.
        if rest.is_empty() {
            return Ok(());
        }
        self.export
            .read(start.saturating_sub(self.prefix.len() as u64), rest, wait)
    }

    fn write(&self, start: u64, data: &[u8], wait: Wait) -> Result<()> {
        // Removing a device writes out its cache. The top is deleted by then, and errors would
        // only fill the kernel's log; a flush still fails.
        if self.link.withdrawn.load(Relaxed) {
            return Ok(());
        }
        self.count_traffic(start, data.len());
        self.export.write(start, data, wait)
    }

    fn discard(&self, start: u64, len: u64, wait: Wait) -> Result<()> {
        self.export.discard(start, len, wait)
    }

    fn flush(&self) -> Result<()> {
        self.export.flush()
    }
}
