//! The two readers behind a diff: one describes a tree, and the other gives its files' bytes.

use super::{path_and_options, root_view};
use crate::error::{Context, Result};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const BUFFER_BYTES: usize = 64 << 10;

fn stdout() -> BufWriter<File> {
    // SAFETY: a tool has its standard output to itself, and ends when it is done with it.
    let file = unsafe { std::os::fd::FromRawFd::from_raw_fd(1) };
    BufWriter::with_capacity(BUFFER_BYTES, file)
}

fn describe(out: &mut impl Write, path: &Path, found: &Metadata) -> io::Result<()> {
    let (mode, uid, gid) = (found.mode(), found.uid(), found.gid());
    let (inode, seconds, nanoseconds) = (found.ino(), found.ctime(), found.ctime_nsec());
    let size = found.len();
    write!(
        out,
        "{mode} {uid} {gid} {size} {inode}-{seconds}-{nanoseconds} "
    )?;
    out.write_all(path.as_os_str().as_bytes())?;
    out.write_all(b"\0")?;
    if found.is_symlink() {
        out.write_all(path.read_link()?.as_os_str().as_bytes())?;
    }
    out.write_all(b"\0")
}

/// Depth first and sorted. A path that does not exist gives nothing.
pub fn survey(words: &[OsString]) -> Result<()> {
    let (top, []) = path_and_options(words, [])?;
    root_view::enter_for(&top)?;
    let Ok(top_found) = top.metadata().or_else(|_| top.symlink_metadata()) else {
        return Ok(());
    };
    let device = top_found.dev();
    let mut out = stdout();
    let mut pending: Vec<(PathBuf, Metadata)> = vec![(top, top_found)];
    while let Some((path, found)) = pending.pop() {
        if found.dev() != device || path == Path::new("/lost+found") {
            continue;
        }
        describe(&mut out, &path, &found).context(path.display())?;
        if found.is_dir() {
            let look = |child: io::Result<fs::DirEntry>| {
                child.and_then(|child| Ok((child.path(), child.metadata()?)))
            };
            let mut children = fs::read_dir(&path)
                .and_then(|all| all.map(look).collect::<io::Result<Vec<_>>>())
                .context(path.display())?;
            children.sort_unstable_by(|a, b| b.0.as_os_str().cmp(a.0.as_os_str()));
            pending.append(&mut children);
        }
    }
    out.flush().context("stdout")
}

/// Writes the files that stdin names, each ended by a NUL, one after another.
pub fn contents(words: &[OsString]) -> Result<()> {
    let (top, []) = path_and_options(words, [])?;
    root_view::enter_for(&top)?;
    let mut names = Vec::new();
    io::stdin().read_to_end(&mut names).context("stdin")?;
    let mut out = stdout();
    for name in BufRead::split(&names[..], 0).flatten() {
        let path = Path::new(OsStr::from_bytes(&name));
        File::open(path)
            .and_then(|mut file| io::copy(&mut file, &mut out))
            .context(path.display())?;
    }
    out.flush().context("stdout")
}
