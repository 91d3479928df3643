//! Places an export inside the mount namespace of a process that is already jailed.

use super::{Device, Graft};
use crate::error::{Context, Error, Result, log_failure};
use crate::layer::files;
use crate::random;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Uid};
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread;

/// Makes `device` appear at `path`, which must not exist, in the mount namespace of `pid`.
pub fn attach(device: &dyn Device, pid: i32, path: &Path, uid: u32) -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Err(Error::invalid("attach needs blockd to run as root"));
    }
    let name = path
        .file_name()
        .filter(|_| path.is_absolute() && uid != u32::MAX);
    let name = Path::new(
        name.ok_or_else(|| Error::invalid("attach needs an absolute path and a valid uid"))?,
    );
    let namespace =
        File::open(format!("/proc/{pid}/ns/mnt")).context(format_args!("find process {pid}"))?;
    let ours = fs::metadata("/proc/self/ns/mnt").context("inspect our mount namespace")?;
    if namespace
        .metadata()
        .context("inspect the mount namespace")?
        .ino()
        == ours.ino()
    {
        // A mount made here would outlive the process.
        return Err(Error::invalid(format!(
            "process {pid} has no mount namespace of its own"
        )));
    }
    let graft = device.graft()?;

    let inside = || {
        // SAFETY: only the root, working folder and umask are unshared; descriptors stay common.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }.context("unshare the root")?;
        rustix::thread::move_into_link_name_space(
            namespace.as_fd(),
            Some(LinkNameSpaceType::Mount),
        )
        .context(format_args!("enter the mount namespace of process {pid}"))?;
        // The jail's owner may have planted links, so none is followed.
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        rustix::fs::openat2(
            CWD,
            files::folder(path),
            flags,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )
        .and_then(rustix::process::fchdir)
        .on("enter the folder of", path)?;
        match graft {
            Graft::Node(number) => make_node(number, name, uid),
            Graft::File(file) => mount_file(&file, name),
            Graft::FileIn(folder, file) => mount_file(&pick_file(&folder, &file)?, name),
        }
    };
    // On a thread that ends here, since it cannot come back from the namespace unchanged.
    thread::scope(|scope| {
        let helper = thread::Builder::new()
            .spawn_scoped(scope, inside)
            .context("start a thread")?;
        helper
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn make_node(number: u64, name: &Path, uid: u32) -> Result<()> {
    rustix::process::umask(Mode::empty());
    rustix::fs::mknodat(
        CWD,
        name,
        FileType::BlockDevice,
        Mode::RUSR | Mode::WUSR,
        number,
    )
    .on("create", name)?;
    rustix::fs::chownat(
        CWD,
        name,
        Some(Uid::from_raw(uid)),
        None,
        AtFlags::SYMLINK_NOFOLLOW,
    )
    .on("hand over", name)
    .inspect_err(|_| log_failure(files::remove_if_present(name)))
}

fn mount_file(file: &OwnedFd, name: &Path) -> Result<()> {
    let target = File::create_new(name).on("create", name)?;
    let by_descriptor =
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    rustix::mount::move_mount(file, "", &target, "", by_descriptor)
        .on("mount on", name)
        .inspect_err(|_| log_failure(files::remove_if_present(name)))
}

/// Gives a mount of one file of a detached mount. Before Linux 6.15 only an attached mount can
/// be cloned, so the folder is attached for a moment.
fn pick_file(folder: &OwnedFd, file: &str) -> Result<OwnedFd> {
    let stage = format!(".attach-{}", random::name()?);
    fs::create_dir(&stage).context("create a staging folder")?;
    let staged = rustix::mount::move_mount(
        folder,
        "",
        CWD,
        &stage,
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
    );
    let picked = staged.and_then(|()| {
        let picked = rustix::mount::open_tree(
            folder,
            file,
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
        );
        rustix::mount::unmount(&stage, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).and(picked)
    });
    log_failure(fs::remove_dir(&stage).context("remove a staging folder"));
    picked.context("mount the memory file")
}
