//! The parts of linux/ublk_cmd.h that we use.

const fn ioctl(direction: u32, number: u32, size: u32) -> u32 {
    (direction << 30) | (size << 16) | ((b'u' as u32) << 8) | number
}
const READS: u32 = 2;
const READS_WRITES: u32 = 3;
const CONTROL_BYTES: u32 = 32;
const IO_BYTES: u32 = 16;

pub const GET_DEV_INFO: u32 = ioctl(READS, 0x02, CONTROL_BYTES);
pub const ADD_DEV: u32 = ioctl(READS_WRITES, 0x04, CONTROL_BYTES);
pub const DEL_DEV: u32 = ioctl(READS_WRITES, 0x05, CONTROL_BYTES);
pub const START_DEV: u32 = ioctl(READS_WRITES, 0x06, CONTROL_BYTES);
pub const STOP_DEV: u32 = ioctl(READS_WRITES, 0x07, CONTROL_BYTES);
pub const SET_PARAMS: u32 = ioctl(READS_WRITES, 0x08, CONTROL_BYTES);
pub const DEL_DEV_ASYNC: u32 = ioctl(READS, 0x14, CONTROL_BYTES);
pub const FETCH_REQ: u32 = ioctl(READS_WRITES, 0x20, IO_BYTES);
pub const COMMIT_AND_FETCH_REQ: u32 = ioctl(READS_WRITES, 0x21, IO_BYTES);

pub const F_CMD_IOCTL_ENCODE: u64 = 1 << 6;
pub const F_USER_COPY: u64 = 1 << 7;
pub const STATE_LIVE: u16 = 1;

pub const OP_READ: u8 = 0;
pub const OP_WRITE: u8 = 1;
pub const OP_FLUSH: u8 = 2;
pub const OP_DISCARD: u8 = 3;
pub const OP_WRITE_ZEROES: u8 = 5;

pub const ATTR_READ_ONLY: u32 = 1;
pub const ATTR_VOLATILE_CACHE: u32 = 1 << 2;
pub const PARAM_BASIC: u32 = 1;
pub const PARAM_DISCARD: u32 = 1 << 1;

/// Where, in the character device, the data of a request of queue 0 is read or written.
pub fn data_position(tag: u16) -> u64 {
    0x8000_0000 + (u64::from(tag) << 25)
}

#[repr(C)]
#[derive(Default)]
pub struct DevInfo {
    pub nr_hw_queues: u16,
    pub queue_depth: u16,
    pub state: u16,
    pub pad0: u16,
    pub max_io_buf_bytes: u32,
    pub dev_id: u32,
    pub ublksrv_pid: i32,
    pub pad1: u32,
    pub flags: u64,
    /// Kept for us and never read by the kernel.
    pub ublksrv_flags: u64,
    pub reserved: [u64; 3],
}

/// `ublk_params`, with its basic and discard parts written out.
#[repr(C)]
#[derive(Default)]
pub struct Params {
    pub len: u32,
    pub types: u32,
    pub attrs: u32,
    pub logical_bs_shift: u8,
    pub physical_bs_shift: u8,
    pub io_opt_shift: u8,
    pub io_min_shift: u8,
    pub max_sectors: u32,
    pub chunk_sectors: u32,
    pub dev_sectors: u64,
    pub virt_boundary_mask: u64,
    pub discard_alignment: u32,
    pub discard_granularity: u32,
    pub max_discard_sectors: u32,
    pub max_write_zeroes_sectors: u32,
    pub max_discard_segments: u16,
    pub reserved: [u16; 3],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct IoDesc {
    pub op_flags: u32,
    pub nr_sectors: u32,
    pub start_sector: u64,
    pub addr: u64,
}

const _: () =
    assert!(size_of::<DevInfo>() == 64 && size_of::<Params>() == 64 && size_of::<IoDesc>() == 24);
