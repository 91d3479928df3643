//! Turns a throwaway guest into the place where a verifier runs.
//!
//! The hidden files and the reward are in memory, and are mounted in a namespace that only the
//! commands which start from then on are in.

use crate::accounts::Accounts;
use crate::boot::{INERT, make_mount_point};
use crate::error::{Code, Context, Result, check};
use crate::guest::Guest;
use crate::step::{Reply, check_id};
use crate::wake::lock;
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change, mount_remount};
use serde::Deserialize;
use serde_json::json;
use std::ffi::CString;
use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

pub const HIDDEN: &str = "/grader";
const REWARD: &str = "reward";
const MAX_REWARD_BYTES: u64 = 1024;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Begin {
    /// Names the grading. A repeat changes nothing.
    id: String,
    user: Option<String>,
}

pub struct Bench {
    id: String,
    owner: String,
    pub namespace: File,
    reward_path: String,
    reward_folder: File,
    sealed: AtomicBool,
}

#[derive(Default)]
pub struct Grading(Mutex<Option<Arc<Bench>>>);

impl Grading {
    pub fn bench(&self) -> Option<Arc<Bench>> {
        lock(&self.0).clone()
    }

    fn require(&self) -> Result<Arc<Bench>> {
        (self.bench()).ok_or_else(|| Code::WrongState.because("no grading has begun"))
    }
}

/// Runs `work` on a thread that ends with it, since a thread cannot leave a mount namespace.
fn apart<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let unshared = || {
        // SAFETY: takes no pointer, and affects this thread alone.
        check(unsafe { libc::unshare(libc::CLONE_FS) }).context("unshare")?;
        work()
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, unshared);
        (thread.context("starting a thread")?.join())
            .unwrap_or_else(|_| Err(Code::Internal.because("the agent panicked")))
    })
}

fn mount_memory(path: &str, options: String) -> Result<()> {
    let options = CString::new(options).expect("the options hold no NUL");
    mount("tmpfs", path, "tmpfs", INERT, &*options).context(format_args!("mounting {path}"))
}

fn build(id: String, (uid, gid): (u32, u32)) -> Result<Bench> {
    let folder = format!("/dev/.offshoot/{}", crate::identity::random_uuid()?);
    // SAFETY: takes no pointer, and affects this thread alone.
    check(unsafe { libc::unshare(libc::CLONE_NEWNS) }).context("unshare")?;
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    mount_change("/", private).context("making the mounts private")?;
    make_mount_point(HIDDEN)?;
    mount_memory(HIDDEN, format!("mode=755,uid={uid},gid={gid}"))?;
    fs::create_dir_all(&folder).context(&folder)?;
    mount_memory(&folder, format!("size=1m,mode=700,uid={uid},gid={gid}"))?;
    Ok(Bench {
        id,
        owner: format!("{uid}:{gid}"),
        namespace: File::open("/proc/thread-self/ns/mnt").context("the namespace")?,
        reward_folder: File::open(&folder).context(&folder)?,
        reward_path: format!("{folder}/{REWARD}"),
        sealed: AtomicBool::new(false),
    })
}

pub fn begin(guest: &Guest, Begin { id, user }: Begin) -> Result<Reply> {
    check_id(&id)?;
    let user = guest.defaults().user(&Accounts::load(), user.as_deref())?;
    let mut current = lock(&guest.grading.0);
    let bench = match current.clone().filter(|bench| bench.id == id) {
        Some(bench) => bench,
        None => Arc::new(apart(|| build(id, (user.uid, user.gid)))?),
    };
    *current = Some(bench.clone());
    Ok(Reply::new(json!({
        "owner": bench.owner,
        "rewardFile": bench.reward_path,
        "sealed": bench.sealed.load(SeqCst),
    })))
}

/// Makes the hidden files read-only.
pub fn seal(guest: &Guest) -> Result<Reply> {
    let bench = guest.grading.require()?;
    apart(|| {
        // SAFETY: takes no pointer, and affects this thread alone.
        check(unsafe { libc::setns(bench.namespace.as_raw_fd(), libc::CLONE_NEWNS) })
            .context("entering the namespace")?;
        mount_remount(HIDDEN, INERT | MountFlags::RDONLY, "").context(HIDDEN)
    })?;
    bench.sealed.store(true, SeqCst);
    Ok(Reply::empty())
}

/// The start of what the verifier wrote. Anything but a regular file reads as empty.
pub fn reward(guest: &Guest) -> Result<Reply> {
    let bench = guest.grading.require()?;
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut bytes = Vec::new();
    match openat(&bench.reward_folder, REWARD, flags, Mode::empty()).map(File::from) {
        Err(Errno::NOENT) => return Ok(Reply::new(json!({ "text": null }))),
        Ok(file) if file.metadata().is_ok_and(|found| found.is_file()) => {
            let mut head = file.take(MAX_REWARD_BYTES);
            head.read_to_end(&mut bytes).context(REWARD)?;
        }
        _ => {}
    }
    let text = String::from_utf8_lossy(&bytes);
    Ok(Reply::new(json!({ "text": text })))
}
