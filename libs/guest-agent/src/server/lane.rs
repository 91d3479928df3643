//! A queue of blocking jobs that uses few threads, yet lets the rest pass a job that hangs.

use super::Ticket;
use crate::error::Result;
use crate::guest::Guest;
use crate::step::{Job, Reply, guarded};
use crate::wake::lock;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// How many jobs run at once, not counting those that have run for longer than `SLOW`.
const WIDTH: usize = 3;
const SLOW: Duration = Duration::from_millis(50);

struct Running {
    ticket: Ticket,
    slow_at: Instant,
    outcome: Arc<Mutex<Option<Result<Reply>>>>,
}

pub struct Lane {
    max_threads: usize,
    queued: VecDeque<(Ticket, Job)>,
    running: Vec<Running>,
}

impl Lane {
    pub fn new(max_threads: usize) -> Self {
        Self {
            max_threads,
            queued: VecDeque::new(),
            running: Vec::new(),
        }
    }

    pub fn push(&mut self, ticket: Ticket, job: Job) {
        self.queued.push_back((ticket, job));
    }

    pub fn retain_queued(&mut self, keep: impl Fn(&Ticket) -> bool) {
        self.queued.retain(|(ticket, _)| keep(ticket));
    }

    pub fn tickets(&self) -> impl Iterator<Item = &Ticket> {
        let queued = self.queued.iter().map(|(ticket, _)| ticket);
        queued.chain(self.running.iter().map(|running| &running.ticket))
    }

    pub fn take_finished(&mut self) -> Option<(Ticket, Result<Reply>)> {
        let mut running = self.running.iter().enumerate();
        let (index, outcome) =
            running.find_map(|(i, job)| Some((i, lock(&job.outcome).take()?)))?;
        Some((self.running.remove(index).ticket, outcome))
    }

    /// Starts what may start, and says when time alone would let more start.
    pub fn advance(&mut self, guest: &'static Guest, now: Instant) -> Option<Instant> {
        while !self.queued.is_empty() && self.running.len() < self.max_threads {
            let blocker = self
                .running
                .iter()
                .nth_back(WIDTH - 1)
                .map(|job| job.slow_at);
            if blocker.is_some_and(|slow_at| slow_at > now) {
                return blocker;
            }
            let (ticket, job) = self.queued.pop_front()?;
            let outcome = Arc::new(Mutex::new(None));
            let slot = outcome.clone();
            let finish = move |slot: &Mutex<_>, result| {
                *lock(slot) = Some(result);
                guest.bell.ring();
            };
            if let Err(error) = guest.pool.run(move || finish(&slot, guarded(job))) {
                finish(&outcome, Err(error));
            }
            self.running.push(Running {
                ticket,
                slow_at: now + SLOW,
                outcome,
            });
        }
        None
    }
}
