//! `blockd warden`: stops a node's VMMs when its lease runs out, whatever has become of its owner.
//!
//! It is a process of its own, so that a blockd that is stuck or dead cannot take it along. It only
//! ever stops VMMs: letting them go on is the owner's business. One thread does everything, so once
//! a renewal has been answered, no stop for the old lease is still to come.

mod jails;

use crate::address::{self, Place};
use crate::daemon::protocol;
use crate::error::{Code, Context, Error, Result};
use crate::front;
use jails::Jails;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, kill_process};
use serde::Deserialize;
use serde_json::{Value, json};
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

const SOCKET: &str = "warden.sock";
const BLOCKD_SOCKET: &str = "blockd.sock";
const BLOCKD_MOUNT: &str = "exports";
const VERSION: u64 = 1;
const MAX_LINE_BYTES: usize = 256;
const TICK: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};
const SCAN_INTERVAL: Duration = Duration::from_secs(1);

/// Sets the end of the lease, or with none, only asks for it.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Renewal {
    version: u64,
    until_ms: Option<u64>,
}

/// The time since boot, suspend included. From the file that the owner reads, since a container
/// may be shown its own.
fn uptime() -> Result<Duration> {
    let text = fs::read_to_string("/proc/uptime").context("read /proc/uptime")?;
    let seconds = text.split(' ').next().and_then(|word| word.parse().ok());
    let uptime = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    uptime.ok_or_else(|| Error::new(Code::Io, "/proc/uptime is malformed"))
}

struct Owner {
    stream: UnixStream,
    partial: Vec<u8>,
}

impl Owner {
    /// Answers what has arrived. An error means that this owner is gone, or speaks another tongue.
    fn attend(&mut self, until: &mut Duration) -> io::Result<()> {
        let mut bytes = [0; MAX_LINE_BYTES];
        let len = match self.stream.read(&mut bytes) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
            read => read?,
        };
        self.partial.extend(&bytes[..len]);
        while let Some(end) = self.partial.iter().position(|byte| *byte == b'\n') {
            let renewal: Renewal = serde_json::from_slice(&self.partial[..end])?;
            self.partial.drain(..=end);
            if renewal.version != VERSION {
                return Err(io::ErrorKind::InvalidData.into());
            }
            *until = renewal.until_ms.map_or(*until, Duration::from_millis);
            let reply = json!({ "untilMs": until.as_millis() as u64 });
            self.stream.write_all(format!("{reply}\n").as_bytes())?;
        }
        match self.partial.len() {
            ..MAX_LINE_BYTES => Ok(()),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

/// Waits up to a tick for something to happen, and gives the connection of a new owner.
fn next_owner(listener: &UnixListener, owner: Option<&Owner>) -> Option<Owner> {
    let mut watched = vec![PollFd::new(listener, PollFlags::IN)];
    watched.extend(owner.map(|owner| PollFd::new(&owner.stream, PollFlags::IN)));
    // An interrupted wait is only a short tick.
    let _ = poll(&mut watched, Some(&TICK));
    let (stream, _) = listener.accept().ok()?;
    stream.set_nonblocking(true).ok()?;
    let partial = Vec::new();
    Some(Owner { stream, partial })
}

/// Guards the jails of `run_dir`, with a lease that ends at the uptime `until`. Once it has had no
/// owner for `linger`, or has none and its socket is gone, it ends those VMMs and itself.
pub fn run(run_dir: &Path, linger: Duration, mut until: Duration) -> Result<()> {
    rustix::thread::set_name(c"offshoot-warden").context("take a name")?;
    let socket = run_dir.join(SOCKET);
    let _claim = address::claim(&socket)?;
    let listener = address::bind(&socket)?;
    listener.set_nonblocking(true).on("listen on", &socket)?;
    let place = Place::of(&socket)?;
    let ready = protocol::reply(Value::Null, Ok(json!({ "version": VERSION })));
    let announced = io::stdout().write_all(ready.as_bytes());
    announced.context("write to stdout")?;

    let mut jails = Jails::new(run_dir);
    let mut owner: Option<Owner> = None;
    let (mut owned_at, mut scanned_at) = (uptime()?, Duration::ZERO);
    let mut was_lapsed = false;
    loop {
        owner = next_owner(&listener, owner.as_ref()).or(owner);
        owner.take_if(|owner| owner.attend(&mut until).is_err());
        let now = uptime()?;
        let lapsed = now >= until;
        // Again at each scan, for a VMM that has started since or that somebody has continued.
        if now >= scanned_at + SCAN_INTERVAL || lapsed && !was_lapsed {
            scanned_at = now;
            jails.scan();
            if lapsed {
                jails.signal(Signal::STOP);
            }
        }
        was_lapsed = lapsed;
        if owner.is_some() {
            owned_at = now;
        } else if now > owned_at + linger || place.is_gone() {
            place.vacate();
            jails.scan();
            jails.signal(Signal::KILL);
            return jails.remove();
        }
    }
}

/// Kills whatever listens at `socket`, even if it is stopped or stuck. Says whether anything did.
pub fn evict(socket: &Path) -> Result<bool> {
    let Some(stream) = address::connect(socket)? else {
        return Ok(false);
    };
    // Not through rustix, whose type cannot hold the 0 that stands for another namespace's process.
    let pid = peer_pid(&stream).on("find who listens on", socket)?;
    let pid = rustix::process::Pid::from_raw(pid).ok_or_else(|| {
        let socket = socket.display();
        Error::invalid(format!("a process of another container serves {socket}"))
    })?;
    match kill_process(pid, Signal::KILL).on("kill what listens on", socket) {
        Err(error) if error.code == Code::NotFound => Ok(false),
        killed => killed.map(|()| true),
    }
}

fn peer_pid(stream: &UnixStream) -> io::Result<i32> {
    use std::os::fd::AsRawFd;
    let mut peer = libc::ucred {
        pid: 0,
        uid: 0,
        gid: 0,
    };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (fd, into) = (stream.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the pointer and the length describe `peer`.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len) } {
        0 => Ok(peer.pid),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Ends all that a dead owner left running in `run_dir`, and removes its mount, devices and jails.
pub fn clear(run_dir: &Path) -> Result<()> {
    let run_dir = match run_dir.canonicalize().on("find", run_dir) {
        Err(error) if error.code == Code::NotFound => return Ok(()),
        found => found?,
    };
    let mut jails = Jails::new(&run_dir);
    jails.scan();
    jails.signal(Signal::KILL);
    let blockd = run_dir.join(BLOCKD_SOCKET);
    // Before the jails go: a VMM that waits for a stuck blockd cannot exit.
    for socket in [&run_dir.join(SOCKET), &blockd] {
        evict(socket)?;
    }
    jails.remove()?;
    let _claim = address::claim(&blockd)?;
    front::clear_stale(&blockd, &run_dir.join(BLOCKD_MOUNT))
}
