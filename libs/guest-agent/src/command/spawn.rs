//! Starts a process inside its cgroup, the way `posix_spawn` does.
//!
//! The child shares the agent's memory until it runs its program. A fork would copy the page
//! tables and make the agent fault on each page afterwards, and moving a process into a cgroup
//! waits on a global lock; `clone3` avoids both, and libc has no wrapper for it.

use super::plan::{Plan, c_string};
use crate::accounts::User;
use crate::error::{Context, Result};
use libc::{c_char, c_long, syscall};
use rustix::process::Pid;
use std::ffi::CString;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

const CLONE_INTO_CGROUP: u64 = 1 << 33;
/// In units of 16 bytes, which also aligns it.
const STACK_SLOTS: usize = 512;

pub struct Child {
    pub pid: Pid,
    /// Readable once the process has ended.
    pub pidfd: OwnedFd,
    /// Why its program could not be run, as an errno. The child has exited then.
    pub exec_error: Option<i32>,
}

enum Stage {
    Setup,
    Chdir,
    Exec,
}

/// All that the child reads, made ready because it must not allocate or lock.
struct Orders<'a> {
    candidates: &'a [CString],
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    cwd: CString,
    user: &'a User,
    mounts: Option<RawFd>,
    /// Each descriptor, and the number that it gets.
    descriptors: Vec<(RawFd, RawFd)>,
    terminal: bool,
    failure: Option<(Stage, i32)>,
}

fn errno() -> i32 {
    io::Error::last_os_error()
        .raw_os_error()
        .unwrap_or(libc::EIO)
}

/// Returns only on failure. The calls are raw, as libc's would change the ids of every thread.
fn become_program(orders: &Orders) -> std::result::Result<(), (Stage, i32)> {
    let setup = |result: c_long| {
        if result < 0 {
            Err((Stage::Setup, errno()))
        } else {
            Ok(())
        }
    };
    let User {
        uid, gid, groups, ..
    } = orders.user;
    // SAFETY: every pointer is into `orders`, whose owner is suspended, or to the constant mask;
    // strings and the two arrays are terminated, and `groups` comes with its length.
    unsafe {
        setup(syscall(
            libc::SYS_rt_sigprocmask,
            libc::SIG_SETMASK,
            &0u64,
            0usize,
            8usize,
        ))?;
        setup(syscall(libc::SYS_setsid))?;
        if let Some(namespace) = orders.mounts {
            setup(syscall(libc::SYS_setns, namespace, libc::CLONE_NEWNS))?;
        }
        for &(from, to) in &orders.descriptors {
            setup(syscall(libc::SYS_dup3, from, to, 0))?;
        }
        if orders.terminal {
            setup(syscall(libc::SYS_ioctl, 0, libc::TIOCSCTTY, 0usize))?;
        }
        setup(syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()))?;
        setup(syscall(libc::SYS_setgid, *gid))?;
        setup(syscall(libc::SYS_setuid, *uid))?;
        if syscall(libc::SYS_chdir, orders.cwd.as_ptr()) < 0 {
            return Err((Stage::Chdir, errno()));
        }
        let mut cause = libc::ENOENT;
        for program in orders.candidates {
            syscall(
                libc::SYS_execve,
                program.as_ptr(),
                orders.argv.as_ptr(),
                orders.env.as_ptr(),
            );
            match errno() {
                libc::ENOENT | libc::ENOTDIR => {}
                libc::EACCES => cause = libc::EACCES,
                other => return Err((Stage::Exec, other)),
            }
        }
        Err((Stage::Exec, cause))
    }
}

extern "C" fn child_main(orders: &mut Orders) -> ! {
    orders.failure = become_program(orders).err();
    // SAFETY: ends this process alone, and runs none of the agent's exit handlers.
    unsafe { libc::_exit(127) }
}

/// Blocks this thread until the child runs its program. No descriptor may already have a number
/// that one of them is to get.
pub fn spawn(
    plan: &Plan,
    user: &User,
    cgroup: BorrowedFd,
    mounts: Option<BorrowedFd>,
    descriptors: &[(BorrowedFd, RawFd)],
    terminal: bool,
) -> Result<Child> {
    let pointers = |words: &[CString]| {
        words
            .iter()
            .map(|w| w.as_ptr())
            .chain([std::ptr::null()])
            .collect()
    };
    let mut orders = Orders {
        candidates: &plan.candidates,
        argv: pointers(&plan.argv),
        env: pointers(&plan.env),
        cwd: c_string(&plan.cwd)?,
        user,
        mounts: mounts.map(|namespace| namespace.as_raw_fd()),
        descriptors: descriptors
            .iter()
            .map(|(fd, number)| (fd.as_raw_fd(), *number))
            .collect(),
        terminal,
        failure: None,
    };
    let mut stack = [MaybeUninit::<u128>::uninit(); STACK_SLOTS];
    let mut pidfd: RawFd = -1;
    let arguments = libc::clone_args {
        flags: (libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PIDFD) as u64 | CLONE_INTO_CGROUP,
        pidfd: &raw mut pidfd as u64,
        exit_signal: libc::SIGCHLD as u64,
        stack: stack.as_mut_ptr() as u64,
        stack_size: size_of_val(&stack) as u64,
        cgroup: cgroup.as_raw_fd() as u64,
        child_tid: 0,
        parent_tid: 0,
        tls: 0,
        set_tid: 0,
        set_tid_size: 0,
    };
    let result: c_long;
    // SAFETY: the child starts on `stack`, calls `child_main` and never comes back into this frame.
    // CLONE_VFORK suspends this thread until the child has left our memory, so the child alone uses
    // `orders`, `stack` and this thread's errno meanwhile. The agent has no signal handler that
    // could run in it. The system call itself changes only rax, rcx and r11.
    unsafe {
        std::arch::asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, r12",
            "call {child_main}",
            "2:",
            child_main = sym child_main,
            inout("rax") libc::SYS_clone3 => result,
            in("rdi") &raw const arguments,
            in("rsi") size_of_val(&arguments),
            in("r12") &raw mut orders,
            out("rcx") _,
            out("r11") _,
        );
    }
    let failed = io::Error::from_raw_os_error;
    let pid = Pid::from_raw(result.max(0) as i32).ok_or_else(|| failed(-result as i32));
    let pid = pid.context("the guest has no room for another process")?;
    // SAFETY: the kernel made this descriptor for the call, and nothing else owns it.
    let pidfd = unsafe { OwnedFd::from_raw_fd(pidfd) };
    let (what, errno) = match orders.failure {
        None => {
            return Ok(Child {
                pid,
                pidfd,
                exec_error: None,
            });
        }
        Some((Stage::Exec, errno)) => {
            return Ok(Child {
                pid,
                pidfd,
                exec_error: Some(errno),
            });
        }
        Some((Stage::Chdir, errno)) => (format!("entering {}", plan.cwd.display()), errno),
        Some((Stage::Setup, errno)) => ("setting the process up".into(), errno),
    };
    // It has exited, and its status says nothing new.
    let _ = rustix::process::waitpid(Some(pid), rustix::process::WaitOptions::empty());
    Err(failed(errno)).context(what)
}
