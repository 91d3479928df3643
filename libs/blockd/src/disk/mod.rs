//! A writable disk: a sealed stack, under tops of which the newest takes the writes.

mod blocks;
mod extent_map;
mod journal;
mod recover;
mod top;
mod writeback;

pub use recover::recover;
pub(crate) use writeback::write_out;

use crate::error::{Code, Error, Result};
use crate::layer::cache::Cache;
use crate::layer::stack::Stack;
use crate::layer::{Layer, LayerInfo};
use crate::locks::{exclusive, lock, shared};
use crate::served::Served;
use crate::supply::together;
use crate::{BLOCK, BLOCK_BYTES};
use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, RwLock};
use top::Top;

fn closed() -> Error {
    Error::new(Code::NotFound, "the export is closed")
}

struct View {
    base: Arc<Stack>,
    /// Tops that were switched out and have not joined `base` yet, oldest first.
    frozen: Vec<Arc<Top>>,
    top: Arc<Top>,
    /// Tops that joined `base` with unflushed writes, which the guest's next flush must cover.
    unflushed: Vec<PathBuf>,
    /// What has been read of `base`.
    served: Served,
}

impl View {
    /// Reads whole blocks.
    fn read(&self, start: u64, buffer: &mut [u8]) -> Result<()> {
        let offset = |at: u64| (at - start) as usize;
        let mut gaps = Vec::new();
        shared(&self.top.blocks).read(start, buffer, &mut gaps)?;
        for top in self.frozen.iter().rev() {
            for gap in std::mem::take(&mut gaps) {
                let part = &mut buffer[offset(gap.start)..offset(gap.end)];
                shared(&top.blocks).read(gap.start, part, &mut gaps)?;
            }
        }
        together(gaps.iter().map(|gap| {
            self.base
                .read(gap.start, &mut buffer[offset(gap.start)..offset(gap.end)])?;
            self.served.add(gap.start, gap.end - gap.start);
            Ok(())
        }))
    }

    /// Widens a write to whole blocks, with what the disk holds around it.
    fn widen<'a>(&self, start: u64, data: &'a [u8]) -> Result<(u64, Cow<'a, [u8]>)> {
        let skip = start as usize % BLOCK;
        if skip == 0 && data.len() % BLOCK == 0 {
            return Ok((start, data.into()));
        }
        let first = start - skip as u64;
        let mut blocks = vec![0; (skip + data.len()).next_multiple_of(BLOCK)];
        let last = blocks.len() - BLOCK;
        self.read(first, &mut blocks[..BLOCK])?;
        if last > 0 {
            self.read(first + last as u64, &mut blocks[last..])?;
        }
        blocks[skip..skip + data.len()].copy_from_slice(data);
        Ok((first, blocks.into()))
    }
}

/// Callers keep every range within the disk's size. A read, write or discard may lack chunks, and
/// is then safe to repeat.
pub struct Disk {
    size_bytes: u64,
    /// `None` once closed. Never held across a sync, so that a seal waits for no storage.
    view: RwLock<Option<View>>,
    /// Serialises changes of `base`, whose merging is done without holding `view`.
    restack: Mutex<()>,
    /// Makes a flush wait for one in progress, which may have taken on its work.
    flushing: Mutex<()>,
}

impl Disk {
    pub fn open(base: Arc<Stack>, top: &Path, size_bytes: u64) -> Result<Self> {
        base.check_size(size_bytes)?;
        let top = Arc::new(Top::new(top, size_bytes)?);
        let view = View {
            base,
            frozen: Vec::new(),
            top,
            unflushed: Vec::new(),
            served: Served::default(),
        };
        Ok(Self {
            size_bytes,
            view: RwLock::new(Some(view)),
            restack: Mutex::default(),
            flushing: Mutex::default(),
        })
    }

    fn inspect<T>(&self, look: impl FnOnce(&View) -> Result<T>) -> Result<T> {
        look(shared(&self.view).as_ref().ok_or_else(closed)?)
    }

    fn change<T>(&self, alter: impl FnOnce(&mut View) -> Result<T>) -> Result<T> {
        alter(exclusive(&self.view).as_mut().ok_or_else(closed)?)
    }

    pub fn read(&self, start: u64, buffer: &mut [u8]) -> Result<()> {
        let skip = start as usize % BLOCK;
        if skip == 0 && buffer.len() % BLOCK == 0 {
            return self.inspect(|view| view.read(start, buffer));
        }
        let mut blocks = vec![0; (skip + buffer.len()).next_multiple_of(BLOCK)];
        self.read(start - skip as u64, &mut blocks)?;
        buffer.copy_from_slice(&blocks[skip..skip + buffer.len()]);
        Ok(())
    }

    pub fn write(&self, start: u64, data: &[u8]) -> Result<()> {
        if data.is_empty() {
            return Ok(());
        }
        loop {
            let (top, written) = self.change(|view| {
                let (start, data) = view.widen(start, data)?;
                let mut blocks = exclusive(&view.top.blocks);
                let written = blocks
                    .write(start, &data)?
                    .then_some((blocks.storage()?, data.len()));
                Ok((view.top.clone(), written))
            })?;
            if let Some((storage, len)) = written {
                storage.pace(len as u64);
                return Ok(());
            }
            top.flush()?;
        }
    }

