//! Creates things at paths that may lead through symlinks whose targets are missing.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

/// The kernel's own limit for one path.
const MAX_LINKS: usize = 40;

/// Where the last part of `path` leads, whether or not anything is there.
fn follow(path: &Path, links_left: &mut usize) -> io::Result<PathBuf> {
    // With a slash at its end, a link would not read as one.
    let mut path: PathBuf = path.components().collect();
    while let Ok(target) = path.read_link() {
        *links_left = (links_left.checked_sub(1)).ok_or(rustix::io::Errno::LOOP)?;
        path = path.with_file_name(target).components().collect();
    }
    Ok(path)
}

fn create(path: &Path, links_left: &mut usize, made: &mut Vec<PathBuf>) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    let path = follow(path, links_left)?;
    create(path.parent().ok_or(ErrorKind::NotFound)?, links_left, made)?;
    match fs::create_dir(&path) {
        Ok(()) => made.push(path),
        Err(_) if path.is_dir() => {}
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            return Err(rustix::io::Errno::NOTDIR.into());
        }
        Err(error) => return Err(error),
    }
    Ok(())
}

/// Makes the folder at an absolute path, with its parents. Returns those that were missing.
pub fn create_through_links(path: &Path) -> io::Result<Vec<PathBuf>> {
    let mut made = Vec::new();
    create(path, &mut MAX_LINKS.clone(), &mut made).map(|()| made)
}

/// Makes an empty file where an absolute path leads, unless something is there.
pub fn ensure_file(path: &Path) -> io::Result<()> {
    if path.exists() {
        return Ok(());
    }
    let path = follow(path, &mut MAX_LINKS.clone())?;
    create_through_links(path.parent().ok_or(ErrorKind::NotFound)?)?;
    fs::File::create_new(path).map(drop)
}
