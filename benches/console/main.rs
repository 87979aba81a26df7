//! How long each page of the console takes on a small and a large database, beside a real broker with
//! few and with many queues.

mod history;
#[allow(dead_code)]
#[path = "../../tests/it/support/mod.rs"]
mod support;

use std::time::Instant;

use brokerscope::internals::model::{TimeDelta, Timestamp};
use serde_json::json;

use self::history::{RARE_ROUTE, ROUTES};
use self::support::agent::Agent;
use self::support::artemis::Artemis;
use self::support::scratch_folder;
use self::support::usage::median;
use self::support::workload::Workload;

const ROUNDS: usize = 9;
const DEAD_LETTERS: u64 = 1_000;

fn main() {
    let broker = Artemis::start("");
    let mut workload = Workload::on(&broker);
    workload.run(&format!("fill queue=orders count={DEAD_LETTERS}"));
    workload.bury("orders");
    let (week, hour) = (TimeDelta::minutes(7 * 24 * 60), TimeDelta::minutes(60));
    for (flows, words, length, queues) in [
        (1_000, "an hour", hour, 10),
        (5_000_000, "a week", week, 10),
        (5_000_000, "an hour", hour, 10_000),
    ] {
        workload.run(&format!("queues prefix=idle{flows}{} count={queues}", length.0));
        let folder = scratch_folder();
        let database = folder.path().join("history.db");
        history::write(&database, flows, length);
        let settings = format!(
            "[agent]\ndatabase = {database:?}\nretention = '30d'\nmax_database_size = '10GB'"
        );
        let agent = Agent::observing(&broker, &settings);
        let counted = agent.get("rr/stats?window=8d")["routes"].take();
        let counts = counted
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|it| it["counts"].as_object().unwrap().values());
        assert_eq!(counts.map(|count| count.as_u64().unwrap()).sum::<u64>(), flows);
        println!(
            "\n{flows} flows on {ROUTES} routes in {words}, and {queues} more queues; ms, in {ROUNDS} rounds"
        );
        report(&agent);
    }
}

fn report(agent: &Agent) {
    let time = |path: &str, proof: &str| {
        let started = Instant::now();
        let page = agent.request(path).send().unwrap().error_for_status().unwrap().text().unwrap();
        let millis = started.elapsed().as_secs_f64() * 1e3;
        support::assert_says(page, &[proof]);
        millis
    };
    let plainest = median((0..ROUNDS).map(|_| time("/live", "Live flows")));
    println!("{:<64}{:>8}{:>9}{:>16}", "", "median", "slowest", "÷ an empty page");
    for (path, proof) in pages(agent) {
        let times: Vec<f64> = (0..ROUNDS).map(|_| time(&path, proof)).collect();
        let (slowest, middle) = (times.iter().copied().fold(0.0, f64::max), median(times));
        println!("{path:<64}{middle:>8.1}{slowest:>9.1}{:>16.0}", middle / plainest);
    }
}

/// Each with words that it has only if it found what was asked for.
fn pages(agent: &Agent) -> Vec<(String, &'static str)> {
    let (oldest, route) = (history::flow(1, Timestamp::EPOCH), history::route(0));
    let job = agent.preview(json!({"action": "replay", "queue": "DLQ"}));
    let letter = agent.get("brokers/main/queues/DLQ/messages")["messages"][0]["id"].take();
    let mut pages = Vec::new();
    for window in ["15m", "1h", "24h", "7d"] {
        pages.push((format!("/?window={window}"), "timed out"));
        pages.push((format!("/map?window={window}"), "service.1"));
        pages.push((format!("/route?route={route}&window={window}"), "Latency histogram"));
    }
    pages.extend([
        ("/flows".to_owned(), "Older"),
        ("/flows?state=timed_out".to_owned(), "Timed out</span>"),
        (
            format!("/flows?route={route}&operation=operation.1&requester=service.1&seenSince=1h"),
            "Completed</span>",
        ),
        ("/flows?operation=none".to_owned(), "No stored flow"),
        ("/route?route=orders".to_owned(), "Its queues"),
        (format!("/flows?route={RARE_ROUTE}"), "Completed</span>"),
        ("/flows?state=dead_lettered".to_owned(), "No stored flow"),
        (format!("/flows/{}", oldest.id), "Timeline"),
        (format!("/search?q={}", oldest.correlation_id.as_deref().unwrap()), "Timeline"),
        (format!("/search?q={}", oldest.request_message_id.as_deref().unwrap()), "Timeline"),
        (format!("/search?q={}", const_hex::encode(oldest.trace_id())), "Timeline"),
        ("/search?q=nothing".to_owned(), "No stored flow"),
        ("/queues".to_owned(), "DLQ"),
        ("/queue?queue=DLQ".to_owned(), "Next"),
        (format!("/message?queue=DLQ&id={}", letter.as_str().unwrap()), "Headers"),
        ("/dlq".to_owned(), "1,000"),
        ("/dlq/groups?queue=DLQ".to_owned(), "1,000"),
        ("/jobs".to_owned(), "1,000"),
        (format!("/jobs/{}", job["id"].as_str().unwrap()), "1,000"),
        ("/audit".to_owned(), "Audit log"),
        ("/topology".to_owned(), "this one"),
    ]);
    pages
}
