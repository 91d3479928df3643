//! Merges the tar on stdin into a folder, as a Dockerfile's COPY and ADD do.

use super::tar::{Entry, Kind, Reader};
use super::{path_and_options, root_view};
use crate::accounts::Accounts;
use crate::error::{Context, Result, invalid};
use crate::files::{create_through_links, set_modified};
use rustix::fs::{AtFlags, CWD, FileType, Mode, XattrFlags, lsetxattr, makedev, mknodat};
use rustix::io::Errno;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

const BUFFER_BYTES: usize = 256 << 10;

struct Unpacker {
    destination: PathBuf,
    owner: Option<(u32, u32)>,
    mode: Option<u32>,
    /// A folder that is known to exist. Most entries share theirs with the one before.
    ready: PathBuf,
    /// Folders get their times last, since each new entry changes them.
    folder_times: Vec<(PathBuf, (i64, u32))>,
}

pub fn run(words: &[OsString]) -> Result<()> {
    let (destination, [owner, mode]) = path_and_options(words, ["--owner", "--mode"])?;
    let owner = owner.map(|spec| Accounts::load().owner(&spec.to_string_lossy()));
    let mode = mode.map(|text| {
        let mode = u32::from_str_radix(&text.to_string_lossy(), 8).ok();
        mode.filter(|&mode| mode <= 0o7777)
            .ok_or_else(|| invalid(format_args!("{text:?} is not an octal mode")))
    });
    let (owner, mode) = (owner.transpose()?, mode.transpose()?);
    root_view::enter_for(&destination)?;
    from_stdin(destination, owner, mode)
}

pub fn from_stdin(
    destination: PathBuf,
    owner: Option<(u32, u32)>,
    mode: Option<u32>,
) -> Result<()> {
    let mut unpacker = Unpacker {
        destination,
        owner,
        mode,
        ready: PathBuf::new(),
        folder_times: Vec::new(),
    };
    unpacker.unpack(Reader::new(BufReader::with_capacity(
        BUFFER_BYTES,
        io::stdin(),
    )))
}

/// Runs `create`, first removing whatever is in its way, except a folder that holds something.
fn replace<T>(path: &Path, create: impl Fn() -> io::Result<T>) -> Result<T> {
    match create() {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        created => return created.context(path.display()),
    }
    fs::remove_file(path)
        .or_else(|error| match error.kind() {
            ErrorKind::IsADirectory => fs::remove_dir(path),
            _ => Err(error),
        })
        .context(format_args!("replacing {}", path.display()))?;
    create().context(path.display())
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let id = |path: &Path| path.symlink_metadata().map(|f| (f.dev(), f.ino())).ok();
    id(one).is_some_and(|one| Some(one) == id(other))
}

impl Unpacker {
    fn unpack(&mut self, mut reader: Reader<impl BufRead>) -> Result<()> {
        let is_new = !self.destination.is_dir();
        self.make_folder(&self.destination.clone())?;
        while let Some(entry) = reader.next_entry().context("reading the archive")? {
            let path = self.place(&entry.name)?;
            if path != self.destination {
                self.make_folder(path.parent().unwrap_or(&path))?;
            } else if entry.kind != Kind::Directory {
                return Err(invalid("the archive has a file with no name"));
            } else if !is_new {
                continue;
            }
            self.add(path, &entry, &mut reader)?;
        }
        for (path, (seconds, nanoseconds)) in &self.folder_times {
            // A later entry may have taken its place.
            if path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
                set_modified(path, *seconds, (*nanoseconds).into(), AtFlags::empty())?;
            }
        }
        Ok(())
    }

    fn place(&self, name: &[u8]) -> Result<PathBuf> {
        let name = Path::new(OsStr::from_bytes(name));
        let mut path = self.destination.clone();
        for part in name.components() {
            match part {
                Component::Normal(part) => path.push(part),
                Component::ParentDir => {
                    return Err(invalid(format_args!("the name {name:?} has a \"..\"")));
                }
                _ => {}
            }
        }
        Ok(path)
    }

    fn make_folder(&mut self, path: &Path) -> Result<()> {
        if self.ready != path {
            for made in create_through_links(path).context(path.display())? {
                let (uid, gid) = self.owner.unzip();
                lchown(&made, uid, gid).context(made.display())?;
            }
            self.ready = path.into();
        }
        Ok(())
    }

    fn add(
        &mut self,
        mut path: PathBuf,
        entry: &Entry,
        reader: &mut Reader<impl BufRead>,
    ) -> Result<()> {
        let node = |kind| {
            let device = makedev(entry.device.0, entry.device.1);
            replace(&path, || {
                Ok(mknodat(CWD, &path, kind, Mode::empty(), device)?)
            })
        };
        match entry.kind {
            Kind::File => {
                let file = replace(&path, || File::create_new(&path))?;
                let mut end = 0;
                reader
                    .content(|bytes, offset| {
                        end = offset + bytes.len() as u64;
                        file.write_all_at(bytes, offset)
                    })
                    .context(path.display())?;
                if end < entry.size_bytes {
                    file.set_len(entry.size_bytes).context(path.display())?;
                }
            }
            Kind::HardLink => {
                let first = self.place(&entry.link)?;
                if !is_same_file(&first, &path) {
                    replace(&path, || fs::hard_link(&first, &path))?;
                }
                return Ok(());
            }
            Kind::Symlink => replace(&path, || symlink(OsStr::from_bytes(&entry.link), &path))?,
            Kind::CharacterDevice => node(FileType::CharacterDevice)?,
            Kind::BlockDevice => node(FileType::BlockDevice)?,
            Kind::Fifo => node(FileType::Fifo)?,
            // It may be a link to a folder, as /lib often is.
            Kind::Directory if path.is_dir() => {
                path = path.canonicalize().context(path.display())?
            }
            Kind::Directory => replace(&path, || fs::create_dir(&path))?,
        }
        self.describe(path, entry)
    }

    /// The owner comes first, since changing it clears setuid bits and capabilities.
    fn describe(&mut self, path: PathBuf, entry: &Entry) -> Result<()> {
        let (uid, gid) = self.owner.unwrap_or((entry.uid, entry.gid));
        lchown(&path, Some(uid), Some(gid)).context(path.display())?;
        for (name, value) in &entry.xattrs {
            match lsetxattr(&path, &name[..], value, XattrFlags::empty()) {
                // Archives from other systems have attributes that Linux has no place for.
                Err(Errno::NOTSUP) => {}
                Err(Errno::PERM) if name.starts_with(b"user.") => {}
                set => set.context(format_args!(
                    "{} of {}",
                    name.escape_ascii(),
                    path.display()
                ))?,
            }
        }
        if entry.kind != Kind::Symlink {
            let mode = Permissions::from_mode(self.mode.unwrap_or(entry.mode));
            fs::set_permissions(&path, mode).context(path.display())?;
        }
        if entry.kind == Kind::Directory {
            self.folder_times.push((path, entry.modified));
            return Ok(());
        }
        let (seconds, nanoseconds) = entry.modified;
        set_modified(
            &path,
            seconds,
            nanoseconds.into(),
            AtFlags::SYMLINK_NOFOLLOW,
        )
    }
}
