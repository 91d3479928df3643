//! The life of one command, on a thread of its own.

use super::plan::Plan;
use super::pump::Pump;
use super::record::{Command, Exit, Outcome, Phase};
use super::shell::{LEAVE_SIGNAL, PROGRAM_FD, REPORT_FD, Shell};
use super::spawn::{Child, spawn};
use super::spec::Spec;
use super::{signal, stdio};
use crate::accounts::{Accounts, User};
use crate::error::{Context, Result};
use crate::guest::Guest;
use crate::step::guarded;
use crate::wake::{Bell, lock, wait_for};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{WaitOptions, waitpid};
use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// How long a named shell that has timed out gets to report its state.
const REPORT_GRACE: Duration = Duration::from_secs(2);
/// A process stuck in the kernel cannot die, and its timeout is reported all the same.
const KILL_GRACE: Duration = Duration::from_secs(10);

pub struct Supervisor {
    pub guest: &'static Guest,
    pub command: Arc<Command>,
    pub spec: Spec,
    pub shell: Option<Arc<Shell>>,
    /// For `settle`: the ended commands whose output is on the disk.
    pub spooled: Vec<Arc<Command>>,
}

impl Supervisor {
    pub fn run(self) {
        let phase = guarded(|| self.live()).map_or_else(Phase::Refused, Phase::Ended);
        for spool in &self.command.spools {
            let mut spool = lock(spool);
            spool.shrink();
            let (memory_bytes, disk_bytes) = &mut lock(&self.command.state).footprint;
            *memory_bytes += spool.memory_bytes();
            *disk_bytes += spool.disk_bytes();
        }
        conclude(self.guest, &self.command, self.shell.as_deref(), phase);
    }

    fn user(&self) -> Result<User> {
        let defaults = self.guest.defaults();
        defaults.user(&Accounts::load(), self.spec.user.as_deref())
    }

    /// Returns whether it had to wait. A thaw, a signal and the end of a turn each ring the bell.
    fn await_turn(&self, bell: &Bell) -> bool {
        let mut waited = false;
        loop {
            let is_next = self.shell.as_ref().is_none_or(|shell| {
                let state = lock(&shell.0);
                state
                    .turns
                    .front()
                    .is_some_and(|next| Arc::ptr_eq(next, &self.command))
            });
            // Under this lock, a thaw either shows here or finds the command queued.
            let mut state = lock(&self.command.state);
            if (is_next && !self.guest.frozen.load(SeqCst)) || state.early_signal.is_some() {
                return waited;
            }
            (state.phase, waited) = (Phase::Queued, true);
            drop(state);
            self.guest.bell.ring();
            wait_for(&mut [PollFd::new(bell, PollFlags::IN)], None);
            bell.silence();
        }
    }

    fn live(&self) -> Result<Exit> {
        let Self {
            guest,
            command,
            spec,
            shell,
            ..
        } = self;
        let bell = Arc::new(Bell::new()?);
        lock(&command.state).bell = Some(bell.clone());
        // An unknown user is refused at once, but a wait may change who the name stands for.
        let mut user = self.user()?;
        if self.await_turn(&bell) {
            user = self.user()?;
        }
        if let Some(number) = lock(&command.state).early_signal {
            let signal = Some(signal::name(number));
            return Ok(Exit {
                outcome: Outcome::Signalled,
                exit_code: None,
                signal,
                duration_ms: 0,
            });
        }
        self.prepare_disk()?;
        let plan = Plan::new(spec, &guest.defaults(), &user, shell.as_deref())?;
        let report = shell
            .as_ref()
            .map(|_| memfd_create(c"shell-state", MemfdFlags::CLOEXEC).map(File::from));
        let report = report.transpose().context("preparing the shell")?;

        let (ends, child_ends) = self.open_stdio(&user).context("opening its streams")?;
        let started = Instant::now();
        let child = self.launch(&plan, &user, &child_ends, report.as_ref())?;
        // A terminal whose other side is closed for a moment would read as ended for good.
        let is_terminal = spec.pty.is_some();
        let _kept_open = is_terminal.then_some(child_ends);
        self.announce(&child, &plan, &user);

        let mut pump = Pump {
            guest,
            command,
            bell: &bell,
            ends,
            is_terminal,
            mid_line: false,
        };
        let deadline = spec
            .timeout_ms
            .and_then(|ms| started.checked_add(Duration::from_millis(ms)));
        let timed_out = !pump.run(&child.pidfd, deadline);
        if timed_out {
            self.stop(&child, &mut pump);
        } else {
            pump.drain();
        }
        let mut exit = self.reap(&child, timed_out, started);
        if let Some((code, complaint)) = child.exec_error.map(|errno| plan.explain(errno)) {
            pump.record(usize::from(!is_terminal), complaint.as_bytes());
            exit.exit_code = Some(code);
        }
        if let Some((shell, report)) = shell.as_ref().zip(report) {
            shell.absorb(&report, &plan.inherited_env);
        }
        lock(&command.state).leftover_outputs = pump.ends.outputs.into_iter().flatten().collect();
        Ok(exit)
    }

    fn prepare_disk(&self) -> Result<()> {
        if !self.spec.needs_bare_image() {
            self.guest.furnishings.refresh();
            return Ok(());
        }
        for spool in self.spooled.iter().flat_map(|command| &command.spools) {
            lock(spool).discard();
        }
        self.guest.furnishings.remove()
    }

