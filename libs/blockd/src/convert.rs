//! Whole-image conversions: raw to layer, stack to raw, and stack to layer.

use crate::error::{Context, Error, Result, log_failure};
use crate::layer::lsmt::Mapping;
use crate::layer::stack::Stack;
use crate::layer::writer::LayerWriter;
use crate::layer::{CHUNK, LayerInfo, files};
use crate::supply::patiently;
use crate::{BLOCK_BYTES, MAX_VIRTUAL_BYTES, capture};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// Writes a raw image as a sealed, synced layer. Its size is rounded up to whole blocks.
pub fn import(raw: &Path, out: &Path) -> Result<LayerInfo> {
    let (file, len) = files::open_regular(raw, 0)?;
    if len == 0 || len > MAX_VIRTUAL_BYTES {
        return Err(Error::invalid(format!(
            "{} is empty or over 1 TiB",
            raw.display()
        )));
    }
    // An image is its difference from nothing, which leaves out holes and zero blocks alike.
    let nothing = Stack::default();
    let mut diff = capture::Diff::create(Some(&nothing), len.next_multiple_of(BLOCK_BYTES), out)?;
    diff.add_file(&file, raw, len)?;
    let info = diff.finish()?;
    files::sync(&[out.into()]).inspect_err(|_| log_failure(files::remove(out)))?;
    Ok(info)
}

/// Writes a stack as a sparse plain file and returns that file's length.
pub fn flatten(stack: &Stack, out: &Path) -> Result<u64> {
    let file = File::create_new(out).on("create", out)?;
    let write = || {
        file.set_len(stack.virtual_bytes()).on("size", out)?;
        let mut buffer = vec![0; CHUNK];
        for extent in stack
            .extents
            .iter()
            .filter(|extent| extent.mapping.at.is_some())
        {
            copy(stack, extent.mapping, &mut buffer, |start, bytes| {
                file.write_all_at(bytes, start).on("write", out)
            })?;
        }
        Ok(stack.virtual_bytes())
    };
    write().inspect_err(|_| log_failure(files::remove_if_present(out)))
}

/// Merges a stack into one new layer. At the `bottom`, zeroed ranges hide nothing and are dropped.
pub fn compact(stack: &Stack, out: &Path, bottom: bool) -> Result<LayerInfo> {
    let mut writer = LayerWriter::create(out, stack.virtual_bytes())?;
    let mut buffer = vec![0; CHUNK];
    for mapping in stack.extents.iter().map(|extent| extent.mapping) {
        if mapping.at.is_some() {
            copy(stack, mapping, &mut buffer, |start, bytes| {
                writer.data(start, bytes)
            })?;
        } else if !bottom {
            writer.zeroed(mapping.start, mapping.len);
        }
    }
    writer.finish()
}

fn copy(
    stack: &Stack,
    range: Mapping,
    buffer: &mut [u8],
    mut write: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<()> {
    (range.start..range.end())
        .step_by(CHUNK)
        .try_for_each(|start| {
            let chunk = &mut buffer[..CHUNK.min((range.end() - start) as usize)];
            patiently(|| stack.read(start, chunk))?;
            write(start, chunk)
        })
}
