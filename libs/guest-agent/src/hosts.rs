//! Keeps `localhost` and the hostname resolvable through marked lines of /etc/hosts.
//!
//! The file stays on disk, because a mount over it would break `sed -i` and every editor that
//! renames.

use crate::error::{Context, Result};
use crate::files::{ensure_file, open_regular, read_small};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

const PATH: &str = "/etc/hosts";
const MARK: &str = " # set by Offshoot\n";
const LOCALHOST: [&str; 2] = [
    "127.0.0.1\tlocalhost",
    "::1\tlocalhost ip6-localhost ip6-loopback",
];

/// With no hostname, leaves only the image's own lines.
pub fn rewrite(hostname: Option<&str>) -> Result<()> {
    let old = match read_small(PATH) {
        // What cannot be read has never been given a line.
        Err(_) if hostname.is_none() => return Ok(()),
        read => read?,
    };
    let own = without_marked(&old);
    let new = hostname.map_or(own.clone(), |hostname| with_names(own, hostname));
    if new == old {
        return Ok(());
    }
    ensure_file(Path::new(PATH)).context(PATH)?;
    let file = open_regular(Path::new(PATH), File::options().write(true))?;
    file.write_all_at(&new, 0)
        .and_then(|()| file.set_len(new.len() as u64))
        .context(PATH)
}

fn without_marked(text: &[u8]) -> Vec<u8> {
    let lines = text.split_inclusive(|&byte| byte == b'\n');
    let own: Vec<_> = lines.filter(|l| !l.ends_with(MARK.as_bytes())).collect();
    own.concat()
}

fn with_names(mut text: Vec<u8>, hostname: &str) -> Vec<u8> {
    let has_localhost = String::from_utf8_lossy(&text).lines().any(|line| {
        let entry = line.split('#').next().unwrap_or(line);
        entry.split_whitespace().any(|word| word == "localhost")
    });
    let own_name = (hostname != "localhost").then(|| format!("127.0.1.1\t{hostname}"));
    let missing = LOCALHOST.into_iter().filter(|_| !has_localhost);
    for line in missing.chain(own_name.as_deref()) {
        if text.last().is_some_and(|&byte| byte != b'\n') {
            text.push(b'\n');
        }
        text.extend(line.bytes().chain(MARK.bytes()));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replaces_its_own_line_and_keeps_the_rest() {
        let mut edited = with_names(b"::1 localhost".into(), "parent");
        edited.extend(b"10.0.0.2 cache\r\n");
        assert_eq!(
            String::from_utf8(with_names(without_marked(&edited), "child")).unwrap(),
            "::1 localhost\n10.0.0.2 cache\r\n127.0.1.1\tchild # set by Offshoot\n"
        );
    }

    #[test]
    fn lends_a_localhost_to_an_image_that_has_none() {
        for own in ["", "# localhost\n10.0.0.1 db\n"] {
            let text = with_names(own.into(), "localhost");
            assert!(text.starts_with(format!("{own}127.0.0.1\tlocalhost ").as_bytes()));
            assert_eq!(without_marked(&text), own.as_bytes());
        }
    }
}
