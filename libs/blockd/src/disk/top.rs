//! A writable layer's life: written, flushed, and in the end finished or deleted.

use super::blocks::Blocks;
use super::journal::Journal;
use crate::error::{Code, Context, Error, Result};
use crate::layer::cache::Cache;
use crate::layer::{Layer, files, writer};
use crate::locks::{exclusive, lock, shared};
use std::mem::take;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, RwLock};

enum Phase {
    /// Without a journal, the next flush starts one from the whole index.
    Open(Option<Journal>),
    Finished,
    Deleted,
}

pub struct Top {
    pub path: PathBuf,
    size_bytes: u64,
    pub blocks: RwLock<Blocks>,
    /// The sealed layer that this top has become.
    pub layer: OnceLock<Arc<Layer>>,
    /// Held through a flush, a finish or a deletion, and taken before `blocks`. Reads and writes
    /// never take it, so they go on during a slow sync.
    phase: Mutex<Phase>,
}

impl Top {
    /// Checks now what would otherwise fail the guest's first write.
    pub fn new(path: &Path, size_bytes: u64) -> Result<Self> {
        let folder = files::folder(path);
        folder.join(".").metadata().on("use the folder", folder)?;
        if path.symlink_metadata().is_ok() {
            return Err(Error::invalid(format!("{} exists already", path.display())));
        }
        Ok(Self {
            path: path.into(),
            size_bytes,
            blocks: RwLock::new(Blocks::new(path, size_bytes)),
            layer: OnceLock::new(),
            phase: Mutex::new(Phase::Open(None)),
        })
    }

    /// Makes every completed write durable. Free when there was none since the last.
    pub fn flush(&self) -> Result<()> {
        let mut phase = lock(&self.phase);
        if !take(&mut exclusive(&self.blocks).dirty) {
            return Ok(());
        }
        let flushed = match &mut *phase {
            Phase::Open(journal) => self.commit(journal),
            Phase::Finished => sync_finished(std::slice::from_ref(&self.path)),
            Phase::Deleted => Err(super::closed()),
        };
        flushed.inspect_err(|_| exclusive(&self.blocks).dirty = true)
    }

    /// Whether a flush is still owed. Waits for one in progress, which may yet fail.
    pub fn is_unflushed(&self) -> bool {
        let _phase = lock(&self.phase);
        shared(&self.blocks).dirty
    }

    /// Syncs the data, and only then journals the mappings that point to it.
    fn commit(&self, journal: &mut Option<Journal>) -> Result<()> {
        let mut blocks = exclusive(&self.blocks);
        let storage = blocks.storage()?;
        // Taken out, so that after any failure the next flush starts from the whole index.
        let current = journal
            .take()
            .filter(|journal| !journal.is_bloated(blocks.index.len()));
        let changes = take(&mut blocks.unjournaled);
        let mappings = if current.is_some() {
            changes.to_vec()
        } else {
            blocks.index.to_vec()
        };
        let retired = blocks.retired.len();
        drop(blocks);

        storage.sync()?;
        *journal = Some(match current {
            Some(current) if mappings.is_empty() => current,
            Some(current) => current.append(&mappings)?,
            None => Journal::create(&self.path, self.size_bytes, &mappings)?,
        });
        let blocks = &mut *exclusive(&self.blocks);
        blocks.free.extend(blocks.retired.drain(..retired).rev());
        Ok(())
    }

    /// Completes the file as a sealed layer. Nothing may write to this top any more.
    pub fn finish(&self, cache: &Cache) -> Result<Arc<Layer>> {
        self.write_index()?;
        let layer = cache.layer(&self.path)?;
        Ok(self.layer.get_or_init(|| layer).clone())
    }

    fn write_index(&self) -> Result<()> {
        let mut phase = lock(&self.phase);
        match *phase {
            Phase::Open(_) => {}
            Phase::Finished => return Ok(()),
            Phase::Deleted => return Err(super::closed()),
        }
        let storage = exclusive(&self.blocks).storage()?;
        storage.check()?;
        let (index, sums) = {
            let blocks = shared(&self.blocks);
            (blocks.index.to_vec(), blocks.sums.clone())
        };
        writer::seal(&storage.file, &self.path, &index, sums, self.size_bytes)?;
        *phase = Phase::Finished;
        Ok(())
    }

    /// Removes the files, unless they are a finished layer and so no longer ours.
    pub fn delete(&self) -> Result<()> {
        let mut phase = lock(&self.phase);
        if !matches!(*phase, Phase::Open(_)) {
            return Ok(());
        }
        *phase = Phase::Deleted;
        if shared(&self.blocks).storage.is_some() {
            files::remove(&self.path)
        } else {
            Ok(())
        }
    }
}

/// Flushes tops that have been finished, and so have no use for a journal.
pub fn sync_finished(layers: &[PathBuf]) -> Result<()> {
    layers
        .chunks(1)
        .try_for_each(|layer| match files::sync(layer) {
            // Its owner has deleted the layer, so no recovery will look for it.
            Err(error) if error.code == Code::NotFound => Ok(()),
            synced => synced,
        })
}
