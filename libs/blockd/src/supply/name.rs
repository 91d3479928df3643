//! `blob:HEX:SIZE`, which stands where a sealed layer's path would.

use super::CHUNK_BYTES;
use crate::error::{Error, Result};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

const PREFIX: &str = "blob:";
/// Twice the largest image, which leaves room for any container.
const MAX_BLOB_BYTES: u64 = 2 * crate::MAX_VIRTUAL_BYTES;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BlobName {
    pub hex: Arc<str>,
    pub size_bytes: u64,
}

pub fn is_blob(path: &Path) -> bool {
    path.as_os_str().as_bytes().starts_with(PREFIX.as_bytes())
}

impl BlobName {
    pub fn parse(path: &Path) -> Result<Self> {
        let parse = || {
            let (hex, size) = path.to_str()?.strip_prefix(PREFIX)?.split_once(':')?;
            let size_bytes = size.parse().ok().filter(|size| *size <= MAX_BLOB_BYTES)?;
            let is_digit = |digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f');
            (hex.len() == 64 && hex.bytes().all(is_digit)).then(|| Self {
                hex: hex.into(),
                size_bytes,
            })
        };
        parse().ok_or_else(|| {
            let path = path.display();
            Error::invalid(format!("{path} is not blob:HEX:SIZE, of up to 2 TiB"))
        })
    }

    pub fn digest(&self) -> String {
        format!("sha256:{}", self.hex)
    }

    /// The bytes that a run of chunks holds.
    pub fn bytes_of(&self, chunks: Range<u64>) -> Range<u64> {
        chunks.start * CHUNK_BYTES..self.size_bytes.min(chunks.end * CHUNK_BYTES)
    }
}

/// The chunks that a range of bytes touches.
pub fn chunks_of(bytes: &Range<u64>) -> Range<u64> {
    if bytes.is_empty() {
        return 0..0;
    }
    bytes.start / CHUNK_BYTES..bytes.end.div_ceil(CHUNK_BYTES)
}
