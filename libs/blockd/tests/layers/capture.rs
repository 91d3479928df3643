//! Memory captures, from a diff file and from a process (this one).

use crate::rig::{PAGE, Random, Rig, code, read_stack};
use blockd::capture::{Marks, capture_file, capture_process};
use blockd::error::Code;
use blockd::layer::stack::Stack;
use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

const PAGES: usize = 200;
const SIZE: usize = PAGES * PAGE;

/// Dirties random pages: with new data, with zeros, or with what they hold. Gives their numbers.
fn dirty(random: &mut Random, memory: &mut [u8]) -> Vec<usize> {
    let first = random.below(PAGES - 70);
    let scattered: Vec<_> = (0..30).map(|_| random.below(PAGES)).collect();
    let pages: Vec<_> = (first..first + 70).chain(scattered).collect();
    for page in &pages {
        let page = &mut memory[page * PAGE..][..PAGE];
        match random.below(3) {
            0 => page.fill(0),
            1 => page.copy_from_slice(&random.bytes(PAGE)),
            _ => {}
        }
    }
    pages
}

fn changed_bytes(before: &[u8], after: &[u8]) -> u64 {
    let pages = before.chunks(PAGE).zip(after.chunks(PAGE));
    pages.filter(|(before, after)| before != after).count() as u64 * 4096
}

#[test]
fn a_diff_file_gives_exactly_the_changed_pages() {
    let (rig, mut random) = (Rig::new(), Random(1));
    let (mut memory, mut layers) = (vec![0; SIZE], Vec::new());
    for _ in 0..8 {
        let (before, path) = (memory.clone(), rig.path());
        let diff = File::create(&path).unwrap();
        diff.set_len(SIZE as u64).unwrap();
        for page in dirty(&mut random, &mut memory) {
            diff.write_all_at(&memory[page * PAGE..][..PAGE], page as u64 * 4096)
                .unwrap();
        }
        let base = rig.cache.open(&layers).unwrap();
        let layer = capture_file(&path, SIZE as u64, Some(&base), &rig.path()).unwrap();
        assert_eq!(layer.mapped_bytes, changed_bytes(&before, &memory));
        layers.push(layer.path);
        assert!(read_stack(&layers, SIZE).unwrap() == memory);
    }

    let full = rig.path();
    fs::write(&full, &memory).unwrap();
    let empty = capture_file(
        &full,
        SIZE as u64,
        Some(&rig.cache.open(&layers).unwrap()),
        &rig.path(),
    );
    let empty = empty.unwrap();
    assert_eq!((empty.data_bytes, empty.mapped_bytes), (0, 0));
    assert_eq!(rig.cache.layer(&empty.path).unwrap().info(), empty);
}

#[test]
fn a_changed_page_with_the_same_checksum_is_captured() {
    let rig = Rig::new();
    let (old, mut new) = ([5; PAGE], [5; PAGE]);
    // Adding the generator polynomial leaves a CRC as it was.
    new.iter_mut()
        .zip([0xf1, 0x76, 0xec, 0x05, 0x01])
        .for_each(|(byte, term)| *byte ^= term);
    assert_eq!(crc32c::crc32c(&old), crc32c::crc32c(&new));
    let (base, path) = (rig.cache.open(&[rig.layer(&old)]).unwrap(), rig.path());
    fs::write(&path, new).unwrap();
    assert_eq!(
        capture_file(&path, 4096, Some(&base), &rig.path())
            .unwrap()
            .data_bytes,
        4096
    );
}

#[test]
fn only_a_regular_file_of_the_right_size_is_captured() {
    let rig = Rig::new();
    let [file, link, fifo, short, out] = [(); 5].map(|()| rig.path());
    fs::write(&file, [1; PAGE]).unwrap();
    fs::write(&short, [1; 512]).unwrap();
    std::os::unix::fs::symlink(&file, &link).unwrap();
    mknodat(CWD, &fifo, FileType::Fifo, Mode::RWXU, 0).unwrap();
    for path in [link, fifo, short] {
        assert_eq!(
            code(capture_file(&path, 4096, Some(&Stack::default()), &out)),
            Some(Code::Invalid)
        );
        assert!(!out.exists());
    }
}

#[test]
fn a_process_gives_exactly_the_changed_pages_of_a_split_mapping() {
    let (rig, mut random) = (Rig::new(), Random(2));
    let (mut memory, path) = (random.bytes(SIZE), rig.path());
    fs::write(&path, &memory).unwrap();
    let mut layers = vec![rig.layer(&memory)];
    let (file, half) = (File::open(&path).unwrap(), SIZE / 2);
    let halves = [0, half].map(|offset| {
        let (access, anywhere) = (ProtFlags::READ | ProtFlags::WRITE, std::ptr::null_mut());
        // SAFETY: a new mapping at an address of the kernel's choice aliases nothing.
        unsafe {
            mmap(
                anywhere,
                half,
                access,
                MapFlags::PRIVATE,
                &file,
                offset as u64,
            )
        }
        .unwrap()
    });
    let capture = |layers: &[_]| {
        let base = rig.cache.open(layers).unwrap();
        capture_process(
            std::process::id() as i32,
            &path,
            SIZE as u64,
            Some(&base),
            &rig.path(),
            Marks::default(),
        )
    };

    for _ in 0..6 {
        let before = memory.clone();
        for start in dirty(&mut random, &mut memory)
            .into_iter()
            .map(|page| page * PAGE)
        {
            let target = halves[start / half].cast::<u8>().wrapping_add(start % half);
            // SAFETY: the page lies within one of the live, writable halves.
            unsafe { target.copy_from(memory[start..].as_ptr(), PAGE) };
        }
        let layer = capture(&layers).unwrap();
        assert_eq!(layer.mapped_bytes, changed_bytes(&before, &memory));
        layers.push(layer.path);
        assert!(read_stack(&layers, SIZE).unwrap() == memory);
    }

    for address in halves {
        // SAFETY: these are the mappings made above, and nothing refers to them any more.
        unsafe { munmap(address, half) }.unwrap();
    }
    assert_eq!(code(capture(&layers)), Some(Code::NotFound));
}