    fn open_stdio(&self, user: &User) -> std::io::Result<(stdio::Ends, stdio::ChildEnds)> {
        let mut state = lock(&self.command.state);
        let Some(size) = state.size else {
            return stdio::pipes(user, !state.input.closed || state.input.taken > 0);
        };
        let opened = stdio::terminal(user, size)?;
        state.terminal = opened.0.input.clone();
        Ok(opened)
    }

    fn launch(
        &self,
        plan: &Plan,
        user: &User,
        ends: &stdio::ChildEnds,
        report: Option<&File>,
    ) -> Result<Child> {
        let null = self.guest.null.as_fd();
        let mut descriptors: Vec<_> = ends
            .iter()
            .map(|end| end.as_ref().map_or(null, AsFd::as_fd))
            .zip(0..)
            .collect();
        // Copies above both numbers, so that placing one cannot overwrite the other.
        let private = report
            .iter()
            .flat_map(|report| [*report, &self.guest.program]);
        let private = private
            .map(|file| fcntl_dupfd_cloexec(file, PROGRAM_FD + 1).context("preparing the shell"));
        let private = private.collect::<Result<Vec<_>>>()?;
        descriptors.extend(private.iter().map(AsFd::as_fd).zip([REPORT_FD, PROGRAM_FD]));
        let cgroup = self
            .command
            .cgroup
            .create()
            .context("creating its cgroup")?;
        let bench = self.guest.grading.bench();
        spawn(
            plan,
            user,
            cgroup.as_fd(),
            bench.as_ref().map(|bench| bench.namespace.as_fd()),
            &descriptors,
            self.spec.pty.is_some(),
        )
    }

    fn announce(&self, child: &Child, plan: &Plan, user: &User) {
        if let Some(shell) = &self.shell {
            lock(&shell.0).cwd.get_or_insert_with(|| plan.cwd.clone());
        }
        let mut state = lock(&self.command.state);
        (state.phase, state.pid) = (Phase::Running, Some(child.pid));
        if let Some(listing) = &mut state.listing {
            (listing.user, listing.cwd) = (user.name.clone(), plan.cwd.to_string_lossy().into());
        }
        let early_signal = state.early_signal;
        drop(state);
        if let Some(number) = early_signal {
            self.command.signal(number, true);
        }
        self.guest.bell.ring();
    }

    /// Ends a command whose time is up, with all that it started.
    fn stop(&self, child: &Child, pump: &mut Pump) {
        let await_child = |deadline| {
            wait_for(
                &mut [PollFd::new(&child.pidfd, PollFlags::IN)],
                Some(deadline),
            )
        };
        let cgroup = self.command.cgroup;
        if self.shell.is_some() {
            // The output ends here, before the shell remarks on its killed children. It runs its
            // trap once they are gone, and ahead of the script's next line.
            pump.drain();
            let others = cgroup.pids().into_iter().filter(|&pid| pid != child.pid);
            signal::send(child.pid, LEAVE_SIGNAL);
            others.for_each(|pid| signal::send(pid, libc::SIGKILL));
            await_child(Instant::now() + REPORT_GRACE);
        }
        self.command.signal(libc::SIGKILL, true);
        let deadline = Instant::now() + KILL_GRACE;
        await_child(deadline);
        cgroup.await_empty(deadline);
        if self.shell.is_none() {
            pump.drain();
        }
    }

    fn reap(&self, child: &Child, timed_out: bool, started: Instant) -> Exit {
        // Under the lock, so that no signal goes to a pid that another process has by then.
        let mut state = lock(&self.command.state);
        let status = waitpid(Some(child.pid), WaitOptions::NOHANG).ok().flatten();
        state.phase = Phase::Reaped;
        drop(state);
        let status = status.map(|(_, status)| status).filter(|_| !timed_out);
        let exit_code = status.and_then(|status| status.exit_status());
        let number = status.map_or(Some(libc::SIGKILL), |status| status.terminating_signal());
        let outcome = match exit_code {
            _ if timed_out => Outcome::Timeout,
            Some(0) => Outcome::Exited,
            _ if self.command.cgroup.had_oom_kill() => Outcome::OutOfMemory,
            Some(_) => Outcome::Exited,
            None => Outcome::Signalled,
        };
        let duration_ms = started.elapsed().as_millis() as u64;
        Exit {
            outcome,
            exit_code,
            signal: number.map(signal::name),
            duration_ms,
        }
    }
}

/// Publishes a command's end, and passes its shell on to the next.
pub fn conclude(guest: &Guest, command: &Command, shell: Option<&Shell>, phase: Phase) {
    if let Some(shell) = shell {
        let turns = &mut lock(&shell.0).turns;
        turns.retain(|other| !std::ptr::eq(&**other, command));
        if let Some(next) = turns.front() {
            lock(&next.state).wake_supervisor();
        }
    }
    let mut state = lock(&command.state);
    if matches!(phase, Phase::Refused(_)) {
        state.listing = None;
    }
    (state.phase, state.bell, state.terminal) = (phase, None, None);
    (state.input.buffer, state.input.closed) = (Default::default(), true);
    drop(state);
    guest.bell.ring();
}
