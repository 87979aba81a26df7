//! Holds the agent's flows against what the broker's own clients say really happened.

use std::collections::BTreeMap;

use serde_json::Value;

use super::agent::Agent;
use super::until;
use super::workload::Workload;

/// The state that a request has earned, while a responder is attached.
pub fn true_state(fate: &Value) -> &'static str {
    match fate["fate"].as_str().unwrap() {
        "ANSWERED" => "COMPLETED",
        "PENDING" => "AWAITING_REPLY",
        _ if fate["repliedAt"].is_null() => "TIMED_OUT",
        _ => "LATE_REPLY",
    }
}

/// Waits until each request has one flow, which `is_right` accepts. Returns them in the fates' order.
#[track_caller]
pub fn wait_for_truth(
    agent: &Agent,
    routes: &str,
    workload: &mut Workload,
    is_right: impl Fn(&Value, &Value) -> bool,
) -> Vec<(Value, Value)> {
    wait_for_truth_in(|| agent.flows(routes), workload, is_right)
}

/// Kafka's records have no id of their own.
pub fn id_of_flow(flow: &Value) -> String {
    match &flow["request_message_id"] {
        Value::Null if flow["reply_kind"] == "TOPIC" => {
            // Now and then a random id's bytes are printable, and are shown as that text.
            let bytes = flow["correlation_id"].as_str().unwrap_or_default().as_bytes();
            let uuid = uuid::Uuid::from_slice(bytes).ok().filter(|it| it.get_version_num() == 4);
            uuid.map_or_else(|| flow["correlation_id"].to_string(), |uuid| format!("\"{uuid}\""))
        }
        id => id.to_string(),
    }
}

pub fn id_of_call(fate: &Value) -> String {
    fate[if fate["offset"].is_null() { "messageId" } else { "correlationId" }].to_string()
}

#[track_caller]
pub fn wait_for_truth_in(
    stored: impl Fn() -> Vec<Value>,
    workload: &mut Workload,
    is_right: impl Fn(&Value, &Value) -> bool,
) -> Vec<(Value, Value)> {
    let mut pairs = Vec::new();
    let mut wrong = || {
        let mut flows = BTreeMap::<String, Vec<Value>>::new();
        for flow in stored() {
            flows.entry(id_of_flow(&flow)).or_default().push(flow);
        }
        pairs.clear();
        let mut wrong = Vec::new();
        for fate in workload.fates() {
            match flows.remove(&id_of_call(&fate)).as_deref() {
                Some([flow]) if fate["fate"] != "PENDING" && is_right(&fate, flow) => {
                    pairs.push((fate, flow.clone()))
                }
                found => {
                    let states: Vec<_> = found
                        .into_iter()
                        .flatten()
                        .map(|it| format!("{} {}", it["state"], it["reason"]))
                        .collect();
                    wrong.push(
                        format!("{} is {} but has {states:?}", fate["queue"], true_state(&fate))
                            .replace(['"', '\\'], ""),
                    );
                }
            }
        }
        wrong
    };
    until(&mut wrong, Vec::is_empty);
    pairs
}

pub fn is_true(fate: &Value, flow: &Value) -> bool {
    flow["state"] == true_state(fate)
}

/// Waits until the broker's count and ours are both `total`.
#[track_caller]
pub fn wait_for_full_coverage(agent: &Agent, total: usize) {
    let query = "SELECT sum(requests_seen) AS seen, sum(requests_total) AS total, min(coverage) AS least FROM route_stats";
    let full = serde_json::json!({"seen": total, "total": total, "least": 1.0});
    until(|| agent.sql(query).remove(0), |sums| *sums == full);
}
