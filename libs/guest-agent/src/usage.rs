//! How full the guest's memory and root disk are. Neither figure takes any disk I/O.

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

pub fn usage() -> Result<Reply> {
    let text = std::fs::read_to_string("/proc/meminfo").context("/proc/meminfo")?;
    let bytes = |name: &str| {
        let rest = text.lines().find_map(|line| line.strip_prefix(name));
        let kib = rest.and_then(|rest| rest.split_whitespace().next()?.parse::<u64>().ok());
        kib.unwrap_or(0) * 1024
    };
    let root = rustix::fs::statvfs("/").context("/")?;
    Ok(Reply::new(Usage {
        memory_used_bytes: bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
        memory_cached_bytes: bytes("Cached:"),
        disk_used_bytes: root.f_blocks.saturating_sub(root.f_bfree) * root.f_frsize,
    }))
}
