//! The ublk front end: a block device for each export.

mod abi;
mod control;
mod erofs;
mod queue;
mod target;

use super::{Device, FrontEnd, Graft};
use crate::disk::write_out;
use crate::error::{Code, Context, Error, Result, log, log_failure};
use crate::export::Export;
use crate::locks::lock;
use control::Control;
use rustix::fs::{major, minor};
use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};
use target::{Contents, Link};

const MAX_DIRTY_BYTES: u64 = 64 << 20;
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(45);
const POLL: Duration = Duration::from_millis(5);

/// Marks the devices of the blockd at `socket` (FNV-1a). Later releases must compute the same.
fn owner_mark(socket: &Path) -> u64 {
    let mix = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    socket
        .as_os_str()
        .as_bytes()
        .iter()
        .fold(0xcbf2_9ce4_8422_2325, mix)
}

/// Removes the devices that a killed blockd at `socket` left.
pub fn clear_stale(socket: &Path) -> Result<()> {
    // Without the driver, or the right to use it, no predecessor can have made any.
    let (Ok(entries), Ok(mut control)) = (fs::read_dir("/sys/class/ublk-char"), Control::open())
    else {
        return Ok(());
    };
    let numbers = entries.filter_map(|entry| {
        entry
            .ok()?
            .file_name()
            .to_str()?
            .strip_prefix("ublkc")?
            .parse()
            .ok()
    });
    let deadline = Instant::now() + REMOVAL_TIMEOUT;
    for number in numbers.collect::<Vec<u32>>() {
        // A device that cannot be inspected has just been removed by its owner.
        while let Some(info) = control
            .info(number)
            .ok()
            .filter(|info| info.ublksrv_flags == owner_mark(socket))
        {
            // The kernel stops a dead daemon's devices by itself. One that stays live is served
            // by a blockd that has the same path in another container.
            if info.state != abi::STATE_LIVE {
                control.remove(number)?;
                break;
            }
            if Instant::now() > deadline {
                log(format_args!(
                    "ublk device {number} is still in use; leaving it"
                ));
                break;
            }
            thread::sleep(POLL);
        }
    }
    Ok(())
}

/// Devices by export id, from before they exist until they are gone.
#[derive(Default)]
struct Registry {
    closing: bool,
    /// `None` while the device is being set up.
    devices: HashMap<String, Option<Arc<UblkDevice>>>,
}

pub struct Ublk {
    owner: u64,
    registry: Arc<Mutex<Registry>>,
}

impl Ublk {
    pub fn start(socket: &Path) -> Result<Self> {
        Control::open()?;
        Ok(Self {
            owner: owner_mark(socket),
            registry: Arc::default(),
        })
    }

    fn create(&self, export: Arc<Export>) -> Result<Arc<UblkDevice>> {
        let mut control = Control::open()?;
        let number = control.add(self.owner)?;
        let (id, is_memory) = (export.id.clone(), export.is_memory());
        let link = Arc::new(Link::default());
        let set_up = || {
            let contents = Contents::new(export, link.clone());
            control.configure(number, contents.params())?;
            queue::spawn(number, contents)?;
            control.start(number)?;
            let node = block_path(number);
            if is_memory {
                let mount = erofs::mount(&node)?;
                let path = format!("/proc/{}/fd/{}/{id}", std::process::id(), mount.as_raw_fd());
                return Ok((
                    path.into(),
                    Handle::Memory {
                        _mount: Arc::new(mount),
                    },
                ));
            }
            let block = Arc::new(File::open(&node).on("open", &node)?);
            link.block.get_or_init(|| Arc::downgrade(&block));
            limit_dirty_cache(block.metadata().on("inspect", &node)?.rdev());
            Ok((node, Handle::Disk(block)))
        };
        let (path, handle) =
            set_up().inspect_err(|_: &Error| log_failure(control.remove(number)))?;
        let (handle, registry) = (Mutex::new(Some(handle)), self.registry.clone());
        Ok(Arc::new(UblkDevice {
            id,
            number,
            path,
            handle,
            link,
            registry,
        }))
    }
}

