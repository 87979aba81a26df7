//! What the packets on a broker's ports prove.

pub mod audit;
pub mod counters;
pub mod servers;
#[cfg(test)]
mod tests;
