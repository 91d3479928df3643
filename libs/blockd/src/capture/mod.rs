//! Saves guest memory as a layer that holds only the pages that differ from a base stack.
//!
//! Comparing, instead of remembering what was dirty, makes a capture stateless: one that fails
//! leaves nothing behind that the next depends on. A page whose base only the supplier has is
//! stored without comparing, so an outage never holds up or fails a capture.

mod inject;
mod process;
mod watch;

pub use process::{Marks, capture_process};
pub use watch::CAN_WATCH;

use crate::error::{Context, Error, Result};
use crate::layer::stack::{Known, Stack};
use crate::layer::writer::LayerWriter;
use crate::layer::{CHUNK, LayerInfo, files};
use crate::{BLOCK, BLOCK_BYTES};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

static ZERO_PAGE: [u8; BLOCK] = [0; BLOCK];

/// Captures a memory file in which a hole means "unchanged". A hostile VMM may control it.
pub fn capture_file(
    path: &Path,
    size_bytes: u64,
    base: Option<&Stack>,
    out: &Path,
) -> Result<LayerInfo> {
    let (file, len) = files::open_regular(path, libc::O_NOFOLLOW)?;
    if len != size_bytes {
        return Err(Error::invalid(format!(
            "{} has {len} bytes, not {size_bytes}",
            path.display()
        )));
    }
    let mut diff = Diff::create(base, size_bytes, out)?;
    diff.add_file(&file, path, len)?;
    diff.finish()
}

/// A layer in the making. Pages are offered in rising order.
pub(crate) struct Diff<'a> {
    /// `None` when not even its index is at hand.
    base: Option<&'a Stack>,
    writer: LayerWriter,
    base_pages: Vec<u8>,
}

impl<'a> Diff<'a> {
    pub fn create(base: Option<&'a Stack>, size_bytes: u64, out: &Path) -> Result<Self> {
        base.unwrap_or(&Stack::default()).check_size(size_bytes)?;
        let writer = LayerWriter::create(out, size_bytes)?;
        Ok(Self {
            base,
            writer,
            base_pages: vec![0; CHUNK],
        })
    }

    /// Offers every page that has data in the first `len` bytes of a file.
    pub fn add_file(&mut self, file: &File, path: &Path, len: u64) -> Result<()> {
        let mut buffer = vec![0; CHUNK];
        let mut next = 0;
        while next < len {
            let data = match seek(file, SeekFrom::Data(next)) {
                Err(Errno::NXIO) => break,
                found => found.on("find data in", path)?,
            };
            let hole = seek(file, SeekFrom::Hole(data)).on("find a hole in", path)?;
            // At least one page on, even if the file changes under us.
            next = hole.max(data + 1).next_multiple_of(BLOCK_BYTES).min(len);
            for start in (data - data % BLOCK_BYTES..next).step_by(CHUNK) {
                let filled = CHUNK.min((next - start) as usize);
                let pages = &mut buffer[..filled.next_multiple_of(BLOCK)];
                file.read_exact_at(&mut pages[..filled], start)
                    .on("read", path)?;
                pages[filled..].fill(0);
                self.add(start, pages)?;
            }
        }
        Ok(())
    }

    /// Offers up to `CHUNK` bytes of consecutive pages.
    fn add(&mut self, start: u64, pages: &[u8]) -> Result<()> {
        // The base is read only once a page needs it. A checksum that differs proves a change
        // without that read; one that matches proves nothing, since a guest can forge it.
        let (mut loaded, mut page_by_page) = (false, false);
        for (offset, page) in (0..).step_by(BLOCK).zip(pages.chunks_exact(BLOCK)) {
            let page_start = start + offset as u64;
            let is_zero = page == ZERO_PAGE;
            let unchanged = match self.base.map(|base| (base, base.known(page_start))) {
                None => false,
                Some((_, Known::Zeros)) => is_zero,
                Some((_, Known::Checksum(sum))) if !loaded && sum != crc32c::crc32c(page) => false,
                Some((base, _)) => {
                    let rest = &mut self.base_pages[offset..pages.len()];
                    if !loaded && !page_by_page {
                        loaded = read_at_hand(base, page_start, rest)?;
                        page_by_page = !loaded;
                    }
                    let old = &mut rest[..BLOCK];
                    (loaded || read_at_hand(base, page_start, old)?) && page == old
                }
            };
            match (unchanged, is_zero) {
                (true, _) => {}
                (false, true) => self.writer.zeroed(page_start, BLOCK_BYTES),
                (false, false) => self.writer.data(page_start, page)?,
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<LayerInfo> {
        self.writer.finish()
    }
}

/// Whether the range could be read without the supplier.
fn read_at_hand(base: &Stack, start: u64, buffer: &mut [u8]) -> Result<bool> {
    match base.read(start, buffer) {
        Err(error) if error.would_wait() => Ok(false),
        outcome => outcome.map(|()| true),
    }
}
