//! Limits the names that messages can put into span names, services and metric labels.
//!
//! Each new name becomes a new series in the user's Prometheus, directly or through Tempo.

use foldhash::HashSet;

use crate::model::Name;
use crate::model::bounds::MAX_OPERATIONS;

#[derive(Debug, Default)]
pub struct BoundedNames(HashSet<Name>);

impl BoundedNames {
    /// Whether `name` is among the first [`MAX_OPERATIONS`] names that were offered.
    pub fn admit(&mut self, name: &Name) -> bool {
        self.contains(name) || (self.0.len() < MAX_OPERATIONS && self.0.insert(name.clone()))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains(name)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.iter().map(|name| &**name)
    }
}
