//! The byte stream to the host: a virtio-serial port, or the newest vsock connection.

use super::frame::{Decoder, Frame};
use crate::boot::{await_device, channel_argument};
use crate::error::{Context, Result, check, invalid};
use crate::wake::{Poller, Source};
use rustix::event::epoll::EventFlags;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use std::collections::VecDeque;
use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

const PORT_NAME: &str = "offshoot.agent";
const VSOCK_PORT: u32 = 1024;
const ADDRESS_BYTES: libc::socklen_t = size_of::<libc::sockaddr_vm>() as _;
/// While this much is unsent, no more large replies are made.
const BACKLOG_BYTES: usize = 2 << 20;
/// In either direction, so that a flood cannot keep the loop from its other work.
const TURN_BYTES: usize = 256 << 10;
/// Edge-triggered, because a serial port reports a hang-up for as long as the host is away.
const EDGES: EventFlags = EventFlags::IN.union(EventFlags::OUT).union(EventFlags::ET);

#[derive(Default)]
pub struct Channel {
    listener: Option<OwnedFd>,
    stream: Option<OwnedFd>,
    readable: bool,
    writable: bool,
    decoder: Decoder,
    outbox: VecDeque<Vec<u8>>,
    /// How much of the outbox's first frame has gone.
    sent_bytes: usize,
    unsent_bytes: usize,
}

fn open_serial_port() -> Option<OwnedFd> {
    let port = fs::read_dir("/sys/class/virtio-ports")
        .ok()?
        .flatten()
        .find(|port| {
            fs::read_to_string(port.path().join("name")).is_ok_and(|name| name.trim() == PORT_NAME)
        })?;
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
    rustix::fs::open(
        Path::new("/dev").join(port.file_name()),
        flags,
        Mode::empty(),
    )
    .ok()
}

fn vsock_address(cid: u32, port: u32) -> libc::sockaddr_vm {
    let svm_family = libc::AF_VSOCK as _;
    libc::sockaddr_vm {
        svm_family,
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: cid,
        svm_zero: [0; 4],
    }
}

fn listen_on_vsock() -> std::io::Result<OwnedFd> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = rustix::net::socket_with(AddressFamily::VSOCK, SocketType::STREAM, flags, None)?;
    let address = vsock_address(libc::VMADDR_CID_ANY, VSOCK_PORT);
    // SAFETY: the pointer and the length describe `address`.
    check(unsafe {
        libc::bind(
            socket.as_raw_fd(),
            (&raw const address).cast(),
            ADDRESS_BYTES,
        )
    })?;
    rustix::net::listen(&socket, 8)?;
    Ok(socket)
}

impl Channel {
    pub fn open(poller: &Poller) -> Result<Self> {
        let port = match channel_argument().as_deref() {
            Some("serial") => Some(await_device("the port offshoot.agent", open_serial_port)?),
            Some("vsock") => None,
            Some(other) => {
                return Err(invalid(format_args!("offshoot.channel={other} is unknown")));
            }
            None => open_serial_port(),
        };
        if let Some(port) = port {
            poller.add(&port, Source::Channel, EDGES)?;
            return Ok(Self {
                stream: Some(port),
                ..Self::default()
            });
        }
        let listener = listen_on_vsock().context("listening on vsock")?;
        poller.add(&listener, Source::Listener, EventFlags::IN)?;
        Ok(Self {
            listener: Some(listener),
            ..Self::default()
        })
    }

    /// Takes a waiting connection in place of the current one, if it comes from the host.
    pub fn accept(&mut self, poller: &Poller) {
        let Some(listener) = self.listener.as_ref().map(AsRawFd::as_raw_fd) else {
            return;
        };
        let (mut peer, mut length) = (vsock_address(0, 0), ADDRESS_BYTES);
        let flags = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
        // SAFETY: the pointer and the length describe `peer`.
        let fd = unsafe { libc::accept4(listener, (&raw mut peer).cast(), &mut length, flags) };
        if fd < 0 {
            return;
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        let stream = unsafe { OwnedFd::from_raw_fd(fd) };
        if peer.svm_cid == libc::VMADDR_CID_HOST
            && poller.add(&stream, Source::Channel, EDGES).is_ok()
        {
            *self = Self {
                listener: self.listener.take(),
                stream: Some(stream),
                ..Self::default()
            };
            self.notice_event();
        }
    }

    pub fn notice_event(&mut self) {
        (self.readable, self.writable) = (true, true);
    }

    /// Whether there is more to do without waiting for an event.
    pub fn is_busy(&self) -> bool {
        self.stream.is_some() && (self.readable || self.writable && !self.outbox.is_empty())
    }

    pub fn has_room(&self) -> bool {
        self.unsent_bytes < BACKLOG_BYTES
    }

    pub fn receive(&mut self) -> Vec<Frame> {
        let mut frames = Vec::new();
        let mut buffer = [MaybeUninit::uninit(); 32 << 10];
        let mut received = 0;
        while let Some(stream) = self.stream.as_ref().filter(|_| self.readable) {
            match rustix::io::read(stream, &mut buffer) {
                Ok((chunk, _)) if !chunk.is_empty() => {
                    self.decoder.push(chunk, &mut frames);
                    received += chunk.len();
                }
                Err(Errno::INTR) => {}
                // Nothing more for now, or the host is away. Its return is an event either way.
                _ => self.readable = false,
            }
            if received >= TURN_BYTES {
                break;
            }
        }
        frames
    }

    /// An urgent frame goes ahead of all that have not begun to leave.
    pub fn send(&mut self, wire: Vec<u8>, urgent: bool) {
        self.unsent_bytes += wire.len();
        let place = if urgent {
            usize::from(self.sent_bytes > 0)
        } else {
            self.outbox.len()
        };
        self.outbox.insert(place, wire);
    }

    pub fn discard_unsent(&mut self) {
        self.outbox.clear();
        (self.sent_bytes, self.unsent_bytes) = (0, 0);
    }

    pub fn flush(&mut self) {
        let mut turn_bytes = 0;
        while self.writable && turn_bytes < TURN_BYTES {
            let (Some(stream), Some(wire)) = (&self.stream, self.outbox.front()) else {
                return;
            };
            match rustix::io::write(stream, &wire[self.sent_bytes..]) {
                Ok(written) if written > 0 => {
                    turn_bytes += written;
                    self.unsent_bytes -= written;
                    self.sent_bytes += written;
                    if self.sent_bytes == wire.len() {
                        self.outbox.pop_front();
                        self.sent_bytes = 0;
                    }
                }
                // The serial driver allocates for each write, and no event says when it can again.
                Err(Errno::INTR | Errno::NOMEM) => return,
                _ => self.writable = false,
            }
        }
    }
}
