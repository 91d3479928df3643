//! The control socket, and how its requests are run.

use super::owners::Owners;
use super::protocol::{self, Request};
use crate::error::{Context, Error, Result, contain, log, log_failure};
use crate::locks::lock;
use serde_json::Value;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

const MAX_LINE_BYTES: u64 = 1 << 20;
/// Beyond this many requests in progress, a connection is not read until one ends.
const MAX_RUNNING: usize = 1024;
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_millis(20);

pub fn accept(listener: &UnixListener, owners: &Arc<Owners>) {
    for (number, stream) in (1..).zip(listener.incoming()) {
        let owners = owners.clone();
        let serve = |stream| {
            thread::Builder::new().spawn(move || log_failure(converse(stream, number, &owners)))
        };
        if let Err(error) = stream.and_then(serve) {
            log(format_args!("cannot accept a connection: {error}"));
            thread::sleep(RETRY);
        }
    }
}

/// Runs each request on a thread of its own, so that a compaction never delays a seal.
fn converse(stream: UnixStream, number: u64, owners: &Owners) -> Result<()> {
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
        // Before the scope waits for the requests that still run.
        let _presence = owners.presence(number);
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
            match &line[..] {
                b"supply\n" => return owners.take_supplier(number, &stream, reader),
                b"log\n" => return owners.take_log(&stream),
                _ => {}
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
            if matches!(request, Ok(Request::Own {})) {
                owners.succeed(number);
            }
            let own_id = id.clone();
            let started = thread::Builder::new().spawn_scoped(scope, move || {
                send(own_id, contain(|| owners.handle(number, request?)));
                running.fetch_sub(1, Relaxed);
            });
            if let Err(error) = started.context("start a thread") {
                running.fetch_sub(1, Relaxed);
                send(id, Err(error));
            }
        }
    })
}
