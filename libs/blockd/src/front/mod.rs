//! The ways in which the kernel is given an export.

mod attach;
mod descriptor;
mod fuse;
mod ublk;

pub use attach::attach;
pub use fuse::Fuse;
pub use ublk::{Ublk, keeper};

use crate::error::{Context, Error, Result, log_failure};
use crate::export::Export;
use crate::{BLOCK, BLOCK_BYTES, random};
use serde_json::{Value, json};
use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

/// What a fault in guest memory brings in. A guest's pages are scattered, and each export has its own cache.
const READ_AROUND: u32 = 32 << 10;

pub trait FrontEnd: Send + Sync {
    fn publish(&self, export: Arc<Export>) -> Result<Arc<dyn Device>>;

    /// Removes every device and mount, before the process exits.
    fn shut_down(&self);
}

/// For an owner that only inspects and converts layers, and so needs nothing of the kernel.
pub struct NoFrontEnd;

impl FrontEnd for NoFrontEnd {
    fn publish(&self, _: Arc<Export>) -> Result<Arc<dyn Device>> {
        Err(Error::invalid("this blockd has no front end"))
    }

    fn shut_down(&self) {}
}

/// A published export.
pub trait Device: Send + Sync {
    /// Where a host process opens it.
    fn path(&self) -> &Path;

    /// Hands the export any writes that the kernel has acknowledged but still holds.
    fn push_cache(&self) -> Result<()>;

    /// Something that can be placed in another mount namespace.
    fn graft(&self) -> Result<Graft>;

    /// Stops serving. Slow parts of the removal go on in the background.
    fn withdraw(&self);
}

pub enum Graft {
    /// The number of a block device.
    Node(u64),
    /// A detached mount of a single file.
    File(OwnedFd),
    /// A detached mount of a folder, and the name of the file in it.
    FileIn(OwnedFd, String),
}

/// Removes what a killed blockd with this socket and mount left behind.
pub fn clear_stale(socket: &Path, mount: &Path) -> Result<()> {
    fuse::clear_stale(mount)?;
    ublk::clear_stale(socket)
}

/// Says which front ends work, by serving a page of memory through each.
pub fn probe() -> Value {
    let verdict = |outcome: Result<()>, works: &str| match outcome {
        Ok(()) => json!({ "usable": true, "reason": works }),
        Err(error) => json!({ "usable": false, "reason": error.message }),
    };
    let ublk = random::name().and_then(|owner| try_out(&Ublk::start(Path::new(&owner))?));
    json!({
        "fuse": verdict(probe_fuse(), "a FUSE mount served a test export"),
        "ublk": verdict(ublk, "a ublk device with EROFS served a test export"),
    })
}

fn probe_fuse() -> Result<()> {
    let folder = std::env::temp_dir().join(format!("blockd-probe-{}", random::name()?));
    let outcome = Fuse::start(&folder).and_then(|fuse| try_out(&fuse));
    if folder.exists() {
        log_failure(fs::remove_dir(&folder).on("remove", &folder));
    }
    outcome
}

fn try_out(front: &dyn FrontEnd) -> Result<()> {
    let serve = || {
        let export = Export::vacant(true, BLOCK_BYTES)?;
        export.fill_with_memory(Arc::default())?;
        let device = front.publish(Arc::new(export))?;
        let page = fs::read(device.path()).on("read", device.path())?;
        if page == [0; BLOCK] {
            Ok(())
        } else {
            Err(Error::corrupt(device.path(), "it reads wrongly"))
        }
    };
    let outcome = serve();
    front.shut_down();
    outcome
}
