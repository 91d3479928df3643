//! What the agent's program does when a command runs it as `/proc/1/exe TOOL ...`.

mod pack;
mod receive;
mod root_view;
mod settle;
mod survey;
mod tar;
mod unpack;

use crate::error::{Result, invalid};
use crate::modules;
use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

/// The agent's program, for root in any image.
pub const PROGRAM: &str = "/proc/1/exe";
pub const SETTLE: &str = "settle";
pub const SURVEY: &str = "survey";
pub const CONTENTS: &str = "contents";

/// Runs the tool that the command line names, and gives its exit code. None if it names none.
pub fn run(line: &[OsString]) -> Option<i32> {
    let (name, words) = match line {
        [program, words @ ..] if program == modules::HELPER => ("modprobe", words),
        [_, name, words @ ..] => (name.to_str()?, words),
        _ => return None,
    };
    let result = match name {
        "pack" => pack::run(words),
        "unpack" => unpack::run(words),
        "receive" => receive::run(words),
        SETTLE => settle::run(words),
        SURVEY => survey::survey(words),
        CONTENTS => survey::contents(words),
        "modprobe" if words.iter().any(|word| word == "-q") => {
            return Some(modules::probe(words).is_err().into());
        }
        "modprobe" => modules::probe(words),
        _ => return None,
    };
    let Err(error) = result else { return Some(0) };
    // The exit code says it too.
    let _ = std::io::stderr().write_all(format!("{name}: {}\n", error.message).as_bytes());
    Some(1)
}

/// Parses one path, followed by any of the named options with their values.
fn path_and_options<const N: usize>(
    words: &[OsString],
    names: [&str; N],
) -> Result<(PathBuf, [Option<OsString>; N])> {
    let (path, options) = words
        .split_first()
        .filter(|(path, _)| !path.is_empty())
        .ok_or_else(|| invalid("a path is missing"))?;
    let mut values = [const { None }; N];
    for option in options.chunks(2) {
        let name = &option[0];
        let index = names.iter().position(|known| name == known);
        let index = index.ok_or_else(|| invalid(format_args!("there is no option {name:?}")))?;
        let value = option.get(1).cloned();
        values[index] = Some(value.ok_or_else(|| invalid(format_args!("{name:?} needs a value")))?);
    }
    Ok((std::path::absolute(path).unwrap_or(path.into()), values))
}
