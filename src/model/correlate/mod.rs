//! Pairs requests with replies, and gives each flow its verdict.

pub mod amendment;
pub mod evidence;
mod fan_out;
pub mod handling;
pub mod join;
pub mod key_bucket;
pub mod removal;
pub mod request;
pub mod route_table;
pub mod tracker;
pub mod unmatched;
pub mod verdict;
