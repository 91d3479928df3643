//! The tar archive of one file in which overlaybd wraps a layer, so that it passes for an OCI one.

use crate::error::{Error, Result};
use std::ops::Range;
use std::path::Path;

const RECORD: usize = 512;
const SIZE: Range<usize> = 124..136;
const CHECKSUM: Range<usize> = 148..156;
const KIND: usize = 156;
const MAGIC_AT: usize = 257;

pub fn is_tar(head: &[u8]) -> bool {
    head.get(MAGIC_AT..)
        .is_some_and(|magic| magic.starts_with(b"ustar"))
}

/// Where the first file lies in an archive. Its headers must be within `head`.
pub fn first_file(path: &Path, head: &[u8]) -> Result<Range<u64>> {
    let corrupt = |why| Error::corrupt(path, why);
    let too_long = || corrupt("its tar headers are cut short or too long");
    let (mut at, mut pax_size) = (0, None);
    loop {
        let header = head.get(at..at + RECORD).ok_or_else(too_long)?;
        if !is_tar(header) || !has_checksum(header) {
            return Err(corrupt("a tar header fails its checksum"));
        }
        let size = number(&header[SIZE]).ok_or_else(|| corrupt("a tar header has a bad size"))?;
        at += RECORD;
        match header[KIND] {
            b'0' | 0 => return Ok(at as u64..(at as u64).saturating_add(pax_size.unwrap_or(size))),
            // PAX headers for the file or for all, and GNU's long name.
            kind @ (b'x' | b'g' | b'L') => {
                let body = head[at..].get(..size as usize).ok_or_else(too_long)?;
                if kind == b'x' {
                    pax_size = size_record(body).ok_or_else(|| corrupt("a PAX record is bad"))?;
                }
                at += body.len().next_multiple_of(RECORD);
            }
            _ => return Err(not_a_layer(path)),
        }
    }
}

pub fn not_a_layer(path: &Path) -> Error {
    let kind = "a tar of files, such as an ordinary OCI layer or a TurboOCI index";
    Error::unsupported(path, kind)
}

/// Some writers sum the bytes as signed ones.
fn has_checksum(header: &[u8]) -> bool {
    let sum = |value: fn(u8) -> i64| {
        let blanked = |(at, byte): (usize, &u8)| if CHECKSUM.contains(&at) { b' ' } else { *byte };
        header.iter().enumerate().map(blanked).map(value).sum()
    };
    let sums: [i64; 2] = [sum(i64::from), sum(|byte| (byte as i8).into())];
    number(&header[CHECKSUM]).is_some_and(|stored| sums.contains(&(stored as i64)))
}

/// Octal text or, after a first byte of 0x80, a big-endian number.
fn number(field: &[u8]) -> Option<u64> {
    if let [0x80, digits @ ..] = field {
        let shift_in = |sum: u64, digit: &u8| Some(sum.checked_mul(256)? | u64::from(*digit));
        return digits.iter().try_fold(0, shift_in);
    }
    let text = std::str::from_utf8(field.split(|byte| *byte == 0).next()?).ok()?;
    match text.trim_matches(' ') {
        "" => Some(0),
        digits => u64::from_str_radix(digits, 8).ok(),
    }
}

/// The `size` among records of the form `LENGTH KEY=VALUE\n`. `None` if they are malformed.
fn size_record(mut records: &[u8]) -> Option<Option<u64>> {
    let decimal = |digits| std::str::from_utf8(digits).ok()?.parse::<u64>().ok();
    let mut size = None;
    while !records.is_empty() {
        let space = records.iter().position(|byte| *byte == b' ')?;
        let (record, rest) = records.split_at_checked(decimal(&records[..space])? as usize)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        if let Some(value) = pair.strip_prefix(b"size=") {
            size = Some(decimal(value)?);
        }
        records = rest;
    }
    Some(size)
}
