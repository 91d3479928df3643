//! Commands to /dev/ublk-control, which takes them only through io_uring.

use super::abi::{self, DevInfo, Params};
use super::queue;
use crate::bytes::put;
use crate::error::{Code, Context, Error, Result};
use io_uring::{IoUring, cqueue, opcode, squeue, types};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;

const ANY_DEVICE: u32 = u32::MAX;

/// Runs one command at a time. Each task opens its own, so that none waits for another's.
pub struct Control {
    file: File,
    /// Dropped if it fails, so that no later call submits a command whose payload is gone.
    ring: Option<IoUring<squeue::Entry128, cqueue::Entry>>,
}

impl Control {
    pub fn open() -> Result<Self> {
        let file = File::options()
            .read(true)
            .write(true)
            .open("/dev/ublk-control");
        Ok(Self {
            file: file.context("open /dev/ublk-control (it needs root and the ublk_drv module)")?,
            ring: None,
        })
    }

    /// Creates a device, marked as belonging to `owner`, and gives its number.
    pub fn add(&mut self, owner: u64) -> Result<u32> {
        let mut info = DevInfo {
            nr_hw_queues: 1,
            queue_depth: queue::DEPTH,
            max_io_buf_bytes: queue::MAX_TRANSFER_BYTES,
            dev_id: ANY_DEVICE,
            flags: abi::F_CMD_IOCTL_ENCODE | abi::F_USER_COPY,
            ublksrv_flags: owner,
            ..DevInfo::default()
        };
        self.run(abi::ADD_DEV, ANY_DEVICE, Some(&mut info), 0)
            .context("add a ublk device")?;
        if info.flags & abi::F_USER_COPY == 0 {
            self.remove(info.dev_id)?;
            return Err(Error::new(Code::Io, "ublk needs Linux 6.5 or newer"));
        }
        Ok(info.dev_id)
    }

    pub fn info(&mut self, number: u32) -> Result<DevInfo> {
        let mut info = DevInfo::default();
        self.run(abi::GET_DEV_INFO, number, Some(&mut info), 0)
            .context("inspect a ublk device")?;
        Ok(info)
    }

    pub fn configure(&mut self, number: u32, mut params: Params) -> Result<()> {
        self.run(abi::SET_PARAMS, number, Some(&mut params), 0)
            .context("configure a ublk device")
    }

    /// Makes the block device appear. Its queue must be fetching.
    pub fn start(&mut self, number: u32) -> Result<()> {
        self.run::<()>(abi::START_DEV, number, None, std::process::id().into())
            .context("start a ublk device")
    }

    /// Writes out the block device's cache and removes it, which ends its queue. Safe to repeat.
    pub fn stop(&mut self, number: u32) -> Result<()> {
        self.run::<()>(abi::STOP_DEV, number, None, 0)
            .context(format_args!("stop ublk device {number}"))
    }

    pub fn remove(&mut self, number: u32) -> Result<()> {
        // Deleting would stop it too, but under a lock that every new device needs.
        self.stop(number)?;
        // The older command also waits until the device's last user has closed it.
        self.run::<()>(abi::DEL_DEV_ASYNC, number, None, 0)
            .or_else(|_| self.run::<()>(abi::DEL_DEV, number, None, 0))
            .context(format_args!("remove ublk device {number}"))
    }

    fn run<T>(
        &mut self,
        op: u32,
        number: u32,
        payload: Option<&mut T>,
        data: u64,
    ) -> io::Result<()> {
        let address = payload.map_or(0, |payload| std::ptr::from_mut(payload).expose_provenance());
        let mut command = [0; 80];
        put(&mut command, 0, number.to_le_bytes());
        put(&mut command, 4, u16::MAX.to_le_bytes()); // no queue
        put(&mut command, 6, (size_of::<T>() as u16).to_le_bytes());
        put(&mut command, 8, (address as u64).to_le_bytes());
        put(&mut command, 16, data.to_le_bytes());
        let entry = opcode::UringCmd80::new(types::Fd(self.file.as_raw_fd()), op)
            .cmd(command)
            .build();
        let mut ring = self
            .ring
            .take()
            .map_or_else(|| IoUring::builder().build(2), Ok)?;
        // SAFETY: the payload is plain integers and stays borrowed until this function returns,
        // which it does only once the command has completed or if the kernel never took it.
        unsafe { ring.submission().push(&entry) }.map_err(io::Error::other)?;
        let result = loop {
            let waited = ring.submit_and_wait(1);
            if let Some(done) = ring.completion().next() {
                break done.result();
            }
            match waited {
                Err(error)
                    if error.kind() != ErrorKind::Interrupted && !ring.submission().is_empty() =>
                {
                    return Err(error);
                }
                _ => {}
            }
        };
        self.ring = Some(ring);
        if result < 0 {
            Err(io::Error::from_raw_os_error(-result))
        } else {
            Ok(())
        }
    }
}
