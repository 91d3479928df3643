//! Layers that others may have made: ZFiles, tar wrappers and LSMT with no sidecar.

use crate::damage::{mutate, overwrite};
use crate::rig::{PAGE, Random, Rig, code};
use crate::wrap::{BARE, LZ4, Shape, ZSTD, pax, sign, tar_entry, ustar, zfile};
use blockd::error::{Code, Result};
use blockd::layer::cache::Cache;
use blockd::layer::files;
use blockd::zfile::{Algorithm, compress};
use std::fs;
use std::path::{Path, PathBuf};

const CHECKED: Shape = Shape {
    sums: true,
    digests: true,
    ..BARE
};

type Image = Result<Vec<u8>>;

/// Reads the start of a stack's image.
fn read_files(paths: &[PathBuf], len: usize) -> Image {
    let mut image = vec![0xee; len];
    Cache::with_foreign_files()
        .open(paths)?
        .read(0, &mut image)?;
    Ok(image)
}

/// An image, its layer's bytes, and a way to read the image back from any bytes.
fn sample(rig: &Rig, len: usize) -> (Vec<u8>, Vec<u8>, impl Fn(&[u8]) -> Image) {
    let (image, paths) = (Random(1).bytes(len), [rig.path()]);
    fs::write(&paths[0], "").unwrap();
    let read = move |bytes: &[u8]| {
        overwrite(&paths[0], bytes);
        read_files(&paths, len)
    };
    let layer = fs::read(rig.layer(&image)).unwrap();
    (image, layer, read)
}

#[test]
fn every_shape_of_zfile_is_read_in_every_wrapper() {
    let rig = Rig::new();
    let (image, layer, read) = sample(&rig, 17 * PAGE + 512);
    let mut files = vec![layer.clone()];
    for block in [512, 4096, 5000, 16384, 65536] {
        for bits in 0..16 {
            let [lz4, sums, digests, overwritten] = [1, 2, 4, 8].map(|bit| bits & bit != 0);
            let algorithm = if lz4 { LZ4 } else { ZSTD };
            files.push(zfile(
                &layer,
                Shape {
                    algorithm,
                    block,
                    sums,
                    digests,
                    overwritten,
                },
            ));
        }
    }
    for file in files {
        for wrapped in [ustar(&file), pax(&file), file] {
            assert!(read(&wrapped).unwrap() == image);
        }
    }
}

#[test]
fn an_index_of_many_blocks_is_read() {
    let rig = Rig::new();
    let (image, layer, read) = sample(&rig, 1100 * PAGE);
    assert!(
        read(&zfile(
            &layer,
            Shape {
                block: 512,
                ..CHECKED
            }
        ))
        .unwrap()
            == image
    );
}

#[test]
fn compress_writes_the_specified_bytes_and_equal_content_gives_equal_bytes() {
    let rig = Rig::new();
    let image = Random(2).bytes(600 * PAGE);
    let plain = fs::read(rig.layer(&image)).unwrap();
    for (algorithm, block) in [(Algorithm::Zstd, 32768), (Algorithm::Lz4, 4096)] {
        let out = rig.path();
        let len = compress(&rig.layer(&image), &out, algorithm, block as u32).unwrap();
        let expected = zfile(
            &plain,
            Shape {
                algorithm: algorithm as u8,
                block,
                ..CHECKED
            },
        );
        assert!(fs::read(out).unwrap() == expected);
        assert_eq!(len as usize, expected.len());
    }
}

#[test]
fn a_damaged_layer_is_not_compressed() {
    let rig = Rig::new();
    let (layer, out) = (rig.layer(&[1; 600 * PAGE]), rig.path());
    let mut bytes = fs::read(&layer).unwrap();
    bytes[300 * PAGE] = 2;
    overwrite(&layer, &bytes);
    assert_eq!(
        code(compress(&layer, &out, Algorithm::Lz4, 4096)),
        Some(Code::Corrupt)
    );
    assert!(!out.exists());
}

#[test]
fn other_kinds_are_refused_by_name() {
    let rig = Rig::new();
    let (_, layer, read) = sample(&rig, PAGE);
    let patched = |at: usize, field: &[u8]| {
        let mut file = zfile(
            &layer,
            Shape {
                overwritten: true,
                ..BARE
            },
        );
        file[at..at + field.len()].copy_from_slice(field);
        file
    };
    let mut endless = layer.clone();
    endless.splice(3 * PAGE..3 * PAGE, vec![0; 65 << 20]);
    let trailer = endless.len() - PAGE;
    endless[trailer + 40..trailer + 48].copy_from_slice(&((4u64 << 20) + 1).to_le_bytes());
    for (file, name) in [
        (patched(78, &[1]), "dictionary"),
        (patched(84, &[1]), "dictionary"),
        (patched(32, &[0b10_1011]), "compressed index"),
        (patched(76, &[0]), "LZO"),
        (patched(76, &[9]), "algorithm 9"),
        (patched(72, &[0; 4]), "blocks of 0 bytes"),
        (patched(72, &[0xff; 4]), "blocks of 4294967295 bytes"),
        (patched(48, &[0xff; 8]), "more than 8388608 blocks"),
        (endless, "index entries"),
        (ustar(b"#!/bin/sh"), "a tar of files"),
        (tar_entry(b'5', 0, b""), "a tar of files"),
        ([&[0x1f, 0x8b], &layer[..]].concat(), "gzip"),
        (fs::read(fixture("warp.zfile")).unwrap(), "warp"),
    ] {
        let error = read(&file).unwrap_err();
        assert!(
            error.code == Code::Invalid && error.message.contains(name),
            "{name}: {error}"
        );
    }
}

