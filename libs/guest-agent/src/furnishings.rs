//! What the agent keeps on the image's disk: lines of /etc/hosts, the default directory, and a
//! link to the kernel's modules.
//!
//! `hello` must not wait for the disk. So it only notes what is wanted, and that is written before
//! anything can look.

use crate::accounts::Accounts;
use crate::error::{Code, Context, Result};
use crate::files::create_through_links;
use crate::guest::Defaults;
use crate::wake::lock;
use crate::{hosts, modules};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// A disk that is still being fetched is slow, but a hung writer must not hang everyone behind it.
const WRITER_WAIT: Duration = Duration::from_secs(10);
const REMOVER_WAIT: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Furnishings {
    state: Mutex<State>,
    written: Condvar,
}

#[derive(Default)]
struct State {
    hostname: String,
    defaults: Arc<Defaults>,
    stale: bool,
    writing: bool,
    modules_shown: bool,
}

impl Furnishings {
    pub fn announce(&self, hostname: &str, defaults: Arc<Defaults>) {
        let mut state = lock(&self.state);
        (state.hostname, state.defaults, state.stale) = (hostname.into(), defaults, true);
    }

    pub fn are_stale(&self) -> bool {
        lock(&self.state).stale
    }

    /// Brings the disk up to date, or waits for the thread that does. May block on the disk.
    pub fn refresh(&self) {
        let mut state = self.await_writer(WRITER_WAIT);
        if state.writing {
            // A command can do without the rest.
            let defaults = state.defaults.clone();
            drop(state);
            return report("commands cannot start", create_cwd(&defaults));
        }
        while state.stale {
            let (hostname, defaults) = (state.hostname.clone(), state.defaults.clone());
            let mut shown = state.modules_shown;
            (state.stale, state.writing) = (false, true);
            drop(state);
            report(
                "the hostname will not resolve",
                hosts::rewrite(Some(&hostname)),
            );
            report("commands cannot start", create_cwd(&defaults));
            if !shown {
                let result = modules::show().map(|now| shown = now);
                report("the image's modprobe will find no modules", result);
            }
            state = self.done_writing();
            state.modules_shown = shown;
        }
    }

    /// Takes them out of the image, until the next `refresh`. The directory stays.
    pub fn remove(&self) -> Result<()> {
        let mut state = self.await_writer(REMOVER_WAIT);
        if state.writing {
            return Err(Code::WrongState.because("the disk does not answer"));
        }
        (state.writing, state.modules_shown) = (true, false);
        drop(state);
        let result = modules::hide().and_then(|()| hosts::rewrite(None));
        self.done_writing().stale = true;
        result
    }

    fn await_writer(&self, most: Duration) -> MutexGuard<'_, State> {
        let waited = (self.written).wait_timeout_while(lock(&self.state), most, |s| s.writing);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    fn done_writing(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        state.writing = false;
        self.written.notify_all();
        state
    }
}

fn report(consequence: &str, result: Result<()>) {
    if let Err(error) = result {
        crate::log(format_args!("{consequence}: {}", error.message));
    }
}

/// As under Docker, root owns it.
fn create_cwd(defaults: &Defaults) -> Result<()> {
    let path = match defaults.cwd.as_deref() {
        None => return Ok(()),
        Some(cwd) if cwd.starts_with('/') => cwd.into(),
        cwd => defaults.user(&Accounts::load(), None)?.default_cwd(cwd),
    };
    create_through_links(&path)
        .map(drop)
        .context(path.display())
}
