//! What a writable top costs, and what it promises.

use crate::rig::{PAGE, Random, Rig, allocated_bytes, code, read_stack};
use blockd::disk::recover;
use blockd::error::Code;
use blockd::layer::files;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::thread;

#[test]
fn sealing_neither_copies_nor_rereads_data() {
    let rig = Rig::new();
    let (disk, top) = rig.disk(&[], 64 * PAGE);
    disk.write(8 * 4096, &Random(1).bytes(16 * PAGE)).unwrap();
    // Checksums taken by rereading would bless this damage.
    File::options()
        .write(true)
        .open(&top)
        .unwrap()
        .write_all_at(b"damage", 4096)
        .unwrap();
    let (inode, before) = (top.metadata().unwrap().ino(), fs::read(&top).unwrap());

    let next = rig.path();
    disk.seal(&next).unwrap();
    assert!(fs::read(&top).unwrap() == before && !next.exists());
    disk.finish(&top, &rig.cache).unwrap();
    assert_eq!(top.metadata().unwrap().ino(), inode);
    assert!(fs::read(&top).unwrap()[PAGE..before.len()] == before[PAGE..]);
    assert_eq!(
        code(disk.read(8 * 4096, &mut [0; PAGE])),
        Some(Code::Corrupt)
    );
    disk.read(9 * 4096, &mut [0; PAGE]).unwrap();
}

#[test]
fn an_unwritten_disk_touches_no_file() {
    let rig = Rig::new();
    let (disk, top) = rig.disk(&[], PAGE);
    disk.flush().unwrap();
    assert_eq!(disk.seal(&rig.path()).unwrap(), None);
    assert!(!top.exists() && !files::journal(&top).exists());
}

#[test]
fn a_top_stays_within_its_size_and_gives_discarded_space_back() {
    let rig = Rig::new();
    let (disk, top) = rig.disk(&[], 32 * PAGE);
    for round in 1..=10 {
        disk.write(0, &[round; 32 * PAGE]).unwrap();
        disk.write(0, &[round; 32 * PAGE]).unwrap();
        assert_eq!(top.metadata().unwrap().len(), 33 * 4096);
        disk.discard(0, 32 * 4096).unwrap();
    }
    assert!(allocated_bytes(&top) < 8 * PAGE);
}

#[test]
fn the_journal_stays_small_however_many_flushes() {
    let rig = Rig::new();
    let (disk, top) = rig.disk(&[], 1024 * PAGE);
    for _ in 0..40 {
        (0..512).for_each(|page| disk.discard(2 * page * 4096, 4096).unwrap());
        disk.flush().unwrap();
    }
    assert!(files::journal(&top).metadata().unwrap().len() < 24 * 7000);
    assert_eq!(
        recover(&rig.crash_copy(&top)).unwrap().mapped_bytes,
        512 * 4096
    );
}

#[test]
fn a_flush_covers_writes_from_before_a_seal() {
    let rig = Rig::new();
    let (disk, top) = rig.disk(&[], PAGE);
    disk.write(0, &[1; PAGE]).unwrap();
    assert_eq!(recover(&rig.crash_copy(&top)).unwrap().mapped_bytes, 0);
    disk.seal(&rig.path()).unwrap();
    disk.flush().unwrap();
    assert_eq!(recover(&rig.crash_copy(&top)).unwrap().data_bytes, 4096);

    // Until it is synced, a finished layer can still lose its sidecar to a power cut.
    disk.finish(&top, &rig.cache).unwrap();
    let copy = recover(&rig.crash_copy(&top)).unwrap().path;
    assert!(read_stack(&[copy], PAGE).unwrap() == [1; PAGE]);
    files::sync(std::slice::from_ref(&top)).unwrap();
    assert!(!files::journal(&top).exists());
}

#[test]
fn seals_and_flushes_that_race_with_writes_lose_none() {
    let rig = Rig::new();
    let (disk, _) = rig.disk(&[], 4 * PAGE);
    let mut layers = Vec::new();
    let mut snapshot = || {
        if let Some(top) = disk.seal(&rig.path()).unwrap() {
            layers.push(disk.finish(&top, &rig.cache).unwrap().path);
        }
    };
    thread::scope(|scope| {
        // Each writer has a sector in every block, so their read-modify-writes collide.
        let writers = [0, 1, 2].map(|sector| {
            let disk = &disk;
            scope.spawn(move || {
                for round in 0..200 {
                    let (start, mut seen) = (round % 4 * 4096 + sector * 512, [0; 512]);
                    disk.read(start, &mut seen).unwrap();
                    disk.write(start, &[seen[0] + 1; 512]).unwrap();
                }
            })
        });
        scope.spawn(|| (0..10).for_each(|_| disk.flush().unwrap()));
        while !writers.iter().all(|writer| writer.is_finished()) {
            snapshot();
        }
    });
    snapshot();
    let block = [vec![50; 3 * 512], vec![0; 5 * 512]].concat();
    assert!(read_stack(&layers, 4 * PAGE).unwrap() == block.repeat(4));
}

#[test]
fn writes_beyond_the_writeback_limit_go_through() {
    let rig = Rig::new();
    let (disk, top) = rig.disk(&[], 40 << 20);
    let data = Random(1).bytes(1 << 20);
    (0..40).for_each(|mib| disk.write(mib << 20, &data).unwrap());
    disk.seal(&rig.path()).unwrap();
    assert_eq!(disk.finish(&top, &rig.cache).unwrap().data_bytes, 40 << 20);
    let mut last = vec![0; 1 << 20];
    disk.read(39 << 20, &mut last).unwrap();
    assert!(last == data);
}
