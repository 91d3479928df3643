//! Mounts the spare drives on which the host has put volumes.

use crate::boot::{INERT, sorted_entries};
use crate::error::{Code, Context, Result};
use crate::files::create_through_links;
use crate::guest::Guest;
use crate::root_disk::OPTIONS;
use crate::step::Reply;
use rustix::mount::MountFlags;
use serde::Deserialize;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Mount {
    drive: usize,
    path: PathBuf,
    read_only: bool,
    /// Nothing has been saved to it yet.
    blank: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mounted {
    path: PathBuf,
}

/// QEMU's drives are known by their serials. Firecracker's are in order, after the root disk.
fn device_of(drive: usize) -> Result<PathBuf> {
    let mut disks = sorted_entries("/sys/block");
    disks.retain(|disk| disk.to_string_lossy().starts_with("/sys/block/vd"));
    let serial = format!("spare{drive}");
    let has_serial =
        |disk: &&PathBuf| fs::read(disk.join("serial")).is_ok_and(|it| it == serial.as_bytes());
    let disk = disks.iter().find(has_serial).or(disks.get(drive + 1));
    let name = disk.and_then(|disk| disk.file_name());
    name.map(|name| Path::new("/dev").join(name))
        .ok_or_else(|| Code::NotFound.because(format_args!("there is no spare drive {drive}")))
}

pub fn mount(_guest: &Guest, volume: Mount) -> Result<Reply> {
    let Mount { path, .. } = &volume;
    let device = device_of(volume.drive)?;
    create_through_links(path).context(path.display())?;
    let mut flags = INERT | MountFlags::NOATIME;
    flags.set(MountFlags::RDONLY, volume.read_only);
    let number = fs::metadata(&device).context(device.display())?.rdev();
    if fs::metadata(path).context(path.display())?.dev() != number {
        rustix::mount::mount(&device, path, "ext4", flags, OPTIONS)
            .context(format_args!("mounting {}", path.display()))?;
    }
    if volume.blank && !volume.read_only {
        // Some programs insist on an empty folder.
        let _ = fs::remove_dir(path.join("lost+found"));
        // Its next sandbox may have other users.
        fs::set_permissions(path, Permissions::from_mode(0o777)).context(path.display())?;
    }
    Ok(Reply::empty())
}

pub fn sync(_guest: &Guest, Mounted { path }: Mounted) -> Result<Reply> {
    let folder = File::open(&path).context(path.display())?;
    rustix::fs::syncfs(&folder).context(path.display())?;
    Ok(Reply::empty())
}
