//! Works out exactly what to run, as whom and where.

use super::shell::{self, Env, Shell};
use super::spec::Spec;
use crate::accounts::User;
use crate::error::{Result, invalid};
use crate::grading::HIDDEN;
use crate::guest::Defaults;
use crate::wake::lock;
use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Plan {
    /// Where the program may be, in the order to try.
    pub candidates: Vec<CString>,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    pub cwd: PathBuf,
    /// The environment without the request's own variables.
    pub inherited_env: Env,
}

pub fn c_string(text: impl AsRef<OsStr>) -> Result<CString> {
    CString::new(text.as_ref().as_bytes()).map_err(|_| invalid("text cannot hold a NUL character"))
}

fn search(path: &OsStr, name: &str) -> Vec<PathBuf> {
    if name.is_empty() || name.contains('/') {
        return vec![name.into()];
    }
    std::env::split_paths(path)
        .map(|directory| directory.join(name))
        .collect()
}

/// The usual places come first, so that a shell which has broken its PATH can still mend it.
fn find_shell(path: &OsStr) -> Result<(&'static str, PathBuf)> {
    let find = |name| {
        let places = [OsStr::new("/bin:/usr/bin:/usr/local/bin"), path];
        let mut candidates = places.into_iter().flat_map(|path| search(path, name));
        candidates
            .find(|file| file.is_absolute() && file.is_file())
            .map(|file| (name, file))
    };
    ["bash", "sh"].into_iter().find_map(find).ok_or_else(|| {
        invalid("this image has neither bash nor sh, which scripts and named shells need")
    })
}

fn choose_cwd(
    spec: &Spec,
    defaults: &Defaults,
    user: &User,
    shell: Option<&Shell>,
) -> Result<PathBuf> {
    let remembered = shell.and_then(|shell| lock(&shell.0).cwd.clone());
    let base = remembered
        .clone()
        .unwrap_or_else(|| user.default_cwd(defaults.cwd.as_deref()));
    let cwd = user.resolve(spec.cwd.as_deref().unwrap_or(""), &base);
    // The hidden files are out of the agent's own sight, so only the child can tell.
    if cwd.is_dir() || (cwd.starts_with(HIDDEN) && Path::new(HIDDEN).is_dir()) {
        return Ok(cwd);
    }
    let missing = format!("the working directory {} does not exist", cwd.display());
    match shell.filter(|_| remembered.as_ref() == Some(&cwd)) {
        // Running this command somewhere else could do harm, so it is the next that does.
        Some(shell) => {
            lock(&shell.0).cwd = Some(user.default_cwd(defaults.cwd.as_deref()));
            Err(invalid(format_args!(
                "{missing} any more; the shell is back in the default one"
            )))
        }
        None => Err(invalid(missing)),
    }
}

impl Plan {
    pub fn new(
        spec: &Spec,
        defaults: &Defaults,
        user: &User,
        shell: Option<&Shell>,
    ) -> Result<Self> {
        let cwd = choose_cwd(spec, defaults, user, shell)?;
        let mut inherited_env = Env::from([
            ("PATH".into(), DEFAULT_PATH.into()),
            ("HOME".into(), user.home.clone().into()),
            ("USER".into(), user.name.clone().into()),
            ("LOGNAME".into(), user.name.clone().into()),
        ]);
        inherited_env.extend(
            defaults
                .env
                .iter()
                .map(|(name, value)| (name.into(), value.into())),
        );
        if let Some(shell) = shell {
            shell.apply_changes(&mut inherited_env);
        }
        let mut env: std::collections::BTreeMap<&OsStr, &OsStr> = inherited_env
            .iter()
            .map(|(name, value)| (&**name, &**value))
            .collect();
        if spec.pty.is_some() {
            env.entry("TERM".as_ref())
                .or_insert("xterm-256color".as_ref());
        }
        env.extend(
            spec.env
                .iter()
                .map(|(name, value)| (OsStr::new(name), OsStr::new(value))),
        );
        let path = env
            .get(OsStr::new("PATH"))
            .copied()
            .unwrap_or(DEFAULT_PATH.as_ref());

        let words = spec
            .argv
            .iter()
            .flatten()
            .chain(&spec.script)
            .map(String::as_str);
        let wrapper = shell.map(|_| shell::wrapper(spec.script.is_some()));
        let (candidates, lead) = match (&spec.argv, &wrapper) {
            (Some(argv), None) => (search(path, &argv[0]), vec![]),
            (_, wrapper) => {
                let (name, file) = find_shell(path)?;
                let wrapped = wrapper.iter().flat_map(|text| [text, name]);
                (
                    vec![file],
                    [name, "-c", "--"].into_iter().chain(wrapped).collect(),
                )
            }
        };
        let variable =
            |(name, value): (&&OsStr, &&OsStr)| c_string([*name, *value].join("=".as_ref()));
        Ok(Self {
            candidates: candidates.iter().map(c_string).collect::<Result<_>>()?,
            argv: lead
                .into_iter()
                .chain(words)
                .map(c_string)
                .collect::<Result<_>>()?,
            env: env.iter().map(variable).collect::<Result<_>>()?,
            cwd,
            inherited_env,
        })
    }

    /// The exit code and the complaint that a shell has when it cannot run the program.
    pub fn explain(&self, errno: i32) -> (i32, String) {
        let name = self.argv[0].to_string_lossy();
        let exists = |file: &CString| {
            self.cwd
                .join(Path::new(OsStr::from_bytes(file.as_bytes())))
                .is_file()
        };
        let cause = match errno {
            libc::ENOENT if self.candidates.iter().any(exists) => {
                "its interpreter is missing".into()
            }
            libc::ENOENT if !name.contains('/') => "command not found".into(),
            _ => std::io::Error::from_raw_os_error(errno).to_string(),
        };
        let cause = cause.split(" (os error").next().unwrap_or_default();
        (
            if errno == libc::ENOENT { 127 } else { 126 },
            format!("{name}: {cause}\n"),
        )
    }
}
