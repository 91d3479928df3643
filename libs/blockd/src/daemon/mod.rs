//! `blockd serve`: start-up, the wait for the end, and clean-up.

mod node;
mod owners;
mod prefetch;
pub mod protocol;
mod socket;

use crate::address;
use crate::error::{Context, Error, Result, log_failure};
use crate::front::{self, FrontEnd};
use crate::layer::cache::Cache;
use crate::layer::files;
use crate::supply::{Notice, Supplier, owner};
use node::Node;
use owners::Owners;
use rustix::process::{Resource, Rlimit, Signal, getpid, getrlimit, kill_process, setrlimit};
use serde_json::{Value, json};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::Duration;

const SWEEP_INTERVAL: libc::timespec = libc::timespec {
    tv_sec: 1,
    tv_nsec: 0,
};

/// Serves until SIGTERM, SIGINT or the end of stdin. Prints one line when it takes requests.
///
/// With `linger` its owners come by the socket, and stdin means nothing. It then also ends once it
/// has had no owner for that long, or has none and its socket is gone.
pub fn serve(
    socket: &Path,
    front_end: &str,
    mount: &Path,
    blobs: Option<&Path>,
    linger: Option<Duration>,
) -> Result<()> {
    let start_front: fn(&Path, &Path) -> Result<Box<dyn FrontEnd>> = match front_end {
        "fuse" => |_, mount| Ok(Box::new(front::Fuse::start(mount)?)),
        "ublk" => |socket, _| Ok(Box::new(front::Ublk::start(socket)?)),
        "none" => |_, _| Ok(Box::new(front::NoFrontEnd)),
        other => {
            return Err(Error::invalid(format!(
                "the front end is fuse, ublk or none, not {other}"
            )));
        }
    };
    let stop_signals = block_stop_signals();
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )
    .context("raise the limit on open files")?;

    let prefetcher = prefetch::Prefetcher::start()?;
    let (socket, mount) = (resolve(socket)?, resolve(mount)?);
    let _claim = address::claim(&socket)?;
    let listener = address::bind(&socket)?;
    let place = address::Place::of(&socket)?;
    // Whichever front end we use, our predecessor may have used the other.
    let front = front::clear_stale(&socket, &mount).and_then(|()| start_front(&socket, &mount));
    let outcome = front.and_then(|front| {
        let (supplier, notices) = blobs.map(Supplier::new).unzip();
        let cache = supplier.clone().map(Cache::with_blobs).unwrap_or_default();
        let node = Arc::new(Node::new(front, cache, prefetcher));
        let owners = Arc::new(Owners::new(node.clone(), front_end, supplier.clone()));
        let is_forsaken = |linger| {
            let alone = owners.alone_for();
            alone.is_some_and(|alone| alone > linger || place.is_gone())
        };
        let outcome = announce(listener, &owners)
            .and_then(|()| match (linger, notices) {
                (None, notices) => attend_owner(supplier.clone(), notices),
                (Some(_), Some(notices)) => {
                    let owners = owners.clone();
                    spawn(move || owners.relay(notices))
                }
                (Some(_), None) => Ok(()),
            })
            .map(|()| {
                while !wait_for(&stop_signals) && !linger.is_some_and(is_forsaken) {
                    node.cache.sweep();
                }
            });
        // First, since a device cannot go while one of its reads waits.
        supplier.inspect(|supplier| supplier.stop());
        node.front.shut_down();
        outcome
    });
    place.vacate();
    outcome
}

fn announce(listener: std::os::unix::net::UnixListener, owners: &Arc<Owners>) -> Result<()> {
    let owners = owners.clone();
    spawn(move || socket::accept(&listener, &owners))?;
    let ready = protocol::reply(Value::Null, Ok(json!({ "version": protocol::VERSION })));
    io::stdout()
        .write_all(ready.as_bytes())
        .context("write to stdout")
}

/// Talks with the owner about blobs, if it supplies any, and stops blockd when it is gone.
fn attend_owner(supplier: Option<Arc<Supplier>>, notices: Option<Receiver<Notice>>) -> Result<()> {
    if let Some(notices) = notices {
        let tell = |notice| owner::tell(&notice, io::stdout()).context("write to stdout");
        spawn(move || log_failure(notices.into_iter().try_for_each(tell)))?;
    }
    spawn(|| {
        let mut input = io::stdin().lock();
        let heard = match supplier {
            Some(supplier) => owner::listen(&supplier, input),
            None => io::copy(&mut input, &mut io::sink()).map(drop),
        };
        log_failure(heard.context("read stdin"));
        log_failure(kill_process(getpid(), Signal::TERM).context("stop"));
    })
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let started = thread::Builder::new().spawn(work);
    started.map(drop).context("start a thread")
}

/// One spelling for a path, found without touching its last part, which may be a dead mount.
fn resolve(path: &Path) -> Result<PathBuf> {
    let name = path
        .file_name()
        .ok_or_else(|| Error::invalid(format!("{} has no name", path.display())))?;
    Ok(files::folder(path)
        .canonicalize()
        .on("find the folder of", path)?
        .join(name))
}

/// Call it before any thread starts, so that all inherit the mask.
fn block_stop_signals() -> libc::sigset_t {
    // SAFETY: a sigset_t is plain bits, and each call gets a pointer to this live one. None can
    // fail, as the signals and the action are valid.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigemptyset(&mut signals);
        libc::sigaddset(&mut signals, libc::SIGTERM);
        libc::sigaddset(&mut signals, libc::SIGINT);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
        signals
    }
}

/// Whether one of `signals` arrived within the sweep interval.
fn wait_for(signals: &libc::sigset_t) -> bool {
    // SAFETY: the set and the timeout are live, and the signal's details may be null.
    unsafe { libc::sigtimedwait(signals, std::ptr::null_mut(), &SWEEP_INTERVAL) > 0 }
}
