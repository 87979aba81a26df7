//! What an agent may say of each call, given what its caller saw.

use serde_json::{Value, json};

use super::Framework;
use super::program::{Call, Fate};

const UNANSWERED: [&str; 4] = ["TIMED_OUT", "ORPHANED", "RESPONDER_DROPPED", "DEAD_LETTERED"];
const WITHHELD: [&str; 2] = ["AWAITING_REPLY", "UNKNOWN"];

/// The kinds of call whose first reply comes at once, and whose last comes after a second.
const WITH_PROGRESS: [&str; 4] = ["started", "retried", "stream", "broken"];

const SHOWN: [&str; 11] = [
    "state",
    "reason",
    "requestAddress",
    "replyAddress",
    "correlationId",
    "convention",
    "operation",
    "errorType",
    "deadlineSource",
    "latencyMs",
    "replyCount",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Routes {
    /// No verdict may be false.
    Discovered,
    /// With the caller's timeout as their deadline. Every verdict must be the caller's.
    Declared,
}

pub struct Judge<'a> {
    pub framework: &'a Framework,
    pub routes: Routes,
    /// What the names of this test's queues contain. Other tests' flows are passed over.
    pub place: &'a str,
}

/// Spring JMS sets no correlation id, and gives the message id in its place.
pub fn is_flow_of(call: &Call, flow: &Value) -> bool {
    let ids = [&flow["correlationId"], &flow["requestMessageId"]];
    call.correlation_id.as_ref().is_some_and(|id| ids.iter().any(|it| *it == id))
}

impl Judge<'_> {
    /// Each call that has the wrong flows, beside them, and each flow that no call accounts for.
    pub fn faults(&self, calls: &[Call], probes: &[Call], flows: &[Value]) -> Vec<String> {
        let mut rest = Vec::from_iter(flows);
        let mut faults = Vec::new();
        for (all, are_probes) in [(calls, false), (probes, true)] {
            for call in all {
                let own = Vec::from_iter(rest.extract_if(.., |flow| is_flow_of(call, flow)));
                let fault =
                    if are_probes { probe_fault(call, &own) } else { self.fault(call, &own) };
                faults.extend(fault.map(|it| self.describe(&format!("{it}\n  {call:?}"), &own)));
            }
        }
        // Most one-way messages have no id, so a flow of theirs is left over here.
        let is_ours = |address: &Value| address.as_str().is_some_and(|it| it.contains(self.place));
        rest.retain(|flow| is_ours(&flow["requestAddress"]) || is_ours(&flow["replyAddress"]));
        faults.extend(rest.iter().map(|flow| self.describe("no call has this flow", &[flow])));
        faults
    }

    fn fault(&self, call: &Call, flows: &[&Value]) -> Option<String> {
        let wanted = usize::from(call.fate != Fate::OneWay);
        if flows.len() != wanted {
            return Some(format!("wanted {wanted} flows, and not {}", flows.len()));
        }
        let flow = flows.first()?;
        let mut wanted = Vec::new();
        let states = self.states(call);
        if !states.iter().any(|state| flow["state"] == *state) {
            wanted.push(format!("a state of {states:?}"));
        }
        for (field, value, is_optional) in self.fields(call) {
            let is_optional = is_optional || self.framework.optional.contains(&field);
            if flow[field] != value && !(is_optional && flow[field].is_null()) {
                wanted.push(format!("{field} {value}"));
            }
        }
        let most_ms = ["latencyMs", "latencyErrorMs"].map(|it| flow[it].as_f64().unwrap_or(0.0));
        let is_too_quick = most_ms.iter().sum::<f64>() < 500.0 && flow["state"] != "UNKNOWN";
        if WITH_PROGRESS.contains(&call.kind.as_str()) && is_too_quick {
            wanted.push("the latency of the last reply".to_owned());
        }
        (!wanted.is_empty()).then(|| format!("wanted {}", wanted.join(", ")))
    }

    fn states(&self, call: &Call) -> Vec<&'static str> {
        let is_declared = self.routes == Routes::Declared;
        let mut states = match call.fate {
            Fate::Answer => vec!["COMPLETED"],
            Fate::Error => vec!["ERROR_REPLY"],
            Fate::Late if is_declared || self.framework.timeout_travels => vec!["LATE_REPLY"],
            Fate::Late => vec!["LATE_REPLY", "COMPLETED"],
            Fate::Drop if is_declared => UNANSWERED.to_vec(),
            Fate::Drop => [UNANSWERED.as_slice(), &WITHHELD].concat(),
            Fate::OneWay => Vec::new(),
        };
        // Any other kind gets a reply of some sort.
        if self.framework.opaque_replies && call.kind != "drop" {
            states.push("UNKNOWN");
        }
        states
    }

    /// Each field with its value, and whether it may be null instead.
    fn fields(&self, call: &Call) -> [(&'static str, Value, bool); 4] {
        let convention = self.framework.convention;
        [
            ("requestAddress", json!(call.queue), false),
            ("convention", json!(convention), false),
            ("operation", json!(call.operation), convention.is_none()),
            ("errorType", json!(call.error_type), false),
        ]
    }

    fn describe(&self, fault: &str, flows: &[&Value]) -> String {
        let line = |flow: &&Value| {
            format!("\n  {}", SHOWN.map(|field| format!("{field}={}", flow[field])).join(" "))
        };
        format!("{:?} routes: {fault}{}", self.routes, flows.iter().map(line).collect::<String>())
    }
}

/// A probe may come before the tap, and so be missed in whole or in part. It must not be blamed.
fn probe_fault(probe: &Call, flows: &[&Value]) -> Option<String> {
    let is_fair = |flow: &&Value| {
        flow["state"] == "COMPLETED"
            || WITHHELD.iter().any(|state| flow["state"] == *state)
            || flow["reason"] == "REQUEST_NOT_CAPTURED"
    };
    (probe.fate == Fate::Answer && !flows.iter().all(is_fair))
        .then(|| "wanted no failure for a probe".to_owned())
}
