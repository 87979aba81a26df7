//! One whole incident on each broker, with the slips that people make on the way. Each page is also
//! reviewed at a phone's width.

use std::io::Write;
use std::net::TcpStream;

use serde_json::json;

use crate::support::agent::Agent;
use crate::support::artemis::Artemis;
use crate::support::browser::{Browser, ENTER};
use crate::support::kafka::Kafka;
use crate::support::rabbitmq::Rabbit;
use crate::support::site::Site;
use crate::support::until;

const DEAD_LETTERS: u64 = 20_000;
const CONVENTION: &str = "[[convention]]\nname = 'shop'\n[convention.request]\nwhen = 'header:verb'
    id = 'header:ticket'\nreply_to = 'header:answer'\noperation = 'header:verb'\nrequester = 'header:caller'
    reply_is = 'required'\n[convention.reply]\nid = 'header:answers'";

#[test]
#[ignore = "slow to set up: make test-all"]
fn on_artemis() {
    resolve(Site::artemis(&Artemis::start(""), "incident"));
}

#[test]
#[ignore = "slow to set up: make test-all"]
fn on_rabbitmq() {
    resolve(Site::rabbitmq(Rabbit::shared(), "incident"));
}

#[test]
#[ignore = "slow to set up: make test-all"]
fn on_kafka() {
    resolve(Site::kafka(Kafka::shared(), "incident"));
}

fn resolve(mut site: Site) {
    site.bury_orders("calls", DEAD_LETTERS);
    site.declare(&site.name("replies"));
    let config = site.config_with("main", "", "2s") + CONVENTION;
    let (mut agent, browser) =
        (Agent::with_config(&config).with_status("OBSERVING"), Browser::start());
    find_the_failing_operation(&mut site, &agent, &browser);
    site.take_bodies("calls");
    watch_and_cancel_a_scan(&site, &agent, &browser);
    edit_and_replay(&mut site, &agent, &browser);
    remove_and_undo(&site, &agent, &browser);

    browser.press("Live");
    browser.sees("#feed-status", &["Connected"]);
    agent.process.signal("STOP");
    browser.sees("#stale", &["out of date"]);
    agent.process.signal("CONT");
    browser.sees("#feed-status", &["Connected again"]);
    browser.press("Overview");
    browser.sees("h1", &["Overview"]);
    agent.process.end("TERM");
    browser.sees("#stale", &["the agent does not answer"]);
}

fn find_the_failing_operation(site: &mut Site, agent: &Agent, browser: &Browser) {
    let (calls, replies, kind) = (site.name("calls"), site.name("replies"), site.kind());
    for ticket in 0..3 {
        site.publish(
            "calls",
            &format!("verb:charge,caller:checkout,answer:{replies},ticket:t{ticket}"),
        );
    }
    browser.visit(agent, "/");
    browser.sees("#trouble", &[&calls, "100% failed (3 "]);
    browser.press(&calls);
    browser.sees("#operations", &["charge 3 3 100%"]);
    browser.press("Who calls it");
    browser.sees("#map", &["checkout", "charge", "3 failed"]);
    browser.review(&format!("map-{kind}"));
    browser.click("#map a[href*=operation]:has(rect)");
    browser.sees("h1", &["Flows"]);
    browser.sees("tbody", &["charge", "t0", "t1", "t2"]);
}

