//! The ublk front end: a block device for each export.

mod abi;
mod control;
mod erofs;
mod job;
pub mod keeper;
mod queue;
mod target;

use super::{Device, FrontEnd, Graft};
use crate::error::{Code, Context, Error, Result, log, log_failure};
use crate::export::Export;
use crate::locks::lock;
use control::Control;
use keeper::{Hold, Keeper, Order};
use rustix::process::{Signal, getpid, kill_process};
use std::collections::HashMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};
use target::{Contents, Link};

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
    keeper_gone: bool,
    /// `None` while the device is being set up.
    devices: HashMap<String, Option<Arc<UblkDevice>>>,
}

pub struct Ublk {
    owner: u64,
    keeper: Keeper,
    registry: Arc<Mutex<Registry>>,
}

impl Ublk {
    pub fn start(socket: &Path) -> Result<Self> {
        Control::open()?;
        let (keeper, mut child) = Keeper::spawn().context("start the keeper of ublk devices")?;
        let registry = Arc::<Mutex<Registry>>::default();
        let watched = registry.clone();
        let watch = move || {
            let ending = child.wait();
            let mut registry = lock(&watched);
            registry.keeper_gone = true;
            if !registry.closing {
                log(format_args!(
                    "stopping, since the keeper of ublk devices ended: {ending:?}"
                ));
                log_failure(kill_process(getpid(), Signal::TERM).context("stop"));
            }
        };
        thread::Builder::new()
            .spawn(watch)
            .context("start a thread")?;
        Ok(Self {
            owner: owner_mark(socket),
            keeper,
            registry,
        })
    }

    fn create(&self, export: Arc<Export>) -> Result<Arc<UblkDevice>> {
        let keeper = self
            .keeper
            .channel()
            .context("reach the keeper of ublk devices")?;
        let link = Arc::new(Link {
            withdrawn: AtomicBool::new(false),
            keeper,
        });
        let (id, is_memory) = (export.id.clone(), export.is_memory());
        let mut control = Control::open()?;
        let number = control.add(self.owner)?;
        let set_up = || {
            let contents = Contents::new(export, link.clone());
            control.configure(number, contents.params())?;
            queue::spawn(number, contents)?;
            control.start(number)?;
            link.keeper.ask(&Hold {
                number,
                file: is_memory.then(|| id.clone()),
            })
        };
        let path = set_up().inspect_err(|_| log_failure(control.remove(number)))?;
        let (present, registry) = (Mutex::new(true), self.registry.clone());
        Ok(Arc::new(UblkDevice {
            id,
            number,
            is_memory,
            path,
            present,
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
                break;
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
        log_failure(
            self.keeper
                .dismiss()
                .context("dismiss the keeper of ublk devices"),
        );
        while !lock(&self.registry).keeper_gone && Instant::now() < deadline {
            thread::sleep(POLL);
        }
    }
}

struct UblkDevice {
    id: String,
    number: u32,
    is_memory: bool,
    path: PathBuf,
    /// False once removal has begun, after which `number` may name another device.
    present: Mutex<bool>,
    link: Arc<Link>,
    registry: Arc<Mutex<Registry>>,
}

impl UblkDevice {
    /// Begins removal, once. It takes the kernel several grace periods, so nobody waits for it.
    fn remove(&self) {
        if !std::mem::take(&mut *lock(&self.present)) {
            return;
        }
        let (id, number) = (self.id.clone(), self.number);
        let (link, registry) = (self.link.clone(), self.registry.clone());
        let remove = move || {
            log_failure(link.keeper.ask::<()>(&Order::Stop));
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
        self.link.keeper.ask(&Order::Push)
    }

    fn graft(&self) -> Result<Graft> {
        let (present, node) = (lock(&self.present), block_path(self.number));
        match (*present, self.is_memory) {
            (false, _) => Err(Error::new(Code::NotFound, "the export is closed")),
            (true, false) => Ok(Graft::Node(node.metadata().on("inspect", &node)?.rdev())),
            // The keeper's mount has read all that this one needs.
            (true, true) => Ok(Graft::FileIn(erofs::mount(&node)?, self.id.clone())),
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
