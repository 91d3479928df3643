//! Remembers what keyed requests answered, so that a repeat does not run again.

use crate::error::Result;
use crate::step::Reply;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

/// Twice as many as a client has in flight.
const MAX_REPLIES: usize = 2048;
const MAX_BYTES: usize = 4 << 20;

pub type Answer = Rc<Result<Reply>>;

/// Whom to answer.
#[derive(Clone, Debug, PartialEq)]
pub struct Caller {
    pub session: Rc<str>,
    pub id: u64,
}

pub enum Claim {
    /// The request is new, and `finish` must follow.
    First,
    /// The first is still running, and this caller is answered with it.
    Joined,
    Answered(Answer),
}

#[derive(Default)]
pub struct Replies {
    /// The callers that joined each running request.
    running: BTreeMap<String, Vec<Caller>>,
    answered: BTreeMap<String, Answer>,
    oldest_first: VecDeque<(String, usize)>,
    bytes: usize,
}

impl Replies {
    pub fn claim(&mut self, key: &str, caller: &Caller) -> Claim {
        if let Some(answer) = self.answered.get(key) {
            return Claim::Answered(answer.clone());
        }
        let Some(joined) = self.running.get_mut(key) else {
            self.running.insert(key.into(), Vec::new());
            return Claim::First;
        };
        joined.retain(|other| other.session == caller.session && other.id != caller.id);
        if joined.len() >= MAX_REPLIES {
            joined.remove(0);
        }
        joined.push(caller.clone());
        Claim::Joined
    }

    /// Returns the callers that joined.
    pub fn finish(&mut self, key: String, answer: &Answer) -> Vec<Caller> {
        let joined = self.running.remove(&key).unwrap_or_default();
        // A request that failed may be tried again under its key.
        let Ok(reply) = &**answer else { return joined };
        let bytes = 2 * key.len() + reply.result.len() + reply.payload.len();
        self.bytes += bytes;
        self.answered.insert(key.clone(), answer.clone());
        self.oldest_first.push_back((key, bytes));
        while self.oldest_first.len() > MAX_REPLIES || self.bytes > MAX_BYTES {
            let Some((key, bytes)) = self.oldest_first.pop_front() else {
                break;
            };
            self.answered.remove(&key);
            self.bytes -= bytes;
        }
        joined
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn caller(id: u64) -> Caller {
        Caller {
            session: "s".into(),
            id,
        }
    }

    #[test]
    fn a_repeat_joins_the_first_or_gets_its_answer() {
        let mut replies = Replies::default();
        assert!(matches!(replies.claim("k", &caller(1)), Claim::First));
        assert!(matches!(replies.claim("k", &caller(2)), Claim::Joined));
        assert!(matches!(replies.claim("k", &caller(2)), Claim::Joined));
        assert_eq!(
            replies.finish("k".into(), &Rc::new(Ok(Reply::empty()))),
            [caller(2)]
        );
        assert!(matches!(replies.claim("k", &caller(3)), Claim::Answered(_)));
    }

    #[test]
    fn forgets_the_oldest() {
        let mut replies = Replies::default();
        for key in 0..=MAX_REPLIES {
            replies.finish(key.to_string(), &Rc::new(Ok(Reply::empty())));
        }
        assert!(matches!(replies.claim("0", &caller(1)), Claim::First));
        assert!(matches!(replies.claim("1", &caller(1)), Claim::Answered(_)));
    }
}
