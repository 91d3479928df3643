//! A child process that holds our devices open and makes every call that waits for their I/O.
//!
//! blockd cannot do that itself. The kernel fails a dead daemon's requests only once all of its
//! threads are gone, and a thread that waits for one of those requests cannot be killed. A blockd
//! killed in the middle of a seal would hang, along with its devices, until the next reboot.

use super::control::Control;
use super::{block_path, erofs};
use crate::disk::write_out;
use crate::error::{Context, Result};
use crate::front::{READ_AROUND, descriptor};
use crate::locks::lock;
use rustix::fs::{Advice, fadvise, major, minor};
use rustix::net::SendFlags;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::thread;

/// The command that runs the keeper. Both ends are one binary, so their talk has no version.
pub const COMMAND: &str = "ublk-keeper";
const MAX_DIRTY_BYTES: u64 = 64 << 20;

/// The first message about a device. Its reply is the export's path.
#[derive(Serialize, Deserialize)]
pub struct Hold {
    pub number: u32,
    /// For memory, the name of the file to mount.
    pub file: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Write out the device's dirty cache.
    Push,
    /// Drop its cache up to this offset. There is no reply.
    Trim(u64),
    /// Remove the block device and let go of it.
    Stop,
}

/// blockd's end of the socket on which the keeper is given channels.
pub struct Keeper(UnixStream);

impl Keeper {
    pub fn spawn() -> io::Result<(Self, Child)> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("blockd")
            .arg(COMMAND)
            .stdin(OwnedFd::from(theirs));
        Ok((
            Self(ours),
            command
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()?,
        ))
    }

    pub fn channel(&self) -> io::Result<Channel> {
        let (socket, theirs) = UnixStream::pair()?;
        descriptor::send(&self.0, theirs.as_fd())?;
        Ok(Channel {
            socket,
            turn: Mutex::default(),
        })
    }

    /// Makes the keeper exit.
    pub fn dismiss(&self) -> io::Result<()> {
        self.0.shutdown(Shutdown::Both)
    }
}

/// A line to the keeper's thread for one device.
pub struct Channel {
    socket: UnixStream,
    turn: Mutex<()>,
}

impl Channel {
    pub fn ask<T: DeserializeOwned>(&self, message: &impl Serialize) -> Result<T> {
        let _turn = lock(&self.turn);
        let reply =
            send(&self.socket, message).and_then(|()| receive(&mut BufReader::new(&self.socket)));
        reply.context("reach the keeper of ublk devices")?
    }

    /// Never waits: the keeper may itself be waiting for the queue that calls this.
    pub fn trim(&self, end: u64) {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        // A full socket holds earlier trims, and a closed one has no cache left to trim.
        let _ = line(&Order::Trim(end)).map(|line| rustix::net::send(&self.socket, &line, flags));
    }
}

fn line(message: &impl Serialize) -> io::Result<Vec<u8>> {
    Ok([&serde_json::to_vec(message)?[..], b"\n"].concat())
}

fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    socket.write_all(&line(message)?)
}

fn receive<T: DeserializeOwned>(reader: &mut impl BufRead) -> io::Result<T> {
    let mut line = String::new();
    reader.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// The keeper's main function. It returns when blockd is gone.
pub fn run() -> Result<()> {
    let socket = UnixStream::from(
        io::stdin()
            .as_fd()
            .try_clone_to_owned()
            .context("use stdin")?,
    );
    while let Some(channel) = descriptor::receive(&socket).context("hear from blockd")? {
        // Any failure closes the channel, which is how blockd learns of it.
        let _ = thread::Builder::new().spawn(move || keep(&channel.into()));
    }
    Ok(())
}

fn keep(socket: &UnixStream) -> io::Result<()> {
    let mut reader = BufReader::with_capacity(256, socket);
    let hold: Hold = receive(&mut reader)?;
    let held = open(&hold);
    send(socket, &held.as_ref().map(|held| &held.path))?;
    let Ok(held) = held else { return Ok(()) };
    loop {
        match receive(&mut reader)? {
            Order::Push => send(
                socket,
                &write_out(&held.file).on("write out the cache of", &held.path),
            )?,
            // Advice that fails leaves clean pages, which the kernel can reclaim anyway.
            Order::Trim(end) => _ = fadvise(&held.file, 0, NonZeroU64::new(end), Advice::DontNeed),
            Order::Stop => {
                let stopped = Control::open().and_then(|mut control| control.stop(hold.number));
                drop(held);
                return send(socket, &stopped);
            }
        }
    }
}

struct Held {
    path: PathBuf,
    /// A disk's block device; or memory's file, so that looking it up again needs no I/O.
    file: File,
    /// The detached mount that memory's path leads through.
    _mount: Option<OwnedFd>,
}

fn open(hold: &Hold) -> Result<Held> {
    let node = block_path(hold.number);
    let device = node.metadata().on("inspect", &node)?.rdev();
    let knobs = format!("/sys/class/bdi/{}:{}", major(device), minor(device));
    let (path, _mount) = match &hold.file {
        Some(name) => {
            // Where /sys is read-only, a fault reads the kernel's usual 128 KiB.
            let kib = READ_AROUND >> 10;
            let _ = fs::write(format!("{knobs}/read_ahead_kb"), kib.to_string());
            let mount = erofs::mount(&node)?;
            let path = format!(
                "/proc/{}/fd/{}/{name}",
                std::process::id(),
                mount.as_raw_fd()
            );
            (path.into(), Some(mount))
        }
        None => {
            limit_dirty_cache(&knobs);
            (node, None)
        }
    };
    Ok(Held {
        file: File::open(&path).on("open", &path)?,
        path,
        _mount,
    })
}

/// Bounds what a seal has to push down within the guest's stall.
fn limit_dirty_cache(knobs: &str) {
    // The kernel refuses a bound above its global one, which then serves as well. Where /sys is
    // read-only, the periodic trim still starts writeback.
    let _ = fs::write(format!("{knobs}/max_bytes"), MAX_DIRTY_BYTES.to_string())
        .and_then(|()| fs::write(format!("{knobs}/strict_limit"), "1"));
}
