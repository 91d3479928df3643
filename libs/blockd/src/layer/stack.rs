//! Sealed layers seen as one image, through a merged index.

use super::Layer;
use super::lsmt::Mapping;
use crate::error::{Error, Result};
use crate::supply::together;
use crate::{BLOCK_BYTES, MAX_VIRTUAL_BYTES};
use std::ops::Range;
use std::sync::Arc;

/// A visible part of the mapping of one of the stack's layers.
#[derive(Clone, Copy)]
pub struct Extent {
    pub mapping: Mapping,
    layer: usize,
}

/// What a stack's index alone tells about a block.
pub enum Known {
    Zeros,
    Checksum(u32),
    Nothing,
}

#[derive(Default)]
pub struct Stack {
    /// Lowest first.
    pub layers: Vec<Arc<Layer>>,
    /// Sorted and free of overlaps. Zeroed ranges are kept, for compaction.
    pub extents: Vec<Extent>,
}

impl Stack {
    /// A new stack with `upper` on top of this one's layers.
    pub fn with(&self, upper: &[Arc<Layer>]) -> Self {
        let mut extents = overlay(&self.extents, &merge(upper, self.layers.len()));
        extents.shrink_to_fit();
        Self {
            layers: [&self.layers, upper].concat(),
            extents,
        }
    }

    pub fn virtual_bytes(&self) -> u64 {
        self.layers
            .iter()
            .map(|layer| layer.virtual_bytes)
            .max()
            .unwrap_or(0)
    }

    /// The least size of an export that holds the image.
    pub fn least_size(&self) -> u64 {
        self.virtual_bytes().next_multiple_of(BLOCK_BYTES)
    }

    /// Refuses a size that is malformed or would cut the image short. A larger one adds zeros.
    pub fn check_size(&self, size_bytes: u64) -> Result<()> {
        if size_bytes == 0 || size_bytes % BLOCK_BYTES != 0 || size_bytes > MAX_VIRTUAL_BYTES {
            let why =
                format!("sizeBytes is {size_bytes}, not a multiple of 4096 from 4 KiB to 1 TiB");
            return Err(Error::invalid(why));
        }
        match self.virtual_bytes() {
            needed if needed > size_bytes => Err(Error::invalid(format!(
                "sizeBytes is {size_bytes}, but the layers hold an image of {needed} bytes"
            ))),
            _ => Ok(()),
        }
    }

    /// Reads any range. What no layer maps is zeros. It may lack chunks.
    pub fn read(&self, start: u64, buffer: &mut [u8]) -> Result<()> {
        let parts = self.parts(start..start + buffer.len() as u64);
        let mut filled = 0;
        together(parts.map(|(layer, part)| {
            let Some(at) = part.at else { return Ok(()) };
            let offset = (part.start - start) as usize;
            buffer[filled..offset].fill(0);
            filled = offset + part.len as usize;
            layer.blob.read(at, &mut buffer[offset..filled])
        }))?;
        buffer[filled..].fill(0);
        Ok(())
    }

    /// What each layer decides of a range of the image, in order.
    pub fn parts(
        &self,
        Range { start, end }: Range<u64>,
    ) -> impl Iterator<Item = (&Layer, Mapping)> {
        let extents = self.from(start).iter();
        extents
            .take_while(move |extent| extent.mapping.start < end)
            .map(move |extent| (&*self.layers[extent.layer], extent.mapping.clip(start, end)))
    }

    /// Describes the block at `start` without reading it.
    pub fn known(&self, start: u64) -> Known {
        let end = start + BLOCK_BYTES;
        let Some(extent) = self
            .from(start)
            .first()
            .filter(|extent| extent.mapping.start < end)
        else {
            return Known::Zeros;
        };
        let part = extent.mapping.clip(start, end);
        match part.at {
            _ if part.len < BLOCK_BYTES => Known::Nothing,
            None => Known::Zeros,
            Some(at) => self.layers[extent.layer]
                .blob
                .sum_at(at)
                .map_or(Known::Nothing, Known::Checksum),
        }
    }

    fn from(&self, start: u64) -> &[Extent] {
        &self.extents[self
            .extents
            .partition_point(|extent| extent.mapping.end() <= start)..]
    }
}

/// Merges by halves, so that a deep stack costs extents × log(layers).
fn merge(layers: &[Arc<Layer>], first: usize) -> Vec<Extent> {
    match layers {
        [] => Vec::new(),
        [only] => only
            .index
            .iter()
            .map(|&mapping| Extent {
                mapping,
                layer: first,
            })
            .collect(),
        _ => {
            let (lower, upper) = layers.split_at(layers.len() / 2);
            overlay(&merge(lower, first), &merge(upper, first + lower.len()))
        }
    }
}

fn overlay(mut lower: &[Extent], upper: &[Extent]) -> Vec<Extent> {
    let mut merged = Vec::with_capacity(lower.len() + upper.len());
    let mut gap_start = 0;
    for cover in upper.iter().map(Some).chain([None]) {
        let gap_end = cover.map_or(u64::MAX, |cover| cover.mapping.start);
        while let Some(&Extent { mapping, layer }) = lower.first() {
            if mapping.start.max(gap_start) < mapping.end().min(gap_end) {
                merged.push(Extent {
                    mapping: mapping.clip(gap_start, gap_end),
                    layer,
                });
            }
            if mapping.end() > gap_end {
                break;
            }
            lower = &lower[1..];
        }
        if let Some(cover) = cover {
            merged.push(*cover);
            gap_start = cover.mapping.end();
        }
    }
    merged
}
