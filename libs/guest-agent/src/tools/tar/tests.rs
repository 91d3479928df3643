use super::*;
use crate::seeded::Seeded;
use std::io;
use std::os::unix::fs::FileExt;
use std::process::Command;

type Piece = (u64, Vec<u8>);

fn read_all(archive: &[u8]) -> io::Result<Vec<(Entry, Vec<Piece>)>> {
    let (mut reader, mut all) = (Reader::new(archive), Vec::new());
    while let Some(entry) = reader.next_entry()? {
        let mut pieces = Vec::new();
        reader.content(|bytes, offset| {
            assert!(offset + bytes.len() as u64 <= entry.size_bytes);
            pieces.push((offset, bytes.to_vec()));
            Ok(())
        })?;
        all.push((entry, pieces));
    }
    Ok(all)
}

fn random_archive(random: &mut Seeded) -> (Vec<u8>, Entry, Vec<u8>) {
    let content = [random.bytes(700, b"ab\0"), b"z".into()].concat();
    let mut text = |bound| [random.bytes(bound, b"a/ \n\xff"), b"z".into()].concat();
    let entry = Entry {
        name: text(200),
        link: text(200),
        xattrs: [(text(9), text(1100))].into(),
        mode: 0o4755,
        uid: random.below(1 << 22) as u32,
        gid: random.below(1 << 22) as u32,
        modified: (random.below(9) as i64 - 4, random.below(2) as u32 * 7),
        size_bytes: content.len() as u64,
        ..Entry::default()
    };
    let mut writer = Writer(Vec::new());
    writer.add(&entry, &content[..]).unwrap();
    writer.finish().unwrap();
    (writer.0, entry, content)
}

/// GNU tar's archive of a file with 30 pieces, 1 MiB apart.
fn sparse_archive(format: &str) -> Vec<u8> {
    let name = format!(
        "sparse-{}-{:?}",
        std::process::id(),
        std::thread::current().id()
    );
    let path = std::env::temp_dir().join(&name);
    let file = std::fs::File::create(&path).unwrap();
    (0..30).for_each(|n| file.write_all_at(b"data", n << 20).unwrap());
    file.set_len(40 << 20).unwrap();
    let output = Command::new("tar")
        .args([
            "--sparse",
            "--hole-detection=raw",
            "-H",
            format,
            "-cf-",
            &name,
        ])
        .current_dir(std::env::temp_dir())
        .output();
    std::fs::remove_file(path).unwrap();
    output.unwrap().stdout
}

#[test]
fn reads_what_it_writes_and_no_part_of_it() {
    let mut random = Seeded(1);
    for _ in 0..2000 {
        let (archive, entry, content) = random_archive(&mut random);
        assert_eq!(read_all(&archive).unwrap(), [(entry, vec![(0, content)])]);
        let cut = read_all(&archive[..random.below(archive.len() - BLOCK)]);
        assert_eq!(cut.unwrap_err().to_string(), "the archive is cut short");
    }
}

#[test]
fn reads_sparse_files() {
    for format in ["gnu", "pax"] {
        let (entry, pieces) = read_all(&sparse_archive(format)).unwrap().remove(0);
        assert!(entry.name.starts_with(b"sparse-") && entry.size_bytes == 40 << 20);
        let starts = pieces
            .iter()
            .filter(|(_, bytes)| bytes.starts_with(b"data"));
        assert!(starts.map(|(at, _)| *at).eq((0..30).map(|n| n << 20)));
    }
}

#[test]
fn survives_fuzzed_headers() {
    let mut random = Seeded(2);
    let plain = random_archive(&mut random).0;
    let seeds = [plain, sparse_archive("gnu"), sparse_archive("pax")];
    let mut accepted = 0;
    for round in 0..9000 {
        let mut archive = seeds[round % 3].clone();
        let start = random.below(5) * BLOCK;
        let block: &mut [u8; BLOCK] = (&mut archive[start..][..BLOCK]).try_into().unwrap();
        for byte in random.bytes(8, b"0179 \n\0=-.xSL\x80\xff") {
            block[random.below(BLOCK)] = byte;
        }
        if block[MAGIC].starts_with(b"ustar") {
            let sum = format!("{:07o}\0", checksum(block, i64::from));
            block[CHECKSUM].copy_from_slice(sum.as_bytes());
        }
        accepted += usize::from(read_all(&archive).is_ok());
    }
    assert!((1000..8000).contains(&accepted), "{accepted}");
}
