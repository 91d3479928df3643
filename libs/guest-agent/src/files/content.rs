//! Reading and writing regular files.

use super::{Actor, set_mode};
use crate::error::{Code, Context, Result, invalid};
use crate::guest::Guest;
use crate::step::{Reply, check_chunk};
use rustix::buffer::spare_capacity;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use serde::Deserialize;
use serde_json::json;
use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{Read as _, Write as _};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::Path;

const MAX_SMALL_FILE_BYTES: u64 = 8 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Read {
    path: String,
    user: Option<String>,
    offset: u64,
    length: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Write {
    path: String,
    user: Option<String>,
    offset: Option<u64>,
    #[serde(default)]
    append: bool,
    #[serde(default)]
    truncate: bool,
    mode: Option<u32>,
}

fn require_regular(path: &Path, found: &Metadata) -> Result<()> {
    let kind = match found.mode() & libc::S_IFMT {
        libc::S_IFREG => return Ok(()),
        libc::S_IFDIR => "a directory",
        libc::S_IFIFO => "a FIFO",
        libc::S_IFSOCK => "a socket",
        _ => "a device",
    };
    Err(invalid(format_args!(
        "{} is {kind}, not a regular file",
        path.display()
    )))
}

/// Looks before it opens, since opening a FIFO or a device already has effects.
pub fn open_regular(path: &Path, options: &mut OpenOptions) -> Result<File> {
    if let Ok(found) = fs::metadata(path) {
        require_regular(path, &found)?;
    }
    // The flags keep a file that was swapped meanwhile from blocking, or becoming our terminal.
    options
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)
        .context(path.display())
}

/// A whole configuration file. A missing one is empty.
pub fn read_small(path: &str) -> Result<Vec<u8>> {
    let file = match open_regular(Path::new(path), File::options().read(true)) {
        Err(error) if error.code == Code::NotFound => return Ok(Vec::new()),
        opened => opened?,
    };
    let mut bytes = Vec::with_capacity(4096);
    file.take(MAX_SMALL_FILE_BYTES + 1)
        .read_to_end(&mut bytes)
        .context(path)?;
    if bytes.len() as u64 > MAX_SMALL_FILE_BYTES {
        return Err(Code::LimitExceeded.because(format_args!("{path} is over 8 MiB")));
    }
    Ok(bytes)
}

pub fn read(
    guest: &Guest,
    Read {
        path,
        user,
        offset,
        length,
    }: Read,
) -> Result<Reply> {
    check_chunk(length)?;
    let path = Actor::new(guest, user)?.resolve(&path);
    let file = open_regular(&path, File::options().read(true))?;
    // Sizes in /proc and /sys mean nothing, so only reading one byte more shows the end.
    let mut bytes = Vec::with_capacity(length + 1);
    while bytes.len() <= length {
        let position = offset.saturating_add(bytes.len() as u64);
        match rustix::io::pread(&file, spare_capacity(&mut bytes), position) {
            Ok(0) | Err(Errno::AGAIN) => break,
            read => read.context(path.display())?,
        };
    }
    let eof = bytes.len() <= length;
    bytes.truncate(length);
    let size_bytes = file.metadata().context(path.display())?.len();
    Ok(Reply::with_payload(
        json!({ "sizeBytes": size_bytes, "eof": eof }),
        bytes,
    ))
}

pub fn write(guest: &Guest, write: Write, payload: &[u8]) -> Result<Reply> {
    if write.append && write.offset.is_some() {
        return Err(invalid("give an offset or append, not both"));
    }
    let actor = Actor::new(guest, write.user)?;
    let path = actor.resolve(&write.path);
    let is_new = !path.exists();
    if is_new {
        actor.create_parents(&path)?;
    }
    let mut options = File::options();
    options.write(true).append(write.append);
    // Created with its mode, so that a secret is never readable by others.
    let mut file = open_regular(
        &path,
        options.create(is_new).mode(write.mode.unwrap_or(0o644)),
    )?;
    if is_new {
        fchown(&file, Some(actor.user.uid), Some(actor.user.gid)).context(path.display())?;
    }
    if !is_new && (write.truncate || write.append) {
        let kept_bytes = file.metadata().context(path.display())?.len();
        let at = if write.truncate {
            write.offset.unwrap_or(0)
        } else {
            kept_bytes
        };
        // A full disk must show before the old content goes, or half of the new is appended. Any
        // other refusal only means that this filesystem cannot tell ahead.
        let reserved = fallocate(&file, FallocateFlags::KEEP_SIZE, at, payload.len() as u64);
        if reserved == Err(Errno::NOSPC) {
            reserved.context(path.display())?;
        }
        if write.truncate {
            file.set_len(0).context(path.display())?;
        }
    }
    set_mode(&path, write.mode)?;
    match write.append {
        true => file.write_all(payload),
        false => file.write_all_at(payload, write.offset.unwrap_or(0)),
    }
    .context(path.display())?;
    actor.reply_with_entry(&path, true)
}
