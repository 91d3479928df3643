//! Turns a top that a crash left into a sealed layer.

use super::journal;
use crate::error::{Code, Context, Error, Result};
use crate::layer::lsmt::Header;
use crate::layer::{CHUNK, Layer, LayerInfo, files, sums, writer};
use crate::{BLOCK, BLOCK_BYTES};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// Seals and syncs what was flushed to the top at `path`. An intact sealed layer is kept as it is.
pub fn recover(path: &Path) -> Result<LayerInfo> {
    let info = match Layer::open(path).and_then(|layer| layer.verify().map(|()| layer.info())) {
        Err(damage) if damage.code == Code::Corrupt => rebuild(path, damage),
        intact => intact,
    }?;
    files::sync(&[path.into()])?;
    Ok(info)
}

fn rebuild(path: &Path, damage: Error) -> Result<LayerInfo> {
    let file = File::options()
        .read(true)
        .write(true)
        .open(path)
        .on("open", path)?;
    let file_bytes = file.metadata().on("inspect", path)?.len();
    let (virtual_bytes, index) = match journal::replay(path, file_bytes) {
        // A top that was never flushed owes nothing. Any other file without a journal is a
        // damaged layer or not ours at all, and must not be emptied.
        Err(error) if error.code == Code::NotFound => {
            (unsealed_size(&file).ok_or(damage)?, Vec::new())
        }
        replayed => replayed?,
    };

    // Blocks are overwritten in place, so checksums from the time of the flush would be stale.
    let ends = index
        .iter()
        .filter_map(|mapping| Some(mapping.at? + mapping.len));
    let data_end = ends
        .max()
        .unwrap_or(BLOCK_BYTES)
        .next_multiple_of(BLOCK_BYTES);
    if data_end > file_bytes {
        return Err(Error::corrupt(path, "it was cut short"));
    }
    let mut block_sums = vec![0];
    let mut buffer = vec![0; CHUNK];
    for at in (BLOCK_BYTES..data_end).step_by(CHUNK) {
        let chunk = &mut buffer[..CHUNK.min((data_end - at) as usize)];
        file.read_exact_at(chunk, at).on("read", path)?;
        block_sums.extend(sums::of(chunk));
    }
    writer::seal(&file, path, &index, block_sums, virtual_bytes)
}

fn unsealed_size(file: &File) -> Option<u64> {
    let mut block = [0; BLOCK];
    file.read_exact_at(&mut block, 0).ok()?;
    let header = Header::decode(&block).ok()?;
    (!header.sealed).then_some(header.virtual_bytes)
}
