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
use std::sync::Mutex;

const PATH: &str = "/etc/hosts";
const MARK: &str = " # set by Offshoot\n";
const LOCALHOST: &[u8] = b"127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";

#[derive(Default)]
pub struct Hosts {
    unwritten: Mutex<Option<String>>,
    /// Held while writing, so that `settle` returns only once the file is right.
    writer: Mutex<()>,
}

impl Hosts {
    pub fn announce(&self, hostname: &str) {
        *lock(&self.unwritten) = Some(hostname.into());
    }

    pub fn is_stale(&self) -> bool {
        lock(&self.unwritten).is_some()
    }

    /// Brings the file up to date. May block on the disk.
    pub fn settle(&self) {
        let _writing = lock(&self.writer);
        let hostname = lock(&self.unwritten).take();
        if let Some(Err(error)) = hostname.as_deref().map(rewrite) {
            crate::log(format_args!(
                "the hostname will not resolve: {}",
                error.message
            ));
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
