//! The metrics whose labels come from messages: operations and error types.

use std::sync::Mutex;

use foldhash::HashMap;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;

use super::labels::{Labels, LatencyFamily, labels, latency_family, registered};
use super::names::BoundedNames;
use crate::lock;
use crate::model::bounds::OTHER;
use crate::model::{Name, State};
use crate::store::Transition;

/// The most operations and error types of all routes together that have series of their own.
const MAX_NAMES: usize = 2_000;

#[derive(Default)]
struct Admitted {
    /// By broker and route: the operations, and the error types.
    by_route: HashMap<(Name, Name), [BoundedNames; 2]>,
    count: usize,
}

impl Admitted {
    fn label<'a>(&mut self, route: (&Name, &Name), kind: usize, name: &'a Name) -> &'a str {
        let names = &mut self.by_route.entry((route.0.clone(), route.1.clone())).or_default()[kind];
        if !names.contains(name) {
            if self.count >= MAX_NAMES || !names.admit(name) {
                return OTHER;
            }
            self.count += 1;
        }
        name
    }
}

pub struct OperationMetrics {
    flows: Family<Labels, Counter>,
    latency: LatencyFamily,
    errors: Family<Labels, Counter>,
    admitted: Mutex<Admitted>,
}

impl OperationMetrics {
    pub fn new(registry: &mut Registry) -> Self {
        let mut counters = |name, help| registered(registry, name, help, Family::default());
        let flows =
            counters("operation_flows", "Flows that have an operation, by their first verdict");
        let errors = counters(
            "error_replies",
            "Error replies, by the exception's class or the error's code",
        );
        let help = "Latency of the answered flows that were seen, by operation";
        let latency = registered(registry, "operation_latency_seconds", help, latency_family());
        Self { flows, latency, errors, admitted: Mutex::default() }
    }

    pub fn count(&self, transitions: &[Transition], brokers: &[Name]) {
        let mut admitted = lock(&self.admitted);
        // Looking a series up costs far more than counting, so it is done once for each batch.
        let mut series =
            HashMap::<_, (Option<Counter>, Option<Histogram>, Option<Counter>)>::default();
        let no_type = Name::default();
        for Transition { broker, flow, is_amendment } in transitions {
            let operation = flow.labels.operation.as_ref();
            let error_type = flow.labels.error_type.as_ref().unwrap_or(&no_type);
            let error_type = (flow.state == State::ErrorReply).then_some(error_type);
            let Some(route) = &flow.request_address else { continue };
            if flow.state == State::AwaitingReply || operation.or(error_type).is_none() {
                continue;
            }

            let key = (*broker, route, operation, flow.state, error_type, *is_amendment);
            let (flows, latency, errors) = series.entry(key).or_insert_with(|| {
                let broker = &brokers[*broker];
                let of_route = [("broker", &**broker), ("route", &**route)];
                let with = |more: &[_]| [labels(&of_route), labels(more)].concat();
                let operation =
                    operation.map(|it| ("operation", admitted.label((broker, route), 0, it)));
                let error_type =
                    error_type.map(|it| ("error_type", admitted.label((broker, route), 1, it)));
                let state = ("state", flow.state.into());
                (
                    operation
                        .filter(|_| !is_amendment)
                        .map(|it| self.flows.get_or_create_owned(&with(&[it, state]))),
                    operation
                        .filter(|_| flow.state.is_answered())
                        .map(|it| self.latency.get_or_create_owned(&with(&[it]))),
                    error_type.map(|it| self.errors.get_or_create_owned(&with(&[it]))),
                )
            });
            for counter in [&*flows, &*errors].into_iter().flatten() {
                counter.inc();
            }
            if let Some((histogram, latency)) = latency.as_ref().zip(flow.latency) {
                histogram.observe(latency.value.as_seconds_f64());
            }
        }
    }

    pub fn forget_route(&self, broker: &str, route: &str) {
        let mut admitted = lock(&self.admitted);
        let Some([operations, error_types]) =
            admitted.by_route.remove(&(broker.into(), route.into()))
        else {
            return;
        };
        admitted.count -= operations.iter().len() + error_types.iter().len();
        let with =
            |more: &[_]| [labels(&[("broker", broker), ("route", route)]), labels(more)].concat();
        for operation in operations.iter().chain([OTHER]) {
            self.latency.remove(&with(&[("operation", operation)]));
            for state in State::iter() {
                self.flows.remove(&with(&[("operation", operation), ("state", state.into())]));
            }
        }
        for error_type in error_types.iter().chain([OTHER]) {
            self.errors.remove(&with(&[("error_type", error_type)]));
        }
    }
}
