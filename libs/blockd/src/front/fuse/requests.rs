//! Answers the kernel's requests. Offsets and layouts are those of linux/fuse.h, protocol 7.31.

use super::{Files, ROOT};
use crate::BLOCK_BYTES;
use crate::bytes::{put, u32_at, u64_at};
use crate::export::{Export, Wait};
use crate::front::READ_AROUND;
use rustix::process::{getegid, geteuid};

pub const MAX_TRANSFER: usize = 1 << 20;
pub const IN_HEADER: usize = 40;
pub const OUT_HEADER: usize = 16;

const LOOKUP: u32 = 1;
const FORGET: u32 = 2;
const GETATTR: u32 = 3;
const SETATTR: u32 = 4;
const OPEN: u32 = 14;
const READ: u32 = 15;
const WRITE: u32 = 16;
const STATFS: u32 = 17;
const RELEASE: u32 = 18;
const FSYNC: u32 = 20;
const INIT: u32 = 26;
const OPENDIR: u32 = 27;
const INTERRUPT: u32 = 36;
const DESTROY: u32 = 38;
const BATCH_FORGET: u32 = 42;
const FALLOCATE: u32 = 43;

/// ASYNC_READ, BIG_WRITES, PARALLEL_DIROPS and MAX_PAGES. Nothing that invalidates the cache.
const FEATURES: u32 = 1 | (1 << 5) | (1 << 18) | (1 << 22);
/// Shared by all exports, so readahead that waits for the supplier must not be able to use it up.
const MAX_BACKGROUND: u16 = 8192;

const OPEN_DIRECT_IO: u32 = 1;
const OPEN_KEEP_CACHE: u32 = 1 << 1;
const SETATTR_SIZE: u32 = 1 << 3;
const WRITE_ARGS: usize = 40;
/// Names and attributes never change.
const VALID_SECONDS: u64 = 365 * 24 * 3600;

/// The length of the reply's body, or an errno.
pub type Outcome = Result<usize, i32>;

/// Handles the request of `len` bytes in `buffer`, and puts the reply's body in the same buffer
/// after `OUT_HEADER`. `None` for requests that take no reply.
pub fn answer(files: &Files, buffer: &mut [u8], len: usize, wait: Wait) -> Option<Outcome> {
    let (opcode, node) = (u32_at(buffer, 4), u64_at(buffer, 16));
    let args = &buffer[IN_HEADER..len];
    let export = || files.by_node(node).ok_or(libc::EIO);
    let body = match opcode {
        FORGET | BATCH_FORGET | INTERRUPT => return None,
        READ => {
            let (start, len) = (u64_at(args, 8), u32_at(args, 16));
            return Some(
                export()
                    .and_then(|export| read(&export, start, len, &mut buffer[OUT_HEADER..], wait)),
            );
        }
        INIT => Ok(init(args)),
        LOOKUP => lookup(files, args.strip_suffix(b"\0").unwrap_or(args)),
        GETATTR if node == ROOT => Ok(attributes_reply(ROOT, None)),
        GETATTR => export().map(|export| attributes_reply(node, Some(&export))),
        SETATTR => export().and_then(|export| {
            let keeps_size =
                u32_at(args, 0) & SETATTR_SIZE != 0 && u64_at(args, 16) == export.size_bytes;
            // Even a truncation to the same size would drop memory's cache and private pages.
            (keeps_size && !export.is_memory())
                .then(|| attributes_reply(node, Some(&export)))
                .ok_or(libc::EPERM)
        }),
        OPEN => export().map(|export| open(&export)),
        WRITE => export().and_then(|export| write(&export, args, wait)),
        FSYNC => export().and_then(|export| fsync(&export)),
        FALLOCATE => export().and_then(|export| fallocate(&export, args, wait)),
        STATFS => Ok(statfs()),
        RELEASE | DESTROY => Ok(Vec::new()),
        // Names are capabilities.
        OPENDIR => Err(libc::EACCES),
        _ => Err(libc::ENOSYS),
    };
    Some(body.map(|body| {
        put(buffer, OUT_HEADER, &body);
        body.len()
    }))
}

/// The node, offset and length of a request that is a write.
pub fn write_range(request: &[u8]) -> Option<[u64; 3]> {
    let args = &request[IN_HEADER..];
    (u32_at(request, 4) == WRITE).then(|| {
        [
            u64_at(request, 16),
            u64_at(args, 8),
            u32_at(args, 16).into(),
        ]
    })
}

