//! Gives memory back to the host, which learns of free pages from the balloon.

use crate::error::{Context, Result};
use crate::step::Reply;
use crate::usage::meminfo;
use serde::{Deserialize, Serialize};
use std::fs;

/// Free blocks of 32 KiB are reported. By default only those of 2 MiB are, and one page in use keeps such a block.
const REPORTING_ORDER: &str = "3";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Trim {
    least_bytes: u64,
}

#[derive(Serialize)]
struct Trimmed {
    dropped: bool,
}

/// Drops the clean file cache that no program maps, if there is enough of it.
pub fn trim(Trim { least_bytes }: Trim) -> Result<Reply> {
    let bytes = meminfo()?;
    let cached = bytes("Active(file):") + bytes("Inactive(file):");
    let dropped = cached.saturating_sub(bytes("Mapped:") + bytes("Dirty:")) >= least_bytes;
    if dropped {
        let set = |path, value| fs::write(path, value).context(path);
        set(
            "/sys/module/page_reporting/parameters/page_reporting_order",
            REPORTING_ORDER,
        )?;
        // 4 keeps the kernel from logging it; 3 is both pages and inodes.
        set("/proc/sys/vm/drop_caches", "4")?;
        set("/proc/sys/vm/drop_caches", "3")?;
    }
    Ok(Reply::new(Trimmed { dropped }))
}
