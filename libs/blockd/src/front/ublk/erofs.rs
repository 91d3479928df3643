//! Dresses a memory image as the one file of an EROFS filesystem, since Firecracker maps only
//! regular files. The kernel parses nothing but these two blocks, which we generate.

use crate::bytes::put;
use crate::error::{Context, Result};
use crate::{BLOCK, BLOCK_BYTES};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};
use std::os::fd::OwnedFd;
use std::path::Path;

/// A block with the superblock and both inodes, then one with the root's entries.
pub const METADATA_BYTES: u64 = 2 * BLOCK_BYTES;

const SUPERBLOCK: usize = 1024;
const MAGIC: u32 = 0xe0f5_e1e2;
/// An inode's number is its offset in units of 32 bytes. These follow the superblock.
const ROOT_NID: u16 = 36;
const FILE_NID: u16 = 38;
/// A 64-byte inode whose data lies in consecutive blocks.
const EXTENDED_PLAIN: u16 = 1;
const DIRENT: usize = 12;
const TYPE_FILE: u8 = 1;
const TYPE_FOLDER: u8 = 2;

/// The bytes that precede the file's data. Entries are sorted, so `name` must come after "..".
pub fn metadata(name: &str, size_bytes: u64) -> Vec<u8> {
    let mut image = vec![0; METADATA_BYTES as usize];
    let blocks = ((METADATA_BYTES + size_bytes) / BLOCK_BYTES) as u32;
    put(&mut image, SUPERBLOCK, MAGIC.to_le_bytes());
    put(&mut image, SUPERBLOCK + 12, [BLOCK.ilog2() as u8]);
    put(&mut image, SUPERBLOCK + 14, ROOT_NID.to_le_bytes());
    put(&mut image, SUPERBLOCK + 16, 2u64.to_le_bytes()); // inodes
    put(&mut image, SUPERBLOCK + 36, blocks.to_le_bytes());

    let entries = [
        (".", ROOT_NID, TYPE_FOLDER),
        ("..", ROOT_NID, TYPE_FOLDER),
        (name, FILE_NID, TYPE_FILE),
    ];
    let mut name_at = entries.len() * DIRENT;
    for (at, (name, nid, kind)) in (BLOCK..).step_by(DIRENT).zip(entries) {
        put(&mut image, at, u64::from(nid).to_le_bytes());
        put(&mut image, at + 8, (name_at as u16).to_le_bytes());
        put(&mut image, at + 10, [kind]);
        put(&mut image, BLOCK + name_at, name);
        name_at += name.len();
    }

    let mut inode = |nid: u16, mode: u32, links: u32, size_bytes: u64, first_block: u32| {
        let at = usize::from(nid) * 32;
        put(&mut image, at, EXTENDED_PLAIN.to_le_bytes());
        put(&mut image, at + 4, (mode as u16).to_le_bytes());
        put(&mut image, at + 8, size_bytes.to_le_bytes());
        put(&mut image, at + 16, first_block.to_le_bytes());
        put(&mut image, at + 20, u32::from(nid).to_le_bytes());
        put(&mut image, at + 44, links.to_le_bytes());
    };
    inode(ROOT_NID, libc::S_IFDIR | 0o555, 2, name_at as u64, 1);
    inode(FILE_NID, libc::S_IFREG | 0o444, 1, size_bytes, 2);
    image
}

/// Mounts `device` in no namespace: the mount lasts as long as the descriptor. Mounts of one
/// device share their superblock, and so their page cache.
pub fn mount(device: &Path) -> Result<OwnedFd> {
    let setup = rustix::mount::fsopen("erofs", FsOpenFlags::FSOPEN_CLOEXEC)
        .context("use EROFS (it needs root and the erofs module)")?;
    let attributes = MountAttrFlags::MOUNT_ATTR_RDONLY
        | MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NODEV;
    rustix::mount::fsconfig_set_string(&setup, "source", device)
        .and_then(|()| rustix::mount::fsconfig_set_flag(&setup, "ro"))
        .and_then(|()| rustix::mount::fsconfig_create(&setup))
        .and_then(|()| rustix::mount::fsmount(&setup, FsMountFlags::FSMOUNT_CLOEXEC, attributes))
        .on("mount EROFS from", device)
}
