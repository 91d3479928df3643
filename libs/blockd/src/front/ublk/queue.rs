//! A device's one queue, served in order by one thread, so that a device can delay only itself.
//! A request that must wait for the supplier steps aside, and delays no other.
//!
//! Data is copied through the character device on demand. A queue thus needs one buffer, not one
//! for each slot.

use super::abi::{self, IoDesc};
use super::job::{Job, Sidings, Target};
use crate::BLOCK;
use crate::bytes::put;
use crate::error::{Context, Result, log_failure};
use crate::export::Wait;
use io_uring::{IoUring, opcode, types};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, mpsc};
use std::thread;

pub const DEPTH: u16 = 64;
pub const MAX_TRANSFER_BYTES: u32 = 256 << 10;
const _: () = assert!(DEPTH as usize * size_of::<IoDesc>() <= BLOCK);

/// Marks the completion that says that jobs are back. Any other carries a tag.
const BELL: u64 = u64::MAX;

/// Starts the queue of device `number`, and returns once it fetches. It ends when the device stops.
pub fn spawn(number: u32, target: impl Target) -> Result<()> {
    let path = format!("/dev/ublkc{number}");
    let device = File::options()
        .read(true)
        .write(true)
        .open(&path)
        .context(format_args!("open {path}"))?;
    let (report, started) = mpsc::channel();
    let serve = move || {
        // The kernel ties a queue to the thread that first fetches from it.
        let (outcome, queue) = match Queue::new(device) {
            Ok(queue) => (Ok(()), Some(queue)),
            Err(error) => (Err(error), None),
        };
        if let (Ok(()), Some(mut queue)) = (report.send(outcome), queue) {
            log_failure(
                queue
                    .serve(target)
                    .context(format_args!("serve ublk device {number}")),
            );
        }
    };
    thread::Builder::new()
        .name(format!("ublk{number}"))
        .spawn(serve)
        .context("start a ublk queue")?;
    started
        .recv()
        .unwrap_or_else(|lost| Err(io::Error::other(lost)))
        .context("set up a ublk queue")
}

/// The kernel's page of request descriptions, one for each tag.
struct Descriptions(*mut IoDesc);

impl Descriptions {
    fn map(device: &File) -> io::Result<Self> {
        // SAFETY: a new read-only mapping at an address of the kernel's choice aliases nothing.
        let page = unsafe {
            mmap(
                std::ptr::null_mut(),
                BLOCK,
                ProtFlags::READ,
                MapFlags::SHARED,
                device,
                0,
            )
        }?;
        Ok(Self(page.cast()))
    }

    fn get(&self, tag: u16) -> IoDesc {
        assert!(tag < DEPTH);
        // SAFETY: the page holds `DEPTH` items, and the kernel leaves a tag's item alone from the
        // completion of its fetch until our commit.
        unsafe { self.0.add(tag.into()).read_volatile() }
    }
}

impl Drop for Descriptions {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `map`, and `get` hands out only copies.
        log_failure(unsafe { munmap(self.0.cast(), BLOCK) }.context("unmap a ublk queue"));
    }
}

struct Queue {
    ring: IoUring,
    descriptions: Descriptions,
    device: File,
    sidings: Arc<Sidings>,
}

impl Queue {
    fn new(device: File) -> io::Result<Self> {
        // Room for every tag, and for the bell.
        let ring = IoUring::builder()
            .setup_coop_taskrun()
            .build(u32::from(DEPTH) + 1)?;
        let mut queue = Self {
            ring,
            descriptions: Descriptions::map(&device)?,
            device,
            sidings: Sidings::new()?,
        };
        // The kernel parses a new disk's partition table unless its queue's thread lacks this
        // capability, and that table is the guest's to write.
        let mut held = capabilities(None)?;
        held.effective.remove(CapabilitySet::SYS_ADMIN);
        set_capabilities(None, held)?;

        (0..DEPTH).try_for_each(|tag| queue.push(abi::FETCH_REQ, tag, 0))?;
        queue.ring.submit()?;
        // No request can exist yet, so a completion is a refusal, and starting would wait for ever.
        let refusal = queue.ring.completion().next();
        refusal.map_or(Ok(queue), |refusal| {
            Err(io::Error::from_raw_os_error(-refusal.result()))
        })
    }

    fn serve(&mut self, target: impl Target) -> io::Result<()> {
        let (target, mut buffer) = (Arc::new(target), Vec::new());
        let mut live_tags = DEPTH;
        self.listen()?;
        while live_tags > 0 {
            // One request a turn: its commit goes out before the next, perhaps slow, one starts.
            match self.ring.submit_and_wait(1) {
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
            let Some(fetched) = self.ring.completion().next() else {
                continue;
            };
            if fetched.user_data() == BELL {
                for (job, data, result) in self.sidings.collect() {
                    self.commit(job, &data, result)?;
                }
                self.listen()?;
            } else if fetched.result() < 0 {
                live_tags -= 1;
            } else {
                self.begin(fetched.user_data() as u16, &target, &mut buffer)?;
            }
        }
        Ok(())
    }

    /// `buffer` grows to the largest request so far.
    fn begin(
        &mut self,
        tag: u16,
        target: &Arc<impl Target>,
        buffer: &mut Vec<u8>,
    ) -> io::Result<()> {
        let job = Job::new(tag, self.descriptions.get(tag));
        buffer.resize(buffer.len().max(job.data_len()), 0);
        let data = &mut buffer[..job.data_len()];
        let fetched = match job.op {
            abi::OP_WRITE => self.device.read_exact_at(data, abi::data_position(tag)),
            _ => Ok(()),
        };
        let fetched = fetched.context("fetch written data");
        match fetched.and_then(|()| job.run(&**target, data, Wait::No)) {
            Err(error) if error.would_wait() => {
                let started = self.sidings.start(job, data.into(), target);
                started.or_else(|error| self.commit(job, data, Err(error)))
            }
            result => self.commit(job, data, result),
        }
    }

    fn commit(&mut self, job: Job, data: &[u8], mut result: Result<i32>) -> io::Result<()> {
        if job.op == abi::OP_READ && result.is_ok() {
            let handed = self.device.write_all_at(data, abi::data_position(job.tag));
            result = handed.context("hand over read data").and(result);
        }
        let result = result.unwrap_or_else(|error| -error.errno());
        self.push(abi::COMMIT_AND_FETCH_REQ, job.tag, result)
    }

    fn listen(&mut self) -> io::Result<()> {
        let bell = types::Fd(self.sidings.bell.as_raw_fd());
        let entry = opcode::PollAdd::new(bell, libc::POLLIN as u32).build();
        // SAFETY: a poll holds no address, and its descriptor outlives the ring.
        unsafe { self.ring.submission().push(&entry.user_data(BELL)) }.map_err(io::Error::other)
    }

    fn push(&mut self, op: u32, tag: u16, result: i32) -> io::Result<()> {
        let mut command = [0; 16];
        put(&mut command, 2, tag.to_le_bytes());
        put(&mut command, 4, result.to_le_bytes());
        let entry = opcode::UringCmd16::new(types::Fd(self.device.as_raw_fd()), op)
            .cmd(command)
            .build();
        // SAFETY: the command holds no address, and its descriptor outlives the ring.
        unsafe { self.ring.submission().push(&entry.user_data(tag.into())) }
            .map_err(io::Error::other)
    }
}
