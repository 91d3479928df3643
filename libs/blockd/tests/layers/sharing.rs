//! The cache of open layers and merged stacks.

use crate::rig::{PAGE, Rig, code};
use blockd::error::Code;
use blockd::layer::files;
use std::fs;
use std::sync::Arc;

#[test]
fn clones_share_a_stack_and_relatives_share_layers() {
    let rig = Rig::new();
    let layers = [rig.layer(&[1; PAGE]), rig.layer(&[2; PAGE])];
    let closed = Arc::downgrade(&rig.cache.open(&layers).unwrap());
    rig.cache.sweep();
    let reopened = rig.cache.open(&layers).unwrap();
    assert!(Arc::ptr_eq(&closed.upgrade().unwrap(), &reopened));
    let parent = rig.cache.open(&layers[..1]).unwrap();
    assert!(Arc::ptr_eq(&parent.layers[0], &reopened.layers[0]));
}

#[test]
fn replacement_and_deletion_are_noticed() {
    let rig = Rig::new();
    let (layers, other) = ([rig.layer(&[1; PAGE])], rig.layer(&[2; PAGE]));
    let old = rig.cache.open(&layers).unwrap();
    fs::rename(files::sidecar(&other), files::sidecar(&layers[0])).unwrap();
    fs::rename(&other, &layers[0]).unwrap();
    let new = rig.cache.open(&layers).unwrap();
    for (stack, expected) in [(&old, 1), (&new, 2)] {
        let mut byte = [0];
        stack.read(0, &mut byte).unwrap();
        assert_eq!(byte, [expected]);
    }

    let open_files = [old, new].map(|stack| Arc::downgrade(&stack.layers[0]));
    files::remove(&layers[0]).unwrap();
    assert_eq!(code(rig.cache.open(&layers)), Some(Code::NotFound));
    rig.cache.sweep();
    assert!(open_files.iter().all(|layer| layer.upgrade().is_none()));
}

#[test]
fn few_unused_stacks_are_kept() {
    let rig = Rig::new();
    let open = |_| Arc::downgrade(&rig.cache.open(&[rig.layer(&[1; PAGE])]).unwrap());
    let stacks: Vec<_> = (0..100).map(open).collect();
    rig.cache.sweep();
    assert_eq!(
        stacks
            .iter()
            .filter(|stack| stack.upgrade().is_some())
            .count(),
        64
    );
}
