//! Mounting and unmounting: directly as root, and through fusermount3 as anyone else.

use crate::error::{Code, Context, Error, Result};
use crate::front::descriptor;
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::geteuid;
use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};

/// Mounts at `folder`, creating it, and gives the descriptor on which requests arrive.
pub fn mount(folder: &Path) -> Result<File> {
    fs::create_dir_all(folder).on("create", folder)?;
    if !geteuid().is_root() {
        return mount_as_user(folder);
    }
    let device = File::options()
        .read(true)
        .write(true)
        .open("/dev/fuse")
        .context("open /dev/fuse")?;
    let options = format!(
        "fd={},rootmode=40000,user_id=0,group_id=0,allow_other",
        device.as_raw_fd()
    );
    let options = CString::new(options).context("build mount options")?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOATIME;
    rustix::mount::mount("blockd", folder, "fuse.blockd", flags, options.as_c_str())
        .on("mount FUSE at", folder)?;
    Ok(device)
}

fn mount_as_user(folder: &Path) -> Result<File> {
    let (ours, theirs) = UnixStream::pair().context("create a socket pair")?;
    // The helper sends the descriptor over the socket that this variable names: its stdin.
    fusermount(
        &["-o", "fsname=blockd,subtype=blockd,noatime"],
        folder,
        OwnedFd::from(theirs).into(),
    )?;
    let device = descriptor::receive(&ours).context("hear from fusermount3")?;
    device
        .map(File::from)
        .ok_or_else(|| Error::new(Code::Io, "fusermount3 sent no descriptor"))
}

/// Detaches the mount even while files in it are open.
pub fn unmount(folder: &Path) -> Result<()> {
    if geteuid().is_root() {
        rustix::mount::unmount(folder, UnmountFlags::DETACH).on("unmount", folder)
    } else {
        fusermount(&["-u", "-z"], folder, Stdio::null())
    }
}

/// Unmounts `folder` if its daemon is dead. Unlike `stat`, `statfs` is never served from a cache.
pub fn clear_stale(folder: &Path) -> Result<()> {
    while matches!(
        rustix::fs::statfs(folder),
        Err(Errno::NOTCONN | Errno::CONNABORTED)
    ) {
        unmount(folder)?;
    }
    Ok(())
}

fn fusermount(options: &[&str], folder: &Path, stdin: Stdio) -> Result<()> {
    let mut command = Command::new("fusermount3");
    command
        .args(options)
        .arg("--")
        .arg(folder)
        .env("_FUSE_COMMFD", "0")
        .stdin(stdin);
    let output = command
        .output()
        .context("run fusermount3 (from the fuse3 package)")?;
    if output.status.success() {
        return Ok(());
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(complaint.trim())).on("change the mount at", folder)
}
