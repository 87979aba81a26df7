//! What the families of metrics share: their labels, their buckets and their registration.

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

const LATENCY_BUCKETS: [f64; 14] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0];

pub type Labels = Vec<(&'static str, String)>;
pub type LatencyFamily = Family<Labels, Histogram, fn() -> Histogram>;

pub fn labels(pairs: &[(&'static str, &str)]) -> Labels {
    pairs.iter().map(|(name, value)| (*name, (*value).to_owned())).collect()
}

pub fn latency_family() -> LatencyFamily {
    Family::new_with_constructor(|| Histogram::new(LATENCY_BUCKETS))
}

pub fn registered<M: Metric + Clone>(
    registry: &mut Registry,
    name: &str,
    help: &str,
    metric: M,
) -> M {
    registry.register(name, help, metric.clone());
    metric
}
