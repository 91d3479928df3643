//! The state that all threads share.

use crate::cgroup::UserCgroup;
use crate::error::{Context, Result};
use crate::hosts::Hosts;
use crate::pool::Pool;
use crate::wake::{Bell, lock};
use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

/// What the identity sets for commands and file operations.
#[derive(Default)]
pub struct Defaults {
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub cwd: Option<String>,
}

pub struct Guest {
    /// Makes the event loop look again at everything that waits.
    pub bell: Bell,
    pub pool: Pool,
    pub cgroup: UserCgroup,
    pub gate: Gate,
    pub hosts: Hosts,
    pub defaults: Mutex<Arc<Defaults>>,
    pub null: File,
    /// The agent's own executable, which no path leads to any more.
    pub program: File,
}

impl Guest {
    pub fn new(program: File) -> Result<Self> {
        Ok(Self {
            bell: Bell::new()?,
            pool: Pool::default(),
            cgroup: UserCgroup::create()?,
            gate: Gate::default(),
            hosts: Hosts::default(),
            defaults: Mutex::default(),
            null: File::open("/dev/null").context("/dev/null")?,
            program,
        })
    }

    pub fn defaults(&self) -> Arc<Defaults> {
        lock(&self.defaults).clone()
    }
}

/// Where commands wait for a thaw or for their turn. Its lock is taken before any other.
#[derive(Default)]
pub struct Gate {
    frozen: Mutex<bool>,
    changed: Condvar,
}

impl Gate {
    pub fn set_frozen(&self, frozen: bool) {
        *lock(&self.frozen) = frozen;
        self.changed.notify_all();
    }

    /// Has every waiter check its condition again.
    pub fn notify(&self) {
        drop(lock(&self.frozen));
        self.changed.notify_all();
    }

    /// Blocks until `open`, which is told whether the guest is frozen, gives true.
    pub fn wait(&self, mut open: impl FnMut(bool) -> bool) {
        let passed = self
            .changed
            .wait_while(lock(&self.frozen), |frozen| !open(*frozen));
        drop(passed.unwrap_or_else(PoisonError::into_inner));
    }
}
