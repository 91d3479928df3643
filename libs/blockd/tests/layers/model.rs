//! Random histories of a disk, checked against a byte array.

use crate::rig::{PAGE, Random, Rig, read_stack};
use blockd::convert::{compact, flatten, import};
use blockd::disk::recover;
use blockd::layer::files;
use std::fs;
use std::ops::Range;

const SIZE: usize = 48 * PAGE;

fn range(random: &mut Random) -> Range<usize> {
    let unit = [PAGE, PAGE, 512, 1][random.below(4)];
    let start = random.below(SIZE / unit) * unit;
    let len = (1 + random.below(10 * PAGE / unit)) * unit;
    start..SIZE.min(start + len)
}

#[test]
fn a_disk_behaves_like_a_byte_array() {
    for seed in 0..24 {
        let (rig, mut random) = (Rig::new(), Random(seed));
        let mut model = vec![0; SIZE];
        let (mut disk, mut top) = rig.disk(&[], SIZE);
        // Every layer sealed so far, those not yet finished, and the image that they add up to.
        let (mut layers, mut unfinished, mut sealed) = (Vec::new(), Vec::new(), model.clone());

        for step in 0..200 {
            let (span, action) = (range(&mut random), random.below(40));
            if action >= 36 {
                while !unfinished.is_empty() {
                    let path: std::path::PathBuf =
                        unfinished.swap_remove(random.below(unfinished.len()));
                    disk.finish(&path, &rig.cache).unwrap();
                }
                assert!(
                    read_stack(&layers, SIZE).unwrap() == sealed,
                    "seed {seed}, step {step}"
                );
            }
            match action {
                0..20 => {
                    let data = random.bytes(span.len());
                    disk.write(span.start as u64, &data).unwrap();
                    model[span].copy_from_slice(&data);
                }
                20..29 => {
                    disk.discard(span.start as u64, span.len() as u64).unwrap();
                    model[span].fill(0);
                }
                29 => disk.flush().unwrap(),
                30..34 => {
                    let next = rig.path();
                    if let Some(path) = disk.seal(&next).unwrap() {
                        assert_eq!(path, std::mem::replace(&mut top, next));
                        layers.push(path.clone());
                        unfinished.push(path);
                    }
                    sealed.clone_from(&model);
                }
                34..36 if !unfinished.is_empty() => {
                    let path = unfinished.swap_remove(random.below(unfinished.len()));
                    disk.finish(&path, &rig.cache).unwrap();
                    rig.cache.layer(&path).unwrap().verify().unwrap();
                }
                36..39 if !layers.is_empty() => {
                    let first = random.below(layers.len());
                    let run = first..first + 1 + random.below(layers.len() - first);
                    let stack = rig.cache.open(&layers[run.clone()]).unwrap();
                    let merged = compact(&stack, &rig.path(), first == 0).unwrap().path;
                    disk.rebase(&layers[run.clone()], &merged, &rig.cache)
                        .unwrap();
                    layers
                        .splice(run, [merged])
                        .for_each(|old| files::remove(&old).unwrap());
                    rig.cache.sweep();
                }
                39 => {
                    disk.close().unwrap();
                    (disk, top) = rig.disk(&layers, SIZE);
                    model.clone_from(&sealed);
                }
                _ => {}
            }
            let span = if step % 20 == 19 {
                0..SIZE
            } else {
                range(&mut random)
            };
            let mut seen = vec![0xee; span.len()];
            disk.read(span.start as u64, &mut seen).unwrap();
            assert!(seen == model[span], "seed {seed}, step {step}");
            let top_bytes = top.metadata().map_or(0, |file| file.len());
            assert!(
                top_bytes <= (SIZE + PAGE) as u64,
                "seed {seed}, step {step}"
            );
        }
    }
}

#[test]
fn recovery_gives_each_block_its_flushed_content_or_a_later_one() {
    for seed in 0..12 {
        let (rig, mut random) = (Rig::new(), Random(seed));
        let mut model = random.bytes(SIZE);
        let base = rig.layer(&model);
        let (disk, top) = rig.disk(std::slice::from_ref(&base), SIZE);
        let mut since_flush = vec![model.clone()];
        for step in 1..=90 {
            let start = random.below(SIZE / PAGE) * PAGE;
            let span = start..SIZE.min(start + (1 + random.below(12)) * PAGE);
            if random.below(3) == 0 {
                disk.discard(start as u64, span.len() as u64).unwrap();
                model[span].fill(0);
            } else {
                model[span.clone()].copy_from_slice(&random.bytes(span.len()));
                disk.write(start as u64, &model[span]).unwrap();
            }
            if random.below(10) == 0 {
                disk.flush().unwrap();
                since_flush.clear();
            }
            since_flush.push(model.clone());
            if step % 30 == 0 {
                let copy = recover(&rig.crash_copy(&top)).unwrap().path;
                let image = read_stack(&[base.clone(), copy], SIZE).unwrap();
                for block in (0..SIZE).step_by(PAGE).map(|start| start..start + PAGE) {
                    let held = |past: &Vec<u8>| past[block.clone()] == image[block.clone()];
                    assert!(
                        since_flush.iter().any(held),
                        "seed {seed}, step {step}, {block:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn import_skips_zeros_and_flatten_undoes_it() {
    let (rig, mut random) = (Rig::new(), Random(1));
    let mut image = [
        random.bytes(70 * PAGE),
        vec![0; 100 * PAGE],
        random.bytes(PAGE + 5),
    ]
    .concat();
    let (raw, flat) = (rig.path(), rig.path());
    fs::write(&raw, &image).unwrap();
    let layer = import(&raw, &rig.path()).unwrap();
    assert_eq!(
        (layer.data_bytes, layer.mapped_bytes),
        (72 * 4096, 72 * 4096)
    );

    flatten(&rig.cache.open(&[layer.path]).unwrap(), &flat).unwrap();
    image.resize(172 * PAGE, 0);
    assert!(fs::read(&flat).unwrap() == image);
    assert!(crate::rig::allocated_bytes(&flat) < 100 * PAGE);
}
