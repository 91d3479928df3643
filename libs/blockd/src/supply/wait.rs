//! How work waits for chunks.
//!
//! Nothing that reads a layer ever waits for the supplier. It fails instead, with an error that
//! lists the chunks it lacks, and `patiently` waits for those and runs it again. So no lock is held
//! during a wait, one round trip brings all that an attempt lacked, and a caller that must not wait
//! just does not.

use super::{Chunk, Supplier};
use crate::BLOCK;
use crate::error::{Code, Error, Result};
use crate::locks::lock;
use crate::recent::Bytes;
use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, Once, PoisonError};
use std::time::{Duration, Instant};

/// Only catches a supplier that has hung: it reports an outage sooner itself.
const SUPPLY_TIMEOUT: Duration = Duration::from_secs(900);
const POLL: Duration = Duration::from_millis(100);
/// 512 MiB. It also ends the attempts, since each one adds a chunk.
const MAX_HELD_CHUNKS: usize = 4096;
const MAX_READ_CHUNKS: usize = 32;

/// A request for a chunk, shared by all who lack it. It is sent when the first of them waits, and
/// its bytes are at hand for as long as any holds it.
pub struct Ticket {
    supplier: Arc<Supplier>,
    pub(super) chunk: Chunk,
    pub(super) damaged: bool,
    sent: Once,
    outcome: Mutex<Option<Result<Bytes>>>,
    settled: Condvar,
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.chunk.fmt(f)
    }
}

impl Ticket {
    pub(super) fn new(supplier: Arc<Supplier>, chunk: Chunk, damaged: bool) -> Self {
        Self {
            supplier,
            chunk,
            damaged,
            sent: Once::new(),
            outcome: Mutex::default(),
            settled: Condvar::new(),
        }
    }

    pub(super) fn outcome(&self) -> Option<Result<Bytes>> {
        lock(&self.outcome).clone()
    }

    /// The first outcome stands.
    pub(super) fn settle(&self, outcome: std::result::Result<Bytes, &str>) {
        lock(&self.outcome).get_or_insert(outcome.map_err(|why| self.failure(why)));
        self.settled.notify_all();
    }

    fn failure(&self, why: &str) -> Error {
        let (digest, number) = (self.chunk.blob.digest(), self.chunk.number);
        let message = format!("cannot get chunk {number} of {digest}: {why}");
        Error::new(Code::Unavailable, message)
    }

    fn wait(&self, deadline: &mut Instant, abandoned: &dyn Fn() -> bool) -> Result<()> {
        while !abandoned() {
            let waited = self
                .settled
                .wait_timeout_while(lock(&self.outcome), POLL, |outcome| outcome.is_none());
            let outcome = waited.unwrap_or_else(PoisonError::into_inner).0.clone();
            match outcome {
                Some(outcome) => return outcome.map(drop),
                None if self.supplier.is_away.load(Relaxed) => {
                    *deadline = Instant::now() + SUPPLY_TIMEOUT;
                }
                None if Instant::now() > *deadline => self.settle(Err("the supplier is silent")),
                None => {}
            }
        }
        Err(self.failure("its reader or export is gone"))
    }
}

/// Runs `attempt` until it lacks no chunk. It must be safe to repeat.
pub fn patiently<T>(attempt: impl FnMut() -> Result<T>) -> Result<T> {
    patiently_unless(&|| false, attempt)
}

/// The same, but fails once `abandoned`, which is asked as a wait begins and as it goes on.
pub fn patiently_unless<T>(
    abandoned: &dyn Fn() -> bool,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let mut held = HashMap::new();
    loop {
        let lacks = match attempt() {
            Err(error) if error.would_wait() => error.lacks,
            outcome => return outcome,
        };
        held.extend(lacks.iter().map(|it| (Arc::as_ptr(it), it.clone())));
        if held.len() > MAX_HELD_CHUNKS {
            return Err(Error::invalid("the layers' indexes are over 512 MiB"));
        }
        for ticket in &lacks {
            ticket.sent.call_once(|| ticket.supplier.ask(ticket));
        }
        let mut deadline = Instant::now() + SUPPLY_TIMEOUT;
        // Even after one fails, so that a retry joins no request from before that failure.
        let outcomes: Vec<_> = lacks
            .iter()
            .map(|it| it.wait(&mut deadline, abandoned))
            .collect();
        outcomes.into_iter().collect::<Result<()>>()?;
    }
}

/// Waits for a read, in parts if it lacks many chunks. Otherwise a hostile layer that puts each
/// sector in another chunk would have every read of it hold hundreds of MiB.
pub fn read_patiently(
    abandoned: &dyn Fn() -> bool,
    start: u64,
    buffer: &mut [u8],
    read: &dyn Fn(u64, &mut [u8]) -> Result<()>,
) -> Result<()> {
    let done = patiently_unless(abandoned, || match read(start, buffer) {
        Err(error) if error.lacks.len() > MAX_READ_CHUNKS && buffer.len() > BLOCK => Ok(false),
        outcome => outcome.map(|()| true),
    })?;
    if done {
        return Ok(());
    }
    let (low, high) = buffer.split_at_mut((buffer.len() / 2).next_multiple_of(BLOCK));
    read_patiently(abandoned, start, low, read)?;
    read_patiently(abandoned, start + low.len() as u64, high, read)
}

/// Goes on past steps that lack chunks, and then reports all those chunks as one error.
pub fn together(steps: impl IntoIterator<Item = Result<()>>) -> Result<()> {
    let mut lacks = Vec::new();
    for step in steps {
        match step {
            Err(error) if error.would_wait() => lacks.extend(error.lacks),
            outcome => outcome?,
        }
    }
    lacks.dedup_by(|next, last| Arc::ptr_eq(next, last));
    if lacks.is_empty() {
        Ok(())
    } else {
        Err(Error::lacking(lacks))
    }
}
