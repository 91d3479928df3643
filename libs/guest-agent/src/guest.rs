//! The state that all threads share.

use crate::accounts::{Accounts, User};
use crate::cgroup::UserCgroup;
use crate::error::{Context, Result};
use crate::furnishings::Furnishings;
use crate::grading::Grading;
use crate::pool::Pool;
use crate::wake::{Bell, lock};
use std::collections::BTreeMap;
use std::fs::File;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

/// What the identity sets for commands and file operations.
#[derive(Default)]
pub struct Defaults {
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub cwd: Option<String>,
}

impl Defaults {
    /// The user that a request names, or else the identity's, or else root.
    pub fn user(&self, accounts: &Accounts, named: Option<&str>) -> Result<User> {
        accounts.user(named.or(self.user.as_deref()).unwrap_or("root"))
    }
}

pub struct Guest {
    /// Makes the event loop look again at everything that waits.
    pub bell: Bell,
    pub pool: Pool,
    pub cgroup: UserCgroup,
    /// Between `freeze` and `hello`. New commands wait meanwhile.
    pub frozen: AtomicBool,
    pub furnishings: Furnishings,
    pub grading: Grading,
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
            frozen: AtomicBool::new(false),
            furnishings: Furnishings::default(),
            grading: Grading::default(),
            defaults: Mutex::default(),
            null: File::open("/dev/null").context("/dev/null")?,
            program,
        })
    }

    pub fn defaults(&self) -> Arc<Defaults> {
        lock(&self.defaults).clone()
    }
}
