//! Shares open layers between stacks, and merged stacks between exports.

use super::raw::{Raw, Store};
use super::stack::Stack;
use super::{Layer, files, lsmt, unwrap};
use crate::error::{Error, Result};
use crate::locks::lock;
use crate::supply::{BlobName, Supplier, is_blob, patiently, together};
use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

const MAX_LAYERS: usize = 1024;
/// Opened together. The chunks of more could pass the limit on what one wait holds.
const BATCH_LAYERS: usize = 256;
const MAX_BLOB_INDEX_BYTES: u64 = 256 << 20;
const MAX_IDLE_STACKS: usize = 64;
const MAX_IDLE: Duration = Duration::from_secs(300);

/// Changes when the layer's file or its sidecar is deleted, replaced or written to.
type Identity = [Option<(u64, u64, u64, i64, i64)>; 2];

fn identify(layer: &Path) -> Identity {
    if is_blob(layer) {
        return Identity::default();
    }
    [layer, &files::sidecar(layer)].map(|path| {
        let file = path.metadata().ok()?;
        Some((
            file.dev(),
            file.ino(),
            file.len(),
            file.mtime(),
            file.mtime_nsec(),
        ))
    })
}

/// Has its own lock, so that clones that start together load a layer once and delay no other.
type Slot = Arc<Mutex<(Identity, Weak<Layer>)>>;

/// The addresses of a stack's layers, which cannot be reused while the entry holds the stack.
type StackKey = Vec<usize>;

#[derive(Default)]
pub struct Cache {
    layers: Mutex<HashMap<PathBuf, Slot>>,
    stacks: Mutex<HashMap<StackKey, (Arc<Stack>, Instant)>>,
    supplier: Option<Arc<Supplier>>,
    /// Whether a plain LSMT file may lack its sidecar. For a node's own layer that is damage.
    foreign_files: bool,
}

impl Cache {
    pub fn with_blobs(supplier: Arc<Supplier>) -> Self {
        Self {
            supplier: Some(supplier),
            ..Self::default()
        }
    }

    pub fn with_foreign_files() -> Self {
        Self {
            foreign_files: true,
            ..Self::default()
        }
    }

    /// Opens a layer. For a blob, that may wait for the supplier.
    pub fn layer(&self, path: &Path) -> Result<Arc<Layer>> {
        patiently(|| self.layer_at_hand(path))
    }

    fn layer_at_hand(&self, path: &Path) -> Result<Arc<Layer>> {
        let slot = lock(&self.layers).entry(path.into()).or_default().clone();
        let mut slot = lock(&slot);
        let identity = identify(path);
        if let Some(layer) = slot.1.upgrade().filter(|_| slot.0 == identity) {
            return Ok(layer);
        }
        let layer = Arc::new(self.load(path, identity[1].is_some())?);
        *slot = (identity, Arc::downgrade(&layer));
        Ok(layer)
    }

    fn load(&self, path: &Path, has_sidecar: bool) -> Result<Layer> {
        if is_blob(path) {
            let name = BlobName::parse(path)?;
            let refusal = || Error::invalid("this blockd was given no supplier of blobs");
            let (supplier, len) = (self.supplier.clone().ok_or_else(refusal)?, name.size_bytes);
            return unwrap::open(&Raw::new(path, Store::Blob(supplier, name), len));
        }
        if !has_sidecar {
            let (file, len) = files::open_regular(path, 0)?;
            let raw = Raw::new(path, Store::File(file), len);
            let mut head = [0; 512];
            raw.read(0, &mut head)?;
            if self.foreign_files || !lsmt::is_lsmt(&head) {
                return unwrap::open(&raw);
            }
        }
        Layer::open(path)
    }

    /// Opens a stack, lowest layer first. When it is open already, that is two `stat`s a layer.
    /// Its blobs share their round trips to the supplier.
    pub fn open(&self, paths: &[PathBuf]) -> Result<Arc<Stack>> {
        self.open_by(paths, |attempt| patiently(attempt))
    }

