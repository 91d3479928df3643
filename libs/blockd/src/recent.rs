//! A bounded cache of recently used buffers.

use crate::locks::lock;
use std::collections::HashMap;
use std::hash::Hash;
use std::mem::{replace, take};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// What an entry costs beyond its bytes.
const ENTRY_BYTES: usize = 128;
const GENERATION: Duration = Duration::from_secs(60);

pub type Bytes = Arc<Vec<u8>>;

/// Entries join the young generation when used. Once that is full, the old one is dropped whole.
struct Generations<K> {
    young: HashMap<K, Bytes>,
    old: HashMap<K, Bytes>,
    young_bytes: usize,
    born: Instant,
}

impl<K> Generations<K> {
    /// Returns what is dropped, for the caller to free outside the lock.
    fn turn(&mut self) -> HashMap<K, Bytes> {
        (self.young_bytes, self.born) = (0, Instant::now());
        replace(&mut self.old, take(&mut self.young))
    }
}

pub struct Recent<K> {
    max_bytes: usize,
    generations: Mutex<Generations<K>>,
}

impl<K: Clone + Eq + Hash> Recent<K> {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            max_bytes,
            generations: Mutex::new(Generations {
                young: HashMap::new(),
                old: HashMap::new(),
                young_bytes: 0,
                born: Instant::now(),
            }),
        }
    }

    pub fn get(&self, key: &K) -> Option<Bytes> {
        let mut generations = lock(&self.generations);
        if let Some(bytes) = generations.young.get(key) {
            return Some(bytes.clone());
        }
        let bytes = generations.old.remove(key)?;
        drop(generations);
        self.put(key.clone(), bytes.clone());
        Some(bytes)
    }

    pub fn put(&self, key: K, bytes: Bytes) {
        let cost = bytes.len() + ENTRY_BYTES;
        let mut generations = lock(&self.generations);
        let full = generations.young_bytes + cost > self.max_bytes / 2;
        let _dropped = full.then(|| generations.turn());
        generations.young_bytes += cost;
        generations.young.insert(key, bytes);
        drop(generations);
    }

    /// Lets an idle cache empty itself within two minutes. Call it every second or so.
    pub fn sweep(&self) {
        let mut generations = lock(&self.generations);
        let _dropped = (generations.born.elapsed() > GENERATION).then(|| generations.turn());
        drop(generations);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_what_is_in_use_and_stays_within_its_bound() {
        let recent = Recent::new(100 * 1000);
        for key in 0..1000 {
            recent.put(key, Arc::new(vec![0; 1000]));
            assert!(recent.get(&0).is_some());
            let held = lock(&recent.generations);
            assert!(held.young.len() + held.old.len() <= 100);
        }
        assert!(recent.get(&1).is_none());
    }
}
