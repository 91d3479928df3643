//! Threads for work that may block. A task never waits for a thread; callers bound their number.

use crate::error::{Context, Result};
use crate::wake::lock;
use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, PoisonError};

/// Threads beyond these end with their task.
const MAX_IDLE_THREADS: usize = 4;
/// Address space only. Removing a tree recurses as deep as there are descriptors.
const STACK_BYTES: usize = 16 << 20;

type Task = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Pool {
    state: Mutex<State>,
    work: Condvar,
}

#[derive(Default)]
struct State {
    /// Waiting threads that no task has claimed.
    idle: usize,
    tasks: VecDeque<Task>,
}

impl Pool {
    pub fn run(&'static self, task: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut state = lock(&self.state);
        if state.idle > 0 {
            state.idle -= 1;
            state.tasks.push_back(Box::new(task));
            drop(state);
            self.work.notify_one();
            return Ok(());
        }
        drop(state);
        let thread = std::thread::Builder::new()
            .stack_size(STACK_BYTES)
            .spawn(move || {
                task();
                while let Some(task) = self.next() {
                    task();
                }
            });
        thread.map(drop).context("starting a thread")
    }

    fn next(&self) -> Option<Task> {
        let mut state = lock(&self.state);
        if state.idle >= MAX_IDLE_THREADS {
            return None;
        }
        state.idle += 1;
        let woken = self.work.wait_while(state, |state| state.tasks.is_empty());
        woken
            .unwrap_or_else(PoisonError::into_inner)
            .tasks
            .pop_front()
    }
}
