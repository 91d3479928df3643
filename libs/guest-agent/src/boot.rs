//! From the initramfs to the image's root, with the kernel's filesystems mounted.

use crate::error::{Code, Context, Result, check};
use rustix::fs::Mode;
use rustix::mount::{MountFlags, mount, mount_move};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Resource, Rlimit};
use rustix::system::{RebootCommand, finit_module, reboot};
use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const DEVICE_WAIT: Duration = Duration::from_secs(20);
const NEW_ROOT: &str = "/newroot";
const EXT4_MAGIC: [u8; 2] = [0x53, 0xef];
const EXT4_MAGIC_OFFSET: u64 = 1080;
/// Commands inherit this. The soft limit stays modest, as some programs close every number in it.
const OPEN_FILES: Rlimit = Rlimit {
    current: Some(16_384),
    maximum: Some(1 << 20),
};
const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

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

    load_modules()?;
    switch_root(&await_device(
        "a virtio disk with an ext4 filesystem",
        find_root,
    )?)?;
    mount_new(
        "devpts",
        "/dev/pts",
        MountFlags::NOSUID,
        c"gid=5,mode=620,ptmxmode=666",
    )?;
    mount_new("tmpfs", "/dev/shm", INERT, c"mode=1777")?;
    mount_new("tmpfs", "/run", INERT, c"mode=755,size=20%")?;
    mount_new("cgroup2", "/sys/fs/cgroup", INERT, c"")?;
    for (name, target) in [
        ("fd", ""),
        ("stdin", "/0"),
        ("stdout", "/1"),
        ("stderr", "/2"),
    ] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}")).context(name)?;
    }
    for shared in ["/tmp", "/run/lock"] {
        // The image's own /tmp stays as it is, and a full disk boots without one.
        if fs::create_dir(shared).is_ok() {
            fs::set_permissions(shared, Permissions::from_mode(0o1777)).context(shared)?;
        }
    }
    raise_loopback().context("bringing lo up")?;
    rustix::process::setrlimit(Resource::Nofile, OPEN_FILES).context("setrlimit")?;
    // SAFETY: takes no pointer. One arena keeps each thread from dirtying pages of its own.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    Ok(program)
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
fn make_mount_point(path: &str) -> Result<()> {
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

fn sorted_entries(directory: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn load_modules() -> Result<()> {
    for path in sorted_entries("/modules") {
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

fn find_root() -> Option<PathBuf> {
    let disks = sorted_entries("/sys/block");
    let names = disks.iter().filter_map(|disk| disk.file_name()?.to_str());
    names
        .filter(|name| name.starts_with("vd"))
        .map(|name| Path::new("/dev").join(name))
        .find(|device| {
            let mut magic = [0; 2];
            let read = |disk: File| disk.read_exact_at(&mut magic, EXT4_MAGIC_OFFSET);
            File::open(device).and_then(read).is_ok() && magic == EXT4_MAGIC
        })
}

fn switch_root(device: &Path) -> Result<()> {
    make_mount_point(NEW_ROOT)?;
    mount(
        device,
        NEW_ROOT,
        "ext4",
        MountFlags::NOATIME,
        c"user_xattr,discard",
    )
    .context(format_args!("mounting {}", device.display()))?;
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

fn raise_loopback() -> std::io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: all zeros is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`, which outlives the call.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) }).map(drop)
}
