//! A setting that a reload can change while the agent runs.

use std::sync::Arc;

use tokio::sync::watch;

/// All clones share one value, so a change reaches every holder.
#[derive(Debug)]
pub struct Live<T>(watch::Sender<Arc<T>>);

impl<T> Live<T> {
    pub fn get(&self) -> Arc<T> {
        self.0.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<T>> {
        self.0.subscribe()
    }

    /// Replaces the value, and returns whether the value changed.
    pub fn set(&self, value: Arc<T>) -> bool
    where
        T: PartialEq,
    {
        self.0.send_if_modified(|current| {
            let is_new = *current != value;
            if is_new {
                *current = value;
            }
            is_new
        })
    }
}

impl<T> From<T> for Live<T> {
    fn from(value: T) -> Self {
        Self(watch::Sender::new(value.into()))
    }
}

impl<T> Clone for Live<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: PartialEq> PartialEq for Live<T> {
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}
