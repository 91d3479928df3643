//! Reads the v7, ustar, GNU and pax forms from a stream.

use super::*;
use std::io::{self, BufRead, ErrorKind};
use std::str::FromStr;

const MAX_EXTENSION_BYTES: u64 = 1 << 20;
const MAX_EXTENTS: u64 = 1 << 20;
/// In a GNU sparse header: its first extents, whether more follow, and the size with holes.
const GNU_EXTENTS: Range<usize> = 386..482;
const GNU_MORE: usize = 482;
const GNU_REAL_SIZE: Range<usize> = 483..495;
const GNU_MORE_IN_BLOCK: usize = 504;

type Records = BTreeMap<Vec<u8>, Vec<u8>>;

pub struct Reader<R> {
    input: R,
    /// What is left of the current entry's stored bytes, and then of its last block.
    unread_bytes: u64,
    padding_bytes: u64,
    /// Where those bytes go in the file: offset and length.
    extents: Vec<(u64, u64)>,
}

fn bad(what: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, what.to_string())
}

fn until_nul(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}

/// Octal text, or GNU's binary form.
fn number<T: TryFrom<i128>>(field: &[u8]) -> io::Result<T> {
    let value = if field[0] & 0x80 != 0 {
        let top = i128::from((field[0] << 1) as i8 >> 1);
        let rest = field[1..].iter();
        Some(rest.fold(top, |sum, &byte| sum << 8 | i128::from(byte)))
    } else {
        let digits = until_nul(field).trim_ascii();
        digits.iter().try_fold(0, |sum, &digit| {
            Some(sum * 8 + i128::from(char::from(digit).to_digit(8)?))
        })
    };
    (value.and_then(|value| value.try_into().ok())).ok_or_else(|| bad("a header has a bad number"))
}

fn decimal<T: FromStr>(text: &[u8]) -> io::Result<T> {
    let value = std::str::from_utf8(text).ok().and_then(|t| t.parse().ok());
    value.ok_or_else(|| bad("a pax header has a bad number"))
}

fn time(text: &[u8]) -> io::Result<(i64, u32)> {
    let mut parts = text.splitn(2, |&byte| byte == b'.');
    let seconds: i64 = decimal(parts.next().unwrap_or_default())?;
    let nanoseconds = decimal(&[parts.next().unwrap_or_default(), b"000000000"].concat()[..9])?;
    Ok(match text.starts_with(b"-") && nanoseconds > 0 {
        true => (seconds.saturating_sub(1), 1_000_000_000 - nanoseconds),
        false => (seconds, nanoseconds),
    })
}

fn parse_records(mut text: &[u8], records: &mut Records) -> Option<()> {
    while text.first().is_some_and(|&byte| byte != 0) {
        let space = memchr::memchr(b' ', text)?;
        let (record, rest) = text.split_at_checked(decimal(&text[..space]).ok()?)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let (key, value) = pair.split_at(memchr::memchr(b'=', pair)?);
        records.insert(key.into(), value[1..].into());
        text = rest;
    }
    Some(())
}

fn describe(header: &[u8; BLOCK], records: &Records) -> io::Result<Entry> {
    let record = |key: &str| records.get(key.as_bytes()).filter(|text| !text.is_empty());
    let id = |key, field| record(key).map_or_else(|| number(&header[field]), |text| decimal(text));
    let name = match (until_nul(&header[PREFIX]), until_nul(&header[NAME])) {
        (prefix, name) if &header[MAGIC] == USTAR && !prefix.is_empty() => {
            [prefix, name].join(&b'/')
        }
        (_, name) => name.into(),
    };
    let name = (record("GNU.sparse.name").or(record("path")).cloned()).unwrap_or(name);
    let kind = match header[TYPE] {
        0 | b'0' if name.ends_with(b"/") => Kind::Directory,
        0 | b'0' | b'7' | b'S' => Kind::File,
        b'1' => Kind::HardLink,
        b'2' => Kind::Symlink,
        b'3' => Kind::CharacterDevice,
        b'4' => Kind::BlockDevice,
        b'5' => Kind::Directory,
        b'6' => Kind::Fifo,
        other => {
            let flag = char::from(other);
            return Err(bad(format_args!("an entry has the unknown type {flag:?}")));
        }
    };
    let xattrs = (records.iter())
        .filter_map(|(key, value)| Some((key.strip_prefix(XATTR_PREFIX)?.into(), value.clone())));
    Ok(Entry {
        name,
        kind,
        mode: number::<u32>(&header[MODE])? & 0o7777,
        uid: id("uid", UID)?,
        gid: id("gid", GID)?,
        modified: match record("mtime") {
            Some(text) => time(text)?,
            None => (number(&header[MTIME])?, 0),
        },
        size_bytes: match record("size") {
            _ if kind != Kind::File => 0,
            Some(text) => decimal(text)?,
            None => number(&header[SIZE])?,
        },
        link: (record("linkpath").cloned()).unwrap_or_else(|| until_nul(&header[LINK]).into()),
        device: match kind {
            Kind::CharacterDevice | Kind::BlockDevice => {
                (number(&header[MAJOR])?, number(&header[MINOR])?)
            }
            _ => (0, 0),
        },
        xattrs: xattrs.collect(),
    })
}

