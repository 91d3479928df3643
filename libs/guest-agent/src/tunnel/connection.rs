//! One tunnel's socket. Nothing here blocks.

use super::Write;
use crate::error::{Code, Context, Error, Result, invalid};
use crate::step::already_taken;
use crate::wake::{Poller, Source};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

const MAX_READ_BYTES: usize = 128 << 10;

#[derive(Default)]
pub struct Tunnel {
    pub port: u16,
    /// None once it is closed.
    pub socket: Option<OwnedFd>,
    tried_ipv6: bool,
    connected: bool,
    pub readable: bool,
    pub writable: bool,
    /// The kernel's send buffer is the only one, so these bytes are all in it or beyond.
    pub written: u64,
    /// Read from the socket, and kept until a read at a later offset shows that they arrived.
    unacknowledged: Vec<u8>,
    acknowledged: u64,
    eof: bool,
    /// The kernel reports a reset only once, and a resent read must not take it for a clean end.
    failure: Option<Error>,
    pub idle_sweeps: u32,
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

pub fn closed() -> Error {
    Code::NotFound.because("the tunnel is closed")
}

impl Tunnel {
    /// Begins to connect.
    pub fn open(poller: &Poller, port: u16) -> Result<Self> {
        let socket = Some(dial(poller, (Ipv4Addr::LOCALHOST, port).into())?);
        Ok(Self {
            port,
            socket,
            ..Self::default()
        })
    }

    /// Carries the connecting on, and says whether it is done.
    pub fn connect(&mut self, poller: &Poller, expired: bool) -> Result<bool> {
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
    pub fn write(&mut self, write: &Write, payload: &[u8]) -> Result<bool> {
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

    pub fn read(&mut self, offset: u64, max_bytes: usize) -> Result<(&[u8], bool)> {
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
