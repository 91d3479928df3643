//! Finds the image's filesystem, mounts it, and grows it to fill its disk.

use crate::boot::{await_device, sorted_entries};
use crate::error::{Code, Context, Result, check};
use rustix::fs::{Advice, fadvise};
use rustix::mount::{MountFlags, mount, mount_remount};
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::num::NonZeroU64;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// The last two keep the kernel from zeroing inode tables and reading bitmaps in the background,
/// which every sandbox would pay for in its layers and its fetches.
pub const OPTIONS: &std::ffi::CStr = c"user_xattr,discard,noinit_itable,no_prefetch_block_bitmaps";
const FLAGS: MountFlags = MountFlags::NOATIME;
/// mke2fs leaves the end of a disk unused if a block group's own tables would fill it.
const MIN_GROWTH_BYTES: u64 = 8 << 20;
const EXT4_IOC_RESIZE_FS: libc::Ioctl = 0x4008_6610;

struct Superblock([u8; 1024]);

impl Superblock {
    fn read(disk: &File) -> Option<Self> {
        let mut bytes = [0; 1024];
        disk.read_exact_at(&mut bytes, 1024).ok()?;
        (bytes[0x38..0x3a] == [0x53, 0xef]).then_some(Self(bytes))
    }

    fn word(&self, at: usize) -> u64 {
        u32::from_le_bytes([0, 1, 2, 3].map(|byte| self.0[at + byte])).into()
    }

    /// Only for a filesystem that the kernel has accepted.
    fn block_bytes(&self) -> u64 {
        1024 << self.word(0x18)
    }

    fn blocks(&self) -> u64 {
        let is_64bit = self.word(0x60) & 0x80 != 0;
        self.word(0x04) | if is_64bit { self.word(0x150) << 32 } else { 0 }
    }

    /// The kernel reads the two bitmaps of each new block group, one block at a time. They lie
    /// together at the start of each run of groups.
    fn read_new_bitmaps_ahead(&self, disk: &File, disk_bytes: u64) {
        let groups_in_run = 1 << self.0[0x174].min(16);
        let run_bytes = groups_in_run * self.word(0x20) * self.block_bytes();
        let length = NonZeroU64::new(2 * groups_in_run * self.block_bytes());
        let first = (self.blocks() * self.block_bytes()).next_multiple_of(run_bytes);
        for start in (first..disk_bytes).step_by(run_bytes as usize) {
            // It is only a hint.
            let _ = fadvise(disk, start, length, Advice::WillNeed);
        }
    }

    fn obstacle_to_growth(&self) -> Option<&'static str> {
        (self.word(0x5c) & 0x200 != 0).then_some("it has the feature sparse_super2")
    }
}

fn find() -> Option<(PathBuf, File, Superblock)> {
    let disks = sorted_entries("/sys/block");
    let names = disks.iter().filter_map(|disk| disk.file_name()?.to_str());
    names
        .filter(|name| name.starts_with("vd"))
        .find_map(|name| {
            let device = Path::new("/dev").join(name);
            let disk = File::open(&device).ok()?;
            Superblock::read(&disk).map(|superblock| (device, disk, superblock))
        })
}

/// Mounts the first virtio disk that holds ext4.
pub fn mount_at(target: &str) -> Result<()> {
    let (device, mut disk, superblock) =
        await_device("a virtio disk with an ext4 filesystem", find)?;
    mount(&device, target, "ext4", FLAGS, OPTIONS)
        .context(format_args!("mounting {}", device.display()))?;
    let disk_bytes = disk.seek(SeekFrom::End(0)).context(device.display())?;
    let own_bytes = superblock.blocks() * superblock.block_bytes();
    if disk_bytes < own_bytes + MIN_GROWTH_BYTES {
        return Ok(());
    }
    let failure = format!(
        "the image's filesystem cannot grow from {} MiB to the disk's {} MiB",
        own_bytes >> 20,
        disk_bytes >> 20
    );
    if let Some(obstacle) = superblock.obstacle_to_growth() {
        return Err(Code::InvalidArgument.because(format_args!("{failure}: {obstacle}")));
    }
    superblock.read_new_bitmaps_ahead(&disk, disk_bytes);
    grow(target, disk_bytes / superblock.block_bytes()).context(failure)
}

fn grow(target: &str, blocks: u64) -> std::io::Result<()> {
    // Unless it may zero the new inode tables later, the kernel does it now: 16 GiB for 1 TiB.
    // Later never comes, and the tables need no zeroing, as their groups are marked unused.
    mount_remount(target, FLAGS, c"init_itable=1000")?;
    let root = File::open(target)?;
    // SAFETY: the request reads one u64, which outlives the call.
    check(unsafe { libc::ioctl(root.as_raw_fd(), EXT4_IOC_RESIZE_FS, &blocks) })?;
    mount_remount(target, FLAGS, OPTIONS)?;
    // Otherwise each clone would write the new tables out again, or keep them in its memory.
    rustix::fs::syncfs(&root)?;
    std::fs::write("/proc/sys/vm/drop_caches", "1")
}