    /// Opens a stack without the supplier. `None` if that cannot be done.
    pub fn open_at_hand(&self, paths: &[PathBuf]) -> Result<Option<Arc<Stack>>> {
        match self.open_by(paths, |attempt| attempt()) {
            Err(error) if error.would_wait() => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    fn open_by(
        &self,
        paths: &[PathBuf],
        run: impl Fn(&mut dyn FnMut() -> Result<()>) -> Result<()>,
    ) -> Result<Arc<Stack>> {
        if paths.len() > MAX_LAYERS {
            return Err(Error::invalid(format!(
                "a stack has at most {MAX_LAYERS} layers"
            )));
        }
        let mut layers = vec![None; paths.len()];
        let mut index_bytes = 0;
        let mut open = |(path, place): (&PathBuf, &mut Option<Arc<Layer>>)| {
            if place.is_none() {
                let Layer { blob, index, .. } = &**place.insert(self.layer_at_hand(path)?);
                if blob.name().is_some() {
                    index_bytes += blob.index_bytes() + size_of_val(&index[..]) as u64;
                }
            }
            if index_bytes > MAX_BLOB_INDEX_BYTES {
                return Err(Error::invalid(
                    "the indexes of a stack's blobs take over 256 MiB",
                ));
            }
            Ok(())
        };
        for (paths, places) in paths
            .chunks(BATCH_LAYERS)
            .zip(layers.chunks_mut(BATCH_LAYERS))
        {
            run(&mut || together(paths.iter().zip(&mut *places).map(&mut open)))?;
        }
        Ok(self.stack(&Vec::from_iter(layers.into_iter().flatten())))
    }

    /// Merges layers, starting from the longest stack of their lowest ones that is at hand.
    pub fn stack(&self, layers: &[Arc<Layer>]) -> Arc<Stack> {
        let key: StackKey = layers
            .iter()
            .map(|layer| Arc::as_ptr(layer).addr())
            .collect();
        let lower = {
            let stacks = lock(&self.stacks);
            let longest = (1..=key.len())
                .rev()
                .find_map(|len| stacks.get(&key[..len]));
            longest.map(|(stack, _)| stack.clone()).unwrap_or_default()
        };
        let stack = match &layers[lower.layers.len()..] {
            [] => lower,
            upper => Arc::new(lower.with(upper)),
        };
        let mut stacks = lock(&self.stacks);
        let entry = stacks.entry(key).or_insert((stack, Instant::now()));
        entry.1 = Instant::now();
        entry.0.clone()
    }

    /// Drops unused stacks that are old, too many, or hold a file that has since been deleted or
    /// replaced. Call it every second or so.
    pub fn sweep(&self) {
        let mut idle = Vec::new();
        for (key, (stack, used)) in lock(&self.stacks).iter_mut() {
            if Arc::strong_count(stack) > 1 {
                *used = Instant::now();
            } else {
                idle.push((*used, key.clone(), stack.clone()));
            }
        }
        idle.sort_by_key(|(used, ..)| std::cmp::Reverse(*used));
        let mut current = HashMap::new();
        // Each stack is dropped outside the lock: closing a large deleted file is slow.
        for (rank, (used, key, stack)) in idle.into_iter().enumerate() {
            let is_current = |layer: &Arc<Layer>| {
                *current
                    .entry(Arc::as_ptr(layer))
                    .or_insert_with(|| self.is_current(layer))
            };
            if rank >= MAX_IDLE_STACKS
                || used.elapsed() > MAX_IDLE
                || !stack.layers.iter().all(is_current)
            {
                lock(&self.stacks).remove(&key);
            }
        }
        crate::zfile::sweep();
        self.supplier.iter().for_each(|supplier| supplier.sweep());
        // A slot that only the map holds cannot be locked by anyone else.
        lock(&self.layers)
            .retain(|_, slot| Arc::strong_count(slot) > 1 || lock(slot).1.strong_count() > 0);
    }

    fn is_current(&self, layer: &Arc<Layer>) -> bool {
        let slot = lock(&self.layers).get(&layer.blob.path).cloned();
        slot.is_some_and(|slot| {
            let (identity, open) = lock(&slot).clone();
            open.as_ptr() == Arc::as_ptr(layer) && identity == identify(&layer.blob.path)
        })
    }
}
