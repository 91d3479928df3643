//! Damaged and hostile input: always an error, never wrong data and never a crash.

use crate::rig::{PAGE, Random, Rig, code, read_stack};
use blockd::convert::compact;
use blockd::daemon::protocol;
use blockd::disk::recover;
use blockd::error::Code;
use blockd::layer::cache::Cache;
use blockd::layer::{files, sums};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// Changes a few of the bytes, favouring values that sit at limits.
pub fn mutate(random: &mut Random, bytes: &mut [u8]) {
    for _ in 0..=random.below(3) {
        let at = random.below(bytes.len());
        let end = bytes.len().min(at + [1, 1, 2, 8][random.below(4)]);
        let value = [0, 1, 0xff, 0x7f, bytes[at] ^ (1 << random.below(8))][random.below(5)];
        bytes[at..end].fill(value);
    }
}

/// Replaces a file's content. Truncating to nothing first would make ext4 sync it on close.
pub fn overwrite(path: &Path, bytes: &[u8]) {
    let file = File::options().write(true).open(path).unwrap();
    file.write_all_at(bytes, 0).unwrap();
    file.set_len(bytes.len() as u64).unwrap();
}

/// A top of 8 pages with three flushes, each of which filled one page with its number from 1.
fn flushed_top(rig: &Rig) -> PathBuf {
    let (disk, top) = rig.disk(&[], 8 * PAGE);
    for flush in 1..=3 {
        disk.write(2 * flush * 4096, &[flush as u8; PAGE]).unwrap();
        disk.flush().unwrap();
    }
    top
}

#[test]
fn damage_to_any_byte_of_a_layer_or_its_sidecar_is_detected() {
    let (rig, mut random) = (Rig::new(), Random(1));
    let image = random.bytes(PAGE);
    let layers = [rig.layer(&image)];
    for path in [layers[0].clone(), files::sidecar(&layers[0])] {
        let intact = fs::read(&path).unwrap();
        let file = File::options().write(true).open(&path).unwrap();
        for (at, &byte) in (0..).zip(&intact) {
            file.write_all_at(&[byte ^ (1 << random.below(8))], at)
                .unwrap();
            assert_eq!(
                code(read_stack(&layers, PAGE)),
                Some(Code::Corrupt),
                "{path:?} at {at}"
            );
            file.write_all_at(&[byte], at).unwrap();
        }
        for len in [0, 1, intact.len() / 2, intact.len() - 1, intact.len() + 1] {
            file.set_len(len as u64).unwrap();
            assert_eq!(
                code(read_stack(&layers, PAGE)),
                Some(Code::Corrupt),
                "{path:?} of {len}"
            );
            overwrite(&path, &intact);
        }
    }
    assert!(read_stack(&layers, PAGE).unwrap() == image);
    fs::copy(
        files::sidecar(&rig.layer(&random.bytes(PAGE))),
        files::sidecar(&layers[0]),
    )
    .unwrap();
    assert_eq!(code(read_stack(&layers, PAGE)), Some(Code::Corrupt));
}

#[test]
fn damage_under_an_open_disk_is_detected() {
    let rig = Rig::new();
    let base = rig.layer(&[1; 2 * PAGE]);
    let (disk, top) = rig.disk(std::slice::from_ref(&base), 2 * PAGE);
    disk.write(0, &[2; PAGE]).unwrap();
    File::options()
        .write(true)
        .open(&top)
        .unwrap()
        .write_all_at(&[3], 5000)
        .unwrap();
    File::options()
        .write(true)
        .open(&base)
        .unwrap()
        .set_len(4096)
        .unwrap();
    for start in [0, 4096] {
        assert_eq!(code(disk.read(start, &mut [0; 512])), Some(Code::Corrupt));
        assert_eq!(code(disk.write(start, &[0; 512])), Some(Code::Corrupt));
    }
}

#[test]
fn hostile_layers_with_valid_checksums_are_refused_or_harmless() {
    let (rig, mut random) = (Rig::new(), Random(2));
    let layers = [
        rig.layer(&[9; 8 * PAGE]),
        recover(&flushed_top(&rig)).unwrap().path,
    ];
    let (path, intact) = (&layers[1], fs::read(&layers[1]).unwrap());
    let mut accepted = 0;
    for round in 0..1500 {
        let mut file = intact.clone();
        let fields = [0..56, 4 * PAGE..4 * PAGE + 48, 5 * PAGE + 24..5 * PAGE + 56];
        mutate(&mut random, &mut file[fields[round % 3].clone()]);
        overwrite(path, &file);
        fs::remove_file(files::sidecar(path)).unwrap();
        sums::store(path, file.len() as u64, &Vec::from_iter(sums::of(&file))).unwrap();
        match Cache::default().open(&layers) {
            Ok(stack) => {
                accepted += 1;
                stack.read(0, &mut [0; 8 * PAGE]).unwrap();
                files::remove(&compact(&stack, &rig.path(), false).unwrap().path).unwrap();
            }
            Err(error) if error.message.contains("warp") => assert_eq!(error.code, Code::Invalid),
            Err(error) => assert_eq!(error.code, Code::Corrupt, "{error}"),
        }
    }
    assert!((50..1450).contains(&accepted), "{accepted} were accepted");
}

