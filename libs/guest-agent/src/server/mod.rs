//! The event loop: takes requests, keeps the unfinished ones, and sends replies.

mod channel;
mod frame;
mod lane;
mod orphans;
mod replies;
mod routes;

use crate::command::Commands;
use crate::error::{Code, Result};
use crate::guest::Guest;
use crate::identity::Identity;
use crate::step::{Attempt, Reply, Step, guarded};
use crate::tunnel::Tunnels;
use crate::wake::{Poller, Source};
use crate::watch::Watches;
use channel::Channel;
use frame::Frame;
use lane::Lane;
use orphans::Orphans;
use replies::{Caller, Claim, Replies};
use routes::Routes;
use rustix::event::epoll::EventFlags;
use serde::Deserialize;
use serde_json::value::RawValue;
use std::rc::Rc;
use std::time::Instant;

const MAX_UNFINISHED: usize = 2048;
const MAX_UNFINISHED_BYTES: usize = 24 << 20;
const MAX_FILE_THREADS: usize = 32;
const MAX_OUTPUT_THREADS: usize = 8;

/// Unknown fields pass here, so that a later host can add hints that this agent may ignore.
#[derive(Deserialize)]
struct Request<'a> {
    session: &'a str,
    id: u64,
    op: &'a str,
    /// Left as JSON text: any spelling of a key will do.
    key: Option<&'a RawValue>,
    params: &'a RawValue,
}

/// An unfinished request.
struct Ticket {
    caller: Caller,
    key: Option<String>,
    urgent: bool,
    request_bytes: usize,
}

struct Poll {
    ticket: Ticket,
    deadline: Instant,
    attempt: Attempt,
}

pub struct Server {
    guest: &'static Guest,
    poller: &'static Poller,
    channel: Channel,
    orphans: Orphans,
    routes: Routes,
    session: Rc<str>,
    replies: Replies,
    polls: Vec<Poll>,
    files: Lane,
    output: Lane,
    more_orphans: bool,
}

impl Server {
    pub fn new(guest: &'static Guest) -> Result<Self> {
        let poller = &*Box::leak(Box::new(Poller::new()?));
        // Each ring is an edge, so the bell never needs reading.
        poller.add(&guest.bell, Source::Bell, EventFlags::IN | EventFlags::ET)?;
        let orphans = Orphans::new(poller)?;
        let routes = Routes {
            guest,
            identity: Identity::new(guest)?,
            commands: Commands::new(guest, poller),
            tunnels: Tunnels::new(poller),
            watches: Watches::new(guest),
        };
        // This also leaves a thread in the pool, which every snapshot then starts with.
        guest.pool.run(|| guest.furnishings.refresh())?;
        Ok(Self {
            guest,
            poller,
            channel: Channel::open(poller)?,
            orphans,
            routes,
            session: "".into(),
            replies: Replies::default(),
            polls: Vec::new(),
            files: Lane::new(MAX_FILE_THREADS),
            output: Lane::new(MAX_OUTPUT_THREADS),
            more_orphans: false,
        })
    }

    pub fn run(mut self) -> ! {
        let mut wake_at = None;
        loop {
            // The panic is on the console by now, and the guest dies if PID 1 gives up.
            wake_at = guarded(|| Ok(self.turn(wake_at))).unwrap_or(None);
        }
    }

    /// Waits for an event or `wake_at`, does all that can be done, and says when to wake next.
    fn turn(&mut self, wake_at: Option<Instant>) -> Option<Instant> {
        let timeout = wake_at.map(|at| at.saturating_duration_since(Instant::now()));
        self.poller.wait(timeout, |source, fd| match source {
            Source::Bell => {}
            Source::Channel => self.channel.notice_event(),
            Source::Listener => self.channel.accept(self.poller),
            Source::Orphans => self.more_orphans = true,
            Source::Tunnel => self.routes.tunnels.notice_event(fd),
            Source::Leftover => self.routes.commands.leftovers.notice_event(fd),
        });
        for frame in self.channel.receive() {
            self.accept(frame);
        }
        while let Some((ticket, outcome)) = self
            .output
            .take_finished()
            .or_else(|| self.files.take_finished())
        {
            self.finish(ticket, outcome);
        }
        let now = Instant::now();
        let sweep_at = self.routes.tunnels.close_idle(now);
        let poll_at = self.attempt_polls(now);
        let had_room = self.channel.has_room();
        let lanes_at = [&mut self.output, &mut self.files]
            .map(|lane| had_room.then(|| lane.advance(self.guest, now)).flatten());
        self.channel.flush();

        // Tidying comes after the replies have left.
        self.routes.commands.retire_ended();
        self.more_orphans = self.more_orphans && self.orphans.reap();
        if self.channel.is_busy() || self.more_orphans || (!had_room && self.channel.has_room()) {
            return Some(now);
        }
        [sweep_at, poll_at]
            .into_iter()
            .chain(lanes_at)
            .flatten()
            .min()
    }

