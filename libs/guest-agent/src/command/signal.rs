//! Signals by name.

use crate::error::{Result, invalid};
use rustix::process::Pid;

/// In the order of their numbers, from 1.
const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT \
                     CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

/// `SIGTERM` and the like; a real-time signal is `SIG34` and up.
pub fn name(number: i32) -> String {
    let known = NAMES
        .split(' ')
        .zip(1..)
        .find(|&(_, known)| known == number);
    known.map_or_else(|| format!("SIG{number}"), |(name, _)| format!("SIG{name}"))
}

pub fn number(wanted: &str) -> Result<i32> {
    (1..=64)
        .find(|&number| name(number) == wanted)
        .ok_or_else(|| invalid(format_args!("{wanted:?} is not a signal, such as SIGTERM")))
}

/// Whether it ends a process that has no handler for it.
pub fn is_fatal(number: i32) -> bool {
    !(libc::SIGCHLD..=libc::SIGURG).contains(&number) && number != libc::SIGWINCH
}

/// A process that has just gone needs no signal, so this cannot fail.
pub fn send(pid: Pid, number: i32) {
    // SAFETY: takes no pointer.
    unsafe { libc::kill(pid.as_raw_nonzero().get(), number) };
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_match_the_kernel() {
        use libc::{SIGHUP, SIGSYS, SIGTERM};
        for (name, number) in [
            ("SIGHUP", SIGHUP),
            ("SIGTERM", SIGTERM),
            ("SIGSYS", SIGSYS),
            ("SIG40", 40),
        ] {
            assert_eq!(super::number(name).unwrap(), number);
        }
        assert!(super::number("TERM").is_err());
    }
}