#[test]
fn hostile_sidecars_with_a_valid_checksum_never_give_wrong_data() {
    let (rig, mut random) = (Rig::new(), Random(3));
    let layers = [rig.layer(&[7; PAGE])];
    let intact = fs::read(files::sidecar(&layers[0])).unwrap();
    for _ in 0..1500 {
        let mut sidecar = intact[..intact.len() - 4].to_vec();
        mutate(&mut random, &mut sidecar);
        sidecar.resize(sidecar.len() + [0, 0, 0, 4][random.below(4)], 0);
        sidecar.extend(crc32c::crc32c(&sidecar).to_le_bytes());
        overwrite(&files::sidecar(&layers[0]), &sidecar);
        let expected = (sidecar != intact).then_some(Code::Corrupt);
        assert_eq!(code(read_stack(&layers, PAGE)), expected);
    }
}

#[test]
fn a_damaged_journal_loses_at_most_a_torn_last_flush() {
    let rig = Rig::new();
    let top = flushed_top(&rig);
    let intact = fs::read(files::journal(&top)).unwrap();
    for at in 0..intact.len() {
        let (copy, mut journal) = (rig.crash_copy(&top), intact.clone());
        journal[at] ^= 0x10;
        overwrite(&files::journal(&copy), &journal);
        if at < intact.len() - 24 {
            assert_eq!(code(recover(&copy)), Some(Code::Corrupt), "byte {at}");
            assert!(fs::read(&copy).unwrap() == fs::read(&top).unwrap());
        } else {
            let image = read_stack(&[recover(&copy).unwrap().path], 8 * PAGE).unwrap();
            assert_eq!([2, 4, 6].map(|page| image[page * PAGE]), [1, 2, 0]);
        }
    }
}

#[test]
fn hostile_journals_with_valid_checksums_are_refused_or_give_a_valid_layer() {
    let (rig, mut random) = (Rig::new(), Random(4));
    let top = flushed_top(&rig);
    let intact = fs::read(files::journal(&top)).unwrap();
    let mut accepted = 0;
    for _ in 0..300 {
        let (copy, mut journal) = (rig.crash_copy(&top), intact.clone());
        mutate(&mut random, &mut journal);
        let sum = crc32c::crc32c(&journal[..24]);
        journal[24..28].copy_from_slice(&sum.to_le_bytes());
        for (position, record) in (0u32..).zip(journal[28..].chunks_mut(24)) {
            let sum = crc32c::crc32c(&[&position.to_le_bytes(), &record[..20]].concat());
            record[20..].copy_from_slice(&sum.to_le_bytes());
        }
        journal.truncate(journal.len() - random.below(2) * random.below(journal.len()));
        overwrite(&files::journal(&copy), &journal);
        match recover(&copy) {
            Ok(layer) => {
                accepted += 1;
                read_stack(&[layer.path], 8 * PAGE).unwrap();
            }
            Err(error) => assert_eq!(error.code, Code::Corrupt, "{error}"),
        }
    }
    assert!((20..280).contains(&accepted), "{accepted} were accepted");
}

#[test]
fn recovery_never_empties_a_file_that_is_not_a_top() {
    let rig = Rig::new();
    let (layer, raw) = (rig.layer(&[1; PAGE]), rig.path());
    fs::remove_file(files::sidecar(&layer)).unwrap();
    fs::write(&raw, [0; 4 * PAGE]).unwrap();
    for path in [layer, raw] {
        let before = fs::read(&path).unwrap();
        assert_eq!(code(recover(&path)), Some(Code::Corrupt));
        assert!(fs::read(&path).unwrap() == before);
    }
    assert_eq!(code(recover(&rig.path())), Some(Code::NotFound));
}

#[test]
fn malformed_requests_are_invalid() {
    let parse = |line: &str| {
        protocol::parse(line.as_bytes())
            .1
            .map_err(|error| error.message)
    };
    let good = r#"{"version":1,"id":7,"op":"seal","args":{"id":"a","nextTop":"/b"}}"#;
    assert!(parse(&format!("{good}\r\n")).is_ok());
    let changes = [
        ("\"op\"", "\"extra\":1,\"op\"", "extra"),
        ("\"nextTop\"", "\"extra\":1,\"nextTop\"", "extra"),
        ("seal", "melt", "melt"),
        (":1", ":2", "version 1"),
        (":7", ":-7", "id"),
        ("\"a\"", &"[".repeat(100_000), "recursion"),
    ];
    for (from, to, cause) in changes {
        assert!(
            parse(&good.replace(from, to)).unwrap_err().contains(cause),
            "{cause}"
        );
    }
    let mut random = Random(5);
    for _ in 0..5000 {
        let mut line = good.as_bytes().to_vec();
        mutate(&mut random, &mut line);
        assert!(matches!(
            code(protocol::parse(&line).1),
            None | Some(Code::Invalid)
        ));
    }
}