/// WebDriver waits for a page that is loading, so the scan is that of another connection.
fn watch_and_cancel_a_scan(site: &Site, agent: &Agent, browser: &Browser) {
    let graves = site.name("calls-dlt");
    browser.press("Dead letters");
    browser.sees("tbody", &[&graves]);
    browser.evaluate("addEventListener('click', event => event.preventDefault())");
    let scans = || agent.get(&format!("brokers/main/queues/{graves}/scans"))["scans"].take();
    let mut search = None;
    let show_progress = || {
        if scans() == json!([]) {
            let mut stream = TcpStream::connect(&agent.url["http://".len()..]).unwrap();
            let path = format!("/api/v1/brokers/main/queues/{graves}/export");
            write!(stream, "GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
            search = Some(stream);
            browser.press(&graves);
        }
        browser.text("#scan")
    };
    until(show_progress, |text| text.contains(" of 20,000 messages"));
    browser.evaluate("document.querySelector('#scan button').click()");
    assert_eq!(browser.text("#scan"), "");
    drop(search);
    until(scans, |scans| *scans == json!([]));
    browser.navigate("reload");
}

/// Opens the dead-letter queue's groups, and then the messages of one customer.
fn find_customer(site: &Site, browser: &Browser, customer: u64) {
    browser.press("Dead letters");
    browser.press(&site.name("calls-dlt"));
    if site.kind() == "rabbitmq" {
        browser.press("Read the messages");
    }
    browser.sees("#groups", &[&site.name("calls")]);
    browser.fill("[name=field]", &format!("customer.id=c-{customer}{ENTER}"));
    browser.sees("#groups .lead", &["1 message"]);
    browser.review(&format!("search-{}", site.kind()));
    browser.press("1 message");
    browser.sees("#messages tbody", &[&Site::order(customer)]);
    browser.review(&format!("found-{}", site.kind()));
}

fn edit_and_replay(site: &mut Site, agent: &Agent, browser: &Browser) {
    let (graves, kind) = (site.name("calls-dlt"), site.kind());
    find_customer(site, browser, 17_342);
    browser.click("#messages tbody a");
    browser.press("Edit and replay");
    let shown = until(
        || browser.evaluate("document.querySelector('[name=body]')?.value"),
        |it| it.is_string(),
    );
    let shown = shown.as_str().unwrap();
    browser.fill("[name=body]", &shown.replace("\"ten\"", "ten"));
    browser.press("Preview the difference");
    browser.sees("#edit [role=alert]", &["not valid JSON"]);
    browser.review(&format!("edit-{kind}"));
    browser.fill("[name=body]", &shown.replace("\"ten\"", "10"));
    browser.press("Preview the difference");
    browser.sees("#diff", &["- \"total\": \"ten\"", "+ \"total\": 10"]);
    browser.review(&format!("difference-{kind}"));

    browser.fill("[name=confirm]", &graves);
    browser.in_other_tab(|| {
        browser.fill("[name=confirm]", &graves);
        browser.double_click("#consent button");
        browser.sees(".tiles", &["To do 0 Done 1"]);
    });
    browser.click("#consent button");
    browser.sees("#state", &["Done"]);
    for how in ["reload", "back"] {
        browser.navigate(how);
    }
    browser.visit(agent, "/audit");
    browser.sees("tbody", &["edited: body replaced"]);
    assert_eq!(
        site.take_bodies("calls"),
        [(Site::order(17_342).replace("\"ten\"", "10"), "eu".to_owned())]
    );
}

/// Kafka can delete only from the start of a partition.
fn remove_and_undo(site: &Site, agent: &Agent, browser: &Browser) {
    let graves = site.name("calls-dlt");
    let (customer, action) = if site.kind() == "kafka" { (0, "purge") } else { (9_001, "delete") };
    let count = || {
        let found = agent.get(&format!(
            "brokers/main/queues/{graves}/messages?field=customer.id%3Dc-{customer}"
        ));
        found["messages"].as_array().unwrap().len()
    };
    find_customer(site, browser, customer);
    browser.click("#messages [name=id]");
    browser.click(&format!("option[value={action}]"));
    browser.press("Preview");
    browser.sees("h1", &["1 message of"]);
    browser.fill("[name=confirm]", &format!("{graves}{ENTER}"));
    browser.sees("main", &["Preview an undo", "Download the archive"]);
    browser.review(&format!("removed-{}", site.kind()));
    assert_eq!(count(), 0);
    let archive = browser.evaluate("document.querySelector('#archive').getAttribute('href')");
    let archive =
        agent.request(archive.as_str().unwrap()).send().unwrap().json::<serde_json::Value>();
    assert_eq!(archive.unwrap()["body"], Site::order(customer));

    browser.double_click("#undo");
    browser.sees("h1", &["Restore 1 message"]);
    browser.fill("[name=confirm]", &format!("{graves}{ENTER}"));
    browser.sees("#state", &["Done"]);
    browser.click(".facts a[href^='/jobs/']");
    browser.sees("main", &["undoes this one"]);
    assert_eq!((browser.text("#undo"), count()), (String::new(), 1));
}
