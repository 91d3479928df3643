//! Compression of single blocks: a bare LZ4 block, or a zstd frame.

use crate::locks::lock;
use std::io;
use std::sync::Mutex;
use zstd::bulk::{Compressor, Decompressor};

const ZSTD_LEVEL: i32 = 1;
const MAX_IDLE_DECOMPRESSORS: usize = 16;

/// Making one costs more than a small block does, and there are too many threads for one each.
static DECOMPRESSORS: Mutex<Vec<Decompressor<'static>>> = Mutex::new(Vec::new());

/// The numbers are those of the format.
#[derive(Clone, Copy, Debug)]
pub enum Algorithm {
    Lz4 = 1,
    Zstd = 2,
}

/// More than either algorithm makes of a block, with its checksum.
pub fn bound(block_bytes: usize) -> usize {
    block_bytes + block_bytes / 8 + 512
}

/// Whether `packed` is exactly `plain.len()` bytes compressed. It never writes more than those.
pub fn decompress(algorithm: Algorithm, packed: &[u8], plain: &mut [u8]) -> bool {
    let written = match algorithm {
        Algorithm::Lz4 => lz4_flex::block::decompress_into(packed, plain).ok(),
        Algorithm::Zstd => {
            let idle = lock(&DECOMPRESSORS).pop();
            let mut decompressor = idle.unwrap_or_default();
            let written = decompressor.decompress_to_buffer(packed, plain).ok();
            let mut idle = lock(&DECOMPRESSORS);
            if idle.len() < MAX_IDLE_DECOMPRESSORS {
                idle.push(decompressor);
            }
            written
        }
    };
    written == Some(plain.len())
}

pub enum Encoder {
    Lz4,
    Zstd(Compressor<'static>),
}

impl Encoder {
    pub fn new(algorithm: Algorithm) -> io::Result<Self> {
        match algorithm {
            Algorithm::Lz4 => Ok(Self::Lz4),
            Algorithm::Zstd => Compressor::new(ZSTD_LEVEL).map(Self::Zstd),
        }
    }

    /// Gives the length of what it put in `packed`, which holds `bound` bytes.
    pub fn compress(&mut self, plain: &[u8], packed: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Lz4 => lz4_flex::block::compress_into(plain, packed)
                .map_err(|error| io::Error::other(error.to_string())),
            Self::Zstd(compressor) => compressor.compress_to_buffer(plain, packed),
        }
    }
}
