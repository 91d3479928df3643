//! The files that make up a layer, and how they are opened, synced and removed.

use crate::error::{Code, Context, Error, Result, log_failure};
use crate::supply::is_blob;
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::thread;

const PARALLEL_SYNCS: usize = 32;

fn companion(layer: &Path, suffix: &str) -> PathBuf {
    let mut path = layer.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

pub fn sidecar(layer: &Path) -> PathBuf {
    companion(layer, ".sums")
}

pub fn journal(layer: &Path) -> PathBuf {
    companion(layer, ".journal")
}

/// Where a journal is written before it is renamed into place.
pub fn journal_draft(layer: &Path) -> PathBuf {
    companion(layer, ".journal.new")
}

pub fn folder(path: &Path) -> &Path {
    let parent = path.parent().filter(|parent| *parent != Path::new(""));
    parent.unwrap_or(Path::new("."))
}

/// Opens a regular file for reading and gives its length. A FIFO is refused, not waited for.
pub fn open_regular(path: &Path, flags: i32) -> Result<(File, u64)> {
    let mut options = File::options();
    options
        .read(true)
        .custom_flags(flags | libc::O_NONBLOCK | libc::O_NOCTTY);
    let file = options.open(path).on("open", path)?;
    let metadata = file.metadata().on("inspect", path)?;
    if !metadata.is_file() {
        return Err(Error::invalid(format!(
            "{} is not a regular file",
            path.display()
        )));
    }
    Ok((file, metadata.len()))
}

/// Creates a layer's file, which must not exist, and clears companions of an earlier one.
pub fn create(layer: &Path) -> Result<File> {
    let file = File::create_new(layer).on("create", layer)?;
    log_failure(remove_if_present(&sidecar(layer)));
    log_failure(remove_journal(layer));
    Ok(file)
}

/// Removes a layer and its companions.
pub fn remove(layer: &Path) -> Result<()> {
    remove_if_present(layer)
        .and(remove_if_present(&sidecar(layer)))
        .and(remove_journal(layer))
}

fn remove_journal(layer: &Path) -> Result<()> {
    remove_if_present(&journal(layer)).and(remove_if_present(&journal_draft(layer)))
}

pub fn remove_if_present(path: &Path) -> Result<()> {
    match fs::remove_file(path).on("remove", path) {
        Err(error) if error.code == Code::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// Drops a layer's clean pages from the page cache.
pub fn uncache(layer: impl AsRef<Path>) -> Result<()> {
    let layer = layer.as_ref();
    let (file, _) = open_regular(layer, 0)?;
    rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).on("uncache", layer)
}

pub fn sync_path(path: &Path) -> Result<()> {
    File::open(path)
        .and_then(|file| file.sync_all())
        .on("sync", path)
}

/// Makes sealed layers durable. Only then do their journals go: until now they were the only
/// durable record of what had been flushed.
pub fn sync(layers: &[PathBuf]) -> Result<()> {
    // A blob is durable where it came from.
    let mut layers = layers.iter().filter(|path| !is_blob(path));
    let paths = layers
        .clone()
        .flat_map(|path| [path.clone(), sidecar(path), folder(path).into()]);
    let paths = Vec::from_iter(BTreeSet::from_iter(paths));
    // Syncs that run together share one commit of the filesystem's journal.
    for batch in paths.chunks(PARALLEL_SYNCS) {
        thread::scope(|scope| {
            let spawn = |path| thread::Builder::new().spawn_scoped(scope, move || sync_path(path));
            let syncs: Vec<_> = batch.iter().map(|path| spawn(path.as_path())).collect();
            syncs.into_iter().try_for_each(|sync| {
                let joined = sync.context("start a thread")?.join();
                joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })?;
    }
    layers.try_for_each(|layer| remove_journal(layer))
}
