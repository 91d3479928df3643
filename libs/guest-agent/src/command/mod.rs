//! The table of commands and named shells, which belongs to the event loop.

mod archive;
mod leftovers;
mod listing;
mod plan;
mod polls;
mod pump;
mod record;
mod shell;
mod signal;
mod spawn;
mod spec;
mod spool;
mod stdio;
mod supervisor;

pub use shell::{REPORT_ARGUMENT, report_shell_state};
pub use spec::check_env;

use crate::cgroup::Cgroup;
use crate::error::{Code, Context, Result, invalid};
use crate::guest::Guest;
use crate::step::{MAX_CHUNK_BYTES, Reply, Step};
use crate::wake::{Poller, lock};
use archive::Archive;
use leftovers::Leftovers;
use polls::{Read, Until, Write};
use record::{Command, Phase};
use serde::Deserialize;
use serde_json::json;
use shell::Shell;
use spec::{Size, Spec};
use std::collections::BTreeMap;
use std::sync::Arc;
use supervisor::{Supervisor, conclude};

const MAX_RUNNING: usize = 256;
const MAX_SHELLS: usize = 64;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Signal {
    id: String,
    signal: String,
    tree: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Resize {
    id: String,
    cols: u16,
    rows: u16,
}

pub struct Commands {
    guest: &'static Guest,
    by_id: BTreeMap<String, Arc<Command>>,
    running: Vec<Arc<Command>>,
    archive: Archive,
    shells: BTreeMap<String, Arc<Shell>>,
    last_serial: u64,
    pub leftovers: Leftovers,
}

impl Commands {
    pub fn new(guest: &'static Guest, poller: &'static Poller) -> Self {
        Self {
            guest,
            by_id: BTreeMap::new(),
            running: Vec::new(),
            archive: Archive::default(),
            shells: BTreeMap::new(),
            last_serial: 0,
            leftovers: Leftovers::new(poller),
        }
    }

    fn find(&self, id: &str) -> Result<Arc<Command>> {
        let missing = || Code::NotFound.because(format_args!("there is no command {id:?}"));
        self.by_id.get(id).cloned().ok_or_else(missing)
    }

    pub fn start(&mut self, spec: Spec, input: Vec<u8>) -> Result<Step> {
        spec.check()?;
        let fingerprint = spec.fingerprint(&input);
        let read = Read {
            id: spec.id.clone(),
            stdout_offset: 0,
            stderr_offset: 0,
            max_bytes: spec.max_bytes.unwrap_or(MAX_CHUNK_BYTES),
            wait_ms: spec.wait_ms,
            until: Until::End,
        };
        // A command that was refused never ran, so its id is free.
        let ran =
            |command: &&Arc<Command>| !matches!(lock(&command.state).phase, Phase::Refused(_));
        let command = match self.by_id.get(&spec.id).filter(ran) {
            Some(command) if command.fingerprint == fingerprint => command.clone(),
            Some(_) => {
                return Err(invalid(format_args!(
                    "command {:?} was started with other arguments",
                    spec.id
                )));
            }
            None => self.launch(spec, fingerprint, input)?,
        };
        polls::read(command, read)
    }

    fn launch(&mut self, spec: Spec, fingerprint: u64, input: Vec<u8>) -> Result<Arc<Command>> {
        if self.running.len() >= MAX_RUNNING {
            return Err(
                Code::LimitExceeded.because(format_args!("{MAX_RUNNING} commands are running"))
            );
        }
        let shell = spec
            .shell
            .as_deref()
            .map(|name| self.open_shell(name))
            .transpose()?;
        let guest = self.guest;
        self.last_serial += 1;
        let command = Arc::new(Command::new(
            &spec,
            fingerprint,
            input,
            guest.cgroup.child(self.last_serial),
        ));
        self.by_id.insert(spec.id.clone(), command.clone());
        self.running.push(command.clone());
        if let Some(shell) = &shell {
            lock(&shell.0).turns.push_back(command.clone());
        }
        let spooled = match spec.is_settle() {
            true => self.archive.on_disk().cloned().collect(),
            false => Vec::new(),
        };
        let supervisor = Supervisor {
            spooled,
            guest,
            command: command.clone(),
            spec,
            shell: shell.clone(),
        };
        if let Err(error) = guest.pool.run(|| supervisor.run()) {
            conclude(guest, &command, shell.as_deref(), Phase::Refused(error));
        }
        Ok(command)
    }

    pub fn read(&self, read: Read) -> Result<Step> {
        polls::read(self.find(&read.id)?, read)
    }

    pub fn write(&self, write: Write, payload: Vec<u8>) -> Result<Step> {
        polls::write(self.find(&write.id)?, write, payload)
    }

    pub fn signal(&self, Signal { id, signal, tree }: Signal) -> Result<()> {
        self.find(&id)?
            .signal(signal::number(&signal)?, tree.unwrap_or(true));
        Ok(())
    }

    pub fn resize(&self, Resize { id, cols, rows }: Resize) -> Result<()> {
        let command = self.find(&id)?;
        let mut state = lock(&command.state);
        let size = state
            .size
            .as_mut()
            .ok_or_else(|| Code::WrongState.because("the command has no terminal"))?;
        *size = Size { cols, rows };
        let resize = |terminal| stdio::resize(terminal, Size { cols, rows }).context("resizing");
        state.terminal.as_deref().map_or(Ok(()), resize)
    }

    pub fn list(&self) -> Result<Step> {
        let commands: Vec<_> = self
            .running
            .iter()
            .chain(self.archive.recent())
            .cloned()
            .collect();
        Ok(Step::Output(Box::new(move || Ok(listing::list(&commands)))))
    }

    pub fn cgroups(&self) -> Vec<(String, Cgroup)> {
        let named = |command: &Arc<Command>| (command.id.clone(), command.cgroup);
        self.running.iter().map(named).collect()
    }

    /// Ends every process but the agent, even a frozen one, and every command that waits to start.
    pub fn kill_all(&self) {
        for command in self.running.iter().rev() {
            command.signal(libc::SIGKILL, true);
        }
        // SAFETY: takes no pointer. It spares PID 1, which this is, and the kernel's threads.
        unsafe { libc::kill(-1, libc::SIGKILL) };
    }

    /// Has the commands that wait for a thaw look again.
    pub fn wake_queued(&self) {
        for command in &self.running {
            let state = lock(&command.state);
            if matches!(state.phase, Phase::Queued) {
                state.wake_supervisor();
            }
        }
    }

    /// Moves the commands that have ended into the archive.
    pub fn retire_ended(&mut self) {
        while let Some(index) = self
            .running
            .iter()
            .position(|command| lock(&command.state).is_over())
        {
            let command = self.running.remove(index);
            let outputs = std::mem::take(&mut lock(&command.state).leftover_outputs);
            self.leftovers.adopt(command.cgroup, outputs);
            for forgotten in self.archive.add(self.guest, command) {
                if self
                    .by_id
                    .get(&forgotten.id)
                    .is_some_and(|known| Arc::ptr_eq(known, &forgotten))
                {
                    self.by_id.remove(&forgotten.id);
                }
            }
        }
    }

    fn open_shell(&mut self, name: &str) -> Result<Arc<Shell>> {
        // A shell whose every command was refused never came to be.
        self.shells.retain(|_, shell| {
            let state = lock(&shell.0);
            state.cwd.is_some() || !state.turns.is_empty()
        });
        if self.shells.len() >= MAX_SHELLS && !self.shells.contains_key(name) {
            return Err(Code::LimitExceeded.because(format_args!("{MAX_SHELLS} shells are open")));
        }
        Ok(self.shells.entry(name.into()).or_default().clone())
    }

    pub fn list_shells(&self) -> Reply {
        let shells = self.shells.iter().filter_map(|(name, shell)| {
            Some(json!({ "name": name, "cwd": lock(&shell.0).cwd.as_ref()?.to_string_lossy() }))
        });
        Reply::new(json!({ "shells": shells.collect::<Vec<_>>() }))
    }

    /// Forgets the shell, and kills its running and waiting commands.
    pub fn close_shell(&mut self, name: &str) -> Result<()> {
        let missing = || Code::NotFound.because(format_args!("there is no shell {name:?}"));
        let shell = self.shells.remove(name).ok_or_else(missing)?;
        let turns = lock(&shell.0).turns.clone();
        // The last first, so that none gets its turn through the end of another.
        for command in turns.iter().rev() {
            command.signal(libc::SIGKILL, true);
        }
        Ok(())
    }
}