#[test]
fn damage_to_any_byte_of_a_zfile_is_detected() {
    let (rig, mut random) = (Rig::new(), Random(3));
    let (_, layer, read) = sample(&rig, PAGE);
    for algorithm in [LZ4, ZSTD] {
        let intact = zfile(
            &layer,
            Shape {
                algorithm,
                ..CHECKED
            },
        );
        for at in 0..intact.len() {
            let mut file = intact.clone();
            // Not the one bit that says that there are digests.
            file[at] ^= [1, 2, 4, 8, 32, 64, 128][random.below(7)];
            assert_eq!(code(read(&file)), Some(Code::Corrupt), "at {at}");
            assert_eq!(code(read(&intact[..at])), Some(Code::Corrupt), "of {at}");
        }
    }
}

/// Most mutants must be refused and some read, or the fuzzing reaches nothing.
fn fuzz(seed: u64, mutant: impl Fn(&mut Random, &[u8]) -> Vec<u8>) {
    let (rig, mut random) = (Rig::new(), Random(seed));
    let (_, layer, read) = sample(&rig, 3 * PAGE);
    let mut accepted = 0;
    for _ in 0..3000 {
        match read(&mutant(&mut random, &layer)) {
            Ok(_) => accepted += 1,
            Err(error) => assert!(
                matches!(error.code, Code::Corrupt | Code::Invalid),
                "{error}"
            ),
        }
    }
    assert!((100..2900).contains(&accepted), "{accepted} were accepted");
}

#[test]
fn hostile_zfiles_are_refused_or_harmless() {
    fuzz(4, |random, layer| {
        let (algorithm, overwritten) = ([LZ4, ZSTD][random.below(2)], random.below(2) == 0);
        let mut file = zfile(
            layer,
            Shape {
                algorithm,
                overwritten,
                ..BARE
            },
        );
        let end = file.len() - 512;
        let parts = [24..96, 512..end, end - 24..end, end + 24..end + 96];
        let part = parts[random.below(4)].clone();
        mutate(random, &mut file[part]);
        file
    });
}

#[test]
fn hostile_tars_are_refused_or_harmless() {
    fuzz(5, |random, layer| {
        let mut file = pax(layer);
        let parts = [124..157, 512..542, 1024 + 124..1024 + 157];
        let part = &mut file[parts[random.below(3)].clone()];
        match random.below(2) {
            0 => mutate(random, part),
            _ => part[random.below(part.len())] = b"0179 \n\x80xgL"[random.below(10)],
        }
        sign(&mut file);
        sign(&mut file[1024..]);
        file
    });
}

#[test]
fn hostile_lsmt_in_any_container_is_refused_or_harmless() {
    fuzz(6, |random, layer| {
        let mut file = layer.to_vec();
        let parts = [0..56, 4 * PAGE..4 * PAGE + 16, 5 * PAGE + 24..5 * PAGE + 56];
        let part = parts[random.below(3)].clone();
        mutate(random, &mut file[part]);
        match random.below(3) {
            0 => zfile(
                &file,
                Shape {
                    algorithm: LZ4,
                    ..CHECKED
                },
            ),
            1 => ustar(&file),
            _ => file,
        }
    });
}

#[test]
fn a_plain_layer_without_its_sidecar_is_read_only_when_asked() {
    let rig = Rig::new();
    let layers = [rig.layer(&[5; PAGE])];
    fs::remove_file(files::sidecar(&layers[0])).unwrap();
    assert_eq!(code(rig.cache.open(&layers)), Some(Code::Corrupt));
    assert!(read_files(&layers, PAGE).unwrap() == [5; PAGE]);
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/data")
        .join(name)
}

#[test]
fn layers_that_overlaybd_wrote_are_read() {
    // As tests/data/README.md describes them.
    let lines = |word| (0..4096).flat_map(move |line| format!("{word} {line:09}\n").into_bytes());
    let mut image = Vec::from_iter(lines("lower"));
    image.resize(128 << 10, 0);
    for lower in ["lower.lz4.tar", "lower.zstd.zfile"] {
        assert!(read_files(&[fixture(lower)], image.len()).unwrap() == image);
    }
    image.splice(1536..2560, lines("upper").take(1024));
    image[8192..8192 + 4608].fill(0);
    for upper in ["upper.lsmt", "upper.zstd.tar"] {
        let layers = ["lower.lz4.tar", upper].map(fixture);
        assert!(read_files(&layers, image.len()).unwrap() == image);
    }
}
