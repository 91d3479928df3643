//! The FUSE front end: one mount, with a file for each export.
//!
//! It speaks the kernel's protocol itself because its pool of workers must grow: with a fixed
//! one, enough exports waiting on storage would stall the page faults of all the others.

mod caller;
mod mount;
mod requests;

pub use mount::clear_stale;

use super::{Device, FrontEnd, Graft};
use crate::bytes::{put, u32_at, u64_at};
use crate::error::{Context, Result, log, log_failure};
use crate::export::{Export, Wait};
use crate::locks::{exclusive, shared};
use crate::{BLOCK, random};
use requests::{IN_HEADER, MAX_TRANSFER, OUT_HEADER};
use rustix::mount::OpenTreeFlags;
use std::cell::Cell;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, RwLock};
use std::thread;

const ROOT: u64 = 1;
const NOTIFY_INVAL_INODE: i32 = 2;
const NOTIFY_INVAL_ENTRY: i32 = 3;
const MAX_IDLE_WORKERS: usize = 8;
const MAX_WORKERS: usize = 1024;

#[derive(Default)]
struct Table {
    /// Node ids are never reused, so a file that outlives its export reaches no other.
    issued: u64,
    nodes: HashMap<Vec<u8>, u64>,
    exports: HashMap<u64, Arc<Export>>,
}

#[derive(Default)]
struct Files(RwLock<Table>);

impl Files {
    fn by_node(&self, node: u64) -> Option<Arc<Export>> {
        shared(&self.0).exports.get(&node).cloned()
    }

    fn by_name(&self, name: &[u8]) -> Option<(u64, Arc<Export>)> {
        let node = *shared(&self.0).nodes.get(name)?;
        Some((node, self.by_node(node)?))
    }

    fn add(&self, name: &[u8], export: Arc<Export>) {
        let mut table = exclusive(&self.0);
        table.issued += 1;
        let node = ROOT + table.issued;
        table.nodes.insert(name.into(), node);
        table.exports.insert(node, export);
    }

    fn remove(&self, name: &[u8]) {
        let mut table = exclusive(&self.0);
        if let Some(node) = table.nodes.remove(name) {
            table.exports.remove(&node);
        }
    }
}

struct Session {
    kernel: File,
    files: Files,
    workers: AtomicUsize,
    idle_workers: AtomicUsize,
}

impl Session {
    fn add_worker(self: &Arc<Self>) -> Result<()> {
        let counters = [&self.workers, &self.idle_workers];
        counters
            .iter()
            .for_each(|count| _ = count.fetch_add(1, SeqCst));
        let session = self.clone();
        let started = thread::Builder::new()
            .name("fuse".into())
            .spawn(move || session.work());
        if started.is_err() {
            counters
                .iter()
                .for_each(|count| _ = count.fetch_sub(1, SeqCst));
        }
        started.map(drop).context("start a FUSE worker")
    }

    /// The thread that reads a request also answers it, having made sure that another listens.
    fn work(self: Arc<Self>) {
        let mut buffer = vec![0; MAX_TRANSFER + BLOCK];
        loop {
            let len = match (&self.kernel).read(&mut buffer) {
                Ok(len) if len >= IN_HEADER => len,
                Ok(_) => continue,
                Err(error) => match error.raw_os_error() {
                    Some(libc::EINTR | libc::ENOENT | libc::EAGAIN) => continue,
                    Some(libc::ENODEV | libc::ECONNABORTED) => return,
                    _ => return log(format_args!("cannot read a FUSE request: {error}")),
                },
            };
            if self.idle_workers.fetch_sub(1, SeqCst) == 1
                && self.workers.load(SeqCst) < MAX_WORKERS
            {
                log_failure(self.add_worker());
            }
            let unique = u64_at(&buffer, 8);
            let written = requests::write_range(&buffer);
            let outcome = self.answer(&mut buffer, len);
            match outcome {
                Some(Ok(len)) => self.send(unique, 0, &mut buffer[..OUT_HEADER + len]),
                Some(Err(errno)) => self.send(unique, -errno, &mut buffer[..OUT_HEADER]),
                None => {}
            }
            if let (Some(Err(libc::EROFS)), Some(range)) = (outcome, written) {
                // The kernel copies a write into memory's shared cache before it asks us, and may
                // leave it there. Only after the reply, since the writer can hold those pages.
                let fields = range.map(u64::to_le_bytes);
                self.send(
                    0,
                    NOTIFY_INVAL_INODE,
                    &mut [&[0; OUT_HEADER], fields.as_flattened()].concat(),
                );
            }
            let stay = |idle| (idle < MAX_IDLE_WORKERS).then_some(idle + 1);
            if self
                .idle_workers
                .fetch_update(SeqCst, SeqCst, stay)
                .is_err()
            {
                self.workers.fetch_sub(1, SeqCst);
                return;
            }
        }
    }

