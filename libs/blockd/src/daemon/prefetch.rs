//! Has the kernel read parts of an export into its page cache, without waiting for them.

use crate::error::{Context, Result};
use rustix::fs::{Advice, fadvise};
use rustix::thread::UnshareFlags;
use std::fs::File;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;

const MAX_WAITING: usize = 64;
/// The kernel cuts a longer request short.
const PIECE_BYTES: u64 = 128 << 10;

type Order = (PathBuf, Vec<(u64, u64)>);

pub struct Prefetcher(SyncSender<Order>);

impl Prefetcher {
    pub fn start() -> Result<Self> {
        let (orders, inbox) = sync_channel::<Order>(MAX_WAITING);
        let work = move || {
            // This thread waits on our own front end. If it shared that one's descriptors, a killed
            // blockd would keep them open, and wait for itself for ever.
            // SAFETY: from here on the thread uses no descriptor but those that it opens itself.
            let is_apart = unsafe {
                rustix::thread::unshare_unsafe(UnshareFlags::FILES).is_ok()
                    && libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0) == 0
            };
            if is_apart {
                inbox.iter().for_each(|order| _ = advise(order));
            }
        };
        let started = thread::Builder::new().name("prefetch".into()).spawn(work);
        started.context("start the prefetcher")?;
        Ok(Self(orders))
    }

    /// Only a hint: what is not read ahead is read when a guest needs it.
    pub fn order(&self, path: PathBuf, ranges: Vec<(u64, u64)>) {
        _ = self.0.try_send((path, ranges));
    }
}

fn advise((path, ranges): Order) -> std::io::Result<()> {
    let file = File::open(path)?;
    for (start, len) in ranges {
        for at in (start..start + len).step_by(PIECE_BYTES as usize) {
            let piece = NonZero::new(PIECE_BYTES.min(start + len - at));
            fadvise(&file, at, piece, Advice::WillNeed)?;
        }
    }
    Ok(())
}
