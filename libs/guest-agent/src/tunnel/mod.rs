//! TCP connections to the guest's loopback, read and written by offset.

mod connection;

use crate::error::{Code, Result, invalid};
use crate::step::{Reply, Step, check_chunk, check_id};
use crate::wake::Poller;
use connection::{Tunnel, closed};
use serde::Deserialize;
use serde_json::json;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, RawFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

const MAX_TUNNELS: usize = 256;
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
            let tunnel = Tunnel::open(self.poller, port)?;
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
