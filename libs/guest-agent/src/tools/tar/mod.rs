//! The tar format, with names and attributes as bytes.
//!
//! The `tar` crate splits pax records at newlines, which loses a capability such as 0x0a.

mod read;
#[cfg(test)]
mod tests;
mod write;

pub use read::Reader;
pub use write::Writer;

use std::collections::BTreeMap;
use std::ops::Range;

const BLOCK: usize = 512;
const XATTR_PREFIX: &[u8] = b"SCHILY.xattr.";

const NAME: Range<usize> = 0..100;
const MODE: Range<usize> = 100..108;
const UID: Range<usize> = 108..116;
const GID: Range<usize> = 116..124;
const SIZE: Range<usize> = 124..136;
const MTIME: Range<usize> = 136..148;
const CHECKSUM: Range<usize> = 148..156;
const TYPE: usize = 156;
const LINK: Range<usize> = 157..257;
const MAGIC: Range<usize> = 257..265;
const MAJOR: Range<usize> = 329..337;
const MINOR: Range<usize> = 337..345;
const PREFIX: Range<usize> = 345..500;
const USTAR: &[u8] = b"ustar\x0000";

/// Each value is the format's type flag.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(u8)]
pub enum Kind {
    #[default]
    File = b'0',
    HardLink = b'1',
    Symlink = b'2',
    CharacterDevice = b'3',
    BlockDevice = b'4',
    Directory = b'5',
    Fifo = b'6',
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    pub name: Vec<u8>,
    pub kind: Kind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Seconds, and nanoseconds after them.
    pub modified: (i64, u32),
    /// Of a file's content, holes included.
    pub size_bytes: u64,
    pub link: Vec<u8>,
    pub device: (u32, u32),
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

fn padding(size_bytes: u64) -> usize {
    size_bytes.wrapping_neg() as usize % BLOCK
}

/// The sum of a header's bytes, counting the checksum's own as spaces.
fn checksum(header: &[u8; BLOCK], value: fn(u8) -> i64) -> i64 {
    let sum = |bytes: &[u8]| bytes.iter().map(|&byte| value(byte)).sum::<i64>();
    sum(header) - sum(&header[CHECKSUM]) + sum(b"        ")
}
