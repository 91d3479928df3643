//! Serves stacks of overlaybd layers as disks and as guest memory. See docs/reference/layers.md.

pub mod capture;
pub mod convert;
pub mod daemon;
pub mod disk;
pub mod error;
pub mod export;
pub mod front;
pub mod layer;
pub mod supply;
pub mod warden;
pub mod zfile;

mod address;
mod bytes;
mod locks;
mod random;
mod recent;
mod served;

/// The unit of checksums, of the writable top and of memory pages.
pub const BLOCK: usize = 4096;
pub const BLOCK_BYTES: u64 = BLOCK as u64;
/// The largest export or layer. It bounds what a hostile file can make us allocate.
pub const MAX_VIRTUAL_BYTES: u64 = 1 << 40;
