//! The stored formats, byte by byte. Expected values come from the specifications, not the code.

use crate::rig::{PAGE, Random, Rig, read_stack};
use blockd::layer::{files, sums};
use std::fs;

const MAGIC: [u8; 24] = [
    b'L', b'S', b'M', b'T', 0, 1, 2, 0, 0x65, 0x7e, 0x63, 0xd2, 0x94, 0x44, 0x08, 0x4c, 0xa2, 0xd2,
    0xc8, 0xec, 0x4f, 0xcf, 0xae, 0x8a,
];

fn entry(offset: u128, length: u128, moffset: u128, zeroed: bool) -> [u8; 16] {
    (offset | (length << 50) | (moffset << 64) | (u128::from(zeroed) << 119)).to_le_bytes()
}

fn header(flags: u32, index_offset: u64, index_size: u64, virtual_size: u64) -> Vec<u8> {
    let sizes = [index_offset, index_size, virtual_size].map(u64::to_le_bytes);
    [
        &MAGIC[..],
        &390u32.to_le_bytes(),
        &flags.to_le_bytes(),
        sizes.as_flattened(),
    ]
    .concat()
}

/// CRC-32C, a bit at a time.
fn crc(bytes: &[u8]) -> [u8; 4] {
    let shift = |crc: u32, _| (crc >> 1) ^ (0x82f6_3b78 * (crc & 1));
    (!bytes
        .iter()
        .fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift)))
    .to_le_bytes()
}

#[test]
fn a_top_is_stored_as_specified() {
    let (rig, data) = (Rig::new(), Random(1).bytes(2 * PAGE));
    let (disk, path) = rig.disk(&[], 64 << 20);
    disk.write(3 * 4096, &data).unwrap();
    disk.discard(1 << 20, 9 << 20).unwrap();
    disk.flush().unwrap();
    disk.seal(&rig.path()).unwrap();
    disk.finish(&path, &rig.cache).unwrap();

    let file = fs::read(&path).unwrap();
    assert_eq!(file.len(), 5 * PAGE);
    // Header or trailer, then: a data file, sealed, with valid fields.
    for (block, flags) in [(&file[..PAGE], 0b10_0111), (&file[4 * PAGE..], 0b10_0110)] {
        assert_eq!(block[..56], header(flags, 3 * 4096, 3, 64 << 20));
        let uuid = std::str::from_utf8(&block[56..92]).unwrap();
        assert_eq!(
            Vec::from_iter(uuid.split('-').map(str::len)),
            [8, 4, 4, 4, 12]
        );
        assert_eq!(
            &block[92..134],
            b"\x0000000000-0000-0000-0000-000000000000\0\0\0\x01\x01"
        );
        assert!(block[134..].iter().all(|&byte| byte == 0));
    }
    assert!(file[PAGE..3 * PAGE] == data);
    // A length has 14 bits, so 9 MiB takes two entries.
    let index = [
        entry(24, 16, 8, false),
        entry(2048, 16376, 8, true),
        entry(18424, 2056, 8, true),
    ];
    assert_eq!(&file[3 * PAGE..][..48], index.as_flattened());

    assert_eq!(crc(b"123456789"), 0xe306_9283u32.to_le_bytes());
    let mut sidecar = b"OFSHSUMS\x01\0\0\0\0\x10\0\0\0\x50\0\0\0\0\0\0".to_vec();
    sidecar.extend(file.chunks(PAGE).flat_map(crc));
    sidecar.extend(crc(&sidecar));
    assert_eq!(fs::read(files::sidecar(&path)).unwrap(), sidecar);

    let mut journal = b"OFSHJRNL\x01\0\0\0\x03\0\0\0\0\0\0\x04\0\0\0\0".to_vec();
    journal.extend(crc(&journal));
    for (position, entry) in (0u32..).zip(index) {
        let record = [&entry[..], &[0; 4]].concat();
        journal.extend(&record);
        journal.extend(crc(&[&position.to_le_bytes()[..], &record].concat()));
    }
    assert_eq!(fs::read(files::journal(&path)).unwrap(), journal);
}

#[test]
fn a_layer_in_sectors_from_another_writer_is_read_and_compacted() {
    let (rig, data) = (Rig::new(), Random(2).bytes(3 * 512));
    let padding = entry((1 << 50) - 1, 0, 0, false);
    let index = [
        entry(1, 1, 10, false),
        entry(4, 1, 8, true),
        entry(7, 2, 8, false),
        padding,
    ];
    let block = |mut fields: Vec<u8>| {
        fields.resize(PAGE, 0);
        fields
    };
    let (head, trailer) = (header(0b011, 0, 0, 0), header(0b110, 11 * 512, 4, 8192));
    let file = [block(head), data.clone(), index.concat(), block(trailer)].concat();
    let path = rig.path();
    fs::write(&path, &file).unwrap();
    sums::store(&path, file.len() as u64, &Vec::from_iter(sums::of(&file))).unwrap();

    let mut image = vec![1; 2 * PAGE];
    let base = rig.layer(&image);
    image[512..1024].copy_from_slice(&data[1024..]);
    image[4 * 512..5 * 512].fill(0);
    image[7 * 512..9 * 512].copy_from_slice(&data[..1024]);
    let layers = [base, path];
    assert!(read_stack(&layers, 2 * PAGE).unwrap() == image);
    let merged = blockd::convert::compact(&rig.cache.open(&layers).unwrap(), &rig.path(), true);
    assert!(read_stack(&[merged.unwrap().path], 2 * PAGE).unwrap() == image);
}
