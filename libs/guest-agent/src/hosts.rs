//! Keeps the hostname resolvable through one marked line of /etc/hosts.
//!
//! The file stays on disk, because a mount over it would break `sed -i` and every editor that
//! renames. So `hello` only notes the name, and it is written before anything can look.

use crate::error::{Context, Result};
use crate::files::{open_regular, read_small};
use crate::wake::lock;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

const PATH: &str = "/etc/hosts";
const MARK: &str = " # set by Offshoot\n";
const LOCALHOST: &[u8] = b"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";
/// A disk that hangs the writer must not hang everyone behind it too.
const WRITER_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Hosts {
    state: Mutex<State>,
    written: Condvar,
}

#[derive(Default)]
struct State {
    unwritten: Option<String>,
    writing: bool,
}

impl Hosts {
    pub fn announce(&self, hostname: &str) {
        lock(&self.state).unwritten = Some(hostname.into());
    }

    pub fn is_stale(&self) -> bool {
        lock(&self.state).unwritten.is_some()
    }

    /// Brings the file up to date, or waits for the thread that does. May block on the disk.
    pub fn settle(&self) {
        let waited = self
            .written
            .wait_timeout_while(lock(&self.state), WRITER_WAIT, |s| s.writing);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if state.writing {
            return;
        }
        while let Some(hostname) = state.unwritten.take() {
            state.writing = true;
            drop(state);
            if let Err(error) = rewrite(&hostname) {
                crate::log(format_args!(
                    "the hostname will not resolve: {}",
                    error.message
                ));
            }
            state = lock(&self.state);
            state.writing = false;
            self.written.notify_all();
        }
    }
}

fn rewrite(hostname: &str) -> Result<()> {
    let old = read_small(PATH)?;
    let new = with_hostname(&old, hostname);
    if new == old {
        return Ok(());
    }
    let file = open_regular(Path::new(PATH), File::options().write(true).create(true))?;
    file.write_all_at(&new, 0)
        .and_then(|()| file.set_len(new.len() as u64))
        .context(PATH)
}

fn with_hostname(old: &[u8], hostname: &str) -> Vec<u8> {
    let lines = if old.is_empty() { LOCALHOST } else { old }.split_inclusive(|&byte| byte == b'\n');
    let mut new = lines
        .filter(|line| !line.ends_with(MARK.as_bytes()))
        .collect::<Vec<_>>()
        .concat();
    if hostname != "localhost" {
        if new.last().is_some_and(|&byte| byte != b'\n') {
            new.push(b'\n');
        }
        new.extend(format!("127.0.1.1\t{hostname}{MARK}").bytes());
    }
    new
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replaces_its_own_line_and_keeps_the_rest() {
        let mut edited = with_hostname(b"10.0.0.1 db", "parent");
        edited.extend(b"10.0.0.2 cache\r\n");
        assert_eq!(
            String::from_utf8(with_hostname(&edited, "child")).unwrap(),
            "10.0.0.1 db\n10.0.0.2 cache\r\n127.0.1.1\tchild # set by Offshoot\n"
        );
    }

    #[test]
    fn gives_an_empty_image_a_localhost() {
        assert_eq!(with_hostname(b"", "localhost"), LOCALHOST);
    }
}
