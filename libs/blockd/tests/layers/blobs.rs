//! Layers whose bytes come from a supplier.

use crate::rig::{PAGE, Random, Rig, code};
use crate::store::{Asked, FakeStore};
use blockd::capture::capture_file;
use blockd::error::Code;
use blockd::export::{Export, Wait};
use blockd::layer::cache::Cache;
use blockd::layer::locate::locate;
use blockd::layer::writer::LayerWriter;
use blockd::supply::{CHUNK_BYTES, patiently};
use std::collections::BTreeSet;
use std::fs;

const CHUNK: usize = CHUNK_BYTES as usize;
/// Eight chunks and most of a ninth, once it is a blob.
const SIZE: usize = 8 * CHUNK + 24 * PAGE;

fn honest(_: &Asked, _: &mut [u8]) {}

/// An image, and a store of `count` blobs that each hold it.
fn stored(rig: &Rig, count: usize) -> (Vec<u8>, FakeStore) {
    let image = Random(1).noise(SIZE);
    let blob = rig.compressed(&rig.layer(&image));
    (image, FakeStore::new(vec![blob; count]))
}

#[test]
fn a_stack_opens_in_one_round_trip_and_a_long_read_takes_one_more() {
    let (image, store) = stored(&Rig::new(), 12);
    let paths = store.paths();
    // The first and last chunks of every blob, and then the rest of the top one.
    let (read, asked) = store.serve_in_rounds(&[2 * 12, 7], honest, |cache| {
        let (stack, mut read) = (cache.open(&paths).unwrap(), vec![0; SIZE]);
        patiently(|| stack.read(0, &mut read)).map(|()| read)
    });
    assert!(read.unwrap() == image);
    assert_eq!(asked.len(), 2 * 12 + 7);
}

#[test]
fn a_damaged_chunk_is_asked_for_once_more_and_fails_only_its_readers() {
    // In the header, in data, and in the index and trailer.
    for (chunk, heals) in [0, 4, 8]
        .into_iter()
        .flat_map(|it| [(it, true), (it, false)])
    {
        let (image, store) = stored(&Rig::new(), 1);
        let (paths, start) = (store.paths(), 4 * CHUNK + 8 * PAGE);
        let damage = |asked: &Asked, bytes: &mut [u8]| {
            if asked.chunk == chunk && !(heals && asked.damaged) {
                bytes.fill(0);
            }
        };
        let read = |cache: &Cache, start: usize| {
            let (stack, mut page) = (cache.open(&paths)?, [0; PAGE]);
            patiently(|| stack.read(start as u64, &mut page)).map(|()| page)
        };
        let (page, asked) = store.serve(damage, |cache| read(cache, start));
        let of_chunk = asked.iter().filter(|asked| asked.chunk == chunk);
        assert!(
            of_chunk.map(|asked| asked.damaged).eq([false, true]),
            "{asked:?}"
        );
        if heals {
            assert!(page.unwrap() == image[start..][..PAGE]);
            continue;
        }
        assert_eq!(code(page), Some(Code::Corrupt));
        if chunk == 4 {
            assert!(store.serve(damage, |cache| read(cache, 0)).0.unwrap() == image[..PAGE]);
        }
        assert!(
            store.serve(honest, |cache| read(cache, start)).0.unwrap() == image[start..][..PAGE]
        );
    }
}

#[test]
fn a_read_that_lacks_very_many_chunks_is_done_in_parts() {
    let (rig, image) = (Rig::new(), Random(3).noise(64 * CHUNK));
    let store = FakeStore::new(vec![fs::read(rig.layer(&image)).unwrap()]);
    let paths = store.paths();
    let stack = store.serve(honest, |cache| cache.open(&paths).unwrap()).0;
    let (export, mut read) = (
        Export::vacant(true, image.len() as u64).unwrap(),
        vec![0; image.len()],
    );
    export.fill_with_memory(stack).unwrap();
    // Giving up on the first wait shows how much was asked for at once.
    let given_up = export.read(0, &mut read, Wait::Unless(&|| true));
    assert_eq!(code(given_up), Some(Code::Unavailable));
    assert!((1..=32).contains(&store.refuse_open_requests()));
    let whole = |_: &Cache| export.read(0, &mut read, Wait::Unless(&|| false));
    store.serve(honest, whole).0.unwrap();
    assert!(read == image);
}

