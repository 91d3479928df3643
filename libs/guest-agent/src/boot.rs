//! From the initramfs to the image's root, with the kernel's filesystems mounted.

use crate::error::{Code, Context, Result};
use crate::files::create_through_links;
use crate::{modules, network, root_disk};
use rustix::fs::Mode;
use rustix::mount::{MountFlags, mount, mount_move};
use rustix::process::{Resource, Rlimit};
use rustix::system::{RebootCommand, finit_module, reboot};
use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const DEVICE_WAIT: Duration = Duration::from_secs(20);
const NEW_ROOT: &str = "/newroot";
/// Commands inherit this. The soft limit stays modest, as some programs close every number in it.
const OPEN_FILES: Rlimit = Rlimit {
    current: Some(16_384),
    maximum: Some(1 << 20),
};
pub const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// Boots the guest, and returns the agent's own executable.
pub fn boot() -> Result<File> {
    rustix::process::umask(Mode::from_raw_mode(0o022));
    mount_new("devtmpfs", "/dev", MountFlags::NOSUID, c"mode=755")?;
    fill_standard_descriptors()?;
    mount_new("proc", "/proc", INERT, c"")?;
    mount_new("sysfs", "/sys", INERT, c"")?;
    let program = File::open("/proc/self/exe").context("opening the agent")?;
    program
        .set_permissions(Permissions::from_mode(0o555))
        .context("opening the agent")?;

    load_modules("/modules")?;
    if channel_argument().as_deref() == Some("vsock") {
        load_modules("/modules/vsock")?;
    }
    modules::install()?;
    switch_root()?;
    mount_new(
        "devpts",
        "/dev/pts",
        MountFlags::NOSUID,
        c"gid=5,mode=620,ptmxmode=666",
    )?;
    mount_new("tmpfs", "/dev/shm", INERT, c"mode=1777")?;
    for (name, target) in [
        ("fd", ""),
        ("stdin", "/0"),
        ("stdout", "/1"),
        ("stderr", "/2"),
    ] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}")).context(name)?;
    }
    add_usual_files();
    network::raise_loopback().context("bringing lo up")?;
    rustix::process::setrlimit(Resource::Nofile, OPEN_FILES).context("setrlimit")?;
    // SAFETY: takes no pointer. One arena keeps each thread from dirtying pages of its own.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    Ok(program)
}

/// Adds what programs find in any container, where the image lacks it. /run and /tmp are on disk.
fn add_usual_files() {
    // A full disk boots without them.
    let _ = create_through_links(Path::new("/run"));
    if create_through_links(Path::new("/tmp")).is_ok_and(|made| !made.is_empty()) {
        let _ = fs::set_permissions("/tmp", Permissions::from_mode(0o1777));
    }
    let _ = symlink("/proc/mounts", "/etc/mtab");
}

/// Whether this process is root under an agent, which runs the same program.
pub fn is_guest() -> bool {
    let id = |path| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
    id(crate::tools::PROGRAM).is_some_and(|agent| Some(agent) == id("/proc/self/exe"))
}

/// The value of `offshoot.channel` on the kernel's command line.
pub fn channel_argument() -> Option<String> {
    let line = fs::read_to_string("/proc/cmdline").ok()?;
    let mut words = line.split_whitespace();
    words
        .find_map(|word| word.strip_prefix("offshoot.channel="))
        .map(String::from)
}

/// Polls for a device that the kernel announces in its own time.
pub fn await_device<T>(what: &str, find: impl Fn() -> Option<T>) -> Result<T> {
    let deadline = Instant::now() + DEVICE_WAIT;
    while Instant::now() < deadline {
        if let Some(found) = find() {
            return Ok(found);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Err(Code::NotFound.because(format_args!("this machine lacks {what}")))
}

pub fn power_off() -> ! {
    // If these fail, the last resort below still stops the guest.
    let _ = rustix::termios::tcdrain(std::io::stderr());
    // Firecracker has no power switch, and exits when its guest resets.
    let firecracker = channel_argument().as_deref() == Some("vsock");
    let _ = reboot(if firecracker {
        RebootCommand::Restart
    } else {
        RebootCommand::PowerOff
    });
    std::process::exit(1)
}

/// Without a console the kernel leaves 0, 1 and 2 closed, and other files would land there.
fn fill_standard_descriptors() -> Result<()> {
    loop {
        let null = rustix::fs::open("/dev/null", rustix::fs::OFlags::RDWR, Mode::empty());
        let null = null.context("/dev/null")?;
        if null.as_raw_fd() > 2 {
            return Ok(());
        }
        let _stays_open = null.into_raw_fd();
    }
}

/// Makes `path` a real directory, whatever the image has there.
pub fn make_mount_point(path: &str) -> Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => return Ok(()),
        Ok(_) => fs::remove_file(path).context(path)?,
        Err(_) => {}
    }
    fs::create_dir(path).context(path)
}

fn mount_new(kind: &str, path: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    make_mount_point(path)?;
    mount(kind, path, kind, flags, options).context(format_args!("mounting {path}"))
}

pub fn sorted_entries(directory: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn load_modules(directory: &str) -> Result<()> {
    for path in sorted_entries(directory) {
        if path.extension().is_some_and(|extension| extension == "ko") {
            let module = File::open(&path).context(path.display())?;
            match finit_module(&module, c"", 0) {
                Err(rustix::io::Errno::EXIST) => {}
                result => result.context(format_args!("loading {}", path.display()))?,
            }
        }
    }
    Ok(())
}

fn switch_root() -> Result<()> {
    make_mount_point(NEW_ROOT)?;
    root_disk::mount_at(NEW_ROOT)?;
    for path in ["/dev", "/proc", "/sys"] {
        let target = format!("{NEW_ROOT}{path}");
        make_mount_point(&target)?;
        mount_move(path, &target).context(format_args!("moving {path}"))?;
    }
    // The initramfs is memory that nothing else would free. What cannot be removed only wastes it.
    let _ = fs::remove_dir_all("/modules");
    let _ = fs::remove_file("/init");
    std::env::set_current_dir(NEW_ROOT).context(NEW_ROOT)?;
    mount_move(".", "/").context("moving the root")?;
    rustix::process::chroot(".").context("entering the root")?;
    std::env::set_current_dir("/").context("entering the root")
}
