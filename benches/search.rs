//! Reads, searches, exports and repairs a small and a large dead-letter queue on each real broker,
//! through the API, the commands and the console. Arguments such as `kafka` choose brokers, and
//! `--jobs` leaves out the reads.

#[allow(dead_code)]
#[path = "../tests/it/support/mod.rs"]
mod support;

use std::time::Instant;

use serde_json::{Value, json};
use support::agent::Agent;
use support::artemis::Artemis;
use support::assert_says;
use support::kafka::Kafka;
use support::rabbitmq::Rabbit;
use support::site::Site;
use support::usage::{median, memory_megabytes};

const SIZES: [(&str, u64); 2] = [("small", 100), ("large", 100_000)];
const ROUNDS: usize = 5;
const RATE: u64 = 1_000;

fn main() {
    let chosen: Vec<String> = std::env::args().skip(1).filter(|it| !it.starts_with('-')).collect();
    let is_chosen = |broker: &str| chosen.is_empty() || chosen.iter().any(|it| it == broker);
    if is_chosen("artemis") {
        report(Site::artemis(&Artemis::start("--tuned"), "search"));
    }
    if is_chosen("rabbitmq") {
        report(Site::rabbitmq(&Rabbit::start("search", ""), "search"));
    }
    if is_chosen("kafka") {
        report(Site::kafka(&Kafka::start("search", "--tuned"), "search"));
    }
}

fn seconds<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let started = Instant::now();
    let result = work();
    (started.elapsed().as_secs_f64(), result)
}

/// The answer to a path, or what a command prints.
fn ask(agent: &Agent, what: &str) -> String {
    match what.strip_prefix("$ ") {
        Some(command) => agent.command(&Vec::from_iter(command.split(' '))),
        None => {
            let request = agent.request(what).header("sec-fetch-site", "same-origin");
            request.send().unwrap().error_for_status().unwrap().text().unwrap()
        }
    }
}

fn report(mut site: Site) {
    for (name, count) in SIZES {
        site.bury_orders(name, count);
        let (agent, queue) = (site.agent(""), site.name(&format!("{name}-dlt")));
        println!("\n{}, {count} dead letters; the median of {ROUNDS} rounds", site.kind());
        let search = format!("brokers/main/queues/{queue}/messages?field=order={}", count - 1);
        let last = agent.get(&search)["messages"][0].take();
        if std::env::args().all(|it| it != "--jobs") {
            reads(&agent, &queue, count, last["id"].as_str().unwrap());
        }
        jobs(&agent, &queue, count, &last["id"]);
    }
}

/// Each search looks for the queue's last message.
fn reads(agent: &Agent, queue: &str, count: u64, last_id: &str) {
    let customer = format!("c-{}", count - 1);
    let (messages, groups) =
        (format!("brokers/main/queues/{queue}"), format!("brokers/main/dlq/{queue}/groups"));
    let (field, page) = (format!("customer.id={customer}"), format!("queue={queue}&read=1"));
    let steps = [
        ("plain read: groups", groups.clone(), format!("\"count\":{count}")),
        ("search for a text", format!("{messages}/messages?contains={customer}"), customer.clone()),
        ("search for a field", format!("{messages}/messages?field={field}"), customer.clone()),
        ("groups of a search", format!("{groups}?contains={customer}"), "\"count\":1,".to_owned()),
        (
            "search, as a command",
            format!("$ messages browse {queue} --field {field}"),
            customer.clone(),
        ),
        ("search, as a page", format!("/queue?{page}&field={field}"), "Dead letter of".to_owned()),
        ("first page", format!("/queue?{page}"), "c-0".to_owned()),
        ("last message", format!("/message?{page}&id={last_id}"), customer.clone()),
        ("export of all, as a command", format!("$ dlq export {queue}"), customer.clone()),
    ];
    let time = |(_, what, proof): &(&str, String, String)| {
        let (seconds, answer) = seconds(|| ask(agent, what));
        assert_says(answer, &[proof]);
        seconds
    };
    let rounds: Vec<Vec<f64>> = (0..ROUNDS).map(|_| steps.iter().map(time).collect()).collect();
    println!("{:<32}{:>10}{:>16}", "", "seconds", "÷ a plain read");
    for (index, (label, ..)) in steps.iter().enumerate() {
        let ratio = median(rounds.iter().map(|round| round[index] / round[0]));
        println!(
            "{label:<32}{:>10.3}{ratio:>16.2}",
            median(rounds.iter().map(|round| round[index]))
        );
    }
    println!("peak memory: {:.0} MB", memory_megabytes(agent.process.0.id(), "VmHWM"));
}

fn jobs(agent: &Agent, queue: &str, count: u64, last_id: &Value) {
    let run = |label: &str, plan: &dyn Fn() -> Value| {
        let (preview, job) = seconds(plan);
        let (running, job) = seconds(|| agent.run_job(&job));
        assert_eq!(job["state"], "DONE", "{job}");
        let done = job["done"].as_f64().unwrap();
        println!(
            "{label}: preview {preview:.2} s, {done} done in {running:.2} s, {:.0} a second",
            done / running
        );
        job
    };
    let job = |mut request: Value| {
        request["queue"] = queue.into();
        agent.preview(request)
    };
    run("edit of the last", &|| {
        job(json!({"action": "replay", "select": {"ids": [last_id]}, "edit": {"body": "{}"}}))
    });
    // Every tenth order, so that the selection is spread over the whole queue.
    let tenth = json!({"action": "replay", "select": {"contains": "7\"}"}, "rate": RATE});
    assert_eq!(
        run(&format!("replay of a tenth at {RATE} a second"), &|| job(tenth.clone()))["done"],
        count / 10
    );
    let purge = run("purge", &|| job(json!({"action": "purge"})));
    run("undo", &|| {
        agent.post(&format!("jobs/{}/undo", purge["id"].as_str().unwrap()), json!({})).1
    });
}
