//! `file.list`: a tree in pages, depth first and sorted by the bytes of each name.

use super::Actor;
use crate::error::{Context, Result, invalid};
use crate::guest::Guest;
use crate::hex;
use crate::step::Reply;
use serde::Deserialize;
use std::collections::BinaryHeap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

const MAX_PAGE_ENTRIES: usize = 2000;
/// Leaves room for the cursor within 400 KB.
const MAX_PAGE_BYTES: usize = 380_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct List {
    path: String,
    user: Option<String>,
    depth: usize,
    after: Option<String>,
    limit: usize,
}

/// The first `count` names after `after`, last first. A huge directory costs no more memory.
fn first_names(directory: &Path, after: &OsStr, count: usize) -> io::Result<Vec<OsString>> {
    let mut names = BinaryHeap::new();
    for entry in fs::read_dir(directory)? {
        names.extend(Some(entry?.file_name()).filter(|name| name.as_os_str() > after));
        if names.len() > count {
            names.pop();
        }
    }
    Ok(names.into_sorted_vec().into_iter().rev().collect())
}

/// A directory being walked, which is read a batch of names at a time.
struct Level {
    directory: PathBuf,
    last: OsString,
    batch: Vec<OsString>,
    exhausted: bool,
}

impl Level {
    fn new(directory: PathBuf, last: OsString) -> Self {
        Self {
            directory,
            last,
            batch: Vec::new(),
            exhausted: false,
        }
    }

    fn next(&mut self, batch_size: usize) -> io::Result<Option<PathBuf>> {
        if self.batch.is_empty() && !self.exhausted {
            self.batch = first_names(&self.directory, &self.last, batch_size)?;
            self.exhausted = self.batch.len() < batch_size;
        }
        let Some(name) = self.batch.pop() else {
            return Ok(None);
        };
        self.last = name;
        Ok(Some(self.directory.join(&self.last)))
    }
}

/// The walk as it stood just after giving the entry at `cursor`, a path below `root`.
fn resume(root: &Path, cursor: &Path, depth: usize) -> Vec<Level> {
    let mut levels = Vec::new();
    let mut directory = root.to_owned();
    for name in cursor.iter().chain([OsStr::new("")]).take(depth) {
        levels.push(Level::new(directory.clone(), name.into()));
        directory.push(name);
        if !fs::symlink_metadata(&directory).is_ok_and(|found| found.is_dir()) {
            break;
        }
    }
    levels
}

pub fn list(guest: &Guest, list: List) -> Result<Reply> {
    if list.depth == 0 || list.limit == 0 {
        return Err(invalid("depth and limit are at least 1"));
    }
    let cursor = hex::decode(list.after.as_deref().unwrap_or(""))
        .map(|bytes| PathBuf::from(OsString::from_vec(bytes)))
        .filter(|path| {
            path.components()
                .all(|part| matches!(part, Component::Normal(_)))
        })
        .ok_or_else(|| invalid("after must be the next of an earlier page"))?;
    let actor = Actor::new(guest, list.user)?;
    let root = actor.resolve(&list.path);
    let limit = list.limit.min(MAX_PAGE_ENTRIES);

    let mut levels = resume(&root, &cursor, list.depth);
    let (mut entries, mut bytes, mut last, mut next) = (Vec::new(), 0, cursor, "null".into());
    while let Some(level) = levels.last_mut() {
        let path = match level.next(limit + 1 - entries.len()) {
            Ok(Some(path)) => path,
            Err(error) if level.directory == root || error.raw_os_error() == Some(libc::EIO) => {
                return Err(error).context(level.directory.display());
            }
            // A directory below that has vanished or cannot be read is listed as empty.
            _ => {
                levels.pop();
                continue;
            }
        };
        let found = match fs::symlink_metadata(&path) {
            Err(error) if error.raw_os_error() != Some(libc::EIO) => continue,
            found => found.context(path.display())?,
        };
        let entry = Reply::new(actor.entry(&path, &found)).result;
        bytes += entry.len() + 1;
        if entries.len() == limit || (bytes > MAX_PAGE_BYTES && !entries.is_empty()) {
            next = format!("\"{}\"", hex::encode(last.as_os_str().as_bytes()));
            break;
        }
        entries.push(entry);
        last = path.strip_prefix(&root).unwrap_or(&path).into();
        if found.is_dir() && levels.len() < list.depth {
            levels.push(Level::new(path, OsString::new()));
        }
    }
    let result = format!(r#"{{"entries":[{}],"next":{next}}}"#, entries.join(","));
    Ok(Reply {
        result,
        payload: Vec::new(),
    })
}
