//! What the guest's programs are doing, so that the host can tell whether they are idle.

use crate::boot::sorted_entries;
use crate::cgroup::Cgroup;
use crate::error::Result;
use crate::guest::Guest;
use crate::step::Reply;
use serde::Serialize;
use std::fs;
use std::path::Path;

const ESTABLISHED: &str = "01";
const SYN_SENT: &str = "02";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Activity {
    cpu_micros: u64,
    written_bytes: u64,
    /// Changes whenever a process starts or ends.
    processes: u64,
    connected: bool,
    timed: Vec<String>,
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// Whether a thread goes on by itself, going by its `/proc/PID/syscall`: it runs, or its wait ends.
fn is_timed(syscall: &str) -> bool {
    let mut words = syscall.split_whitespace();
    let Some(number) = words.next() else {
        return false;
    };
    let arguments: Vec<_> = words
        .map(|word| u64::from_str_radix(word.trim_start_matches("0x"), 16).unwrap_or(0))
        .collect();
    let points = |index: usize| arguments.get(index).is_some_and(|&value| value != 0);
    let counts = |index: usize| arguments.get(index).is_some_and(|&ms| ms as i32 >= 0);
    match number.parse() {
        Ok(libc::SYS_nanosleep | libc::SYS_clock_nanosleep | libc::SYS_restart_syscall) => true,
        Ok(libc::SYS_select | libc::SYS_pselect6) => points(4),
        Ok(libc::SYS_ppoll | libc::SYS_rt_sigtimedwait) => points(2),
        Ok(libc::SYS_futex | libc::SYS_epoll_pwait2 | libc::SYS_semtimedop) => points(3),
        Ok(libc::SYS_poll) => counts(2),
        Ok(libc::SYS_epoll_wait | libc::SYS_epoll_pwait) => counts(3),
        Ok(_) => false,
        Err(_) => true,
    }
}

fn has_timed_thread(cgroup: Cgroup) -> bool {
    let threads =
        |pid: rustix::process::Pid| sorted_entries(&format!("/proc/{}/task", pid.as_raw_nonzero()));
    (cgroup.pids().into_iter().flat_map(threads))
        .any(|thread| is_timed(&read(thread.join("syscall"))))
}

/// Whether a line of `/proc/net/tcp` or `tcp6` is a connection that leaves the guest.
fn leaves_guest(line: &str) -> bool {
    let address = |end: &str| end.split(':').next().map(String::from);
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, remote, ESTABLISHED | SYN_SENT, ..] => {
            let is_loopback = address(remote).is_some_and(|hex| hex.ends_with("7F"));
            !is_loopback && address(local) != address(remote)
        }
        _ => false,
    }
}

/// `running` are the commands that have not ended. None of this takes any disk I/O.
pub fn activity(guest: &Guest, running: Vec<(String, Cgroup)>) -> Result<Reply> {
    let (mut written_bytes, mut processes) = (0u64, 0u64);
    for process in sorted_entries("/proc") {
        let pid = (process.file_name()).and_then(|name| name.to_str()?.parse::<u64>().ok());
        // The kernel's threads have no program.
        let Some(pid) = pid.filter(|&pid| pid != 1 && process.join("exe").read_link().is_ok())
        else {
            continue;
        };
        let written = crate::cgroup::field(&read(process.join("io")), "wchar:");
        written_bytes = written_bytes.saturating_add(written.unwrap_or(0));
        processes += pid;
    }
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(read);
    let timed = running.into_iter().filter(|(_, it)| has_timed_thread(*it));
    Ok(Reply::new(Activity {
        cpu_micros: guest.cgroup.cpu_micros(),
        written_bytes: written_bytes % (1 << 53),
        processes,
        connected: tables.iter().any(|text| text.lines().any(leaves_guest)),
        timed: timed.map(|(id, _)| id).collect(),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_timed_unless_only_input_can_end_it() {
        for (syscall, timed) in [
            ("running", true),
            ("230 0x0 0x0 0x7ffc 0x7ffd 0x0 0x0 0x7ffe 0x7f12", true),
            ("7 0x7ffc 0x1 0x1f4 0x0 0x0 0x0 0x7ffe 0x7f12", true),
            ("7 0x7ffc 0x1 0xffffffff 0x0 0x0 0x0 0x7ffe 0x7f12", false),
            ("270 0x1 0x7ffc 0x0 0x0 0x0 0x7ffd 0x7ffe 0x7f12", false),
            ("270 0x0 0x0 0x0 0x0 0x7ffc 0x0 0x7ffe 0x7f12", true),
            ("0 0x0 0x7ffc 0x1 0x0 0x0 0x0 0x7ffe 0x7f12", false),
            ("202", false),
            ("", false),
        ] {
            assert_eq!(is_timed(syscall), timed, "{syscall}");
        }
    }

    #[test]
    fn only_an_open_connection_to_another_host_counts() {
        let loopback6 = "00000000000000000000000001000000";
        for (line, leaves) in [
            ("0: 0200000A:C350 057100CB:01BB 01 0".to_owned(), true),
            ("0: 0200000A:C350 057100CB:01BB 06 0".to_owned(), false),
            ("0: 00000000:1F40 00000000:0000 0A 0".to_owned(), false),
            ("0: 0100007F:C350 0101007F:1F40 01 0".to_owned(), false),
            (format!("0: {loopback6}:C350 {loopback6}:1F40 01 0"), false),
            ("sl local_address rem_address st".to_owned(), false),
        ] {
            assert_eq!(leaves_guest(&line), leaves, "{line}");
        }
    }
}
