//! A fake supplier that serves blobs from memory.

use blockd::layer::cache::Cache;
use blockd::supply::{CHUNK_BYTES, Notice, Supplier};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::{Duration, Instant};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Asked {
    pub blob: usize,
    pub chunk: u64,
    pub damaged: bool,
}

pub struct FakeStore {
    pub cache: Cache,
    pub blobs: Vec<Vec<u8>>,
    supplier: Arc<Supplier>,
    notices: Receiver<Notice>,
}

impl FakeStore {
    /// Its folder of chunks is always empty.
    pub fn new(blobs: Vec<Vec<u8>>) -> Self {
        let (supplier, notices) = Supplier::new(Path::new("/nonexistent"));
        let cache = Cache::with_blobs(supplier.clone());
        Self {
            cache,
            blobs,
            supplier,
            notices,
        }
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        let path = |(number, blob): (usize, &Vec<u8>)| format!("blob:{number:064}:{}", blob.len());
        self.blobs
            .iter()
            .enumerate()
            .map(path)
            .map(PathBuf::from)
            .collect()
    }

    /// Gives how many there were.
    pub fn refuse_open_requests(&self) -> usize {
        let refuse = |notice: &Notice| {
            if let Notice::Supply { id, .. } = notice {
                self.supplier.answer(*id, Err("refused"));
            }
        };
        self.notices.try_iter().inspect(refuse).count()
    }

    /// Runs `work` while answering, with the bytes as `alter` leaves them. Gives what was asked.
    pub fn serve<T: Send>(
        &self,
        alter: impl Fn(&Asked, &mut [u8]),
        work: impl FnOnce(&Cache) -> T + Send,
    ) -> (T, Vec<Asked>) {
        self.serve_in_rounds(&[], alter, work)
    }

    /// The same, but answers nothing of a round until that many requests are open together.
    pub fn serve_in_rounds<T: Send>(
        &self,
        rounds: &[usize],
        alter: impl Fn(&Asked, &mut [u8]),
        work: impl FnOnce(&Cache) -> T + Send,
    ) -> (T, Vec<Asked>) {
        let (mut rounds, mut open) = (rounds.iter().copied().peekable(), Vec::new());
        let deadline = Instant::now() + Duration::from_secs(120);
        let (cache, mut log) = (&self.cache, Vec::new());
        thread::scope(|scope| {
            let worker = scope.spawn(|| work(cache));
            while !worker.is_finished() {
                if Instant::now() > deadline {
                    self.supplier.stop();
                }
                let Ok(Notice::Supply {
                    id,
                    digest,
                    chunk,
                    damaged,
                    ..
                }) = self.notices.recv_timeout(Duration::from_millis(1))
                else {
                    continue;
                };
                let blob = digest["sha256:".len()..].parse().unwrap();
                let asked = Asked {
                    blob,
                    chunk,
                    damaged,
                };
                let mut bytes = self.blobs[blob]
                    .chunks(CHUNK_BYTES as usize)
                    .nth(chunk as usize)
                    .unwrap()
                    .to_vec();
                alter(&asked, &mut bytes);
                log.push(asked);
                open.push((id, bytes));
                if rounds.peek().is_none_or(|count| open.len() == *count) {
                    rounds.next();
                    open.drain(..)
                        .for_each(|(id, bytes)| self.supplier.answer(id, Ok(bytes)));
                }
            }
            (worker.join().unwrap(), log)
        })
    }
}