    /// While a request waits for the supplier, its worker does not count towards the pool's limit.
    fn answer(self: &Arc<Self>, buffer: &mut [u8], len: usize) -> Option<requests::Outcome> {
        let (thread, waited) = (u32_at(buffer, 32), Cell::new(false));
        let gone = || {
            if waited.replace(true) {
                return caller::is_being_killed(thread);
            }
            self.workers.fetch_sub(1, SeqCst);
            if self.idle_workers.load(SeqCst) == 0 {
                log_failure(self.add_worker());
            }
            false
        };
        let outcome = requests::answer(&self.files, buffer, len, Wait::Unless(&gone));
        self.workers.fetch_add(waited.get().into(), SeqCst);
        outcome
    }

    /// Fills in the header at the start of `message` and sends it.
    fn send(&self, unique: u64, status: i32, message: &mut [u8]) {
        put(message, 0, (message.len() as u32).to_le_bytes());
        put(message, 4, status.to_le_bytes());
        put(message, 8, unique.to_le_bytes());
        match (&self.kernel).write(message) {
            // The request was withdrawn, the name was not cached, or the mount is gone.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV)) => {}
            sent => log_failure(sent.context("answer a FUSE request")),
        }
    }
}

pub struct Fuse {
    folder: PathBuf,
    session: Arc<Session>,
}

impl Fuse {
    pub fn start(folder: &Path) -> Result<Self> {
        let session = Arc::new(Session {
            kernel: mount::mount(folder)?,
            files: Files::default(),
            workers: AtomicUsize::new(0),
            idle_workers: AtomicUsize::new(0),
        });
        let fuse = Self {
            folder: folder.into(),
            session,
        };
        fuse.session
            .add_worker()
            .inspect_err(|_| fuse.shut_down())?;
        Ok(fuse)
    }
}

impl FrontEnd for Fuse {
    fn publish(&self, export: Arc<Export>) -> Result<Arc<dyn Device>> {
        // Not the export's id, which appears in logs.
        let name = random::name()?;
        let read_only = export.is_memory();
        self.session.files.add(name.as_bytes(), export);
        Ok(Arc::new(FuseFile {
            path: self.folder.join(&name),
            name,
            read_only,
            session: self.session.clone(),
        }))
    }

    fn shut_down(&self) {
        log_failure(mount::unmount(&self.folder));
    }
}

struct FuseFile {
    path: PathBuf,
    name: String,
    read_only: bool,
    session: Arc<Session>,
}

impl Device for FuseFile {
    fn path(&self) -> &Path {
        &self.path
    }

    /// Disks bypass the page cache, so the kernel holds no writes.
    fn push_cache(&self) -> Result<()> {
        Ok(())
    }

    fn graft(&self) -> Result<Graft> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let tree = rustix::mount::open_tree(rustix::fs::CWD, &self.path, flags)
            .context("clone the export's mount")?;
        restrict(&tree, self.read_only).context("restrict the export's mount")?;
        Ok(Graft::File(tree))
    }

    /// Makes the kernel forget the name, which frees the cached pages once no one maps them.
    fn withdraw(&self) {
        self.session.files.remove(self.name.as_bytes());
        let fields = [ROOT, self.name.len() as u64].map(u64::to_le_bytes);
        let mut message = [
            &[0; OUT_HEADER],
            fields.as_flattened(),
            self.name.as_bytes(),
            b"\0",
        ]
        .concat();
        self.session.send(0, NOTIFY_INVAL_ENTRY, &mut message);
    }
}

/// Cuts a cloned mount off from its peers on the host and, if asked, makes it read-only.
fn restrict(tree: &OwnedFd, read_only: bool) -> io::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: if read_only {
            libc::MOUNT_ATTR_RDONLY
        } else {
            0
        },
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: 0,
    };
    let (tree, size) = (tree.as_raw_fd(), size_of_val(&attributes));
    // SAFETY: the path and the attributes outlive the call, which only reads `size` bytes of them.
    match unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree,
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &attributes,
            size,
        )
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
