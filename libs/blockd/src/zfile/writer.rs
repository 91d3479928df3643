//! Writes a sealed layer as a ZFile. Nothing here syncs.

use super::codec::{self, Algorithm, Encoder};
use super::header::{self, HEADER_BYTES, Layout, MAX_BLOCKS};
use crate::BLOCK;
use crate::error::{Code, Context, Error, Result, log_failure};
use crate::layer::blob::Blob;
use crate::layer::{Layer, MAX_BLOB_ENTRIES, files};
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::mpsc::sync_channel;
use std::thread;

/// overlaybd's reader fails on a block of 64 KiB that does not compress.
const MAX_BLOCK_BYTES: u32 = 32 << 10;
const BATCH: usize = 1 << 20;
const MAX_WORKERS: usize = 8;
/// How many batches a worker may be ahead of the writing.
const BACKLOG: usize = 4;

/// Compressed blocks with their checksums, and their part of the index.
#[derive(Default)]
struct Batch {
    blocks: Vec<u8>,
    index: Vec<u8>,
}

/// Gives the length of `out`. Its bytes do not depend on the number of processors.
pub fn compress(layer: &Path, out: &Path, algorithm: Algorithm, block_bytes: u32) -> Result<u64> {
    if !block_bytes.is_power_of_two() || !(BLOCK as u32..=MAX_BLOCK_BYTES).contains(&block_bytes) {
        let why = format!("the block size is {block_bytes}, not a power of two from 4 to 32 KiB");
        return Err(Error::invalid(why));
    }
    let Layer { blob, entries, .. } = Layer::open(layer)?;
    let layout = Layout {
        algorithm,
        block_bytes,
        has_block_sums: true,
        plain_bytes: blob.len,
        blocks: blob.len.div_ceil(block_bytes.into()),
        index_at: 0,
        index_digest: None,
    };
    if layout.blocks > MAX_BLOCKS || entries > MAX_BLOB_ENTRIES {
        return Err(Error::invalid(format!(
            "{} has over {MAX_BLOCKS} blocks or {MAX_BLOB_ENTRIES} index entries",
            layer.display()
        )));
    }
    let file = File::create_new(out).on("create", out)?;
    write(&blob, layout, file, out).inspect_err(|_| log_failure(files::remove_if_present(out)))
}

fn write(blob: &Blob, layout: Layout, mut file: File, out: &Path) -> Result<u64> {
    let workers = thread::available_parallelism().map_or(1, |count| count.get().min(MAX_WORKERS));
    let starts = (0..blob.len).step_by(BATCH);
    let (mut index, mut index_at) = (Vec::new(), HEADER_BYTES);
    file.write_all(&layout.header()).on("write", out)?;
    thread::scope(|scope| {
        // Workers take batches in turn, so hearing them in turn keeps the order.
        let start_worker = |worker| {
            let (sender, receiver) = sync_channel(BACKLOG);
            let mut encoder = Encoder::new(layout.algorithm).context("start compressing")?;
            let mut own = starts.clone().skip(worker).step_by(workers);
            let mut plain = vec![0; BATCH];
            let work = move || {
                own.all(|at| {
                    let plain = &mut plain[..BATCH.min((blob.len - at) as usize)];
                    let read = blob.read(at, plain);
                    let batch = read.and_then(|()| pack(&mut encoder, plain, layout.block_bytes));
                    sender.send(batch).is_ok()
                })
            };
            let started = thread::Builder::new().spawn_scoped(scope, work);
            started.context("start a thread").map(|_| receiver)
        };
        let receivers = (0..workers).map(start_worker).collect::<Result<Vec<_>>>()?;
        for (_, receiver) in starts.clone().zip(receivers.iter().cycle()) {
            let lost = |_| Error::new(Code::Io, "a compressing thread failed");
            let batch = receiver.recv().map_err(lost)??;
            file.write_all(&batch.blocks).on("write", out)?;
            index_at += batch.blocks.len() as u64;
            index.extend(batch.index);
        }
        Ok(())
    })?;
    let layout = Layout {
        index_at,
        index_digest: Some(header::digest(&index)),
        ..layout
    };
    index.extend(layout.trailer());
    file.write_all(&index).on("write", out)?;
    Ok(index_at + index.len() as u64)
}

fn pack(encoder: &mut Encoder, plain: &[u8], block_bytes: u32) -> Result<Batch> {
    let mut batch = Batch::default();
    batch.blocks.reserve(codec::bound(plain.len()));
    let mut packed = vec![0; codec::bound(block_bytes as usize)];
    for block in plain.chunks(block_bytes as usize) {
        let len = encoder.compress(block, &mut packed).context("compress")?;
        batch.blocks.extend_from_slice(&packed[..len]);
        let sum = header::block_sum(&packed[..len]);
        batch.blocks.extend(sum.to_le_bytes());
        batch.index.extend((len as u32 + 4).to_le_bytes());
    }
    Ok(batch)
}
