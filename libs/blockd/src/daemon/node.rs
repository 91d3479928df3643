//! A node's exports, and what each request does to them.

use super::prefetch::Prefetcher;
use super::protocol::Request;
use crate::capture::{capture_file, capture_process};
use crate::convert::compact;
use crate::disk::{Disk, recover};
use crate::error::{Code, Error, Result};
use crate::export::Export;
use crate::front::{Device, FrontEnd, attach};
use crate::layer::cache::Cache;
use crate::layer::locate::locate;
use crate::layer::stack::Stack;
use crate::layer::{LayerInfo, files};
use crate::locks::lock;
use crate::supply::patiently;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

const MAX_READ_BYTES: u64 = 64 << 10;

#[derive(Clone)]
struct Served {
    export: Arc<Export>,
    device: Arc<dyn Device>,
}

impl Served {
    fn describe(&self) -> Value {
        let Self { export, device } = self;
        json!({ "id": export.id, "path": device.path().to_string_lossy(), "sizeBytes": export.size_bytes })
    }
}

pub struct Node {
    pub cache: Cache,
    pub front: Box<dyn FrontEnd>,
    prefetcher: Prefetcher,
    exports: Mutex<HashMap<String, Served>>,
    /// The export that owns each unfinished top. Their files appear late, so the filesystem
    /// cannot tell that a path is taken.
    tops: Mutex<HashMap<PathBuf, Arc<Export>>>,
}

impl Node {
    pub fn new(front: Box<dyn FrontEnd>, cache: Cache, prefetcher: Prefetcher) -> Self {
        Self {
            prefetcher,
            cache,
            front,
            exports: Mutex::default(),
            tops: Mutex::default(),
        }
    }

    pub fn handle(&self, request: Request) -> Result<Value> {
        let done = |()| json!({});
        let layer = |info: LayerInfo| json!(info);
        match request {
            Request::Own {} | Request::Ping {} => Ok(json!({})),
            Request::List {} => self.list(),
            Request::OpenVacant { memory, size_bytes } => {
                self.open(memory, size_bytes, None, |_| Ok(()))
            }
            Request::OpenDisk {
                layers,
                top,
                size_bytes,
                into,
            } => {
                let disk = Disk::open(self.cache.open(&layers)?, &top, size_bytes)?;
                let mut claimed = false;
                let opened = self.open(false, size_bytes, into, |export| {
                    self.claim(&top, export)?;
                    claimed = true;
                    export.fill_with_disk(disk)
                });
                if claimed && opened.is_err() {
                    self.release(&top);
                }
                opened
            }
            Request::OpenMemory {
                layers,
                size_bytes,
                into,
            } => {
                let stack = self.cache.open(&layers)?;
                self.open(true, size_bytes, into, |it| it.fill_with_memory(stack))
            }
            Request::Close { id } => self.close(&id).map(done),
            Request::Flush { id } => {
                let Served { export, device } = self.find(&id)?;
                device.push_cache()?;
                export.flush().map(done)
            }
            Request::Seal { id, next_top } => Ok(json!({ "sealed": self.seal(&id, &next_top)? })),
            Request::Finish { path } => self.finish(&path).map(layer),
            Request::Sync { paths } => {
                paths.iter().try_for_each(|path| self.check_not_top(path))?;
                files::sync(&paths).map(done)
            }
            Request::Uncache { paths } => paths.iter().try_for_each(files::uncache).map(done),
            Request::Rebase { id, replace, with } => self
                .find(&id)?
                .export
                .disk()?
                .rebase(&replace, &with, &self.cache)
                .map(done),
            Request::Compact {
                layers,
                out,
                bottom,
            } => {
                self.check_not_top(&out)?;
                compact(&*self.cache.open(&layers)?, &out, bottom).map(layer)
            }
            Request::CaptureProcess {
                pid,
                mapped_path,
                marks,
                size_bytes,
                base,
                out,
            } => {
                self.check_not_top(&out)?;
                capture_process(
                    pid,
                    &mapped_path,
                    size_bytes,
                    self.cache.open_at_hand(&base)?.as_deref(),
                    &out,
                    marks,
                )
                .map(layer)
            }
            Request::CaptureFile {
                path,
                size_bytes,
                base,
                out,
            } => {
                self.check_not_top(&out)?;
                capture_file(
                    &path,
                    size_bytes,
                    self.cache.open_at_hand(&base)?.as_deref(),
                    &out,
                )
                .map(layer)
            }
            Request::Recover { path } => {
                self.check_not_top(&path)?;
                recover(&path).map(layer)
            }
            Request::Attach { id, pid, path, uid } => {
                attach(&*self.find(&id)?.device, pid, &path, uid).map(done)
            }
            Request::Prefetch { id, mut ranges } => {
                let Served { export, device } = self.find(&id)?;
                ranges.retain(|&(start, len)| start.saturating_add(len) <= export.size_bytes);
                self.prefetcher.order(device.path().into(), ranges);
                Ok(json!({}))
            }
            Request::ServedRanges { id } => {
                Ok(json!({ "ranges": self.find(&id)?.export.served_ranges()? }))
            }
            Request::Locate { layers, ranges } => {
                Ok(json!({ "ranges": locate(&*self.cache.open(&layers)?, &ranges)? }))
            }
            Request::Inspect { layers } => {
                Ok(json!({ "virtualBytes": self.cache.open(&layers)?.least_size() }))
            }
            Request::Read {
                layers,
                offset,
                length,
            } => Ok(json!({ "hex": read_hex(&*self.cache.open(&layers)?, offset, length)? })),
            Request::Stats { id } => {
                let exports = match id {
                    Some(id) => vec![self.find(&id)?.export.stats()],
                    None => lock(&self.exports)
                        .values()
                        .map(|served| served.export.stats())
                        .collect(),
                };
                Ok(json!({ "exports": exports }))
            }
        }
    }

