//! An index that can be changed: the newest mapping of a range wins.

use crate::layer::lsmt::Mapping;
use std::collections::BTreeMap;

/// Mappings by their start. None overlap, and neighbours that continue each other are joined.
#[derive(Default)]
pub struct ExtentMap(BTreeMap<u64, Mapping>);

impl ExtentMap {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn to_vec(&self) -> Vec<Mapping> {
        self.0.values().copied().collect()
    }

    /// The mapped parts of `start..end`, in order.
    pub fn within(&self, start: u64, end: u64) -> impl Iterator<Item = Mapping> {
        self.overlapping(start, end)
            .map(move |mapping| mapping.clip(start, end))
    }

    pub fn insert(&mut self, mut new: Mapping) {
        let covered: Vec<_> = self.overlapping(new.start, new.end()).collect();
        for old in covered {
            self.0.remove(&old.start);
            if old.start < new.start {
                self.0.insert(old.start, old.clip(0, new.start));
            }
            if old.end() > new.end() {
                self.0.insert(new.end(), old.clip(new.end(), u64::MAX));
            }
        }
        if let Some(&next) = self.0.get(&new.end()).filter(|next| new.continues_as(next)) {
            self.0.remove(&next.start);
            new.len += next.len;
        }
        match self.0.range_mut(..new.start).next_back() {
            Some((_, previous)) if previous.continues_as(&new) => previous.len += new.len,
            _ => drop(self.0.insert(new.start, new)),
        }
    }

    fn overlapping(&self, start: u64, end: u64) -> impl Iterator<Item = Mapping> {
        let before = self
            .0
            .range(..start)
            .next_back()
            .filter(|(_, mapping)| mapping.end() > start);
        before
            .into_iter()
            .chain(self.0.range(start..end))
            .map(|(_, mapping)| *mapping)
    }
}
