//! Full capture, checked against what the broker's own clients say really happened.

mod blind_spots;
mod bodies;
mod commands;
mod harm;
mod mqtt_client;
mod names;
mod nodes;
mod verdicts;

use crate::support::truth::{is_true, wait_for_full_coverage, wait_for_truth};
use crate::support::workload::Workload;

/// The tap's address, while there is one.
#[track_caller]
fn tap_address(workload: &mut Workload) -> String {
    let [address] = workload.tap_objects("addressNames").try_into().unwrap();
    address
}

/// Whether a broker is without a tap's diverts, address and queues, and the settings for `address`.
fn is_clean(workload: &mut Workload, address: &str) -> bool {
    let settings = workload.manage("getAddressSettingsAsJSON", serde_json::json!([address]));
    ["divertNames", "addressNames", "queueNames"]
        .iter()
        .all(|kind| workload.tap_objects(kind).is_empty())
        && !settings.to_string().contains("DROP")
}

pub fn route_with_replies(request: &str, deadline: &str, replies: &str) -> String {
    format!("{}reply = ['{replies}']\n", crate::support::agent::route(request, deadline))
}
