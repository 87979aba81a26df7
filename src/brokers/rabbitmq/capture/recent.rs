//! A bounded map, for what is worth remembering of recent messages and connections.

use foldhash::HashMap;

const GENERATION: usize = 50_000;

/// A map by hash that forgets what has not been used for a generation or two.
#[derive(Default)]
pub struct Recent<T> {
    newer: HashMap<u64, T>,
    older: HashMap<u64, T>,
}

impl<T: Default> Recent<T> {
    pub fn entry(&mut self, key: u64) -> &mut T {
        if self.newer.len() >= GENERATION {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.entry(key).or_insert_with(|| self.older.remove(&key).unwrap_or_default())
    }

    pub fn contains(&self, key: u64) -> bool {
        self.newer.contains_key(&key) || self.older.contains_key(&key)
    }
}