fn init(args: &[u8]) -> Vec<u8> {
    let mut reply = vec![0; 64];
    put(&mut reply, 0, 7u32.to_le_bytes());
    put(&mut reply, 4, 31u32.to_le_bytes());
    put(&mut reply, 8, READ_AROUND.to_le_bytes());
    put(&mut reply, 12, (u32_at(args, 12) & FEATURES).to_le_bytes());
    put(&mut reply, 16, MAX_BACKGROUND.to_le_bytes());
    put(&mut reply, 18, MAX_BACKGROUND.to_le_bytes()); // congestion threshold
    put(&mut reply, 20, (MAX_TRANSFER as u32).to_le_bytes());
    put(
        &mut reply,
        28,
        ((MAX_TRANSFER as u64 / BLOCK_BYTES) as u16).to_le_bytes(),
    );
    reply
}

fn lookup(files: &Files, name: &[u8]) -> Result<Vec<u8>, i32> {
    let (node, export) = files.by_name(name).ok_or(libc::ENOENT)?;
    let entry = [node, 0, VALID_SECONDS, VALID_SECONDS, 0].map(u64::to_le_bytes);
    Ok([entry.as_flattened(), &attributes(node, Some(&export))].concat())
}

fn attributes_reply(node: u64, export: Option<&Export>) -> Vec<u8> {
    [
        [VALID_SECONDS, 0].map(u64::to_le_bytes).as_flattened(),
        &attributes(node, export),
    ]
    .concat()
}

/// A file's attributes or, without an export, the root's.
fn attributes(node: u64, export: Option<&Export>) -> [u8; 88] {
    let size_bytes = export.map_or(0, |export| export.size_bytes);
    let mode = export.map_or(libc::S_IFDIR | 0o111, |_| libc::S_IFREG | 0o666);
    let mut attributes = [0; 88];
    put(
        &mut attributes,
        0,
        [node, size_bytes, size_bytes / 512]
            .map(u64::to_le_bytes)
            .as_flattened(),
    );
    let (links, rdev) = (1, 0);
    let rest = [
        mode,
        links,
        geteuid().as_raw(),
        getegid().as_raw(),
        rdev,
        BLOCK_BYTES as u32,
    ];
    put(
        &mut attributes,
        60,
        rest.map(u32::to_le_bytes).as_flattened(),
    );
    attributes
}

/// Memory may be opened for writing, which QEMU 7.2 does even for a private mapping.
fn open(export: &Export) -> Vec<u8> {
    let flags = if export.is_memory() {
        OPEN_KEEP_CACHE
    } else {
        OPEN_DIRECT_IO
    };
    [0, 0, flags, 0].map(u32::to_le_bytes).concat()
}

fn read(export: &Export, start: u64, len: u32, body: &mut [u8], wait: Wait) -> Outcome {
    let len = u64::from(len).min(export.size_bytes.saturating_sub(start)) as usize;
    if len > 0 {
        export
            .read(start, body.get_mut(..len).ok_or(libc::EINVAL)?, wait)
            .map_err(|error| error.errno())?;
    }
    Ok(len)
}

fn write(export: &Export, args: &[u8], wait: Wait) -> Result<Vec<u8>, i32> {
    if export.is_memory() {
        return Err(libc::EROFS);
    }
    let data = &args[WRITE_ARGS..];
    export
        .write(u64_at(args, 8), data, wait)
        .map_err(|error| error.errno())?;
    Ok([data.len() as u32, 0].map(u32::to_le_bytes).concat())
}

fn fsync(export: &Export) -> Result<Vec<u8>, i32> {
    if !export.is_memory() {
        export.flush().map_err(|error| error.errno())?;
    }
    Ok(Vec::new())
}

fn fallocate(export: &Export, args: &[u8], wait: Wait) -> Result<Vec<u8>, i32> {
    let (start, len) = (u64_at(args, 8), u64_at(args, 16));
    let mode = u32_at(args, 24) as i32 & !libc::FALLOC_FL_KEEP_SIZE;
    match (mode, export.is_memory()) {
        (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE, false) => {
            export
                .discard(start, len, wait)
                .map_err(|error| error.errno())?;
        }
        // QEMU's balloon punches before it frees its private pages, and stops if that fails. Only
        // whole pages: of a partial one, the kernel would zero the copy that all clones share.
        (libc::FALLOC_FL_PUNCH_HOLE, true) if (start | len) % BLOCK_BYTES == 0 => {}
        (_, true) => return Err(libc::EROFS),
        (_, false) => return Err(libc::EOPNOTSUPP),
    }
    Ok(Vec::new())
}

fn statfs() -> Vec<u8> {
    let (block, longest_name) = (BLOCK_BYTES as u32, 255);
    let mut reply = vec![0; 80];
    put(
        &mut reply,
        40,
        [block, longest_name, block]
            .map(u32::to_le_bytes)
            .as_flattened(),
    );
    reply
}