    fn accept(&mut self, Frame { header, payload }: Frame) {
        // A header that names no request cannot be answered.
        let Ok(request) = serde_json::from_slice::<Request>(&header) else {
            return;
        };
        if *self.session != *request.session {
            self.begin_session(request.session);
        }
        let ticket = Ticket {
            caller: Caller {
                session: self.session.clone(),
                id: request.id,
            },
            key: request.key.map(|key| [request.op, key.get()].concat()),
            urgent: matches!(request.op, "hello" | "freeze" | "ping"),
            request_bytes: header.len() + payload.len(),
        };
        if !ticket.urgent {
            let (mut count, mut bytes) = (0, 0);
            let polls = self.polls.iter().map(|poll| &poll.ticket);
            for other in polls
                .chain(self.files.tickets())
                .chain(self.output.tickets())
            {
                // A resend of what is still in hand keeps its place and its deadline.
                if other.caller == ticket.caller {
                    return;
                }
                (count, bytes) = (count + 1, bytes + other.request_bytes);
            }
            if count >= MAX_UNFINISHED || bytes >= MAX_UNFINISHED_BYTES {
                let refusal = Code::LimitExceeded.because("too many unfinished requests");
                return self.send(&ticket.caller, &Err(refusal), false);
            }
        }
        match ticket
            .key
            .as_ref()
            .map(|key| self.replies.claim(key, &ticket.caller))
        {
            Some(Claim::Joined) => return,
            Some(Claim::Answered(answer)) => return self.send(&ticket.caller, &answer, false),
            Some(Claim::First) | None => {}
        }
        let step = guarded(|| self.routes.route(request.op, request.params.get(), payload));
        self.proceed(ticket, step);
        if request.op == "hello" {
            self.channel.flush();
            self.routes.commands.wake_queued();
            let guest = self.guest;
            if guest.furnishings.are_stale() && guest.cgroup.has_processes() {
                // Without a thread, the next command or file operation does it.
                let _ = guest.pool.run(|| guest.furnishings.refresh());
            }
        }
    }

    /// Drops what only the earlier host wanted. Keyed work goes on, as this one may ask for it.
    fn begin_session(&mut self, session: &str) {
        self.session = session.into();
        self.channel.discard_unsent();
        self.polls.retain(|poll| poll.ticket.key.is_some());
        self.files.retain_queued(|ticket| ticket.key.is_some());
        self.output.retain_queued(|ticket| ticket.key.is_some());
    }

    fn proceed(&mut self, ticket: Ticket, step: Result<Step>) {
        match step {
            Err(error) => self.finish(ticket, Err(error)),
            Ok(Step::Done(reply)) => self.finish(ticket, Ok(reply)),
            Ok(Step::Files(job)) => self.files.push(ticket, job),
            Ok(Step::Output(job)) => self.output.push(ticket, job),
            Ok(Step::Wait(wait, attempt)) => {
                self.polls.push(Poll {
                    ticket,
                    deadline: Instant::now() + wait,
                    attempt,
                });
            }
        }
    }

    /// Tries each long poll in order of arrival, and returns the next deadline among the rest.
    fn attempt_polls(&mut self, now: Instant) -> Option<Instant> {
        let mut index = 0;
        while let Some(poll) = self
            .polls
            .get_mut(index)
            .filter(|_| self.channel.has_room())
        {
            match guarded(|| (poll.attempt)(now >= poll.deadline)).transpose() {
                None => index += 1,
                Some(step) => {
                    let ticket = self.polls.remove(index).ticket;
                    self.proceed(ticket, step);
                }
            }
        }
        self.polls
            .iter()
            .map(|poll| poll.deadline)
            .filter(|&deadline| deadline > now)
            .min()
    }

    fn finish(&mut self, ticket: Ticket, outcome: Result<Reply>) {
        self.send(&ticket.caller, &outcome, ticket.urgent);
        if let Some(key) = ticket.key {
            let answer = Rc::new(outcome);
            for caller in self.replies.finish(key, &answer) {
                self.send(&caller, &answer, false);
            }
        }
    }

    fn send(&mut self, Caller { session, id }: &Caller, outcome: &Result<Reply>, urgent: bool) {
        if *session != self.session {
            return;
        }
        let error_text;
        let (field, value, payload) = match outcome {
            Ok(reply) => ("result", &reply.result, &reply.payload[..]),
            Err(error) => {
                error_text = Reply::new(error).result;
                ("error", &error_text, &[][..])
            }
        };
        // The session was borrowed from JSON text as it stood, so it needs no escaping.
        let header = format!(r#"{{"session":"{session}","id":{id},"{field}":{value}}}"#);
        self.channel
            .send(frame::encode(header.as_bytes(), payload), urgent);
    }
}
