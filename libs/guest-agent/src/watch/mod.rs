//! Watches on files and directories, whose events are read by their number.

mod observer;

use crate::error::{Code, Error, Result, invalid};
use crate::files::Actor;
use crate::guest::Guest;
use crate::step::{Reply, Step, check_id, guarded};
use crate::wake::{Bell, lock};
use observer::Observer;
use serde::Deserialize;
use serde_json::json;
use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const MAX_WATCHES: usize = 64;
/// Of events as JSON, for each watch. It also bounds a reply.
const MAX_LOG_BYTES: usize = 256 << 10;
/// A watch unread for this long, such as one that a clone inherited, gives way to a new one.
const MAX_IDLE: Duration = Duration::from_secs(300);

#[derive(Clone, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Start {
    id: String,
    path: String,
    user: Option<String>,
    recursive: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Read {
    id: String,
    offset: u64,
    wait_ms: u64,
}

#[derive(Default)]
struct Log {
    started: bool,
    /// Why it has stopped, or could not start.
    ended: Option<Error>,
    /// As JSON. None marks a place where events were lost.
    events: VecDeque<Option<String>>,
    /// The number of the first event that is kept.
    first: u64,
    bytes: usize,
}

impl Log {
    fn push(&mut self, event: Option<(&str, &Path)>) {
        let size =
            |event: &Option<String>| event.as_ref().map_or(0, String::len) + size_of::<String>();
        let event = event.map(|(kind, path)| {
            json!({ "type": kind, "path": path.to_string_lossy() }).to_string()
        });
        self.bytes += size(&event);
        self.events.push_back(event);
        while self.bytes > MAX_LOG_BYTES {
            self.bytes -= self.events.pop_front().as_ref().map_or(self.bytes, size);
            self.first += 1;
        }
    }

    fn next(&self) -> u64 {
        self.first + self.events.len() as u64
    }

    fn reply(&self, offset: u64) -> Reply {
        let unread = self
            .events
            .iter()
            .skip(offset.saturating_sub(self.first) as usize);
        let dropped = offset < self.first || unread.clone().any(Option::is_none);
        let events = unread
            .flatten()
            .map(String::as_str)
            .collect::<Vec<_>>()
            .join(",");
        let result = format!(
            r#"{{"events":[{events}],"next":{},"dropped":{dropped}}}"#,
            self.next()
        );
        Reply {
            result,
            payload: Vec::new(),
        }
    }
}

struct Watch {
    start: Start,
    log: Mutex<Log>,
    stop: Bell,
}

pub struct Watches {
    guest: &'static Guest,
    /// Each with the time of its last use.
    by_id: BTreeMap<String, (Arc<Watch>, Instant)>,
}

impl Watches {
    pub fn new(guest: &'static Guest) -> Self {
        Self {
            guest,
            by_id: BTreeMap::new(),
        }
    }

    pub fn start(&mut self, start: Start) -> Result<Step> {
        check_id(&start.id)?;
        self.by_id.retain(|_, (watch, _)| {
            let log = lock(&watch.log);
            log.started || log.ended.is_none()
        });
        let watch = match self.by_id.get(&start.id) {
            Some((watch, _)) if watch.start == start => watch.clone(),
            Some(_) => {
                return Err(invalid(format_args!(
                    "watch {:?} was started with other arguments",
                    start.id
                )));
            }
            None => self.launch(start)?,
        };
        Step::wait(0, move |_| {
            let log = lock(&watch.log);
            match &log.ended {
                Some(error) if !log.started => Err(error.clone()),
                _ => Ok(log.started.then(|| Step::Done(Reply::empty()))),
            }
        })
    }

    fn launch(&mut self, start: Start) -> Result<Arc<Watch>> {
        if self.by_id.len() >= MAX_WATCHES {
            let idle = self
                .by_id
                .iter()
                .find(|(_, (_, used))| used.elapsed() > MAX_IDLE);
            let full =
                || Code::LimitExceeded.because(format_args!("{MAX_WATCHES} watches are open"));
            let id = idle.ok_or_else(full)?.0.clone();
            self.stop(&id);
        }
        let watch = Arc::new(Watch {
            start,
            log: Mutex::default(),
            stop: Bell::new()?,
        });
        let (guest, shared) = (self.guest, watch.clone());
        // It has a thread of its own, because following new directories takes the disk.
        guest.pool.run(move || {
            let observed = guarded(|| {
                let root =
                    Actor::new(guest, shared.start.user.clone())?.resolve(&shared.start.path);
                Observer::new(&shared, root)?.run(&guest.bell)
            });
            lock(&shared.log).ended = Some(observed.err().unwrap_or_else(stopped));
            guest.bell.ring();
        })?;
        self.by_id
            .insert(watch.start.id.clone(), (watch.clone(), Instant::now()));
        Ok(watch)
    }

    pub fn read(
        &mut self,
        Read {
            id,
            offset,
            wait_ms,
        }: Read,
    ) -> Result<Step> {
        let (watch, used) = self.by_id.get_mut(&id).ok_or_else(stopped)?;
        *used = Instant::now();
        let watch = watch.clone();
        Step::wait(wait_ms, move |expired| {
            let log = lock(&watch.log);
            match &log.ended {
                _ if offset > log.next() => {
                    Err(invalid(format_args!("there is no event {offset} yet")))
                }
                Some(error) if offset == log.next() => Err(error.clone()),
                _ => Ok((expired || offset < log.next()).then(|| Step::Done(log.reply(offset)))),
            }
        })
    }

    pub fn stop(&mut self, id: &str) {
        if let Some((watch, _)) = self.by_id.remove(id) {
            watch.stop.ring();
        }
    }
}

fn stopped() -> Error {
    Code::NotFound.because("the watch has stopped, or was never started")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_reader_is_told_what_it_missed() {
        let mut log = Log::default();
        (0..10_000).for_each(|_| log.push(Some(("write", Path::new("/a")))));
        assert!(
            log.reply(0)
                .result
                .ends_with(r#""next":10000,"dropped":true}"#)
        );
        assert!(log.reply(0).result.len() < MAX_LOG_BYTES);
        let last = r#"{"events":[{"path":"/a","type":"write"}],"next":10000,"dropped":false}"#;
        assert_eq!(log.reply(9999).result, last);
        log.push(None);
        assert_eq!(
            log.reply(10_000).result,
            r#"{"events":[],"next":10001,"dropped":true}"#
        );
    }
}
