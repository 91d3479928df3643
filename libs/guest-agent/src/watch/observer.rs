//! Turns inotify's events into a watch's log.

use super::Watch;
use crate::error::{Code, Context, Result};
use crate::wake::{Bell, lock, wait_for};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// A rename shows as `rename` of the old path, then `create` of the new one.
const KINDS: [(ReadFlags, &str); 5] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), "create"),
    (ReadFlags::MODIFY, "write"),
    (ReadFlags::DELETE.union(ReadFlags::DELETE_SELF), "remove"),
    (ReadFlags::MOVED_FROM.union(ReadFlags::MOVE_SELF), "rename"),
    (ReadFlags::ATTRIB, "chmod"),
];

pub struct Observer<'a> {
    watch: &'a Watch,
    root: PathBuf,
    inotify: OwnedFd,
    paths: BTreeMap<i32, PathBuf>,
}

impl<'a> Observer<'a> {
    pub fn new(watch: &'a Watch, root: PathBuf) -> Result<Self> {
        let inotify =
            inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).context("inotify")?;
        let mut observer = Self {
            watch,
            root: root.clone(),
            inotify,
            paths: BTreeMap::new(),
        };
        observer.follow(root, false)?;
        Ok(observer)
    }

    fn log(&self, event: Option<(&str, &Path)>) {
        lock(&self.watch.log).push(event);
    }

    /// Watches a tree. What is already in a new directory has had no event, so it gets one here.
    fn follow(&mut self, top: PathBuf, is_new: bool) -> Result<()> {
        let wanted = KINDS.iter().fold(0, |bits, (flags, _)| bits | flags.bits());
        let mut waiting = vec![top];
        while let Some(path) = waiting.pop() {
            let id = match inotify::add_watch(
                &self.inotify,
                &path,
                WatchFlags::from_bits_retain(wanted),
            ) {
                Err(Errno::NOSPC) => {
                    return Err(Code::LimitExceeded.because("too many directories to watch"));
                }
                // It has vanished since it was seen.
                Err(_) if path != self.root => continue,
                added => added.context(path.display())?,
            };
            if self.watch.start.recursive {
                for entry in std::fs::read_dir(&path).into_iter().flatten().flatten() {
                    if is_new {
                        self.log(Some(("create", &entry.path())));
                    }
                    if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                        waiting.push(entry.path());
                    }
                }
            }
            self.paths.insert(id, path);
        }
        Ok(())
    }

    fn forget(&mut self, top: &Path) {
        self.paths.retain(|&id, path| {
            let inside = path.starts_with(top);
            if inside {
                // The kernel may have dropped it already.
                let _ = inotify::remove_watch(&self.inotify, id);
            }
            !inside
        });
    }

    /// Logs events until the watch is stopped, ringing `news` after each batch.
    pub fn run(mut self, news: &Bell) -> Result<()> {
        lock(&self.watch.log).started = true;
        loop {
            news.ring();
            let mut fds = [
                PollFd::new(&self.watch.stop, PollFlags::IN),
                PollFd::new(&self.inotify, PollFlags::IN),
            ];
            wait_for(&mut fds, None);
            if !fds[0].revents().is_empty() {
                return Ok(());
            }
            let mut buffer = [MaybeUninit::uninit(); 8192];
            let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
            let mut batch = Vec::new();
            while let Ok(event) = reader.next() {
                let name = event
                    .file_name()
                    .map(|name| OsStr::from_bytes(name.to_bytes()).to_owned());
                batch.push((event.wd(), event.events(), name));
                if reader.is_buffer_empty() {
                    break;
                }
            }
            for (id, flags, name) in batch {
                self.notice(id, flags, name.as_deref());
            }
        }
    }

    fn notice(&mut self, id: i32, flags: ReadFlags, name: Option<&OsStr>) {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            self.log(None);
            // Directories made meanwhile need watching. If that fails, the loss is logged already.
            let _ = self.follow(self.root.clone(), false);
        } else if flags.contains(ReadFlags::IGNORED) {
            self.paths.remove(&id);
        }
        let kind = KINDS.iter().find(|(wanted, _)| flags.intersects(*wanted));
        let (Some(&(_, kind)), Some(base)) = (kind, self.paths.get(&id)) else {
            return;
        };
        let path = match name {
            Some(name) => base.join(name),
            None if *base == self.root => base.clone(),
            // Its parent reports the same.
            None => return,
        };
        self.log(Some((kind, &path)));
        if self.watch.start.recursive && flags.contains(ReadFlags::ISDIR) && name.is_some() {
            if kind == "rename" {
                self.forget(&path);
            } else if kind == "create" && self.follow(path, true).is_err() {
                self.log(None);
            }
        }
    }
}
