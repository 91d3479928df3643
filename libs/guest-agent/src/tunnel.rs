//! TCP connections to the guest's loopback, read and written by offset.

use crate::error::{Code, Context, Error, Result, invalid};
use crate::step::{Reply, Step, already_taken, check_chunk, check_id};
use crate::wake::{Poller, Source};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};
use serde::Deserialize;
use serde_json::json;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

const MAX_TUNNELS: usize = 256;
const MAX_READ_BYTES: usize = 128 << 10;
const CONNECT_WAIT_MS: u64 = 10_000;
const MAX_IDLE: Duration = Duration::from_secs(300);
const SWEEP_EVERY: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Open {
    id: String,
    port: u16,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Write {
    id: String,
    offset: u64,
    #[serde(default)]
    close: bool,
    #[serde(default)]
    wait_ms: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Read {
    id: String,
    offset: u64,
    max_bytes: usize,
    wait_ms: u64,
}

#[derive(Default)]
struct Tunnel {
    port: u16,
    /// None once it is closed.
    socket: Option<OwnedFd>,
    tried_ipv6: bool,
    connected: bool,
    readable: bool,
    writable: bool,
    /// The kernel's send buffer is the only one, so these bytes are all in it or beyond.
    written: u64,
    /// Read from the socket, and kept until a read at a later offset shows that they arrived.
    unacknowledged: Vec<u8>,
    acknowledged: u64,
    eof: bool,
    /// The kernel reports a reset only once, and a resent read must not take it for a clean end.
    failure: Option<Error>,
    idle_sweeps: u32,
}

fn dial(poller: &Poller, address: SocketAddr) -> Result<OwnedFd> {
    let family = if address.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None).context("socket")?;
    sockopt::set_tcp_nodelay(&socket, true).context("socket")?;
    match net::connect(&socket, &address) {
        Err(Errno::INPROGRESS) => {}
        connected => connected.context(address)?,
    }
    poller.add(
        &socket,
        Source::Tunnel,
        EventFlags::IN | EventFlags::OUT | EventFlags::ET,
    )?;
    Ok(socket)
}

fn closed() -> Error {
    Code::NotFound.because("the tunnel is closed")
}

impl Tunnel {
    /// Carries the connecting on, and says whether it is done.
    fn connect(&mut self, poller: &Poller, expired: bool) -> Result<bool> {
        let refused = Code::ConnectionRefused.because(format_args!(
            "nothing accepts connections on port {}",
            self.port
        ));
        let Some(socket) = &self.socket else {
            return Err(refused);
        };
        self.connected = self.connected || net::getpeername(socket).is_ok();
        let outcome = if self.connected {
            Ok(Ok(()))
        } else {
            sockopt::socket_error(socket)
        };
        match outcome {
            Ok(Ok(())) if self.connected || !expired => return Ok(self.connected),
            // It was accepted and then reset, which is for the first read to report.
            Ok(Err(Errno::CONNRESET | Errno::PIPE)) => {
                self.failure = Err::<(), _>(Errno::CONNRESET).context("the tunnel").err();
                self.connected = true;
                return Ok(true);
            }
            _ => self.socket = None,
        }
        if !expired && !std::mem::replace(&mut self.tried_ipv6, true) {
            // A guest without IPv6 has refused all the same.
            self.socket = dial(poller, (Ipv6Addr::LOCALHOST, self.port).into()).ok();
        }
        self.socket.as_ref().map(|_| false).ok_or(refused)
    }

    /// Returns whether all of it is written.
    fn write(&mut self, write: &Write, payload: &[u8]) -> Result<bool> {
        let socket = self.socket.as_ref().ok_or_else(closed)?;
        loop {
            let rest = &payload[already_taken(write.offset, self.written, payload.len())?..];
            if rest.is_empty() {
                if write.close {
                    // Fails only if the connection is gone, which ends this direction too.
                    let _ = net::shutdown(socket, Shutdown::Write);
                }
                return Ok(true);
            }
            if !self.writable {
                return Ok(false);
            }
            match rustix::io::write(socket, rest) {
                Err(Errno::AGAIN) => self.writable = false,
                written => {
                    let written = written.context("the tunnel");
                    self.written +=
                        written.inspect_err(|error| self.failure = Some(error.clone()))? as u64;
                }
            }
        }
    }

    fn read(&mut self, offset: u64, max_bytes: usize) -> Result<(&[u8], bool)> {
        let socket = self.socket.as_ref().ok_or_else(closed)?;
        let arrived = (offset.checked_sub(self.acknowledged))
            .filter(|&arrived| arrived <= self.unacknowledged.len() as u64)
            .ok_or_else(|| invalid(format_args!("the tunnel holds nothing at offset {offset}")))?;
        if arrived > 0 {
            self.unacknowledged = self.unacknowledged.split_off(arrived as usize);
            self.acknowledged = offset;
        }
        if self.unacknowledged.is_empty() && self.readable && !self.eof {
            let mut bytes = Vec::with_capacity(MAX_READ_BYTES);
            match rustix::io::read(socket, spare_capacity(&mut bytes)) {
                Err(Errno::AGAIN) => self.readable = false,
                Ok(length) => self.eof = length == 0,
                failed => (self.failure, self.eof) = (failed.context("the tunnel").err(), true),
            }
            bytes.shrink_to_fit();
            self.unacknowledged = bytes;
        }
        match &self.failure {
            Some(error) if self.eof => Err(error.clone()),
            _ => Ok((
                &self.unacknowledged[..self.unacknowledged.len().min(max_bytes)],
                self.eof,
            )),
        }
    }
}

pub struct Tunnels {
    poller: &'static Poller,
    by_id: BTreeMap<String, Rc<RefCell<Tunnel>>>,
    sweep_at: Instant,
}

impl Tunnels {
    pub fn new(poller: &'static Poller) -> Self {
        Self {
            poller,
            by_id: BTreeMap::new(),
            sweep_at: Instant::now(),
        }
    }

    fn find(&self, id: &str) -> Result<Rc<RefCell<Tunnel>>> {
        let tunnel = self.by_id.get(id).ok_or_else(closed)?;
        tunnel.borrow_mut().idle_sweeps = 0;
        Ok(tunnel.clone())
    }

    pub fn open(&mut self, Open { id, port }: Open) -> Result<Step> {
        check_id(&id)?;
        self.by_id
            .retain(|_, tunnel| tunnel.borrow().socket.is_some());
        if !self.by_id.contains_key(&id) {
            if self.by_id.len() >= MAX_TUNNELS {
                return Err(
                    Code::LimitExceeded.because(format_args!("{MAX_TUNNELS} tunnels are open"))
                );
            }
            let socket = Some(dial(self.poller, (Ipv4Addr::LOCALHOST, port).into())?);
            let tunnel = Tunnel {
                port,
                socket,
                ..Tunnel::default()
            };
            self.by_id.insert(id.clone(), Rc::new(RefCell::new(tunnel)));
        }
        let (tunnel, poller) = (self.find(&id)?, self.poller);
        if tunnel.borrow().port != port {
            return Err(invalid(format_args!("tunnel {id:?} leads to another port")));
        }
        Step::wait(CONNECT_WAIT_MS, move |expired| {
            Ok(tunnel
                .borrow_mut()
                .connect(poller, expired)?
                .then(|| Step::Done(Reply::empty())))
        })
    }

    pub fn write(&self, write: Write, payload: Vec<u8>) -> Result<Step> {
        let tunnel = self.find(&write.id)?;
        Step::wait(write.wait_ms, move |expired| {
            let mut tunnel = tunnel.borrow_mut();
            let done = tunnel.write(&write, &payload)? || expired;
            Ok(done.then(|| Step::Done(Reply::new(json!({ "offset": tunnel.written })))))
        })
    }

    pub fn read(
        &self,
        Read {
            id,
            offset,
            max_bytes,
            wait_ms,
        }: Read,
    ) -> Result<Step> {
        check_chunk(max_bytes)?;
        let tunnel = self.find(&id)?;
        Step::wait(wait_ms, move |expired| {
            let mut tunnel = tunnel.borrow_mut();
            let (bytes, eof) = tunnel.read(offset, max_bytes)?;
            let reply = || Step::Done(Reply::with_payload(json!({ "eof": eof }), bytes.into()));
            Ok((expired || eof || !bytes.is_empty()).then(reply))
        })
    }

    pub fn close(&mut self, id: &str) {
        if let Some(tunnel) = self.by_id.remove(id) {
            tunnel.borrow_mut().socket = None;
        }
    }

    pub fn notice_event(&self, fd: RawFd) {
        for mut tunnel in self.by_id.values().map(|tunnel| tunnel.borrow_mut()) {
            if tunnel
                .socket
                .as_ref()
                .is_some_and(|socket| socket.as_raw_fd() == fd)
            {
                (tunnel.readable, tunnel.writable) = (true, true);
            }
        }
    }

    /// Closes the tunnels that nobody asks about, and says when to call again. Counting sweeps
    /// rather than time means that a leap of the clock closes nothing.
    pub fn close_idle(&mut self, now: Instant) -> Option<Instant> {
        if now >= self.sweep_at {
            self.sweep_at = now + SWEEP_EVERY;
            self.by_id.retain(|_, shared| {
                let mut tunnel = shared.borrow_mut();
                // Any other holder is a long poll.
                tunnel.idle_sweeps = if Rc::strong_count(shared) > 1 {
                    0
                } else {
                    tunnel.idle_sweeps + 1
                };
                SWEEP_EVERY * tunnel.idle_sweeps <= MAX_IDLE
            });
        }
        (!self.by_id.is_empty()).then_some(self.sweep_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn closes_only_tunnels_that_nobody_polls() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let mut tunnels = Tunnels::new(Box::leak(Box::new(Poller::new().unwrap())));
        drop(
            tunnels
                .open(Open {
                    id: "abandoned".into(),
                    port,
                })
                .unwrap(),
        );
        let _poll = tunnels
            .open(Open {
                id: "polled".into(),
                port,
            })
            .unwrap();
        let start = Instant::now();
        for sweep in 0..=10 {
            assert_eq!(tunnels.by_id.len(), 2);
            tunnels.close_idle(start + SWEEP_EVERY * sweep);
        }
        assert_eq!(tunnels.by_id.keys().collect::<Vec<_>>(), ["polled"]);
    }
}
