//! A scratch folder, a seeded generator, and short ways to make and read layers.

use blockd::disk::Disk;
use blockd::error::{Code, Result};
use blockd::layer::cache::Cache;
use blockd::layer::writer::LayerWriter;
use blockd::zfile::{Algorithm, compress};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub const PAGE: usize = 4096;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.word() as usize % limit
    }

    /// Bytes that do not compress.
    pub fn noise(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        for word in bytes.chunks_exact_mut(8) {
            word.copy_from_slice(&self.word().to_le_bytes());
        }
        bytes
    }

    /// Bytes with a prime period, so that no shift by sectors or blocks goes unnoticed.
    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        let period: Vec<u8> = (0..61).map(|_| self.word() as u8).collect();
        let mut bytes = period.repeat(len.div_ceil(period.len()));
        bytes.truncate(len);
        bytes
    }
}

pub struct Rig {
    folder: PathBuf,
    pub cache: Cache,
}

fn unique() -> u32 {
    static ISSUED: AtomicU32 = AtomicU32::new(0);
    ISSUED.fetch_add(1, Relaxed)
}

impl Rig {
    pub fn new() -> Self {
        let name = format!("blockd-test-{}-{}", std::process::id(), unique());
        let folder = std::env::temp_dir().join(name);
        fs::create_dir(&folder).unwrap();
        Self {
            folder,
            cache: Cache::default(),
        }
    }

    /// A path that nothing has used.
    pub fn path(&self) -> PathBuf {
        self.folder.join(format!("{}.lsmt", unique()))
    }

    pub fn layer(&self, image: &[u8]) -> PathBuf {
        let mut writer = LayerWriter::create(&self.path(), image.len() as u64).unwrap();
        writer.data(0, image).unwrap();
        writer.finish().unwrap().path
    }

    /// The bytes of a layer as a ZFile.
    pub fn compressed(&self, layer: &Path) -> Vec<u8> {
        let out = self.path();
        compress(layer, &out, Algorithm::Zstd, PAGE as u32).unwrap();
        fs::read(out).unwrap()
    }

    /// A disk, and the path of its top.
    pub fn disk(&self, layers: &[PathBuf], size: usize) -> (Disk, PathBuf) {
        let (base, top) = (self.cache.open(layers).unwrap(), self.path());
        (Disk::open(base, &top, size as u64).unwrap(), top)
    }

    /// Copies a top as a crash would leave it, while its disk goes on.
    pub fn crash_copy(&self, top: &Path) -> PathBuf {
        let copy = self.path();
        fs::copy(top, &copy).unwrap();
        let journal = blockd::layer::files::journal;
        if journal(top).exists() {
            fs::copy(journal(top), journal(&copy)).unwrap();
        }
        copy
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.folder).unwrap();
    }
}

/// Reads a stack from its files, with nothing cached.
pub fn read_stack(layers: &[PathBuf], size: usize) -> Result<Vec<u8>> {
    let mut image = vec![0xee; size];
    Cache::default().open(layers)?.read(0, &mut image)?;
    Ok(image)
}

pub fn code<T>(outcome: Result<T>) -> Option<Code> {
    outcome.err().map(|error| error.code)
}

pub fn allocated_bytes(path: &Path) -> usize {
    path.metadata().unwrap().blocks() as usize * 512
}
