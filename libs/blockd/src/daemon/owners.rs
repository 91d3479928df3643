//! The change of owner. A connection that says `own` supersedes all that came before it.
//!
//! The new owner must see a state that its predecessor's requests no longer change. So it waits for
//! those that alter an export, which are quick. Those that make something new may take minutes:
//! they run on, and what they made is removed.

use super::node::Node;
use super::protocol::{REVISION, Request};
use crate::error::{Code, Context, Error, Result, log_failure};
use crate::layer::files;
use crate::locks::{exclusive, lock, shared};
use crate::supply::{Notice, Supplier, owner};
use serde_json::{Value, json};
use std::io::BufRead;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, RwLock};
use std::time::{Duration, Instant};

struct Owner {
    /// The number of its connection.
    number: u64,
    left_at: Option<Instant>,
}

pub struct Owners {
    node: Arc<Node>,
    front_end: String,
    supplier: Option<Arc<Supplier>>,
    owner: Mutex<Owner>,
    /// Held by each request that alters an export.
    altering: RwLock<()>,
    /// The supplier's connection, and its number.
    supply: Mutex<Option<(u64, Arc<UnixStream>)>>,
    /// Keeps the lines of two writers to the supplier apart.
    telling: Mutex<()>,
}

/// Notes the end of a connection when it is dropped.
pub struct Presence<'a>(&'a Owners, u64);

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        let mut owner = lock(&self.0.owner);
        if owner.number == self.1 {
            owner.left_at = Some(Instant::now());
        }
    }
}

impl Owners {
    pub fn new(node: Arc<Node>, front_end: &str, supplier: Option<Arc<Supplier>>) -> Self {
        let left_at = Some(Instant::now());
        Self {
            node,
            front_end: front_end.into(),
            supplier,
            owner: Mutex::new(Owner { number: 0, left_at }),
            altering: RwLock::default(),
            supply: Mutex::default(),
            telling: Mutex::default(),
        }
    }

    pub fn presence(&self, number: u64) -> Presence<'_> {
        Presence(self, number)
    }

    /// `None` while an owner is connected.
    pub fn alone_for(&self) -> Option<Duration> {
        lock(&self.owner).left_at.map(|at| at.elapsed())
    }

    /// Runs a request of the connection `number`.
    pub fn handle(&self, number: u64, request: Request) -> Result<Value> {
        use Request::*;
        let alters = matches!(
            request,
            Seal { .. } | Finish { .. } | Rebase { .. } | Close { .. }
        );
        let _altering = alters.then(|| shared(&self.altering));
        self.check(number)?;
        let opens = matches!(
            request,
            OpenVacant { .. } | OpenDisk { .. } | OpenMemory { .. }
        );
        let out = match &request {
            Own {} => {
                drop(exclusive(&self.altering));
                let (pid, front_end) = (std::process::id(), &self.front_end);
                return Ok(json!({ "pid": pid, "frontEnd": front_end, "revision": REVISION }));
            }
            Compact { out, .. } | CaptureProcess { out, .. } | CaptureFile { out, .. } => {
                Some(out.clone())
            }
            _ => None,
        };
        let result = self.node.handle(request)?;
        self.check(number).inspect_err(|_| {
            if let Some(id) = result["id"].as_str().filter(|_| opens) {
                log_failure(self.node.close(id));
            }
            out.inspect(|out| log_failure(files::remove(out)));
        })?;
        Ok(result)
    }

    fn check(&self, number: u64) -> Result<()> {
        if number < lock(&self.owner).number {
            return Err(Error::new(Code::Unavailable, "blockd has a new owner"));
        }
        Ok(())
    }

    /// Call it as `own` is read, so that the connection cannot end first.
    pub fn succeed(&self, number: u64) {
        let mut owner = lock(&self.owner);
        if number >= owner.number {
            *owner = Owner {
                number,
                left_at: None,
            };
        }
    }

    /// Passes notices on to the supplier of the day. With none, they are dropped.
    pub fn relay(&self, notices: Receiver<Notice>) {
        notices.into_iter().for_each(|notice| self.tell(&notice));
    }

    fn tell(&self, notice: &Notice) {
        let _telling = lock(&self.telling);
        let Some((_, stream)) = lock(&self.supply).clone() else {
            return;
        };
        // The supplier is gone, and the next one is asked again.
        let _ = owner::tell(notice, &*stream);
    }

    /// Makes a connection the supplier of blobs, until it ends or another takes its place.
    pub fn take_supplier(
        &self,
        number: u64,
        stream: &UnixStream,
        answers: impl BufRead,
    ) -> Result<()> {
        let supplier = self.supplier.as_ref();
        let supplier = supplier.ok_or_else(|| Error::invalid("this blockd reads no blobs"))?;
        let ours = Arc::new(stream.try_clone().context("take the supplier")?);
        ours.set_write_timeout(None).context("take the supplier")?;
        {
            let mut supply = lock(&self.supply);
            if supply
                .as_ref()
                .is_some_and(|(current, _)| *current > number)
            {
                return Ok(());
            }
            if let Some((_, earlier)) = supply.replace((number, ours)) {
                // It fails only if the connection is down already.
                let _ = earlier.shutdown(Shutdown::Both);
            }
            supplier.is_away.store(false, Relaxed);
        }
        supplier.unanswered().iter().for_each(|it| self.tell(it));
        let heard = owner::listen(supplier, answers);
        let mut supply = lock(&self.supply);
        if supply.take_if(|(current, _)| *current == number).is_some() {
            supplier.is_away.store(true, Relaxed);
        }
        heard.context("hear from the supplier")
    }

    /// Makes a connection our stderr. What nobody reads is dropped, and holds nothing up.
    pub fn take_log(&self, stream: &UnixStream) -> Result<()> {
        stream.set_nonblocking(true).context("take the log")?;
        rustix::stdio::dup2_stderr(stream).context("take the log")
    }
}
