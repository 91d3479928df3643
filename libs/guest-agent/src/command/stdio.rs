//! A command's pipes or terminal.

use super::spec::Size;
use crate::accounts::User;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::sync::Arc;

/// The agent's ends, none of which blocks.
#[derive(Default)]
pub struct Ends {
    pub input: Option<Arc<OwnedFd>>,
    pub outputs: [Option<Arc<OwnedFd>>; 2],
}

/// The child's stdin, stdout and stderr. None stands for /dev/null.
pub type ChildEnds = [Option<Arc<OwnedFd>>; 3];

pub fn resize(terminal: &OwnedFd, Size { cols, rows }: Size) -> io::Result<()> {
    Ok(tcsetwinsize(
        terminal,
        Winsize {
            ws_col: cols,
            ws_row: rows,
            ws_xpixel: 0,
            ws_ypixel: 0,
        },
    )?)
}

pub fn terminal(user: &User, size: Size) -> io::Result<(Ends, ChildEnds)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags)?;
    unlockpt(&master)?;
    resize(&master, size)?;
    let slave = ioctl_tiocgptpeer(&master, flags)?;
    fchown(&slave, Some(user.uid), None)?;
    fcntl_setfl(&master, OFlags::NONBLOCK)?;
    let (master, slave) = (Some(Arc::new(master)), Some(Arc::new(slave)));
    let ends = Ends {
        input: master.clone(),
        outputs: [master, None],
    };
    Ok((ends, [slave.clone(), slave.clone(), slave]))
}

pub fn pipes(user: &User, has_input: bool) -> io::Result<(Ends, ChildEnds)> {
    let pipe = |agent_reads: bool| -> io::Result<_> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        let (ours, theirs) = if agent_reads {
            (reader, writer)
        } else {
            (writer, reader)
        };
        fcntl_setfl(&ours, OFlags::NONBLOCK)?;
        // Opening /dev/stdout checks the pipe's owner.
        if user.uid != 0 {
            fchown(&theirs, Some(user.uid), Some(user.gid))?;
        }
        Ok((Some(Arc::new(ours)), Some(Arc::new(theirs))))
    };
    let stdin = if has_input {
        pipe(false)?
    } else {
        (None, None)
    };
    let (stdout, stderr) = (pipe(true)?, pipe(true)?);
    Ok((
        Ends {
            input: stdin.0,
            outputs: [stdout.0, stderr.0],
        },
        [stdin.1, stdout.1, stderr.1],
    ))
}
