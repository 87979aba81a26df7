use super::MARKUP;
use crate::support::agent::{Agent, config, route};
use crate::support::artemis::Artemis;
use crate::support::browser::{Browser, ENTER, TAB};
use crate::support::workload::{Workload, encoded};
use crate::support::{assert_says, free_port, until};

#[test]
#[ignore = "slow to set up: make test-all"]
fn with_no_broker_each_page_says_why_it_is_empty_and_a_dead_agent_shows() {
    let absent = format!("tcp://user:hunter2@127.0.0.1:{}", free_port());
    let mut agent = Agent::with_flags(&["--broker", &absent]).with_status("DOWN");
    let browser = Browser::start();
    for (name, path, why) in [
        ("flows", "/flows", "No flow is stored yet"),
        ("search", "/search?q=nothing", "The whole id is needed"),
        ("flow", "/flows/0123456789abcdef", "there is no flow"),
        ("route", "/route?route=orders", "is not a route"),
        ("live", "/live", "No flow has come"),
        ("queues", "/queues", "No queue has been read"),
        ("queue", "/queue?queue=orders", "cannot reach"),
        ("letters", "/dlq", "cannot reach"),
        ("jobs", "/jobs", "No job has been planned"),
        ("audit", "/audit", "Nothing has been done"),
        ("topology", "/topology", "cannot reach"),
        ("overview", "/", "cannot reach"),
    ] {
        browser.visit(&agent, path);
        browser.sees("main", &[why]);
        browser.review(&format!("empty-{name}"));
        assert!(!browser.text("body").contains("hunter2"));
    }

    browser.type_keys(TAB);
    browser.sees(":focus", &["Skip to the content"]);
    browser.type_keys(&[TAB, TAB, TAB, TAB, ENTER].concat());
    browser.sees("h1", &["Flows"]);

    let background = || browser.evaluate("getComputedStyle(document.body).backgroundColor");
    let light = background();
    browser.press("Dark");
    browser.visit(&agent, "/");
    assert_ne!(background(), light);

    agent.process.end("TERM");
    browser.sees("#stale", &["out of date", "does not answer"]);
}

#[test]
#[ignore = "slow to set up: make test-all"]
fn a_failure_is_followed_from_the_overview_to_its_flow_and_its_trace() {
    let (broker, browser) = (Artemis::start("--plugin"), Browser::start());
    let settings = format!(
        "tap_temporary_queues = true\n{}[console]\ngrafana_url = 'https://grafana.invalid/sub'",
        route("orders*", "2s")
    );
    let agent =
        Agent::with_config(&config(&[broker.url("admin")], &settings)).with_status("OBSERVING");
    let (mut workload, odd) = (Workload::on(&broker), format!("orders{MARKUP}"));
    workload.run(&format!(
        "responder name=r queue=orders drop-every=10
        queue name={} create=true
        caller name=c reply=temp",
        encoded(&odd)
    ));
    browser.visit(&agent, "/");
    browser.sees("#routes", &[&odd]);
    browser.sees(".legend", &["not fully observed"]);
    browser.review("quiet-overview");
    browser.press("orders");
    browser.sees(".tap", &["What it costs", "CPU"]);
    browser.review("quiet-route");
    browser.press("Tap this route");
    browser.sees(".tap", &["In place", "orders is tapped until"]);

    browser.press("Watch live");
    browser.sees("#feed-status", &["Connected"]);
    workload.run(&format!(
        "send caller=c queue=orders count=39 rate=20 timeout=2000 trace=sampled
        send caller=c queue=orders timeout=2000 trace=sampled correlation=fixed:{}
        send caller=c queue={} count=2",
        encoded(MARKUP),
        encoded(&odd)
    ));
    browser.sees("#feed", &["Completed", "Timed out", MARKUP]);
    browser.review("live");

    browser.press("Overview");
    browser.sees(
        "#trouble",
        &["orders: 10% failed (4 timed out) 100% seen", "No consumer", "2 orphaned", &odd],
    );
    browser.review("overview");
    browser.press("5m");
    browser.sees("[aria-current=true]", &["5m"]);
    browser.press("orders");
    browser.sees("#states", &["Completed 36 90%", "Timed out 4 10%", "100% seen"]);
    browser.sees("#why", &["10%"]);
    assert_says(browser.evaluate("location.search"), &["route=orders", "window=5m"]);
    let bands = browser.text("#histogram td.n");
    assert_eq!(bands.split(' ').map(|it| it.parse::<u64>().unwrap()).sum::<u64>(), 36);
    browser.review("route");
    browser.press("Stop this tap");
    until(|| agent.get("taps")["taps"].to_string(), |taps| taps == "[]");

    browser.click("#states a[href*=TIMED_OUT]");
    browser.arrives("Flows", "flows");
    assert_eq!(browser.text("tbody .badge"), ["Timed out"; 4].join(" "));

    let fate = workload.fates().into_iter().find(|it| it["correlationId"] == MARKUP).unwrap();
    let trace_id = fate["traceId"].as_str().unwrap();
    for id in [MARKUP, fate["messageId"].as_str().unwrap(), trace_id] {
        browser.visit(&agent, "/audit");
        browser.fill("#search", &format!("{id}{ENTER}"));
        browser.sees(
            "main",
            &["It got no reply in time", "Request sent", "Deadline", MARKUP, trace_id],
        );
    }
    browser.sees("#evidence", &["TIMED_OUT", "full capture", "the route's own"]);
    assert_says(
        browser.evaluate("document.querySelector('#trace').href"),
        &["https://grafana.invalid/sub/explore?", trace_id],
    );
    browser.review("flow");

    browser.press("Queues");
    browser.sees("tbody", &[&odd, "No consumer"]);
    browser.review("queues");
    browser.click("tbody a[href*=onerror]");
    browser.arrives(&odd, "odd-queue");
    browser.press("Topology");
    browser.arrives("Topology", "topology");
}