impl<R: BufRead> Reader<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            unread_bytes: 0,
            padding_bytes: 0,
            extents: Vec::new(),
        }
    }

    /// The next entry. At the end it reads the input out, so that its writer is not cut off.
    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        let mut records = Records::new();
        let mut extension_bytes = 0u64;
        loop {
            for skipped in [self.unread_bytes, self.padding_bytes] {
                self.pass(skipped, |_| Ok(()))?;
            }
            self.begin(0);
            let header = self.block()?;
            if header == [0; BLOCK] {
                return io::copy(&mut self.input, &mut io::sink()).map(|_| None);
            }
            // Some old programs summed signed bytes.
            let sums = [i64::from, |byte| i64::from(byte as i8)].map(|f| checksum(&header, f));
            if !number(&header[CHECKSUM]).is_ok_and(|sum| sums.contains(&sum)) {
                return Err(bad("it is not a tar archive, or it is damaged"));
            }
            if !b"xgLKV".contains(&header[TYPE]) {
                return self.open(&header, &records).map(Some);
            }
            let size_bytes = number(&header[SIZE])?;
            extension_bytes = extension_bytes.saturating_add(size_bytes);
            if extension_bytes > MAX_EXTENSION_BYTES {
                return Err(bad("an entry has over 1 MiB of headers"));
            }
            let mut text = Vec::new();
            self.pass(size_bytes, |bytes| io::Write::write_all(&mut text, bytes))?;
            self.padding_bytes = padding(size_bytes) as u64;
            match header[TYPE] {
                b'x' => parse_records(&text, &mut records).ok_or(bad("a pax header is bad"))?,
                b'L' => drop(records.insert(b"path".into(), until_nul(&text).into())),
                b'K' => drop(records.insert(b"linkpath".into(), until_nul(&text).into())),
                // As under Docker, what describes the whole archive is passed over.
                _ => {}
            }
        }
    }

    /// Hands over the current file's content in pieces, each with its offset. Holes are left out.
    pub fn content(&mut self, mut put: impl FnMut(&[u8], u64) -> io::Result<()>) -> io::Result<()> {
        for (mut offset, length) in std::mem::take(&mut self.extents) {
            self.pass(length, |bytes| {
                put(bytes, offset).map(|()| offset += bytes.len() as u64)
            })?;
            self.unread_bytes -= length;
        }
        Ok(())
    }

    fn begin(&mut self, stored_bytes: u64) {
        (self.unread_bytes, self.padding_bytes) = (stored_bytes, padding(stored_bytes) as u64);
        self.extents.clear();
    }

    fn open(&mut self, header: &[u8; BLOCK], records: &Records) -> io::Result<Entry> {
        let mut entry = describe(header, records)?;
        self.begin(entry.size_bytes);
        if header[TYPE] == b'S' {
            entry.size_bytes = number(&header[GNU_REAL_SIZE])?;
            self.read_gnu_extents(header)?;
        } else if let Some(size) = records.get(&b"GNU.sparse.realsize"[..]) {
            entry.size_bytes = decimal(size)?;
            self.read_pax_extents()?;
        } else if records.contains_key(&b"GNU.sparse.size"[..]) {
            return Err(bad("a sparse file is in a pax form older than 1.0"));
        } else {
            self.extents.push((0, entry.size_bytes));
        }
        let stored = self.extents.iter().try_fold(0u64, |sum, &(at, length)| {
            at.checked_add(length)
                .filter(|&end| end <= entry.size_bytes)?;
            sum.checked_add(length)
        });
        if stored != Some(self.unread_bytes) {
            return Err(bad("a sparse file's map does not match its size"));
        }
        Ok(entry)
    }

    fn read_gnu_extents(&mut self, header: &[u8; BLOCK]) -> io::Result<()> {
        let (mut block, mut list, mut more) = (*header, GNU_EXTENTS, GNU_MORE);
        while (self.extents.len() as u64) < MAX_EXTENTS {
            for pair in block[list].chunks(24) {
                self.extents
                    .push((number(&pair[..12])?, number(&pair[12..])?));
            }
            if block[more] == 0 {
                return Ok(());
            }
            (block, list, more) = (self.block()?, 0..GNU_MORE_IN_BLOCK, GNU_MORE_IN_BLOCK);
        }
        Err(bad("a sparse file has too many holes"))
    }

    /// The content starts with whole blocks of decimal lines: a count, then that many pairs.
    fn read_pax_extents(&mut self) -> io::Result<()> {
        let (mut numbers, mut line) = (Vec::<u64>::new(), Vec::new());
        let is_whole = |numbers: &[u64]| {
            (numbers.first()).is_some_and(|count| numbers.len() as u64 > count.saturating_mul(2))
        };
        while !is_whole(&numbers) {
            let small = numbers.first().is_none_or(|&count| count <= MAX_EXTENTS);
            let left = self.unread_bytes.checked_sub(BLOCK as u64);
            self.unread_bytes = (left.filter(|_| small && line.len() < BLOCK))
                .ok_or_else(|| bad("a sparse file's map is too long"))?;
            for byte in self.block()? {
                match byte {
                    _ if is_whole(&numbers) => break,
                    b'\n' => numbers.push(decimal(&std::mem::take(&mut line))?),
                    _ => line.push(byte),
                }
            }
        }
        self.extents = numbers[1..].chunks(2).map(|n| (n[0], n[1])).collect();
        Ok(())
    }

    fn block(&mut self) -> io::Result<[u8; BLOCK]> {
        let mut block = [0; BLOCK];
        let mut rest = &mut block[..];
        self.pass(BLOCK as u64, |bytes| io::Write::write_all(&mut rest, bytes))?;
        Ok(block)
    }

    fn pass(
        &mut self,
        mut length: u64,
        mut put: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        while length > 0 {
            let ready = self.input.fill_buf()?;
            let taken = length.min(ready.len() as u64) as usize;
            if taken == 0 {
                return Err(bad("the archive is cut short"));
            }
            put(&ready[..taken])?;
            self.input.consume(taken);
            length -= taken as u64;
        }
        Ok(())
    }
}