#[test]
fn locate_lists_exactly_what_opening_and_reading_fetch() {
    let (rig, mut random) = (Rig::new(), Random(2));
    let lower = rig.layer(&random.noise(4 * SIZE));
    // Scattered sectors, so that the index is long.
    let mut writer = LayerWriter::create(&rig.path(), 32 << 20).unwrap();
    for start in (0..32 << 20)
        .step_by(3 * 512)
        .filter(|start| start % 7 == 0 || *start > 5 << 20)
    {
        match start % 5 {
            0 => writer.data(start, &random.noise(512)).unwrap(),
            _ => writer.zeroed(start, 512),
        }
    }
    let upper = writer.finish().unwrap().path;
    let (packed, plain) = (rig.compressed(&lower), fs::read(&upper).unwrap());
    for blobs in [
        vec![packed, plain],
        vec![fs::read(lower).unwrap(), rig.compressed(&upper)],
    ] {
        let store = FakeStore::new(blobs);
        let paths = store.paths();
        let range = |_| (random.below(6 << 20) as u64, random.below(3 * PAGE) as u64);
        let ranges = Vec::from_iter((0..12).map(range));
        let (located, asked) = store.serve(honest, |cache| {
            let stack = cache.open(&paths).unwrap();
            for &(start, len) in &ranges {
                patiently(|| stack.read(start, &mut vec![0; len as usize])).unwrap();
            }
            locate(&stack, &ranges).unwrap()
        });
        let chunks = located.iter().flat_map(|range| {
            let blob: usize = range.digest["sha256:".len()..].parse().unwrap();
            let starts = (range.offset..range.offset + range.length).step_by(CHUNK);
            starts.map(move |start| (blob, start / CHUNK_BYTES))
        });
        let fetched = BTreeSet::from_iter(asked.iter().map(|asked| (asked.blob, asked.chunk)));
        assert_eq!(Vec::from_iter(chunks), Vec::from_iter(fetched));
    }
}

#[test]
fn a_capture_stores_the_pages_whose_base_is_not_at_hand_and_asks_for_nothing() {
    let rig = Rig::new();
    let (mut image, store) = stored(&rig, 1);
    image[PAGE..2 * PAGE].fill(7);
    image[4 * CHUNK..][..PAGE].fill(0);
    let (paths, memory) = (store.paths(), rig.path());
    fs::write(&memory, &image).unwrap();
    let capture = || {
        let (layer, asked) = store.serve(honest, |cache| {
            let base = cache.open_at_hand(&paths).unwrap();
            capture_file(&memory, SIZE as u64, base.as_deref(), &rig.path()).unwrap()
        });
        assert_eq!(asked, []);
        layer
    };
    let unopened = capture();
    let _open = store.serve(honest, |cache| cache.open(&paths).unwrap());
    let cold = capture();
    for layer in [&unopened, &cold] {
        let (layers, mut read) = ([paths[0].clone(), layer.path.clone()], vec![0; SIZE]);
        let whole = |cache: &Cache| patiently(|| cache.open(&layers)?.read(0, &mut read));
        store.serve(honest, whole).0.unwrap();
        assert!(read == image);
    }
    let warm_up = |cache: &Cache| patiently(|| cache.open(&paths)?.read(0, &mut vec![0; SIZE]));
    store.serve(honest, warm_up).0.unwrap();
    assert_eq!(unopened.mapped_bytes as usize, SIZE);
    assert!((7 * CHUNK..8 * CHUNK).contains(&(cold.mapped_bytes as usize)));
    assert_eq!(capture().mapped_bytes as usize, 2 * PAGE);
}
