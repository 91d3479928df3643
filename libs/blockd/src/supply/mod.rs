//! The chunks of blobs: from the files of the node's cache, or else from blockd's owner.

mod name;
pub mod owner;
mod wait;

pub use name::{BlobName, chunks_of, is_blob};
pub use wait::{Ticket, patiently, patiently_unless, read_patiently, together};

use crate::bytes::u32_at;
use crate::error::{Code, Error, Result};
use crate::layer::files;
use crate::locks::lock;
use crate::recent::{Bytes, Recent};
use serde::Serialize;
use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::mem::take;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, Weak};

pub const CHUNK_BYTES: u64 = 128 << 10;
/// Checked chunks stay in memory, so that reading one block by block checks it once.
const RECENT_BYTES: usize = 4 << 20;
const MAX_ASKED: usize = 16384;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Chunk {
    blob: BlobName,
    number: u64,
}

impl Chunk {
    fn len(&self) -> usize {
        let bytes = self.blob.bytes_of(self.number..self.number + 1);
        (bytes.end - bytes.start) as usize
    }
}

/// What blockd tells its owner.
#[derive(Debug, Serialize)]
#[serde(tag = "op", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Notice {
    Supply {
        id: u64,
        digest: String,
        size_bytes: u64,
        chunk: u64,
        damaged: bool,
    },
    Touched {
        digest: String,
        chunks: BTreeSet<u64>,
    },
}

impl Notice {
    fn asking(id: u64, ticket: &Ticket) -> Self {
        Self::Supply {
            id,
            digest: ticket.chunk.blob.digest(),
            size_bytes: ticket.chunk.blob.size_bytes,
            chunk: ticket.chunk.number,
            damaged: ticket.damaged,
        }
    }
}

#[derive(Default)]
struct Asked {
    issued: u64,
    tickets: HashMap<u64, Arc<Ticket>>,
    stopped: bool,
}

pub struct Supplier {
    dir: PathBuf,
    notices: SyncSender<Notice>,
    recent: Recent<Chunk>,
    /// The latest ticket for each chunk.
    tickets: Mutex<HashMap<Chunk, Weak<Ticket>>>,
    asked: Mutex<Asked>,
    touched: Mutex<HashMap<BlobName, BTreeSet<u64>>>,
    /// While nobody is there to be asked, no wait runs out.
    pub is_away: AtomicBool,
}

impl Supplier {
    /// The receiver must `answer` each `Notice::Supply`.
    pub fn new(dir: &Path) -> (Arc<Self>, Receiver<Notice>) {
        let (notices, receiver) = sync_channel(MAX_ASKED);
        let supplier = Self {
            dir: dir.into(),
            notices,
            recent: Recent::new(RECENT_BYTES),
            tickets: Mutex::default(),
            asked: Mutex::default(),
            touched: Mutex::default(),
            is_away: AtomicBool::new(false),
        };
        (Arc::new(supplier), receiver)
    }

    /// A chunk's bytes, or an error that lacks it.
    pub fn chunk(self: &Arc<Self>, blob: &BlobName, number: u64) -> Result<Bytes> {
        let blob = blob.clone();
        let chunk = Chunk { blob, number };
        let ticket = lock(&self.tickets).get(&chunk).and_then(Weak::upgrade);
        let supplied = ticket.and_then(|ticket| ticket.outcome()?.ok());
        if let Some(bytes) = supplied.or_else(|| self.recent.get(&chunk)) {
            return Ok(bytes);
        }
        match self.load(&chunk) {
            Ok(bytes) => {
                self.recent.put(chunk, bytes.clone());
                Ok(bytes)
            }
            Err(error) => self.request(chunk, error.code == Code::Corrupt),
        }
    }

    /// Says that a chunk's bytes are wrong. It lacks the chunk until a new copy is at hand.
    pub fn refetch(self: &Arc<Self>, blob: &BlobName, number: u64) -> Result<()> {
        let blob = blob.clone();
        self.request(Chunk { blob, number }, true).map(drop)
    }

    pub fn touch(&self, blob: &BlobName, chunks: Range<u64>) {
        let mut touched = lock(&self.touched);
        touched.entry(blob.clone()).or_default().extend(chunks);
    }