    fn list(&self) -> Result<Value> {
        let exports = lock(&self.exports);
        let describe = |served: &Served| {
            let mut entry = served.describe();
            entry["stack"] = served.export.stack()?;
            Ok(entry)
        };
        let listed: Result<Vec<_>> = exports.values().map(describe).collect();
        Ok(json!({ "exports": listed? }))
    }

    fn find(&self, id: &str) -> Result<Served> {
        let served = lock(&self.exports).get(id).cloned();
        served.ok_or_else(|| Error::new(Code::NotFound, format!("there is no export {id}")))
    }

    /// Has `fill` give content to the vacant export `into`, or else to a new one.
    fn open(
        &self,
        memory: bool,
        size_bytes: u64,
        into: Option<String>,
        fill: impl FnOnce(&Arc<Export>) -> Result<()>,
    ) -> Result<Value> {
        if let Some(id) = into {
            let served = self.find(&id)?;
            if (served.export.is_memory(), served.export.size_bytes) != (memory, size_bytes) {
                let why = format!("export {id} is of another kind or size");
                return Err(Error::invalid(why));
            }
            fill(&served.export)?;
            // A close may have come in between, and found nothing to free.
            return self.find(&id).map(|served| served.describe());
        }
        let export = Arc::new(Export::vacant(memory, size_bytes)?);
        fill(&export)?;
        let device = self.front.publish(export.clone())?;
        let served = Served { export, device };
        let reply = served.describe();
        lock(&self.exports).insert(served.export.id.clone(), served);
        Ok(reply)
    }

    pub fn close(&self, id: &str) -> Result<()> {
        let Some(Served { export, device }) = lock(&self.exports).remove(id) else {
            return Ok(());
        };
        export.abandon();
        device.withdraw();
        let closed = export.disk().map_or(Ok(()), Disk::close);
        lock(&self.tops).retain(|_, owner| owner.id != id);
        closed
    }

    fn seal(&self, id: &str, next_top: &Path) -> Result<Option<PathBuf>> {
        let Served { export, device } = self.find(id)?;
        let disk = export.disk()?;
        device.push_cache()?;
        self.claim(next_top, &export)?;
        let sealed = disk.seal(next_top);
        if !matches!(sealed, Ok(Some(_))) {
            self.release(next_top);
        }
        sealed
    }

    fn finish(&self, path: &Path) -> Result<LayerInfo> {
        let Some(owner) = lock(&self.tops).get(path).cloned() else {
            return Ok(self.cache.layer(path)?.info());
        };
        owner
            .disk()?
            .finish(path, &self.cache)
            .inspect(|_| self.release(path))
    }

    fn claim(&self, top: &Path, owner: &Arc<Export>) -> Result<()> {
        match lock(&self.tops).entry(top.into()) {
            Entry::Occupied(_) => Err(in_use(top)),
            Entry::Vacant(free) => {
                free.insert(owner.clone());
                Ok(())
            }
        }
    }

    fn release(&self, top: &Path) {
        lock(&self.tops).remove(top);
    }

    fn check_not_top(&self, path: &Path) -> Result<()> {
        if lock(&self.tops).contains_key(path) {
            Err(in_use(path))
        } else {
            Ok(())
        }
    }
}

fn read_hex(stack: &Stack, offset: u64, length: u64) -> Result<String> {
    if length > MAX_READ_BYTES || offset.saturating_add(length) > stack.least_size() {
        return Err(Error::invalid(format!(
            "{length} bytes at {offset} are over 64 KiB or lie past the end"
        )));
    }
    let mut bytes = vec![0; length as usize];
    patiently(|| stack.read(offset, &mut bytes))?;
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    Ok(digits
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect())
}

fn in_use(top: &Path) -> Error {
    Error::invalid(format!(
        "{} is an unfinished top of an open disk",
        top.display()
    ))
}
