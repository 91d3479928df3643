//! How full the guest's memory and root disk are. Neither figure takes any disk I/O.

use crate::cgroup::field;
use crate::error::{Context, Result};
use crate::step::Reply;
use serde::Serialize;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Usage {
    memory_used_bytes: u64,
    memory_cached_bytes: u64,
    disk_used_bytes: u64,
}

/// Gives each figure of /proc/meminfo in bytes, by a name such as `Cached:`.
pub fn meminfo() -> Result<impl Fn(&str) -> u64> {
    let text = std::fs::read_to_string("/proc/meminfo").context("/proc/meminfo")?;
    Ok(move |name: &str| field(&text, name).unwrap_or(0) * 1024)
}

pub fn usage() -> Result<Reply> {
    let bytes = meminfo()?;
    let root = rustix::fs::statvfs("/").context("/")?;
    Ok(Reply::new(Usage {
        memory_used_bytes: bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
        memory_cached_bytes: bytes("Cached:"),
        disk_used_bytes: root.f_blocks.saturating_sub(root.f_bfree) * root.f_frsize,
    }))
}
