//! Ended commands: the recent ones with their output, and many more with their exit alone.

use super::record::Command;
use crate::guest::Guest;
use crate::wake::lock;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

const MAX_WITH_OUTPUT: usize = 512;
const MAX_MEMORY_BYTES: usize = 8 << 20;
const MAX_DISK_BYTES: u64 = 256 << 20;
const MAX_EXITS: usize = 4096;
/// Lossless output that nobody has fetched is exempt from the limits for a while.
const MAX_UNREAD: usize = 64;
const UNREAD_GRACE: Duration = Duration::from_secs(600);

struct Kept {
    command: Arc<Command>,
    memory_bytes: usize,
    disk_bytes: u64,
    ended: Instant,
}

#[derive(Default)]
pub struct Archive {
    unread: VecDeque<Kept>,
    with_output: VecDeque<Kept>,
    exits: VecDeque<Arc<Command>>,
    memory_bytes: usize,
    disk_bytes: u64,
}

fn is_unread(command: &Command) -> bool {
    command.lossless
        && lock(&command.state)
            .streams
            .iter()
            .any(|stream| stream.sent < stream.total)
}

impl Archive {
    /// Those that still have their output, the most recent first.
    pub fn recent(&self) -> impl Iterator<Item = &Arc<Command>> {
        self.unread
            .iter()
            .rev()
            .chain(self.with_output.iter().rev())
            .map(|kept| &kept.command)
    }

    pub fn on_disk(&self) -> impl Iterator<Item = &Arc<Command>> {
        let all = self.unread.iter().chain(&self.with_output);
        all.filter(|kept| kept.disk_bytes > 0)
            .map(|kept| &kept.command)
    }

    /// Adds a command, and returns those that are now forgotten.
    pub fn add(&mut self, guest: &'static Guest, command: Arc<Command>) -> Vec<Arc<Command>> {
        let (memory_bytes, disk_bytes) = lock(&command.state).footprint;
        self.unread.push_back(Kept {
            command,
            memory_bytes,
            disk_bytes,
            ended: Instant::now(),
        });
        let crowded = self.unread.len() > MAX_UNREAD;
        for (index, kept) in std::mem::take(&mut self.unread).into_iter().enumerate() {
            if !(crowded && index == 0)
                && is_unread(&kept.command)
                && kept.ended.elapsed() < UNREAD_GRACE
            {
                self.unread.push_back(kept);
            } else {
                self.memory_bytes += kept.memory_bytes;
                self.disk_bytes += kept.disk_bytes;
                self.with_output.push_back(kept);
            }
        }
        while self.with_output.len() > MAX_WITH_OUTPUT
            || self.memory_bytes > MAX_MEMORY_BYTES
            || self.disk_bytes > MAX_DISK_BYTES
        {
            let Some(kept) = self.with_output.pop_front() else {
                break;
            };
            self.memory_bytes -= kept.memory_bytes;
            self.disk_bytes -= kept.disk_bytes;
            lock(&kept.command.state).listing = None;
            self.exits.push_back(kept.command.clone());
            let discard = move || {
                kept.command
                    .spools
                    .iter()
                    .for_each(|spool| lock(spool).discard())
            };
            if kept.disk_bytes == 0 {
                discard();
            } else {
                // Freeing a file takes the disk. Without a thread, it goes with the command's exit.
                let _ = guest.pool.run(discard);
            }
        }
        self.exits
            .drain(..self.exits.len().saturating_sub(MAX_EXITS))
            .collect()
    }
}