impl FrontEnd for Ublk {
    fn publish(&self, export: Arc<Export>) -> Result<Arc<dyn Device>> {
        let id = export.id.clone();
        match &mut *lock(&self.registry) {
            Registry { closing: true, .. } => {
                return Err(Error::new(Code::Io, "blockd is stopping"));
            }
            registry => registry.devices.insert(id.clone(), None),
        };
        let device = self
            .create(export)
            .inspect_err(|_| drop(lock(&self.registry).devices.remove(&id)))?;
        lock(&self.registry)
            .devices
            .insert(id, Some(device.clone()));
        Ok(device)
    }

    fn shut_down(&self) {
        lock(&self.registry).closing = true;
        let deadline = Instant::now() + REMOVAL_TIMEOUT;
        loop {
            let devices: Vec<_> = lock(&self.registry).devices.values().cloned().collect();
            if devices.is_empty() {
                return;
            }
            if Instant::now() > deadline {
                return log(format_args!(
                    "{} ublk devices are left for the next start",
                    devices.len()
                ));
            }
            devices.iter().flatten().for_each(|device| device.remove());
            thread::sleep(POLL);
        }
    }
}

#[derive(Clone)]
enum Handle {
    Disk(Arc<File>),
    /// The detached mount that the export's path leads through.
    Memory {
        _mount: Arc<OwnedFd>,
    },
}

struct UblkDevice {
    id: String,
    number: u32,
    path: PathBuf,
    /// `None` once removal has begun. Holding it open keeps the device's number from reuse.
    handle: Mutex<Option<Handle>>,
    link: Arc<Link>,
    registry: Arc<Mutex<Registry>>,
}

impl UblkDevice {
    fn handle(&self) -> Result<Handle> {
        lock(&self.handle)
            .clone()
            .ok_or_else(|| Error::new(Code::NotFound, "the export is closed"))
    }

    /// Begins removal, once. It takes the kernel several grace periods, so nobody waits for it.
    fn remove(&self) {
        let Some(handle) = lock(&self.handle).take() else {
            return;
        };
        let (id, number, registry) = (self.id.clone(), self.number, self.registry.clone());
        let remove = move || {
            drop(handle);
            log_failure(Control::open().and_then(|mut control| control.remove(number)));
            let _gone = lock(&registry).devices.remove(&id);
        };
        log_failure(
            thread::Builder::new()
                .spawn(remove)
                .context("start removing a ublk device"),
        );
    }
}

impl Device for UblkDevice {
    fn path(&self) -> &Path {
        &self.path
    }

    fn push_cache(&self) -> Result<()> {
        match self.handle()? {
            Handle::Disk(block) => write_out(&block).on("write out the cache of", &self.path),
            Handle::Memory { .. } => Ok(()),
        }
    }

    fn graft(&self) -> Result<Graft> {
        match &self.handle()? {
            Handle::Disk(block) => Ok(Graft::Node(
                block.metadata().on("inspect", &self.path)?.rdev(),
            )),
            Handle::Memory { .. } => Ok(Graft::FileIn(
                erofs::mount(&block_path(self.number))?,
                self.id.clone(),
            )),
        }
    }

    fn withdraw(&self) {
        self.link.withdrawn.store(true, Relaxed);
        self.remove();
    }
}

fn block_path(number: u32) -> PathBuf {
    format!("/dev/ublkb{number}").into()
}

/// Bounds what a seal has to push down within the guest's stall.
fn limit_dirty_cache(device: u64) {
    let knobs = format!("/sys/class/bdi/{}:{}", major(device), minor(device));
    // The kernel refuses a bound above its global one, which then serves as well. Where /sys is
    // read-only, the periodic trim still starts writeback.
    let _ = fs::write(format!("{knobs}/max_bytes"), MAX_DIRTY_BYTES.to_string())
        .and_then(|()| fs::write(format!("{knobs}/strict_limit"), "1"));
}
