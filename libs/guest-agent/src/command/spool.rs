//! One output stream of a command: its first and latest bytes in memory, the rest in a file.

use rustix::fs::{Mode, OFlags};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

#[derive(Clone, Copy)]
pub struct Limits {
    /// Where the unlinked file is made.
    pub directory: &'static str,
    /// Kept in memory at each end of the stream.
    pub memory_bytes: usize,
    pub head_bytes: u64,
    /// The file holds this much after the head, and overwrites the oldest.
    pub ring_bytes: u64,
}

pub const LIMITS: Limits = Limits {
    directory: "/",
    memory_bytes: 32 << 10,
    head_bytes: 1 << 20,
    ring_bytes: 64 << 20,
};

/// In stream order: `first`, `head`, `ring`, `latest`. A gap between two is dropped output.
pub struct Spool {
    limits: Limits,
    first: Vec<u8>,
    head: Range<u64>,
    ring: Range<u64>,
    latest: Vec<u8>,
    total: u64,
    file: Option<File>,
}

impl Spool {
    pub fn new(limits: Limits) -> Self {
        let start = limits.memory_bytes as u64;
        let (first, latest) = (Vec::new(), Vec::new());
        Self {
            limits,
            first,
            head: start..start,
            ring: 0..0,
            latest,
            total: 0,
            file: None,
        }
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn memory_bytes(&self) -> usize {
        self.first.capacity() + self.latest.capacity()
    }

    pub fn disk_bytes(&self) -> u64 {
        let most = self.limits.head_bytes + self.limits.ring_bytes;
        self.file.as_ref().map_or(0, |_| self.total.min(most))
    }

    /// Whether the disk refused bytes that may not be dropped, so that no more should come.
    pub fn is_clogged(&self) -> bool {
        self.latest.len() > self.limits.memory_bytes
    }

    /// Drops every byte, and keeps the total.
    pub fn discard(&mut self) {
        *self = Self {
            total: self.total,
            ..Self::new(self.limits)
        };
    }

    /// Adds bytes. If the disk refuses them, those before `needed_from` may be dropped.
    pub fn append(&mut self, bytes: &[u8], needed_from: u64) {
        let (first, rest) =
            bytes.split_at(bytes.len().min(self.limits.memory_bytes - self.first.len()));
        self.first.extend_from_slice(first);
        self.latest.extend_from_slice(rest);
        self.total += bytes.len() as u64;
        if self.is_clogged() && self.flush().is_err() {
            let spare = (self.latest.len() - self.limits.memory_bytes) as u64;
            self.latest
                .drain(..needed_from.saturating_sub(self.latest_start()).min(spare) as usize);
        }
    }

    /// Frees spare capacity, once nothing more will come.
    pub fn shrink(&mut self) {
        self.latest.shrink_to_fit();
    }

    fn latest_start(&self) -> u64 {
        self.total - self.latest.len() as u64
    }

    /// The file position of a stream offset, and how many bytes follow it there without a break.
    fn locate(&self, offset: u64) -> (u64, u64) {
        let Limits {
            head_bytes,
            ring_bytes,
            ..
        } = self.limits;
        match offset
            .checked_sub(head_bytes)
            .map(|beyond| beyond % ring_bytes)
        {
            None => (offset, head_bytes - offset),
            Some(at) => (head_bytes + at, ring_bytes - at),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while !self.latest.is_empty() {
            let start = self.latest_start();
            let (position, room) = self.locate(start);
            let length = self.latest.len().min(room as usize);
            let end = start + length as u64;
            // Even a write that fails may have overwritten the ring's oldest bytes.
            self.ring.start = end
                .saturating_sub(self.limits.ring_bytes)
                .clamp(self.ring.start, self.ring.end);
            let file = match &mut self.file {
                Some(file) => file,
                none => {
                    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
                    none.insert(rustix::fs::open(self.limits.directory, flags, Mode::RUSR)?.into())
                }
            };
            file.write_all_at(&self.latest[..length], position)?;
            self.latest.drain(..length);
            if start == self.head.end && end <= self.limits.head_bytes {
                self.head.end = end;
            } else if start == self.ring.end {
                self.ring.end = end;
            } else {
                self.ring = start..end;
            }
        }
        Ok(())
    }

    /// Appends to `out` one unbroken run of the kept bytes from `offset` on; returns its start.
    pub fn read(&self, offset: u64, max_bytes: usize, out: &mut Vec<u8>) -> io::Result<u64> {
        let parts = [
            (0..self.first.len() as u64, Some(&self.first)),
            (self.head.clone(), None),
            (self.ring.clone(), None),
            (self.latest_start()..self.total, Some(&self.latest)),
        ];
        let next = parts
            .iter()
            .find(|(range, _)| !range.is_empty() && range.end > offset);
        let start = offset.max(next.map_or(self.total, |(range, _)| range.start));
        let (mut at, limit) = (start, start.saturating_add(max_bytes as u64));
        for (range, memory) in parts {
            while range.contains(&at) && at < limit {
                let mut length = range.end.min(limit) - at;
                if let Some(bytes) = memory {
                    out.extend_from_slice(&bytes[(at - range.start) as usize..][..length as usize]);
                } else {
                    let (position, room) = self.locate(at);
                    length = length.min(room);
                    let filled = out.len();
                    out.resize(filled + length as usize, 0);
                    let file = self.file.as_ref().ok_or(io::ErrorKind::NotFound)?;
                    file.read_exact_at(&mut out[filled..], position)?;
                }
                at += length;
            }
        }
        Ok(start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded::Seeded;

    const SMALL: Limits = Limits {
        directory: "/dev/shm",
        memory_bytes: 8,
        head_bytes: 40,
        ring_bytes: 100,
    };
    const NO_DISK: Limits = Limits {
        directory: "/dev/null",
        ..SMALL
    };

    fn grow(spool: &mut Spool, length: usize, needed_from: u64) {
        let bytes: Vec<_> = (spool.total..)
            .take(length)
            .map(|at| (at % 251) as u8)
            .collect();
        spool.append(&bytes, needed_from);
    }

    /// The offsets that can be read, with each byte checked.
    fn kept(spool: &Spool, max_bytes: usize) -> Vec<u64> {
        let (mut offsets, mut offset) = (Vec::new(), 0);
        while offset < spool.total {
            let mut bytes = Vec::new();
            offset = spool.read(offset, max_bytes, &mut bytes).unwrap();
            for byte in bytes {
                assert_eq!(u64::from(byte), offset % 251);
                offsets.push(offset);
                offset += 1;
            }
        }
        offsets
    }

    #[test]
    fn keeps_the_head_and_the_most_recent_bytes() {
        let (mut random, mut spool) = (Seeded(3), Spool::new(SMALL));
        for _ in 0..500 {
            grow(&mut spool, random.below(30), u64::MAX);
            let kept = kept(&spool, 1 + random.below(70));
            let mut promised = (0..spool.total).filter(|&at| at < 40 || at + 100 >= spool.total);
            assert!(promised.all(|at| kept.binary_search(&at).is_ok()));
            assert!(kept.len() <= 40 + 100 + 8);
        }
    }

    #[test]
    fn without_a_disk_keeps_both_ends() {
        let mut spool = Spool::new(NO_DISK);
        grow(&mut spool, 500, u64::MAX);
        assert_eq!(kept(&spool, 64), (0..8).chain(492..500).collect::<Vec<_>>());
    }

    #[test]
    fn without_a_disk_clogs_rather_than_drop_needed_bytes() {
        let mut spool = Spool::new(NO_DISK);
        grow(&mut spool, 50, 0);
        assert!(spool.is_clogged());
        assert_eq!(kept(&spool, 64).len(), 50);
        spool.append(&[], 50);
        assert!(!spool.is_clogged());
    }

    #[test]
    fn a_disk_that_comes_and_goes_never_gives_wrong_bytes() {
        let mut random = Seeded(4);
        for _ in 0..100 {
            let mut spool = Spool::new(SMALL);
            for _ in 0..40 {
                let file = (random.below(3) == 0)
                    .then(|| spool.file.replace(File::open("/dev/null").unwrap()));
                grow(&mut spool, 1 + random.below(30), u64::MAX);
                if let Some(file) = file {
                    spool.file = file;
                }
                assert_eq!(kept(&spool, 33).last(), Some(&(spool.total - 1)));
            }
        }
    }

    #[test]
    fn discarded_output_reads_as_dropped() {
        let mut spool = Spool::new(SMALL);
        grow(&mut spool, 500, u64::MAX);
        spool.discard();
        assert_eq!(spool.read(0, 64, &mut Vec::new()).unwrap(), 500);
    }
}
