//! Opens a layer that has no sidecar: LSMT, perhaps in a ZFile, perhaps in a tar. Trusts nothing.

use super::blob::Blob;
use super::lsmt::{self, Header};
use super::raw::Raw;
use super::{Layer, MAX_BLOB_ENTRIES, tar};
use crate::BLOCK_BYTES;
use crate::error::{Code, Error, Result};
use crate::supply::together;
use crate::zfile::{self, ZFile};
use std::ops::Range;

/// Read from the start, this holds every header. Fetched before a trailer or a ZFile's index, it
/// mostly holds what that points to, which saves a round trip.
const REACH_BYTES: u64 = 64 << 10;

/// Fetches the parts of a layer that opening it needs, and keeps a list of them.
struct Opening<'a> {
    whole: &'a Raw,
    needed: Vec<Range<u64>>,
}

impl Opening<'_> {
    /// Lacks whatever is not at hand of these ranges of the whole.
    fn need(&mut self, ranges: &[Range<u64>]) -> Result<()> {
        self.needed.extend_from_slice(ranges);
        together(ranges.iter().map(|range| self.whole.want(range.clone())))
    }
}

pub fn open(whole: &Raw) -> Result<Layer> {
    let needed = Vec::new();
    let mut opening = Opening { whole, needed };
    match attempt(&mut opening) {
        // The damage may be in a cached copy only.
        Err(error) if error.code == Code::Corrupt && whole.blob().is_some() => {
            together(opening.needed.drain(..).map(|range| whole.refetch(range)))?;
            attempt(&mut opening)
        }
        outcome => outcome,
    }
}

fn attempt(opening: &mut Opening) -> Result<Layer> {
    let whole = opening.whole;
    let path = &whole.path;
    let head_of = |raw: &Raw| {
        let mut head = vec![0; raw.len.min(REACH_BYTES) as usize];
        raw.read(0, &mut head).map(|()| head)
    };
    let ends_of = |raw: &Raw| -> Result<_> {
        let reach = raw.len.min(REACH_BYTES);
        Ok([raw.stored(0..reach)?, raw.stored(raw.len - reach..raw.len)?])
    };
    let is_layer = |head: &[u8]| lsmt::is_lsmt(head) || zfile::is_zfile(head);

    opening.need(&ends_of(whole)?)?;
    let (mut raw, mut head) = (whole.clone(), head_of(whole)?);
    if !is_layer(&head) && tar::is_tar(&head) {
        raw = whole.part(tar::first_file(path, &head)?)?;
        opening.need(&ends_of(&raw)?)?;
        head = head_of(&raw)?;
        if !is_layer(&head) {
            return Err(tar::not_a_layer(path));
        }
    }
    let blob = match head[..] {
        _ if lsmt::is_lsmt(&head) => Blob::plain(raw)?,
        _ if zfile::is_zfile(&head) => {
            let layout = zfile::Layout::read(&raw)?;
            let index = layout.index();
            opening.need(&[raw.stored(index.start.saturating_sub(REACH_BYTES)..index.end)?])?;
            Blob::compressed(ZFile::open(raw, layout)?)?
        }
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            let kind = "a gzip or zstd stream, such as an ordinary OCI layer or a TurboOCI index";
            return Err(Error::unsupported(path, kind));
        }
        _ => return Err(Error::corrupt(path, "it is not an LSMT file or a ZFile")),
    };
    let stored = |range| blob.stored(range);
    opening.need(&[
        stored(0..BLOCK_BYTES)?,
        stored(blob.len - BLOCK_BYTES..blob.len)?,
    ])?;
    let trailer = Header::of_sealed(&blob)?;
    if trailer.entries > MAX_BLOB_ENTRIES {
        let kind = format!("a layer of more than {MAX_BLOB_ENTRIES} index entries");
        return Err(Error::unsupported(path, kind));
    }
    opening.need(&[stored(trailer.index())?])?;
    let layer = Layer::load(blob, &trailer)?;
    Ok(Layer {
        needed: opening.needed.clone(),
        ..layer
    })
}
