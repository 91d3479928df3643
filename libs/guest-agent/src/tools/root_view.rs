//! Lets a tool see the image itself, with nothing mounted on it.
//!
//! Otherwise /etc/hostname could not be replaced, and an archive's /dev would go to memory.

use crate::error::{Context, Result, check};
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_bind, mount_change, unmount};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Gives this process a view of the root filesystem alone, unless `path` is in a folder of another.
pub fn enter_for(path: &Path) -> Result<()> {
    let device_of = |path: &Path| {
        let mut found = path.ancestors().filter_map(|part| part.metadata().ok());
        found.find(|part| part.is_dir()).map(|part| part.dev())
    };
    if device_of(path) != device_of(Path::new("/")) {
        return Ok(());
    }
    enter().context("setting the image's mounts aside")
}

fn enter() -> std::io::Result<()> {
    // SAFETY: takes no pointer, and a tool has one thread.
    check(unsafe { libc::unshare(libc::CLONE_NEWNS) })?;
    mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )?;
    // Any folder would do as the way in, and this one is always there.
    mount_bind("/", "/proc")?;
    std::env::set_current_dir("/proc")?;
    rustix::process::pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")
}
