//! Writes ustar headers, with a pax header for whatever they cannot hold.

use super::*;
use std::io::{self, Read, Write};

pub struct Writer<W>(pub W);

/// A header in the making, and the pax records that go before it.
struct Header {
    block: [u8; BLOCK],
    records: Vec<u8>,
}

impl Header {
    fn new(flag: u8) -> Self {
        let mut header = Self {
            block: [0; BLOCK],
            records: Vec::new(),
        };
        header.block[TYPE] = flag;
        header.block[MAGIC].copy_from_slice(USTAR);
        for field in [MODE, UID, GID, SIZE, MTIME, MAJOR, MINOR] {
            header.octal(field, 0);
        }
        header
    }

    /// Returns whether it fits.
    fn octal(&mut self, field: Range<usize>, value: u64) -> bool {
        let width = field.len() - 1;
        let text = format!("{value:0width$o}\0");
        let fits = text.len() == field.len();
        if fits {
            self.block[field].copy_from_slice(text.as_bytes());
        }
        fits
    }

    fn record(&mut self, key: &[u8], value: &[u8]) {
        // The length counts its own digits.
        let rest = key.len() + value.len() + 3;
        let length = rest + (rest + rest.to_string().len()).to_string().len();
        self.records
            .extend([format!("{length} ").as_bytes(), key, b"=", value, b"\n"].concat());
    }

    fn number(&mut self, field: Range<usize>, key: &[u8], value: u64) {
        if !self.octal(field, value) {
            self.record(key, value.to_string().as_bytes());
        }
    }

    fn text(&mut self, field: Range<usize>, key: &[u8], value: &[u8]) {
        let length = value.len().min(field.len());
        self.block[field][..length].copy_from_slice(&value[..length]);
        if length < value.len() {
            self.record(key, value);
        }
    }

    fn time(&mut self, (seconds, nanoseconds): (i64, u32)) {
        if !(seconds >= 0 && self.octal(MTIME, seconds as u64) && nanoseconds == 0) {
            let all = i128::from(seconds) * 1_000_000_000 + i128::from(nanoseconds);
            let sign = if all < 0 { "-" } else { "" };
            let (whole, part) = (all.abs() / 1_000_000_000, all.abs() % 1_000_000_000);
            self.record(b"mtime", format!("{sign}{whole}.{part:09}").as_bytes());
        }
    }

    fn sealed(mut self) -> [u8; BLOCK] {
        self.octal(CHECKSUM, checksum(&self.block, i64::from) as u64);
        self.block
    }
}

impl<W: Write> Writer<W> {
    /// `content` must have at least the entry's size.
    pub fn add(&mut self, entry: &Entry, content: impl Read) -> io::Result<()> {
        let mut header = Header::new(entry.kind as u8);
        header.text(NAME, b"path", &entry.name);
        header.text(LINK, b"linkpath", &entry.link);
        header.number(UID, b"uid", entry.uid.into());
        header.number(GID, b"gid", entry.gid.into());
        header.number(SIZE, b"size", entry.size_bytes);
        header.time(entry.modified);
        // These have 12, 12 and 20 bits, and their fields hold 21.
        header.octal(MODE, entry.mode.into());
        header.octal(MAJOR, entry.device.0.into());
        header.octal(MINOR, entry.device.1.into());
        for (name, value) in &entry.xattrs {
            header.record(&[XATTR_PREFIX, name].concat(), value);
        }
        let records = std::mem::take(&mut header.records);
        if !records.is_empty() {
            let mut pax = Header::new(b'x');
            pax.text(NAME, b"path", b"PaxHeader");
            pax.octal(SIZE, records.len() as u64);
            self.put(pax, records.len() as u64, &records[..])?;
        }
        self.put(header, entry.size_bytes, content)
    }

    fn put(&mut self, header: Header, size_bytes: u64, content: impl Read) -> io::Result<()> {
        self.0.write_all(&header.sealed())?;
        if io::copy(&mut content.take(size_bytes), &mut self.0)? < size_bytes {
            return Err(io::Error::other("it shrank while it was read"));
        }
        self.0.write_all(&[0; BLOCK][..padding(size_bytes)])
    }

    pub fn finish(&mut self) -> io::Result<()> {
        self.0.write_all(&[0; 2 * BLOCK])?;
        self.0.flush()
    }
}
