//! What `command.start` asks for.

use crate::error::{Code, Result, invalid};
use crate::step::{check_chunk, check_id};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

/// The kernel's limit on one argument or variable, less its terminator.
const MAX_WORD_BYTES: usize = (128 << 10) - 1;

#[derive(Clone, Copy, Deserialize, Hash, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Stdin {
    Closed,
    Open,
}

#[derive(Clone, Copy, Deserialize, Hash)]
#[serde(deny_unknown_fields)]
pub struct Size {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Spec {
    pub id: String,
    pub argv: Option<Vec<String>>,
    pub script: Option<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    pub user: Option<String>,
    pub timeout_ms: Option<u64>,
    pub stdin: Stdin,
    pub pty: Option<Size>,
    pub shell: Option<String>,
    #[serde(default)]
    pub lossless: bool,
    pub tag: Option<String>,
    #[serde(default)]
    pub wait_ms: u64,
    pub max_bytes: Option<usize>,
}

fn check_word(what: &str, bytes: usize, text: &str) -> Result<()> {
    if bytes > MAX_WORD_BYTES {
        return Err(Code::LimitExceeded.because(format_args!("{what} must be under 128 KiB")));
    }
    if text.contains('\0') {
        return Err(invalid(format_args!("{what} cannot hold a NUL character")));
    }
    Ok(())
}

pub fn check_env(env: &BTreeMap<String, String>) -> Result<()> {
    env.iter().try_for_each(|(name, value)| {
        if name.is_empty() || name.contains(['=', '\0']) {
            return Err(invalid(format_args!(
                "{name:?} cannot name an environment variable"
            )));
        }
        check_word(
            "an environment variable",
            name.len() + 1 + value.len(),
            value,
        )
    })
}

impl Spec {
    pub fn is_settle(&self) -> bool {
        let words = [crate::tools::PROGRAM, crate::tools::SETTLE];
        self.argv.as_ref().is_some_and(|argv| *argv == words)
    }

    /// Whether it must find the image without the agent's own additions.
    pub fn needs_bare_image(&self) -> bool {
        use crate::tools::{CONTENTS, PROGRAM, SURVEY};
        let reads = |argv: &[String]| matches!(argv, [program, tool, _] if program == PROGRAM && [SURVEY, CONTENTS].contains(&&**tool));
        self.is_settle() || self.argv.as_deref().is_some_and(reads)
    }

    pub fn check(&self) -> Result<()> {
        check_id(&self.id)?;
        self.shell.as_deref().map_or(Ok(()), check_id)?;
        check_chunk(self.max_bytes.unwrap_or(0))?;
        check_env(&self.env)?;
        match (&self.argv, &self.script) {
            (Some(argv), None) if argv.is_empty() => Err(invalid("argv is empty")),
            (Some(argv), None) => argv
                .iter()
                .try_for_each(|w| check_word("an argument", w.len(), w)),
            (None, Some(script)) => check_word("a script", script.len(), script),
            _ => Err(invalid("give exactly one of argv and script")),
        }
    }

    /// Covers all that decides what runs, and not how the caller waits for it.
    pub fn fingerprint(&self, input: &[u8]) -> u64 {
        let mut hasher = DefaultHasher::new();
        (
            &self.argv,
            &self.script,
            &self.env,
            &self.cwd,
            &self.user,
            input,
        )
            .hash(&mut hasher);
        (
            self.timeout_ms,
            self.stdin,
            self.pty,
            &self.shell,
            self.lossless,
            &self.tag,
        )
            .hash(&mut hasher);
        hasher.finish()
    }
}
