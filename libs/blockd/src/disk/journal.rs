//! The durable record of a top's index: a snapshot, then the changes of each flush.

use super::extent_map::ExtentMap;
use crate::MAX_VIRTUAL_BYTES;
use crate::bytes::{u32_at, u64_at};
use crate::error::{Context, Error, Result};
use crate::layer::files;
use crate::layer::lsmt::{ENTRY, Mapping};
use crc32c::{crc32c, crc32c_append};
use std::fs::{self, File};
use std::io::{BufReader, Read, Write};
use std::path::{Path, PathBuf};

const MAGIC: &[u8; 8] = b"OFSHJRNL";
const VERSION: u32 = 1;
const HEADER: usize = 28;
/// An index entry, the position of the first record of its flush, and a checksum.
const RECORD: usize = ENTRY + 8;
const SPARE_RECORDS: usize = 4096;

pub struct Journal {
    path: PathBuf,
    file: File,
    records: u32,
    snapshot_records: u32,
}

impl Journal {
    /// Atomically replaces the journal of `layer` with a snapshot of its index. Syncing the
    /// folder makes the layer's own name durable as well.
    pub fn create(layer: &Path, virtual_bytes: u64, index: &[Mapping]) -> Result<Self> {
        let body = encode(index, 0);
        let records = (body.len() / RECORD) as u32;
        let mut bytes = MAGIC.to_vec();
        bytes.extend(VERSION.to_le_bytes());
        bytes.extend(records.to_le_bytes());
        bytes.extend(virtual_bytes.to_le_bytes());
        bytes.extend(crc32c(&bytes).to_le_bytes());
        bytes.extend(body);

        let (draft, path) = (files::journal_draft(layer), files::journal(layer));
        let mut file = File::create(&draft).on("create", &draft)?;
        file.write_all(&bytes)
            .and_then(|()| file.sync_data())
            .on("write", &draft)?;
        fs::rename(&draft, &path).on("rename", &draft)?;
        files::sync_path(files::folder(layer))?;
        Ok(Self {
            path,
            file,
            records,
            snapshot_records: records,
        })
    }

    /// Durably adds one flush. A failure consumes the journal, whose tail is then unknown.
    pub fn append(mut self, changes: &[Mapping]) -> Result<Self> {
        let bytes = encode(changes, self.records);
        self.file
            .write_all(&bytes)
            .and_then(|()| self.file.sync_data())
            .on("write", &self.path)?;
        self.records += (bytes.len() / RECORD) as u32;
        Ok(self)
    }

    /// Whether a new snapshot of an index of `mappings` would be much smaller.
    pub fn is_bloated(&self, mappings: usize) -> bool {
        (self.records - self.snapshot_records) as usize > 2 * mappings + SPARE_RECORDS
    }
}

fn encode(mappings: &[Mapping], first: u32) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (position, entry) in (first..).zip(mappings.iter().flat_map(|mapping| mapping.encode())) {
        bytes.extend(entry);
        bytes.extend(first.to_le_bytes());
        bytes.extend(record_sum(position, &bytes[bytes.len() - ENTRY - 4..]).to_le_bytes());
    }
    bytes
}

fn record_sum(position: u32, fields: &[u8]) -> u32 {
    crc32c_append(crc32c(&position.to_le_bytes()), fields)
}

/// Gives the virtual size and the flushed index of a top whose file is `file_bytes` long.
///
/// Damage within the last flush is what a crash during that flush leaves, so replay stops there.
/// Damage anywhere earlier would lose acknowledged data, and is an error.
pub fn replay(layer: &Path, file_bytes: u64) -> Result<(u64, Vec<Mapping>)> {
    let path = files::journal(layer);
    let corrupt = |why| Error::corrupt(&path, why);
    let (file, len) = files::open_regular(&path, 0)?;
    let body_bytes = len
        .checked_sub(HEADER as u64)
        .ok_or_else(|| corrupt("it was cut short"))?;
    let records =
        u32::try_from(body_bytes / RECORD as u64).map_err(|_| corrupt("it is too long"))?;
    let mut reader = BufReader::new(file);
    let mut header = [0; HEADER];
    reader.read_exact(&mut header).on("read", &path)?;
    if !header.starts_with(MAGIC) || u32_at(&header, 8) != VERSION {
        return Err(corrupt("it is not a version 1 journal"));
    }
    let virtual_bytes = u64_at(&header, 16);
    if u32_at(&header, 24) != crc32c(&header[..24]) || virtual_bytes > MAX_VIRTUAL_BYTES {
        return Err(corrupt("its header is damaged"));
    }

    let mut index = ExtentMap::default();
    let mut applied = 0;
    for position in 0..records {
        let mut record = [0; RECORD];
        reader.read_exact(&mut record).on("read", &path)?;
        if u32_at(&record, ENTRY + 4) != record_sum(position, &record[..ENTRY + 4]) {
            continue;
        }
        if position == applied {
            let mapping = Mapping::decode(&record, virtual_bytes, file_bytes).map_err(corrupt)?;
            index.insert(mapping.ok_or_else(|| corrupt("it holds padding"))?);
            applied += 1;
        } else if u32_at(&record, ENTRY) > applied {
            return Err(corrupt("a flush before the last is damaged"));
        }
    }
    if applied < u32_at(&header, 12) {
        return Err(corrupt("its snapshot is damaged"));
    }
    Ok((virtual_bytes, index.to_vec()))
}
