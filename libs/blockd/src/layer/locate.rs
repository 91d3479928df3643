//! Tells which parts of blobs a stack needs, so that they can be fetched ahead of time.

use super::stack::Stack;
use crate::error::Result;
use crate::supply::{BlobName, chunks_of};
use serde::Serialize;
use std::ops::Range;

#[derive(Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BlobRange {
    pub digest: String,
    pub size_bytes: u64,
    pub offset: u64,
    pub length: u64,
}

/// The chunks needed to open `stack` and read these starts and lengths of its image, as runs.
pub fn locate(stack: &Stack, ranges: &[(u64, u64)]) -> Result<Vec<BlobRange>> {
    let mut runs: Vec<(&BlobName, Range<u64>)> = Vec::new();
    for layer in &stack.layers {
        if let Some(name) = layer.blob.name() {
            runs.extend(layer.needed.iter().map(|bytes| (name, chunks_of(bytes))));
        }
    }
    // Merged first, so that the work is bounded by the extents however the ranges overlap.
    let ranges = (ranges.iter()).map(|&(start, len)| ((), start..start.saturating_add(len)));
    for ((), range) in merge(ranges.collect()) {
        for (layer, part) in stack.parts(range) {
            if let (Some(name), Some(at)) = (layer.blob.name(), part.at) {
                runs.push((name, chunks_of(&layer.blob.stored(at..at + part.len)?)));
            }
        }
    }
    let describe = |(name, chunks): (&BlobName, _)| {
        let bytes = name.bytes_of(chunks);
        BlobRange {
            digest: name.digest(),
            size_bytes: name.size_bytes,
            offset: bytes.start,
            length: bytes.end - bytes.start,
        }
    };
    Ok(merge(runs).into_iter().map(describe).collect())
}

/// Sorts ranges, and joins those of one key that touch.
fn merge<K: Copy + Ord>(mut ranges: Vec<(K, Range<u64>)>) -> Vec<(K, Range<u64>)> {
    ranges.retain(|(_, range)| !range.is_empty());
    ranges.sort_by_key(|(key, range)| (*key, range.start));
    ranges.dedup_by(|(key, next), (last_key, last)| {
        let joins = key == last_key && next.start <= last.end;
        if joins {
            last.end = last.end.max(next.end);
        }
        joins
    });
    ranges
}
