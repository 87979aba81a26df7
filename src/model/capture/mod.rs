//! What a source can prove, what to sample and tap, and the reconciliation of what was seen with
//! the broker's counters.

pub mod consumers;
pub mod offsets;
pub mod partition_assignment;
pub mod profile;
pub mod responders;
pub mod sample_reconciler;
pub mod sampler;
pub mod tap;
pub mod unread_dead_letters;
pub mod watch_list;
pub mod wildcards;
pub mod wire;
