//! The control socket: who owns it, and how its requests are run.

use super::node::Node;
use super::protocol;
use crate::error::{Context, Error, Result, contain, log, log_failure};
use crate::layer::files;
use crate::locks::lock;
use rustix::fs::{FlockOperation, Mode, flock};
use rustix::io::Errno;
use serde_json::Value;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

const MAX_LINE_BYTES: u64 = 1 << 20;
/// Beyond this many requests in progress, a connection is not read until one ends.
const MAX_RUNNING: usize = 1024;
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// A blockd whose owner has just died needs a moment to clean up and exit.
const PREDECESSOR_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(20);

/// Becomes the only blockd at `socket`, for as long as the returned file is open.
pub fn claim(socket: &Path) -> Result<File> {
    let path = socket.with_extension("lock");
    let file = File::create(&path).on("create", &path)?;
    let deadline = Instant::now() + PREDECESSOR_TIMEOUT;
    loop {
        match flock(&file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) if Instant::now() < deadline => thread::sleep(RETRY),
            Err(Errno::WOULDBLOCK) => {
                return Err(Error::invalid(format!(
                    "another blockd serves {}",
                    socket.display()
                )));
            }
            locked => return locked.on("lock", &path).map(|()| file),
        }
    }
}

/// Binds a socket that only our user can reach. Call it before any thread starts.
pub fn bind(socket: &Path) -> Result<UnixListener> {
    files::remove_if_present(socket)?;
    // A socket's address holds 107 bytes; going through its folder's descriptor lifts the limit.
    let folder = File::open(files::folder(socket)).on("open the folder of", socket)?;
    let short = Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string());
    let umask = rustix::process::umask(Mode::from_raw_mode(0o177));
    let listener = UnixListener::bind(short.join(socket.file_name().unwrap_or_default()));
    rustix::process::umask(umask);
    listener.on("listen on", socket)
}

pub fn accept(listener: &UnixListener, node: &Arc<Node>) {
    for stream in listener.incoming() {
        let node = node.clone();
        let serve =
            |stream| thread::Builder::new().spawn(move || log_failure(converse(stream, &node)));
        if let Err(error) = stream.and_then(serve) {
            log(format_args!("cannot accept a connection: {error}"));
            thread::sleep(RETRY);
        }
    }
}

/// Runs each request on a thread of its own, so that a compaction never delays a seal.
fn converse(stream: UnixStream, node: &Node) -> Result<()> {
    stream
        .set_write_timeout(Some(REPLY_TIMEOUT))
        .context("set up a connection")?;
    let writer = Mutex::new(&stream);
    let send = |id: Value, outcome| {
        let line = protocol::reply(id, outcome);
        if lock(&writer).write_all(line.as_bytes()).is_err() {
            // The client is gone or stuck, and half a line may be out. If hanging up fails, the
            // connection is down already.
            let _ = stream.shutdown(Shutdown::Both);
        }
    };
    let (send, running) = (&send, &AtomicUsize::new(0));
    let mut reader = BufReader::new(&stream);
    thread::scope(|scope| {
        loop {
            let mut line = Vec::new();
            let mut limited = reader.by_ref().take(MAX_LINE_BYTES);
            if limited
                .read_until(b'\n', &mut line)
                .context("read a request")?
                == 0
            {
                return Ok(());
            }
            if limited.limit() == 0 && !line.ends_with(b"\n") {
                send(
                    Value::Null,
                    Err(Error::invalid("a request is at most 1 MiB long")),
                );
                reader.skip_until(b'\n').context("read a request")?;
                continue;
            }
            while running.load(Relaxed) >= MAX_RUNNING {
                thread::sleep(RETRY);
            }
            running.fetch_add(1, Relaxed);
            let (id, request) = protocol::parse(&line);
            let own_id = id.clone();
            let started = thread::Builder::new().spawn_scoped(scope, move || {
                send(own_id, contain(|| node.handle(request?)));
                running.fetch_sub(1, Relaxed);
            });
            if let Err(error) = started.context("start a thread") {
                running.fetch_sub(1, Relaxed);
                send(id, Err(error));
            }
        }
    })
}
