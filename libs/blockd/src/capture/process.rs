//! Finds and reads the pages that a process has copied on write in a private file mapping.

use super::Diff;
use super::watch::{CAN_WATCH, Watch};
use crate::bytes::u64_at;
use crate::error::{Code, Context, Error, Result, log_failure};
use crate::layer::stack::Stack;
use crate::layer::{CHUNK, LayerInfo};
use crate::{BLOCK, BLOCK_BYTES};
use serde::Deserialize;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;
const MARKED: u64 = 1 << 57;
const PAGEMAP_BATCH_PAGES: usize = 8192;

/// Lets a capture pass over the pages that have not been written since the one before.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Marks {
    /// The base includes the last capture of this process.
    pub trust: bool,
    /// Marks the pages that it reads, once a capture has had to read this much.
    pub set_from_bytes: Option<u64>,
}

/// A range of the file, and the address at which the process has it.
#[derive(Clone, Copy)]
struct Region {
    offset: u64,
    address: u64,
    len: u64,
}

/// Captures the private mapping of the file named like `mapped` in a process that is stopped.
pub fn capture_process(
    pid: i32,
    mapped: &Path,
    size_bytes: u64,
    base: Option<&Stack>,
    out: &Path,
    marks: Marks,
) -> Result<LayerInfo> {
    let regions = find_regions(pid, mapped, size_bytes)?;
    let passed_over = FILE_BACKED | if marks.trust { MARKED } else { 0 };
    let mut read: Vec<Range<u64>> = Vec::new();
    let pagemap_path = Path::new("/proc").join(pid.to_string()).join("pagemap");
    let pagemap = File::open(&pagemap_path).on("open", &pagemap_path)?;
    let mut diff = Diff::create(base, size_bytes, out)?;
    let mut batch = Batch {
        pid,
        runs: Vec::new(),
        len: 0,
        pages: vec![0; CHUNK],
    };
    let mut entries = vec![0; 8 * PAGEMAP_BATCH_PAGES];

    for region in &regions {
        for first in (0..region.len).step_by(PAGEMAP_BATCH_PAGES * BLOCK) {
            let count = PAGEMAP_BATCH_PAGES.min((region.len - first) as usize / BLOCK);
            let entries = &mut entries[..8 * count];
            let at = (region.address + first) / BLOCK_BYTES * 8;
            pagemap
                .read_exact_at(entries, at)
                .on("read", &pagemap_path)?;
            for (within, entry) in (first..).step_by(BLOCK).zip(entries.chunks_exact(8)) {
                let flags = u64_at(entry, 0);
                if flags & (PRESENT | SWAPPED) != 0 && flags & passed_over == 0 {
                    let address = region.address + within;
                    match read.last_mut() {
                        Some(run) if run.end == address => run.end += BLOCK_BYTES,
                        _ => read.push(address..address + BLOCK_BYTES),
                    }
                    batch.push(region.offset + within, address);
                    if batch.len == CHUNK {
                        batch.drain_into(&mut diff)?;
                    }
                }
            }
        }
    }
    batch.drain_into(&mut diff)?;
    let layer = diff.finish()?;
    if let Some(least_bytes) = marks.set_from_bytes.filter(|_| *CAN_WATCH) {
        // A page with no mark is only compared once more.
        log_failure(mark(pid, &regions, read, least_bytes).context("mark captured pages"));
    }
    Ok(layer)
}

fn mark(pid: i32, regions: &[Region], read: Vec<Range<u64>>, least_bytes: u64) -> io::Result<()> {
    let mappings = regions.iter().map(|it| it.address..it.address + it.len);
    let watch = match Watch::find(pid)? {
        Some(watch) => watch,
        None if read.iter().map(|run| run.end - run.start).sum::<u64>() < least_bytes => {
            return Ok(());
        }
        None => Watch::begin(pid, mappings)?,
    };
    read.into_iter().try_for_each(|run| watch.mark(run))
}

