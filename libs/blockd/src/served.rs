//! Which blocks of an image have been read.

use crate::BLOCK_BYTES;
use crate::locks::lock;
use std::collections::BTreeMap;
use std::sync::Mutex;

/// As many as fit in one request to locate them.
const MAX_RANGES: usize = 32768;
const GROUP_WORDS: usize = 64;
const GROUP_BLOCKS: u64 = 64 * GROUP_WORDS as u64;

/// A bit for each block, in groups that appear when first needed: most of a disk is never read.
#[derive(Default)]
pub struct Served(Mutex<BTreeMap<u64, Box<[u64; GROUP_WORDS]>>>);

impl Served {
    /// Records a read, and gives the bytes of its blocks that had been read before.
    pub fn add(&self, start: u64, len: u64) -> u64 {
        let mut groups = lock(&self.0);
        let mut again = 0;
        for block in start / BLOCK_BYTES..(start + len).div_ceil(BLOCK_BYTES) {
            let group = groups.entry(block / GROUP_BLOCKS);
            let words = group.or_insert_with(|| Box::new([0; GROUP_WORDS]));
            let word = &mut words[(block % GROUP_BLOCKS / 64) as usize];
            again += (*word >> (block % 64)) & 1;
            *word |= 1 << (block % 64);
        }
        again * BLOCK_BYTES
    }

    /// The start and length of each run of blocks, in order.
    pub fn ranges(&self) -> Vec<(u64, u64)> {
        let mut ranges: Vec<(u64, u64)> = Vec::new();
        for (group, words) in lock(&self.0).iter() {
            for (first, mut bits) in (group * GROUP_BLOCKS..).step_by(64).zip(**words) {
                while bits != 0 && ranges.len() < MAX_RANGES {
                    let start = (first + u64::from(bits.trailing_zeros())) * BLOCK_BYTES;
                    bits &= bits - 1;
                    match ranges.last_mut() {
                        Some((at, len)) if *at + *len == start => *len += BLOCK_BYTES,
                        _ => ranges.push((start, BLOCK_BYTES)),
                    }
                }
            }
        }
        ranges
    }
}