    /// Settles the request `id` with a chunk's bytes, or with the reason that there are none.
    pub fn answer(&self, id: u64, outcome: std::result::Result<Vec<u8>, &str>) {
        let Some(ticket) = lock(&self.asked).tickets.remove(&id) else {
            return;
        };
        ticket.settle(outcome.and_then(|bytes| {
            if bytes.len() != ticket.chunk.len() {
                return Err("the supplier gave a wrong number of bytes");
            }
            let bytes = Arc::new(bytes);
            self.recent.put(ticket.chunk.clone(), bytes.clone());
            Ok(bytes)
        }));
    }

    /// The requests that have had no answer, for a supplier that takes another's place.
    pub fn unanswered(&self) -> Vec<Notice> {
        let asked = lock(&self.asked);
        let asking = |(id, ticket): (&u64, &Arc<Ticket>)| Notice::asking(*id, ticket);
        asked.tickets.iter().map(asking).collect()
    }

    /// Fails every wait, now and from now on.
    pub fn stop(&self) {
        let mut asked = lock(&self.asked);
        asked.stopped = true;
        for ticket in take(&mut asked.tickets).into_values() {
            ticket.settle(Err("blockd is stopping"));
        }
    }

    /// Reports what was read and forgets what is over. Call it every second or so.
    pub fn sweep(&self) {
        let touched = take(&mut *lock(&self.touched));
        for (blob, chunks) in touched {
            let digest = blob.digest();
            // An owner that is this far behind loses only hints.
            let _ = self.notices.try_send(Notice::Touched { digest, chunks });
        }
        let is_open = |ticket: &Ticket| ticket.outcome().is_none();
        lock(&self.asked).tickets.retain(|_, it| is_open(it));
        lock(&self.tickets).retain(|_, ticket| ticket.strong_count() > 0);
        self.recent.sweep();
    }

    fn load(&self, chunk: &Chunk) -> Result<Bytes> {
        let name = format!("{}/{}", chunk.blob.hex, chunk.number);
        let (path, len) = (self.dir.join(&name), chunk.len());
        let (mut file, file_bytes) = files::open_regular(&path, 0)?;
        let mut bytes = vec![0; len + 4];
        if file_bytes == bytes.len() as u64 && file.read_exact(&mut bytes).is_ok() {
            let mut sum = crc32fast::Hasher::new();
            sum.update(name.as_bytes());
            sum.update(&bytes[..len]);
            if sum.finalize() == u32_at(&bytes, len) {
                bytes.truncate(len);
                return Ok(Arc::new(bytes));
            }
        }
        Err(Error::corrupt(&path, "it fails its checksum"))
    }

    /// Joins the chunk's ticket, unless that has failed or may bring the same wrong bytes.
    fn request(self: &Arc<Self>, chunk: Chunk, damaged: bool) -> Result<Bytes> {
        let mut tickets = lock(&self.tickets);
        let current = tickets.get(&chunk).and_then(Weak::upgrade);
        if let Some(ticket) = current.filter(|ticket| ticket.damaged || !damaged) {
            match ticket.outcome() {
                Some(Ok(bytes)) => return Ok(bytes),
                Some(Err(_)) => {}
                None => return Err(Error::lacking(vec![ticket])),
            }
        }
        // It may have been supplied, and its ticket let go, since the caller looked.
        if let Some(bytes) = self.recent.get(&chunk).filter(|_| !damaged) {
            return Ok(bytes);
        }
        let ticket = Arc::new(Ticket::new(self.clone(), chunk.clone(), damaged));
        tickets.insert(chunk, Arc::downgrade(&ticket));
        Err(Error::lacking(vec![ticket]))
    }

    fn ask(&self, ticket: &Arc<Ticket>) {
        let mut asked = lock(&self.asked);
        if asked.stopped {
            return ticket.settle(Err("blockd is stopping"));
        }
        asked.issued += 1;
        let id = asked.issued;
        let notice = Notice::asking(id, ticket);
        if asked.tickets.len() < MAX_ASKED && self.notices.try_send(notice).is_ok() {
            asked.tickets.insert(id, ticket.clone());
        } else {
            ticket.settle(Err("the supplier is too far behind"));
        }
    }
}
