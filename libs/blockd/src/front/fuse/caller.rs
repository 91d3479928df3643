//! The thread on whose behalf the kernel makes a request.

use std::fs;

/// A killed thread cannot exit until its request is answered. The kernel's own notice will not do:
/// it comes for the first signal of any kind, and a page fault that fails for one is a SIGBUS.
pub fn is_being_killed(thread: u32) -> bool {
    // The thread may be gone, or in a namespace that we cannot see. Either way it is not known to
    // be stuck.
    let status = fs::read(format!("/proc/{thread}/status")).unwrap_or_default();
    String::from_utf8_lossy(&status)
        .lines()
        .filter_map(|line| line.strip_prefix("SigPnd:"))
        .filter_map(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .any(|pending| pending & (1 << (libc::SIGKILL - 1)) != 0)
}
