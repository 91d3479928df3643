//! Where a top keeps its blocks: their places in its file, and their checksums.

use super::extent_map::ExtentMap;
use super::writeback::Writeback;
use crate::error::{Context, Result, log_failure};
use crate::layer::lsmt::{Header, Mapping};
use crate::layer::{blob, files, sums};
use crate::{BLOCK, BLOCK_BYTES, random};
use rustix::fs::{FallocateFlags, fallocate};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Every offset and length here is a multiple of `BLOCK`.
#[derive(Default)]
pub struct Blocks {
    path: PathBuf,
    size_bytes: u64,
    /// Created on first need, so that opening and sealing a disk touch no storage.
    pub storage: Option<Arc<Writeback>>,
    pub index: ExtentMap,
    /// One for each block of the file, the header included.
    pub sums: Vec<u32>,
    /// Whether anything has changed since a flush last began.
    pub dirty: bool,
    /// Changes to the index that the journal lacks.
    pub unjournaled: ExtentMap,
    /// Discarded places that the journal may still map. Were one reused, recovery would show
    /// one block's data in another's stead, so they wait here for the next flush.
    pub retired: Vec<Range<u64>>,
    pub free: Vec<Range<u64>>,
}

impl Blocks {
    pub fn new(path: &Path, size_bytes: u64) -> Self {
        Self {
            path: path.into(),
            size_bytes,
            sums: vec![0],
            ..Self::default()
        }
    }

    pub fn storage(&mut self) -> Result<Arc<Writeback>> {
        if let Some(storage) = &self.storage {
            return Ok(storage.clone());
        }
        let header = Header {
            virtual_bytes: self.size_bytes,
            ..Header::default()
        }
        .encode(&random::uuid()?);
        let file = files::create(&self.path)?;
        let written = file.write_all_at(&header, 0).on("write", &self.path);
        written.inspect_err(|_| log_failure(files::remove(&self.path)))?;
        Ok(self
            .storage
            .insert(Writeback::new(file, &self.path))
            .clone())
    }

    /// Fills the parts of `buffer` that this top maps, and adds the others to `gaps`.
    pub fn read(&self, start: u64, buffer: &mut [u8], gaps: &mut Vec<Range<u64>>) -> Result<()> {
        let end = start + buffer.len() as u64;
        let mut next = start;
        for part in self.index.within(start, end) {
            gaps.extend((next < part.start).then_some(next..part.start));
            next = part.end();
            let target = &mut buffer[(part.start - start) as usize..(next - start) as usize];
            match part.at.zip(self.storage.as_ref()) {
                Some((at, storage)) => {
                    blob::read_blocks(&storage.file, &self.path, &self.sums, at, target)?
                }
                None => target.fill(0),
            }
        }
        gaps.extend((next < end).then_some(next..end));
        Ok(())
    }

    /// Writes blocks, over their earlier versions where this top has any. False means that the
    /// file is at its bound: flush, which frees the retired places, and write again.
    pub fn write(&mut self, mut start: u64, mut data: &[u8]) -> Result<bool> {
        let storage = self.storage()?;
        self.dirty = true;
        while !data.is_empty() {
            let end = start + data.len() as u64;
            let own = self
                .index
                .within(start, end)
                .find_map(|part| Some((part, part.at?)));
            let (place, is_new) = match own {
                Some((part, at)) if part.start == start => (at..at + part.len, false),
                _ => (
                    self.vacancy(own.map_or(end, |(part, _)| part.start) - start),
                    true,
                ),
            };
            if place.is_empty() {
                return Ok(false);
            }
            // A short write is booked before the next attempt fails, so that the checksums
            // always match the file.
            let len = write_some(
                &storage,
                &data[..(place.end - place.start) as usize],
                place.start,
            )
            .on("write", &self.path)?;
            let first = place.start as usize / BLOCK;
            self.sums
                .resize(self.sums.len().max(first + len / BLOCK), 0);
            self.sums[first..]
                .iter_mut()
                .zip(sums::of(&data[..len]))
                .for_each(|(slot, sum)| *slot = sum);
            if is_new {
                self.occupy(len as u64);
                self.map(Mapping {
                    start,
                    len: len as u64,
                    at: Some(place.start),
                });
            }
            start += len as u64;
            data = &data[len..];
        }
        Ok(true)
    }

    /// Makes a range read as zeros, and gives its space back to the filesystem.
    pub fn discard(&mut self, start: u64, len: u64) {
        let places = self
            .index
            .within(start, start + len)
            .filter_map(|part| Some(part.at?..part.at? + part.len));
        for place in places.collect::<Vec<_>>() {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let punched = |storage: &Arc<Writeback>| {
                fallocate(&storage.file, punch, place.start, place.end - place.start).is_ok()
            };
            // Where holes cannot be punched, the bytes and their checksums stay until reused.
            if self.storage.as_ref().is_some_and(punched) {
                self.sums[place.start as usize / BLOCK..place.end as usize / BLOCK]
                    .fill(crc32c::crc32c(&[0; BLOCK]));
            }
            self.retired.push(place);
        }
        self.dirty = true;
        self.map(Mapping {
            start,
            len,
            at: None,
        });
    }

    fn map(&mut self, mapping: Mapping) {
        self.index.insert(mapping);
        self.unjournaled.insert(mapping);
    }

    /// A place for up to `len` bytes: a free one, or else at the end of the file.
    fn vacancy(&self, len: u64) -> Range<u64> {
        let tail = self.sums.len() as u64 * BLOCK_BYTES..BLOCK_BYTES + self.size_bytes;
        let room = self.free.last().unwrap_or(&tail);
        room.start..room.end.min(room.start + len)
    }

    /// Takes the first `len` bytes of the place that `vacancy` gave.
    fn occupy(&mut self, len: u64) {
        if let Some(place) = self
            .free
            .pop()
            .filter(|place| place.start + len < place.end)
        {
            self.free.push(place.start + len..place.end);
        }
    }
}

/// Writes at least one whole block, and says how many bytes of whole blocks were written.
fn write_some(storage: &Writeback, data: &[u8], at: u64) -> io::Result<usize> {
    match storage.file.write_at(data, at) {
        Ok(len) if len >= BLOCK => Ok(len - len % BLOCK),
        Err(error) if error.kind() != ErrorKind::Interrupted => Err(error),
        _ => storage
            .file
            .write_all_at(&data[..BLOCK], at)
            .map(|()| BLOCK),
    }
}
