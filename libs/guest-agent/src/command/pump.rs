//! Moves a running command's input and output.

use super::record::Command;
use super::stdio::Ends;
use crate::guest::Guest;
use crate::wake::{Bell, lock, wait_for};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

/// How far lossless output runs ahead of its reader.
const LOSSLESS_WINDOW_BYTES: u64 = 4 << 20;
/// More than a terminal buffers. It cannot say how much it holds, as a pipe can.
const TERMINAL_BUFFER_BYTES: u64 = 128 << 10;
const END_OF_FILE_KEY: u8 = 4;

pub struct Pump<'a> {
    pub guest: &'a Guest,
    pub command: &'a Command,
    pub bell: &'a Bell,
    pub ends: Ends,
    pub is_terminal: bool,
    /// Whether the input so far ends inside a line.
    pub mid_line: bool,
}

impl Pump<'_> {
    /// Runs until the process ends, which gives true, or until the deadline.
    pub fn run(&mut self, pidfd: &OwnedFd, deadline: Option<Instant>) -> bool {
        loop {
            let has_input = self.feed();
            let [stdout, stderr] = [0, 1].map(|stream| {
                self.ends.outputs[stream]
                    .as_ref()
                    .filter(|_| self.has_room(stream))
            });
            let wanted = [
                (Some(pidfd.as_fd()), PollFlags::IN),
                (Some(self.bell.as_fd()), PollFlags::IN),
                (stdout.map(AsFd::as_fd), PollFlags::IN),
                (stderr.map(AsFd::as_fd), PollFlags::IN),
                (
                    self.ends
                        .input
                        .as_ref()
                        .filter(|_| has_input)
                        .map(AsFd::as_fd),
                    PollFlags::OUT,
                ),
            ];
            // Unused places hold the pidfd, which is ready only when the rest no longer matter.
            let mut fds = wanted
                .map(|(fd, flags)| PollFd::from_borrowed_fd(fd.unwrap_or(pidfd.as_fd()), flags));
            wait_for(&mut fds, deadline);
            let [ended, rung, stdout, stderr, _] = fds.map(|fd| !fd.revents().is_empty());
            if ended || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return ended;
            }
            if rung {
                self.bell.silence();
            }
            for (stream, ready) in [stdout, stderr].into_iter().enumerate() {
                if ready && self.collect(stream) > 0 {
                    self.guest.bell.ring();
                }
            }
        }
    }

    /// Takes what has been written so far, and stops however fast background processes write.
    pub fn drain(&mut self) {
        for stream in 0..2 {
            let Some(output) = &self.ends.outputs[stream] else {
                continue;
            };
            let mut left = match self.is_terminal {
                true => TERMINAL_BUFFER_BYTES,
                false => rustix::io::ioctl_fionread(output).unwrap_or(0),
            };
            while left > 0 {
                match self.collect(stream) {
                    0 => break,
                    length => left = left.saturating_sub(length as u64),
                }
            }
        }
    }

    /// Adds bytes to a stream, and says whether its spool is clogged.
    pub fn record(&self, stream: usize, bytes: &[u8]) -> bool {
        let needed_from = match self.command.lossless {
            true => lock(&self.command.state).streams[stream].acknowledged,
            false => u64::MAX,
        };
        let mut spool = lock(&self.command.spools[stream]);
        spool.append(bytes, needed_from);
        lock(&self.command.state).streams[stream].total = spool.total();
        spool.is_clogged()
    }

    fn has_room(&self, stream: usize) -> bool {
        if !self.command.lossless {
            return true;
        }
        let clogged = self.record(stream, &[]);
        let progress = &mut lock(&self.command.state).streams[stream];
        let stalled = clogged || progress.total - progress.acknowledged >= LOSSLESS_WINDOW_BYTES;
        if !std::mem::replace(&mut progress.stalled, stalled) && stalled {
            self.guest.bell.ring();
        }
        !stalled
    }

    fn collect(&mut self, stream: usize) -> usize {
        let Some(output) = &self.ends.outputs[stream] else {
            return 0;
        };
        match rustix::io::read(output, &mut [MaybeUninit::uninit(); 64 << 10]) {
            Ok((bytes, _)) if !bytes.is_empty() => {
                self.record(stream, bytes);
                return bytes.len();
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => self.ends.outputs[stream] = None,
        }
        0
    }

    /// Writes what input it can, and says whether more is waiting.
    fn feed(&mut self) -> bool {
        let Some(fd) = &self.ends.input else {
            return false;
        };
        let input = &mut lock(&self.command.state).input;
        while !input.buffer.is_empty() {
            match rustix::io::write(fd, input.buffer.as_slices().0) {
                Ok(0) | Err(Errno::AGAIN | Errno::INTR) => return true,
                Ok(length) => {
                    self.mid_line = !matches!(input.buffer[length - 1], b'\n' | b'\r');
                    input.buffer.drain(..length);
                }
                // The command has closed its end.
                Err(_) => (input.buffer, input.closed) = (Default::default(), true),
            }
            self.guest.bell.ring();
        }
        if !input.closed {
            return false;
        }
        // A terminal has no end of file but the key, which first only hands over an open line.
        while self.is_terminal {
            match rustix::io::write(fd, &[END_OF_FILE_KEY]) {
                Err(Errno::AGAIN) => return true,
                _ if std::mem::take(&mut self.mid_line) => {}
                _ => break,
            }
        }
        self.ends.input = None;
        false
    }
}
