//! A bounded map, for what is worth remembering of recent messages and connections.

use foldhash::HashMap;

const GENERATION: usize = 50_000;

/// A map by hash that forgets what has not been used for a generation or two.
pub struct Recent<T> {
    newer: HashMap<u64, T>,
    older: HashMap<u64, T>,
}

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self { newer: HashMap::default(), older: HashMap::default() }
    }
}

impl<T> Recent<T> {
    fn make_room(&mut self) {
        if self.newer.len() >= GENERATION {
            self.older = std::mem::take(&mut self.newer);
        }
    }

    pub fn entry(&mut self, key: u64) -> &mut T
    where
        T: Default,
    {
        self.make_room();
        self.newer.entry(key).or_insert_with(|| self.older.remove(&key).unwrap_or_default())
    }

    pub fn insert(&mut self, key: u64, value: T) {
        self.make_room();
        self.older.remove(&key);
        self.newer.insert(key, value);
    }

    pub fn get(&self, key: u64) -> Option<&T> {
        self.newer.get(&key).or_else(|| self.older.get(&key))
    }

    pub fn remove(&mut self, key: u64) -> Option<T> {
        self.newer.remove(&key).or_else(|| self.older.remove(&key))
    }

    pub fn contains(&self, key: u64) -> bool {
        self.get(key).is_some()
    }
}
