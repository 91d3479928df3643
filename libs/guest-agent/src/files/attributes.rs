//! What is known about a file apart from its content.

use super::{Actor, set_mode};
use crate::error::{Code, Context, Result, invalid};
use crate::guest::Guest;
use crate::step::Reply;
use rustix::buffer::spare_capacity;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_OMIT, XattrFlags};
use rustix::io::Errno;
use serde::Deserialize;
use serde_json::json;
use std::collections::BTreeMap;
use std::path::Path;

/// The kernel's limit on one value, and on the list of names.
const MAX_XATTR_BYTES: usize = 64 << 10;
const MAX_ENTRY_XATTR_BYTES: usize = 16 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stat {
    path: String,
    user: Option<String>,
    #[serde(default)]
    follow: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Change {
    path: String,
    user: Option<String>,
    mode: Option<u32>,
    uid: Option<u32>,
    gid: Option<u32>,
    modified_ms: Option<i64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Xattrs {
    path: String,
    user: Option<String>,
    #[serde(default)]
    set: BTreeMap<String, Option<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Usage {
    path: String,
    user: Option<String>,
}

pub fn stat(guest: &Guest, Stat { path, user, follow }: Stat) -> Result<Reply> {
    let actor = Actor::new(guest, user)?;
    actor.reply_with_entry(&actor.resolve(&path), follow)
}

pub fn set_modified(path: &Path, tv_sec: i64, tv_nsec: i64, flags: AtFlags) -> Result<()> {
    let times = Timestamps {
        last_access: Timespec {
            tv_sec: 0,
            tv_nsec: UTIME_OMIT,
        },
        last_modification: Timespec { tv_sec, tv_nsec },
    };
    rustix::fs::utimensat(CWD, path, &times, flags).context(path.display())
}

pub fn change(guest: &Guest, change: Change) -> Result<Reply> {
    let actor = Actor::new(guest, change.user)?;
    let path = actor.resolve(&change.path);
    // The owner comes first, since changing it clears the setuid bit.
    if change.uid.or(change.gid).is_some() {
        std::os::unix::fs::chown(&path, change.uid, change.gid).context(path.display())?;
    }
    set_mode(&path, change.mode)?;
    if let Some(ms) = change.modified_ms {
        set_modified(
            &path,
            ms.div_euclid(1000),
            ms.rem_euclid(1000) * 1_000_000,
            AtFlags::empty(),
        )?;
    }
    actor.reply_with_entry(&path, true)
}

/// Every extended attribute, by name.
pub fn read_xattrs(path: &Path) -> Result<BTreeMap<Vec<u8>, Vec<u8>>> {
    let mut names = Vec::with_capacity(MAX_XATTR_BYTES);
    match rustix::fs::listxattr(path, spare_capacity(&mut names)) {
        Err(Errno::NOTSUP) => {}
        listed => drop(listed.context(path.display())?),
    }
    let (mut all, mut bytes) = (BTreeMap::new(), 0);
    for name in names
        .split(|&byte| byte == 0)
        .filter(|name| !name.is_empty())
    {
        let mut value = Vec::with_capacity(MAX_XATTR_BYTES);
        match rustix::fs::getxattr(path, name, spare_capacity(&mut value)) {
            Err(Errno::NODATA) => continue,
            read => bytes += name.len() + read.context(path.display())?,
        }
        if bytes > 2 * MAX_XATTR_BYTES {
            return Err(Code::LimitExceeded.because("the file has over 128 KiB of attributes"));
        }
        value.shrink_to_fit();
        all.insert(name.to_vec(), value);
    }
    Ok(all)
}

pub fn xattrs(guest: &Guest, Xattrs { path, user, set }: Xattrs) -> Result<Reply> {
    let path = Actor::new(guest, user)?.resolve(&path);
    if let Some(name) = set.keys().find(|name| !name.starts_with("user.")) {
        return Err(invalid(format_args!(
            "the attribute {name:?} does not start with \"user.\""
        )));
    }
    for (name, value) in set {
        match value {
            Some(value) => {
                rustix::fs::setxattr(&path, &name, value.as_bytes(), XattrFlags::empty())
            }
            None => rustix::fs::removexattr(&path, &name),
        }
        .or_else(|errno| {
            if errno == Errno::NODATA {
                Ok(())
            } else {
                Err(errno)
            }
        })
        .context(format_args!("{name} of {}", path.display()))?;
    }
    Ok(Reply::new(json!({ "xattrs": users_xattrs(&path)? })))
}

fn users_xattrs(path: &Path) -> Result<BTreeMap<String, String>> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ok((read_xattrs(path)?.iter())
        .filter(|(name, _)| name.starts_with(b"user."))
        .map(|(name, value)| (text(name), text(value)))
        .collect())
}

/// The `user.*` attributes, or none if they cannot be read or would crowd a page of entries.
pub fn for_entry(path: &Path) -> BTreeMap<String, String> {
    // Nearly every file has none, and learning that takes no buffer.
    if rustix::fs::listxattr_query(path).unwrap_or(0) == 0 {
        return BTreeMap::new();
    }
    let all = users_xattrs(path).unwrap_or_default();
    let bytes: usize = all
        .iter()
        .map(|(name, value)| name.len() + value.len())
        .sum();
    if bytes > MAX_ENTRY_XATTR_BYTES {
        BTreeMap::new()
    } else {
        all
    }
}

pub fn usage(guest: &Guest, Usage { path, user }: Usage) -> Result<Reply> {
    let path = Actor::new(guest, user)?.resolve(&path);
    let found = rustix::fs::statvfs(&path).context(path.display())?;
    let bytes = |blocks: u64| blocks.saturating_mul(found.f_frsize);
    Ok(Reply::new(json!({
        "totalBytes": bytes(found.f_blocks),
        "usedBytes": bytes(found.f_blocks.saturating_sub(found.f_bfree)),
        "availableBytes": bytes(found.f_bavail),
    })))
}
