//! `blockd serve`: start-up, the wait for the end, and clean-up.

mod node;
pub mod protocol;
mod socket;

use crate::error::{Context, Error, Result, log_failure};
use crate::front::{self, FrontEnd};
use crate::layer::files;
use node::Node;
use rustix::process::{Resource, Rlimit, Signal, getpid, getrlimit, kill_process, setrlimit};
use serde_json::{Value, json};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

const SWEEP_INTERVAL: libc::timespec = libc::timespec {
    tv_sec: 1,
    tv_nsec: 0,
};

/// Serves until SIGTERM, SIGINT or the end of stdin. Prints one line when it takes requests.
pub fn serve(socket: &Path, front_end: &str, mount: &Path) -> Result<()> {
    let start_front: fn(&Path, &Path) -> Result<Box<dyn FrontEnd>> = match front_end {
        "fuse" => |_, mount| Ok(Box::new(front::Fuse::start(mount)?)),
        "ublk" => |socket, _| Ok(Box::new(front::Ublk::start(socket)?)),
        other => {
            return Err(Error::invalid(format!(
                "the front end is fuse or ublk, not {other}"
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

    let (socket, mount) = (resolve(socket)?, resolve(mount)?);
    let _claim = socket::claim(&socket)?;
    let listener = socket::bind(&socket)?;
    // Whichever front end we use, our predecessor may have used the other.
    let front = front::clear_stale(&socket, &mount).and_then(|()| start_front(&socket, &mount));
    let outcome = front.and_then(|front| {
        let node = Arc::new(Node::new(front));
        let outcome = announce(listener, &node).map(|()| {
            while !wait_for(&stop_signals) {
                node.cache.sweep();
            }
        });
        node.front.shut_down();
        outcome
    });
    log_failure(files::remove_if_present(&socket));
    outcome
}

fn announce(listener: std::os::unix::net::UnixListener, node: &Arc<Node>) -> Result<()> {
    let node = node.clone();
    let accept = move || socket::accept(&listener, &node);
    let watch_owner = || {
        // An error on stdin means the same as its end: the owner is gone.
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        log_failure(kill_process(getpid(), Signal::TERM).context("stop"));
    };
    thread::Builder::new()
        .spawn(accept)
        .context("start a thread")?;
    thread::Builder::new()
        .spawn(watch_owner)
        .context("start a thread")?;
    let ready = protocol::reply(Value::Null, Ok(json!({ "version": protocol::VERSION })));
    io::stdout()
        .write_all(ready.as_bytes())
        .context("write to stdout")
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
