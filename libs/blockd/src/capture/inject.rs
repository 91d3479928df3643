//! Has another process make one system call, by ptrace.

use libc::{c_int, c_long, c_uint, user_regs_struct};
use std::io;

const SYSCALL_STOP: c_int = libc::SIGTRAP | 0x80;
const SYSCALL_INSTRUCTION_BYTES: u64 = 2;

/// The main thread of a process, which goes on when this is dropped.
struct Tracee(i32);

impl Tracee {
    fn request(&self, request: c_uint, data: usize) -> io::Result<()> {
        // SAFETY: `data` is a number, or points to registers that outlive the call.
        match unsafe { libc::ptrace(request, self.0, 0usize, data) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }

    /// The signal of its next stop, and whether that stop is an event and not a signal for it.
    fn stop(&self) -> io::Result<(c_int, bool)> {
        let mut status = 0;
        // SAFETY: `status` outlives the call.
        while unsafe { libc::waitpid(self.0, &mut status, libc::__WALL) } < 0 {
            let error = io::Error::last_os_error();
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
        if !libc::WIFSTOPPED(status) {
            return Err(io::Error::other("it has ended"));
        }
        Ok((libc::WSTOPSIG(status), status >> 16 != 0))
    }

    /// Waits until it enters or leaves a system call, and passes its signals on meanwhile.
    fn await_syscall(&self) -> io::Result<user_regs_struct> {
        loop {
            match self.stop()? {
                (SYSCALL_STOP, _) => break,
                (libc::SIGTRAP, true) => self.request(libc::PTRACE_SYSCALL, 0)?,
                (_, true) => return Err(io::Error::other("it is stopped")),
                (signal, false) => self.request(libc::PTRACE_SYSCALL, signal as usize)?,
            }
        }
        // SAFETY: the structure holds only integers.
        let mut registers: user_regs_struct = unsafe { std::mem::zeroed() };
        self.request(
            libc::PTRACE_GETREGS,
            (&raw mut registers).expose_provenance(),
        )?;
        Ok(registers)
    }

    fn set(&self, registers: user_regs_struct) -> io::Result<()> {
        self.request(
            libc::PTRACE_SETREGS,
            (&raw const registers).expose_provenance(),
        )
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        // Fails only if it has ended.
        let _ = self.request(libc::PTRACE_DETACH, 0);
    }
}

/// Runs the call in place of the process's next one, which it then makes again.
pub fn syscall_in(pid: i32, number: c_long, argument: u64) -> io::Result<u64> {
    let tracee = Tracee(pid);
    tracee.request(libc::PTRACE_SEIZE, libc::PTRACE_O_TRACESYSGOOD as usize)?;
    tracee.request(libc::PTRACE_INTERRUPT, 0)?;
    let own = tracee.await_syscall()?;
    tracee.set(user_regs_struct {
        orig_rax: number as u64,
        rdi: argument,
        ..own
    })?;
    tracee.request(libc::PTRACE_SYSCALL, 0)?;
    let result = tracee.await_syscall()?.rax as i64;
    tracee.set(user_regs_struct {
        rip: own.rip - SYSCALL_INSTRUCTION_BYTES,
        rax: own.orig_rax,
        ..own
    })?;
    u64::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result as i32))
}
