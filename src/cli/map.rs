//! `brokerscope map`

use super::client::Client;
use super::{arguments, stats, text};
use crate::api::map::ServiceMap;

pub async fn show(
    arguments::Scope { window, route, broker, agent }: arguments::Scope,
) -> anyhow::Result<()> {
    let client = Client::new(agent)?;
    let parameters = [("window", &window), ("route", &route), ("broker", &broker)];
    client.print(&client.get(&["rr", "map"], &parameters).await?, render)
}

fn render(map: &ServiceMap) -> String {
    if map.calls.is_empty() {
        return "No request was seen in this time. `brokerscope stats` says why.".to_owned();
    }
    let brokers = map.calls.iter().map(|call| &call.broker);
    let has_several_brokers = brokers.clone().min() != brokers.max();
    let rows = map.calls.iter().map(|call| {
        let broker = if has_several_brokers { format!("{}/", call.broker) } else { String::new() };
        vec![
            text::or_none(call.requester.as_ref()),
            broker + &call.request_address,
            text::or_none(call.operation.as_ref()),
            text::or_none(call.responder.as_ref()),
            call.flows.to_string(),
            text::rate(Some(call.per_second)),
            call.failed.to_string(),
            call.unknown.to_string(),
            stats::coverage(&call.coverage),
        ]
    });
    let headings = [
        "REQUESTER",
        "ROUTE",
        "OPERATION",
        "RESPONDER",
        ">FLOWS",
        ">FLOWS/S",
        ">FAILED",
        ">UNKNOWN",
        ">COVERAGE",
    ];
    let more =
        (map.left_out > 0).then(|| format!("and {} more; choose some with --route", map.left_out));
    text::paragraphs(
        [format!("Since {}", text::time(&map.from)), text::table(&headings, rows)]
            .into_iter()
            .chain(more),
    )
}