/// The process's mappings of the file, in file order.
fn find_regions(pid: i32, mapped: &Path, size_bytes: u64) -> Result<Vec<Region>> {
    // By name alone: the process may see the file at another path, in its own mount namespace.
    let name = mapped
        .file_name()
        .ok_or_else(|| Error::invalid("mappedPath names no file"))?;
    let suffix = format!("/{}", name.to_string_lossy());
    let maps = fs::read(format!("/proc/{pid}/maps"))
        .context(format_args!("read the mappings of process {pid}"))?;
    let refuse = |how| Error::invalid(format!("process {pid} maps {} {how}", mapped.display()));

    let mut regions = Vec::new();
    for line in String::from_utf8_lossy(&maps).lines() {
        if line.trim_end_matches(" (deleted)").ends_with(&suffix) {
            let mut region = parse_private(line).ok_or_else(|| refuse("shared, not privately"))?;
            region.len = region.len.min(size_bytes.saturating_sub(region.offset));
            regions.push(region);
        }
    }
    regions.retain(|region| region.len > 0);
    regions.sort_by_key(|region| region.offset);
    if regions.is_empty() {
        let why = format!("process {pid} does not map {}", mapped.display());
        return Err(Error::new(Code::NotFound, why));
    }
    if regions
        .windows(2)
        .any(|pair| pair[0].offset + pair[0].len > pair[1].offset)
    {
        return Err(refuse("more than once"));
    }
    Ok(regions)
}

/// Parses `START-END PERMISSIONS OFFSET …`, if the mapping is private.
fn parse_private(line: &str) -> Option<Region> {
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let mut fields = line.split(' ');
    let (start, end) = fields.next()?.split_once('-')?;
    fields
        .next()
        .filter(|permissions| permissions.ends_with('p'))?;
    Some(Region {
        offset: hex(fields.next()?)?,
        address: hex(start)?,
        len: hex(end)? - hex(start)?,
    })
}

/// Scattered pages, gathered so that one system call reads them all.
struct Batch {
    pid: i32,
    runs: Vec<Region>,
    len: usize,
    pages: Vec<u8>,
}

impl Batch {
    fn push(&mut self, offset: u64, address: u64) {
        match self.runs.last_mut() {
            Some(run) if run.offset + run.len == offset && run.address + run.len == address => {
                run.len += BLOCK_BYTES
            }
            _ => self.runs.push(Region {
                offset,
                address,
                len: BLOCK_BYTES,
            }),
        }
        self.len += BLOCK;
    }

    fn drain_into(&mut self, diff: &mut Diff) -> Result<()> {
        let len = std::mem::take(&mut self.len);
        let pages = &mut self.pages[..len];
        let local = libc::iovec {
            iov_base: pages.as_mut_ptr().cast(),
            iov_len: len,
        };
        let remote = |run: &Region| libc::iovec {
            iov_base: run.address as *mut _,
            iov_len: run.len as usize,
        };
        let remote: Vec<_> = self.runs.iter().map(remote).collect();
        // SAFETY: the kernel writes only to `local`, which spans `pages`. The remote addresses
        // belong to the other process, and the kernel checks them.
        let read = unsafe {
            libc::process_vm_readv(self.pid, &local, 1, remote.as_ptr(), remote.len() as _, 0)
        };
        match usize::try_from(read) {
            Ok(read) if read == len => Ok(()),
            Ok(_) => Err(io::Error::other("its mappings changed")),
            Err(_) => Err(io::Error::last_os_error()),
        }
        .context(format_args!(
            "read the memory of process {} (this needs the right to ptrace it)",
            self.pid
        ))?;

        let mut rest = &*pages;
        for run in self.runs.drain(..) {
            let (own, others) = rest.split_at(run.len as usize);
            diff.add(run.offset, own)?;
            rest = others;
        }
        Ok(())
    }
}
