//! What brokerscope knows and how it judges, free of I/O, async and clocks: time is an argument.
//!
//! Sources turn what a broker shows into [`Observation`]s, and a [`Tracker`] turns those into
//! [`Flow`]s. [`observation`] has the rules on their order.

pub mod body;
pub mod bounds;
pub mod call;
pub mod capture;
pub mod cluster;
pub mod conventions;
pub mod correlate;
pub mod escaping;
pub mod event;
pub mod explain;
pub mod flow;
pub mod glob;
pub mod ids;
pub mod intervals;
pub mod message;
pub mod observation;
pub mod repair;
pub mod route;
pub mod secrets;
pub mod stats;
pub mod text;
pub mod time;
pub mod time_bounds;
pub mod time_input;
pub mod topology;
pub mod trace_context;
pub mod version;

#[cfg(test)]
pub mod testing;

pub use correlate::tracker::{Change, Tracker};
pub use event::MessageEvent;
pub use flow::{Flow, GapCause, Reason, State};
pub use ids::{BrokerMessageKey, FlowId};
pub use intervals::Interval;
pub use observation::{Gap, Observation};
pub use stats::queue_snapshot::QueueSnapshot;
pub use time::{TimeDelta, Timestamp};

/// Text that is cloned often: an address, an id.
pub type Name = std::sync::Arc<str>;

/// A node's position in its broker's list of URLs, or in a cluster its [`cluster::node_key`].
pub type NodeIndex = u32;

/// Declares lists of public names that are kept and shown as text.
macro_rules! words {
    ($($(#[$doc:meta])* $name:ident { $($(#[$meta:meta])* $word:ident),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
        #[derive(strum::Display, strum::EnumString, utoipa::ToSchema)]
        #[serde(rename_all = "SCREAMING_SNAKE_CASE")]
        #[strum(serialize_all = "SCREAMING_SNAKE_CASE", ascii_case_insensitive)]
        pub enum $name { $($(#[$meta])* $word),* }
    )*};
}
use words;
