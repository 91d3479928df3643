//! PID 1 of every guest: boots the image, then serves the host. See docs/reference/guest-agent.md.
//!
//! The main thread runs one event loop and never touches the disk, so nothing can delay `hello`
//! or `freeze`. Whatever may block runs on a pooled thread.

// Rust's own start-up aborts when there is neither a console nor /dev/null, and it ignores
// SIGPIPE, which every command would inherit. PID 1 gets no signal that it does not handle.
#![cfg_attr(not(test), no_main)]

mod accounts;
mod activity;
mod boot;
mod cgroup;
mod command;
mod error;
mod files;
mod furnishings;
mod grading;
mod guest;
mod hex;
mod hosts;
mod identity;
mod modules;
mod network;
mod pool;
mod root_disk;
#[cfg(test)]
mod seeded;
mod server;
mod step;
mod tools;
mod trim;
mod tunnel;
mod usage;
mod volumes;
mod wake;
mod watch;

use std::convert::Infallible;
use std::io::Write;

/// Prints a line on the guest's console.
fn log(message: impl std::fmt::Display) {
    // There is nowhere else to report a broken console.
    let _ = std::io::stderr().write_all(format!("offshoot-agent: {message}\n").as_bytes());
}

fn run() -> error::Result<Infallible> {
    let program = boot::boot()?;
    let guest = Box::leak(Box::new(guest::Guest::new(program)?));
    server::Server::new(guest)?.run()
}

// SAFETY: with `no_main`, nothing else defines this symbol.
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, allow(dead_code))]
extern "C" fn main() -> libc::c_int {
    if std::process::id() == 1 {
        match std::panic::catch_unwind(run) {
            Ok(Err(error)) => log(format_args!("boot failed: {}", error.message)),
            Err(_) => log("boot failed: the agent panicked"),
        }
        boot::power_off();
    }
    let words: Vec<_> = std::env::args_os().collect();
    if words
        .get(1)
        .is_some_and(|word| word == command::REPORT_ARGUMENT)
    {
        return command::report_shell_state().is_err().into();
    }
    if let Some(code) = tools::run(&words) {
        return code;
    }
    log("this program is the init of an Offshoot guest, and runs only as PID 1");
    2
}
