//! Making, moving and removing entries.

use super::attributes::{read_xattrs, set_modified};
use super::{Actor, set_mode};
use crate::error::{Context, Result, invalid};
use crate::guest::Guest;
use crate::step::Reply;
use rustix::fs::{AtFlags, CWD, FileType, Mode, XattrFlags};
use serde::Deserialize;
use serde_json::json;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{self as unix, MetadataExt};
use std::path::{Path, PathBuf};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mkdir {
    path: String,
    user: Option<String>,
    mode: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Move {
    from: String,
    to: String,
    user: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Remove {
    path: String,
    user: Option<String>,
    recursive: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Symlink {
    path: String,
    user: Option<String>,
    target: String,
}

/// Refuses the spellings that a caller's slip produces, and that would take a whole tree along.
fn resolve_named(actor: &Actor, path: &str) -> Result<PathBuf> {
    match Path::new(path).file_name() {
        Some(_) => Some(actor.resolve(path)).filter(|full| full.file_name().is_some()),
        None => None,
    }
    .ok_or_else(|| {
        invalid(format_args!(
            "{path:?} does not name an entry of a directory"
        ))
    })
}

pub fn mkdir(guest: &Guest, Mkdir { path, user, mode }: Mkdir) -> Result<Reply> {
    let actor = Actor::new(guest, user)?;
    let path = actor.resolve(&path);
    let created = actor.create_directories(&path)?;
    set_mode(&path, mode.filter(|_| created))?;
    Ok(Reply::new(
        json!({ "entry": actor.describe(&path, true)?, "created": created }),
    ))
}

pub fn symlink(guest: &Guest, Symlink { path, user, target }: Symlink) -> Result<Reply> {
    let actor = Actor::new(guest, user)?;
    let path = resolve_named(&actor, &path)?;
    actor.create_parents(&path)?;
    unix::symlink(target, &path).context(path.display())?;
    actor.own(&path)?;
    actor.reply_with_entry(&path, false)
}

fn remove_entry(path: &Path, recursive: bool) -> io::Result<()> {
    match (fs::symlink_metadata(path)?.is_dir(), recursive) {
        (true, true) => fs::remove_dir_all(path),
        (true, false) => fs::remove_dir(path),
        (false, _) => fs::remove_file(path),
    }
}

pub fn remove(
    guest: &Guest,
    Remove {
        path,
        user,
        recursive,
    }: Remove,
) -> Result<Reply> {
    let path = resolve_named(&Actor::new(guest, user)?, &path)?;
    match remove_entry(&path, recursive) {
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty && !recursive => Err(invalid(
            format_args!("{} is not empty; remove it recursively", path.display()),
        )),
        removed => removed.map(|()| Reply::empty()).context(path.display()),
    }
}

pub fn rename(guest: &Guest, Move { from, to, user }: Move) -> Result<Reply> {
    let actor = Actor::new(guest, user)?;
    let (from, to) = (resolve_named(&actor, &from)?, resolve_named(&actor, &to)?);
    fs::symlink_metadata(&from).context(from.display())?;
    actor.create_parents(&to)?;
    let what = format!("moving {} to {}", from.display(), to.display());
    match fs::rename(&from, &to) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices => move_across(&from, &to, &what)?,
        renamed => renamed.context(what)?,
    }
    actor.reply_with_entry(&to, false)
}

/// The copy takes its name only when whole, and the source goes only after that.
fn move_across(from: &Path, to: &Path, what: &str) -> Result<()> {
    let source = fs::symlink_metadata(from).context(what)?;
    if source.is_dir() && to.starts_with(from) {
        return Err(invalid(format_args!(
            "{what}: a directory cannot move into itself"
        )));
    }
    let staging = to.with_file_name(format!(".offshoot-move-{}-{}", source.dev(), source.ino()));
    let placed = copy_tree(from, &staging).and_then(|()| fs::rename(&staging, to).context(what));
    if placed.is_err() {
        // The first failure is the one to report.
        let _ = remove_entry(&staging, true);
    }
    placed.and_then(|()| remove_entry(from, true).context(what))
}

/// Keeps owners, modes, times and attributes. The limit on a path's length bounds the recursion.
fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    let found = fs::symlink_metadata(from).context(from.display())?;
    match FileType::from_raw_mode(found.mode()) {
        FileType::Directory => fs::create_dir(to),
        FileType::RegularFile => fs::copy(from, to).map(drop),
        FileType::Symlink => fs::read_link(from).and_then(|target| unix::symlink(target, to)),
        special => {
            rustix::fs::mknodat(CWD, to, special, Mode::empty(), found.rdev()).map_err(Into::into)
        }
    }
    .context(format_args!("copying {}", from.display()))?;
    if found.is_dir() {
        for entry in fs::read_dir(from).context(from.display())? {
            let name = entry.context(from.display())?.file_name();
            copy_tree(&from.join(&name), &to.join(&name))?;
        }
    }
    unix::lchown(to, Some(found.uid()), Some(found.gid())).context(to.display())?;
    if !found.is_symlink() {
        set_mode(to, Some(found.mode() & 0o7777))?;
        for (name, value) in read_xattrs(from)? {
            // Like mv, this goes on where the other filesystem cannot hold an attribute.
            let _ = rustix::fs::setxattr(to, name, &value, XattrFlags::empty());
        }
    }
    set_modified(
        to,
        found.mtime(),
        found.mtime_nsec(),
        AtFlags::SYMLINK_NOFOLLOW,
    )
}
