//! Writes a file, or what a folder holds, to stdout as a tar.

use super::tar::{Entry, Kind, Writer};
use super::{path_and_options, root_view};
use crate::error::{Context, Result, invalid};
use crate::files::read_xattrs;
use rustix::fs::{major, minor};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const BUFFER_BYTES: usize = 256 << 10;

struct Packer {
    writer: Writer<BufWriter<File>>,
    /// The first name of each inode that has several.
    linked: BTreeMap<u64, Vec<u8>>,
}

pub fn run(words: &[OsString]) -> Result<()> {
    let (given, [name]) = path_and_options(words, ["--as"])?;
    root_view::enter_for(&given)?;
    let path = given.canonicalize().context(given.display())?;
    let found = path.metadata().context(given.display())?;
    let stdout = io::stdout()
        .as_fd()
        .try_clone_to_owned()
        .context("stdout")?;
    let mut packer = Packer {
        writer: Writer(BufWriter::with_capacity(BUFFER_BYTES, stdout.into())),
        linked: BTreeMap::new(),
    };
    if found.is_dir() {
        packer.add_tree(&path, found.dev())?;
    } else {
        let name = name.or(given.file_name().map(Into::into));
        let name = name.filter(|name| !name.is_empty());
        packer.add(&path, name.ok_or(invalid("the name is empty"))?, &found)?;
    }
    packer.writer.finish().context("stdout")
}

impl Packer {
    /// Depth first and sorted, so that equal trees give equal archives.
    fn add_tree(&mut self, top: &Path, device: u64) -> Result<()> {
        let mut pending: Vec<(PathBuf, PathBuf)> = vec![(top.into(), PathBuf::new())];
        while let Some((path, name)) = pending.pop() {
            let found = path.symlink_metadata().context(path.display())?;
            // That folder belongs to the filesystem, and no image has put it there.
            if found.dev() != device || path == Path::new("/lost+found") {
                continue;
            }
            if found.is_dir() {
                let mut children = fs::read_dir(&path)
                    .and_then(|all| {
                        all.map(|child| Ok(child?.file_name()))
                            .collect::<io::Result<Vec<_>>>()
                    })
                    .context(path.display())?;
                children.sort();
                pending.extend(children.iter().rev().map(|c| (path.join(c), name.join(c))));
            }
            self.add(&path, name.into(), &found)?;
        }
        Ok(())
    }

    fn add(&mut self, path: &Path, name: OsString, found: &Metadata) -> Result<()> {
        let mut entry = Entry {
            name: name.into_vec(),
            kind: match found.mode() & libc::S_IFMT {
                libc::S_IFREG => Kind::File,
                libc::S_IFDIR => Kind::Directory,
                libc::S_IFLNK => Kind::Symlink,
                libc::S_IFCHR => Kind::CharacterDevice,
                libc::S_IFBLK => Kind::BlockDevice,
                libc::S_IFIFO => Kind::Fifo,
                // The format has no sockets, and one is useless without its server.
                _ => return Ok(()),
            },
            mode: found.mode() & 0o7777,
            uid: found.uid(),
            gid: found.gid(),
            modified: (found.mtime(), found.mtime_nsec() as u32),
            device: (major(found.rdev()), minor(found.rdev())),
            ..Entry::default()
        };
        if found.nlink() > 1 && !found.is_dir() {
            let first = self.linked.entry(found.ino()).or_insert(entry.name.clone());
            if *first != entry.name {
                (entry.kind, entry.link) = (Kind::HardLink, first.clone());
            }
        }
        if !matches!(entry.kind, Kind::HardLink | Kind::Symlink) {
            entry.xattrs = read_xattrs(path)?;
        }
        match entry.kind {
            Kind::File => {
                entry.size_bytes = found.len();
                let added = File::open(path).and_then(|file| self.writer.add(&entry, file));
                return added.context(path.display());
            }
            Kind::Symlink => {
                let target = path.read_link().context(path.display())?;
                entry.link = target.into_os_string().into_vec();
            }
            Kind::Directory if entry.name.is_empty() => entry.name = b"./".into(),
            Kind::Directory => entry.name.push(b'/'),
            _ => {}
        }
        self.writer.add(&entry, io::empty()).context(path.display())
    }
}
