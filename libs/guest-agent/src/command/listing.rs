//! `command.list`, whose reply has to fit one frame whatever the commands were.

use super::record::Command;
use super::spec::Spec;
use crate::step::Reply;
use crate::wake::lock;
use serde_json::json;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Of arguments and variables, for each command.
const MAX_WORDS_BYTES: usize = 8 << 10;
/// Once the reply is this large, further commands come without arguments and variables.
const DETAIL_BYTES: usize = 512 << 10;
const MAX_REPLY_BYTES: usize = 1000 << 10;

pub struct Listing {
    argv: Vec<String>,
    env: BTreeMap<String, String>,
    clipped: bool,
    tag: Option<String>,
    shell: Option<String>,
    /// As asked for at first, then as resolved.
    pub user: String,
    pub cwd: String,
}

impl Listing {
    pub fn new(spec: &Spec) -> Self {
        let script = spec.script.iter().flat_map(|script| ["sh", "-c", script]);
        let words = spec.argv.iter().flatten().map(String::as_str).chain(script);
        let mut bytes = 0;
        let mut fits = |length: usize| {
            bytes += length + size_of::<String>();
            bytes <= MAX_WORDS_BYTES
        };
        let argv = words
            .take_while(|word| fits(word.len()))
            .map(String::from)
            .collect();
        let env = spec
            .env
            .iter()
            .take_while(|(name, value)| fits(name.len() + value.len()));
        Self {
            argv,
            env: env
                .map(|(name, value)| (name.clone(), value.clone()))
                .collect(),
            clipped: bytes > MAX_WORDS_BYTES,
            tag: spec.tag.clone(),
            shell: spec.shell.clone(),
            user: spec.user.clone().unwrap_or_default(),
            cwd: spec.cwd.clone().unwrap_or_default(),
        }
    }
}

/// Lists as many as fit, in the order given.
pub fn list(commands: &[Arc<Command>]) -> Reply {
    let mut items = Vec::new();
    let mut bytes = 0;
    for command in commands {
        let state = lock(&command.state);
        let Some(listing) = &state.listing else {
            continue;
        };
        let detailed = bytes < DETAIL_BYTES;
        let item = json!({
            "id": command.id,
            "pid": state.raw_pid(),
            "argv": if detailed { json!(listing.argv) } else { json!([]) },
            "env": if detailed { json!(listing.env) } else { json!({}) },
            "clipped": listing.clipped || !detailed,
            "tag": listing.tag,
            "shell": listing.shell,
            "user": listing.user,
            "cwd": listing.cwd,
            "pty": state.size.is_some(),
            "stdoutBytes": state.streams[0].total,
            "stderrBytes": state.streams[1].total,
            "exit": state.exit(),
        })
        .to_string();
        bytes += item.len() + 1;
        if bytes > MAX_REPLY_BYTES {
            break;
        }
        items.push(item);
    }
    Reply {
        result: format!(r#"{{"commands":[{}]}}"#, items.join(",")),
        payload: Vec::new(),
    }
}
