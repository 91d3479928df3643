//! Operations on the guest's files. They run as root on pooled threads; the request's user only
//! says where relative paths start, and who owns what is created.

mod attributes;
mod content;
mod links;
mod list;
mod tree;

pub use attributes::{change, read_xattrs, set_modified, stat, usage, xattrs};
pub use content::{open_regular, read, read_small, write};
pub use links::{create_through_links, ensure_file};
pub use list::list;
pub use tree::{mkdir, remove, rename, symlink};

use crate::accounts::{Accounts, User};
use crate::error::{Context, Result, invalid};
use crate::guest::Guest;
use crate::step::Reply;
use serde::Serialize;
use std::collections::BTreeMap;
use std::fs::{self, Metadata, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    name: String,
    path: String,
    r#type: &'static str,
    size_bytes: u64,
    mode: u32,
    uid: u32,
    gid: u32,
    owner: String,
    group: String,
    modified_ms: i64,
    symlink_target: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    resolved: Option<Resolved>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    attributes: BTreeMap<String, String>,
}

/// Where a link leads in the end.
#[derive(Serialize)]
struct Resolved {
    path: String,
    r#type: &'static str,
}

impl Resolved {
    fn of(link: &Path) -> Option<Self> {
        let path = fs::canonicalize(link).ok()?;
        Some(Self {
            r#type: type_of(&fs::metadata(&path).ok()?),
            path: path.to_string_lossy().into(),
        })
    }
}

fn type_of(found: &Metadata) -> &'static str {
    match found.mode() & libc::S_IFMT {
        libc::S_IFREG => "file",
        libc::S_IFDIR => "directory",
        libc::S_IFLNK => "symlink",
        _ => "other",
    }
}

/// On whose behalf an operation runs.
pub struct Actor {
    accounts: Accounts,
    user: User,
    default_cwd: Option<String>,
}

impl Actor {
    pub fn new(guest: &Guest, user: Option<String>) -> Result<Self> {
        guest.furnishings.refresh();
        let (accounts, defaults) = (Accounts::load(), guest.defaults());
        let user = defaults.user(&accounts, user.as_deref())?;
        Ok(Self {
            accounts,
            user,
            default_cwd: defaults.cwd.clone(),
        })
    }

    /// A relative path starts at the user's home, and an empty one is where commands start.
    pub fn resolve(&self, path: &str) -> PathBuf {
        match path {
            "" => self.user.default_cwd(self.default_cwd.as_deref()),
            _ => self.user.resolve(path, &self.user.home),
        }
    }

    fn own(&self, path: &Path) -> Result<()> {
        lchown(path, Some(self.user.uid), Some(self.user.gid)).context(path.display())
    }

    /// Creates a directory and its parents, and says whether it was missing.
    fn create_directories(&self, path: &Path) -> Result<bool> {
        let missing: Vec<_> = path
            .ancestors()
            .take_while(|ancestor| !ancestor.is_dir())
            .collect();
        let mut created = false;
        for directory in missing.into_iter().rev() {
            created = match fs::create_dir(directory) {
                Ok(()) => self.own(directory).map(|()| true)?,
                // Another request was quicker.
                Err(_) if directory.is_dir() => false,
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    return Err(invalid(format_args!(
                        "{} is not a directory",
                        directory.display()
                    )));
                }
                Err(error) => return Err(error).context(directory.display()),
            };
        }
        Ok(created)
    }

    fn create_parents(&self, path: &Path) -> Result<()> {
        path.parent()
            .map_or(Ok(()), |parent| self.create_directories(parent).map(drop))
    }

    /// Bytes of a name that are not UTF-8 show as U+FFFD.
    fn entry(&self, path: &Path, found: &Metadata) -> Entry {
        let target = found
            .is_symlink()
            .then(|| fs::read_link(path).ok())
            .flatten();
        Entry {
            name: path
                .file_name()
                .unwrap_or(path.as_os_str())
                .to_string_lossy()
                .into(),
            path: path.to_string_lossy().into(),
            r#type: type_of(found),
            size_bytes: found.len(),
            mode: found.mode() & 0o7777,
            uid: found.uid(),
            gid: found.gid(),
            owner: self.accounts.user_name(found.uid()),
            group: self.accounts.group_name(found.gid()),
            modified_ms: found
                .mtime()
                .saturating_mul(1000)
                .saturating_add(found.mtime_nsec() / 1_000_000),
            resolved: target.as_ref().and_then(|_| Resolved::of(path)),
            attributes: attributes::for_entry(path),
            symlink_target: target.map(|target| target.to_string_lossy().into()),
        }
    }

    fn describe(&self, path: &Path, follow: bool) -> Result<Entry> {
        let found = if follow {
            fs::metadata(path)
        } else {
            fs::symlink_metadata(path)
        };
        Ok(self.entry(path, &found.context(path.display())?))
    }

    fn reply_with_entry(&self, path: &Path, follow: bool) -> Result<Reply> {
        Ok(Reply::new(
            serde_json::json!({ "entry": self.describe(path, follow)? }),
        ))
    }
}

fn set_mode(path: &Path, mode: Option<u32>) -> Result<()> {
    let set =
        |mode| fs::set_permissions(path, Permissions::from_mode(mode)).context(path.display());
    mode.map_or(Ok(()), set)
}

/// Writes everything that is cached to the disks.
pub fn sync() -> Result<Reply> {
    rustix::fs::sync();
    Ok(Reply::empty())
}
