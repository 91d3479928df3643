//! Named shells. Each command gets a fresh shell process, which reports its working directory and
//! environment as it ends by running the agent's own program.

use super::record::Command;
use crate::wake::lock;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

pub const REPORT_ARGUMENT: &str = "report-shell-state";
/// Numbers that scripts do not pick: the file for the report, and the program that writes it.
pub const REPORT_FD: RawFd = 57;
pub const PROGRAM_FD: RawFd = 58;
/// Asks a shell to report and leave.
pub const LEAVE_SIGNAL: i32 = libc::SIGPWR;
/// All that the kernel passes to a program by default.
const MAX_REPORT_BYTES: u64 = 2 << 20;
/// Every shell process sets these anew.
const TRANSIENT: [&str; 2] = ["_", "SHLVL"];

pub type Env = BTreeMap<OsString, OsString>;

/// Shell text that runs its first argument as a script, or else all of them as literal words.
///
/// The report is made after the command, for scripts that set an EXIT trap of their own, and in
/// the trap, for those that exit. It is one line, so that a script's line numbers are right.
pub fn wrapper(is_script: bool) -> String {
    let body = if is_script {
        r#"__offshoot=$1; shift; eval "$__offshoot""#
    } else {
        r#""$@""#
    };
    format!(
        "__offshoot_end() {{ set -- $?; set +aeux; \
         [ \"$__offshoot_done\" ] || /proc/self/fd/{PROGRAM_FD} {REPORT_ARGUMENT}; \
         __offshoot_done=1; return $1; }}; \
         trap '{{ __offshoot_end; }} 2>/dev/null' EXIT; trap 'exit 137' {LEAVE_SIGNAL}; \
         {body}; {{ __offshoot_end; }} 2>/dev/null"
    )
}

/// Runs as a child of the ending shell: writes the directory and each variable, each ended by a
/// NUL, and one more NUL to show that the report is whole.
pub fn report_shell_state() -> io::Result<()> {
    let cwd = std::env::current_dir().map(OsString::from);
    let mut report = cwd.or_else(|error| std::env::var_os("PWD").ok_or(error))?;
    for (name, value) in std::env::vars_os() {
        report.extend([OsStr::new("\0"), &name, OsStr::new("="), &value]);
    }
    report.push("\0\0");
    // SAFETY: this process inherited the number and uses it nowhere else; if it is closed, the
    // calls below fail and no other file can have taken it.
    let file = std::mem::ManuallyDrop::new(unsafe { File::from_raw_fd(REPORT_FD) });
    file.set_len(0)?;
    file.write_all_at(report.as_bytes(), 0)
}

fn parse_report(report: &[u8]) -> Option<(PathBuf, Env)> {
    let mut fields = report.strip_suffix(b"\0\0")?.split(|&byte| byte == 0);
    let cwd = PathBuf::from(OsStr::from_bytes(fields.next()?));
    let variables = fields.filter_map(|field| {
        let (name, value) = field.split_at(memchr::memchr(b'=', field).filter(|&at| at > 0)?);
        Some((
            OsStr::from_bytes(name).into(),
            OsStr::from_bytes(&value[1..]).into(),
        ))
    });
    cwd.is_absolute().then(|| (cwd, variables.collect()))
}

#[derive(Default)]
pub struct Shell(pub Mutex<ShellState>);

#[derive(Default)]
pub struct ShellState {
    /// Its unfinished commands; the first one's turn has come.
    pub turns: VecDeque<Arc<Command>>,
    pub cwd: Option<PathBuf>,
    /// Only what commands changed (None is unset), so that a clone sees its own identity's values.
    changes: BTreeMap<OsString, Option<OsString>>,
}

impl Shell {
    pub fn apply_changes(&self, env: &mut Env) {
        for (name, value) in &lock(&self.0).changes {
            match value {
                Some(value) => env.insert(name.clone(), value.clone()),
                None => env.remove(name),
            };
        }
    }

    /// Takes over what a command left. With no whole report, the shell stays as it was.
    pub fn absorb(&self, report: &File, before: &Env) {
        let length = report
            .metadata()
            .map_or(0, |found| found.len())
            .min(MAX_REPORT_BYTES);
        let mut bytes = vec![0; length as usize];
        let read = report.read_exact_at(&mut bytes, 0).ok();
        let Some((cwd, after)) = read.and_then(|()| parse_report(&bytes)) else {
            return;
        };
        let mut state = lock(&self.0);
        state.cwd = Some(cwd);
        for name in before.keys().chain(after.keys()) {
            if before.get(name) != after.get(name) && !TRANSIENT.iter().any(|other| name == other) {
                state.changes.insert(name.clone(), after.get(name).cloned());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded::Seeded;

    #[test]
    fn only_a_whole_report_counts() {
        let report = b"/tmp\0A=b=\n\xff\0EMPTY=\0\0";
        let (cwd, env) = parse_report(report).unwrap();
        assert_eq!((cwd, env.len()), ("/tmp".into(), 2));
        assert_eq!(env[OsStr::new("A")].as_bytes(), b"b=\n\xff");
        assert!((0..report.len()).all(|cut| parse_report(&report[..cut]).is_none()));
    }

    #[test]
    fn fuzzed_reports_give_only_usable_variables() {
        let mut random = Seeded(5);
        let parsed = (0..20_000).filter_map(|_| parse_report(&random.bytes(20, b"/a=\0\0")));
        let names: Vec<_> = parsed.flat_map(|(_, env)| env.into_keys()).collect();
        assert!(!names.is_empty());
        assert!(
            names
                .iter()
                .all(|name| !name.is_empty() && !name.as_bytes().contains(&b'='))
        );
    }
}