    /// The start and length of each run of blocks that has been read of the sealed layers.
    pub fn served_ranges(&self) -> Result<Vec<(u64, u64)>> {
        self.inspect(|view| Ok(view.served.ranges()))
    }

    /// The sealed layers, and the paths of the tops over them, of which the last takes the writes.
    pub fn stack(&self) -> Result<(Arc<Stack>, Vec<PathBuf>)> {
        self.inspect(|view| {
            let tops = view.frozen.iter().chain([&view.top]);
            Ok((
                view.base.clone(),
                tops.map(|top| top.path.clone()).collect(),
            ))
        })
    }

    /// Makes a range read as zeros.
    pub fn discard(&self, start: u64, len: u64) -> Result<()> {
        let end = start + len;
        let first = start.next_multiple_of(BLOCK_BYTES).min(end);
        let last = (end - end % BLOCK_BYTES).max(first);
        if first < last {
            self.change(|view| {
                exclusive(&view.top.blocks).discard(first, last - first);
                Ok(())
            })?;
        }
        self.write(start, &[0; BLOCK][..(first - start) as usize])?;
        self.write(last, &[0; BLOCK][..(end - last) as usize])
    }

    /// Makes every completed write durable, those from before a seal included.
    pub fn flush(&self) -> Result<()> {
        let _flushing = lock(&self.flushing);
        let (layers, tops) = self.inspect(|view| {
            let tops: Vec<_> = view.frozen.iter().chain([&view.top]).cloned().collect();
            Ok((view.unflushed.clone(), tops))
        })?;
        if !layers.is_empty() {
            top::sync_finished(&layers)?;
            self.change(|view| {
                view.unflushed.retain(|path| !layers.contains(path));
                Ok(())
            })?;
        }
        tops.iter().try_for_each(|top| top.flush())
    }

    /// Freezes the top and starts another. `None`, and no switch, when nothing was written.
    pub fn seal(&self, next_top: &Path) -> Result<Option<PathBuf>> {
        let next = Arc::new(Top::new(next_top, self.size_bytes)?);
        self.change(|view| {
            if shared(&view.top.blocks).index.is_empty() {
                return Ok(None);
            }
            let sealed = std::mem::replace(&mut view.top, next);
            view.frozen.push(sealed.clone());
            Ok(Some(sealed.path.clone()))
        })
    }

    /// Completes a frozen top as a layer.
    pub fn finish(&self, path: &Path, cache: &Cache) -> Result<LayerInfo> {
        let frozen = self.inspect(|view| {
            if view.top.path == path {
                return Err(Error::invalid(format!(
                    "{} is not sealed yet",
                    path.display()
                )));
            }
            Ok(view.frozen.iter().find(|top| top.path == path).cloned())
        })?;
        let Some(top) = frozen else {
            return Ok(cache.layer(path)?.info());
        };
        let info = top.finish(cache)?.info();

        // Tops may be finished in any order, but join the stack from the oldest up.
        let _restack = lock(&self.restack);
        let (base, frozen) = self.inspect(|view| Ok((view.base.clone(), view.frozen.clone())))?;
        let finished: Vec<Arc<Layer>> = frozen
            .iter()
            .map_while(|top| top.layer.get().cloned())
            .collect();
        let stack = cache.stack(&[&base.layers[..], &finished].concat());
        let unflushed = frozen[..finished.len()]
            .iter()
            .filter(|top| top.is_unflushed());
        let unflushed: Vec<_> = unflushed.map(|top| top.path.clone()).collect();
        self.change(|view| {
            view.base = stack;
            view.frozen.drain(..finished.len());
            view.unflushed.extend(unflushed);
            Ok(info)
        })
    }

    /// Swaps a run of sealed layers for one that the caller says has the same content.
    pub fn rebase(&self, replace: &[PathBuf], with: &Path, cache: &Cache) -> Result<()> {
        // Before the lock, since it may wait for the supplier.
        let replacement = cache.layer(with)?;
        let _restack = lock(&self.restack);
        // Kept to the end, so that deleted files are not closed under the lock on `view`.
        let old = self.inspect(|view| Ok(view.base.clone()))?;
        let is_run = |run: &[Arc<Layer>]| run.iter().map(|layer| &layer.blob.path).eq(replace);
        let first = old.layers.windows(replace.len().max(1)).position(is_run);
        let first = first
            .ok_or_else(|| Error::invalid("replace is not a run of the disk's finished layers"))?;
        let mut layers = old.layers.clone();
        layers.splice(first..first + replace.len(), [replacement]);
        let stack = cache.stack(&layers);
        stack.check_size(self.size_bytes)?;
        self.change(|view| {
            view.base = stack;
            // Unflushed writes that were in the replaced layers now live in their compaction.
            if view.unflushed.iter().any(|path| replace.contains(path)) {
                view.unflushed.retain(|path| !replace.contains(path));
                view.unflushed.push(with.into());
            }
            Ok(())
        })
    }

    /// Fails all later I/O, and deletes every top that is not finished.
    pub fn close(&self) -> Result<()> {
        let view = exclusive(&self.view).take();
        let tops = view
            .iter()
            .flat_map(|view| view.frozen.iter().chain([&view.top]));
        let outcomes: Vec<_> = tops.map(|top| top.delete()).collect();
        outcomes.into_iter().collect()
    }
}
