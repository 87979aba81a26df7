use serde_json::json;

use super::MARKUP;
use crate::support::agent::{Agent, config, route};
use crate::support::artemis::{Artemis, CONSOLE_READY};
use crate::support::browser::{Browser, ENTER};
use crate::support::workload::{Workload, encoded, upto};
use crate::support::{free_port, until};

#[test]
#[ignore = "slow to set up: make test-all"]
fn an_admin_replays_dead_letters_from_preview_to_done_and_nobody_else_can() {
    let (broker, browser) = (Artemis::shared(), Browser::start());
    let settings =
        route("console.invoice", "1h") + "[agent]\ntoken = 'read'\nadmin_token = 'change'";
    let agent = Agent::with_config(&config(&[broker.url("admin")], &settings));
    let (mut workload, odd) = (Workload::on(broker), format!("console.{MARKUP}"));
    workload.set_dead_letter_queue("console.#", "console-graves");
    workload
        .run(&format!("fill queue=console.orders count=60\nfill queue={} count=3", encoded(&odd)));
    workload.bury("console.orders");
    workload.bury(&odd);
    let dlq = || agent.request("brokers/main/dlq").bearer_auth("read").send()?.text();
    until(|| dlq().unwrap_or_default(), |queues| queues.contains("console-graves"));

    browser.visit(&agent, "/dlq");
    browser.fill("[name=token]", &format!("wrong{ENTER}"));
    browser.sees("main", &["not a token of this agent"]);
    browser.review("sign-in");
    browser.fill("[name=token]", &format!("read{ENTER}"));
    browser.arrives("Dead letters", "letters");
    assert_eq!(browser.evaluate("document.cookie"), "");
    browser.press("console-graves");
    browser.sees("#groups", &["console.orders", "60", &odd]);
    assert_eq!(browser.text("main button"), "Search");
    browser.press("Sign in with the admin token");
    browser.fill("[name=token]", &format!("change{ENTER}"));
    browser.arrives("console-graves", "groups");

    browser.press("Preview a replay");
    browser.arrives("Replay 60 messages", "preview");
    let job = browser.evaluate("location.href").as_str().unwrap().to_owned();
    let forged = format!(
        "<form method=post action={job}><input name=confirm value=console-graves><button>Go"
    );
    browser.open(&format!("data:text/html,{}", encoded(&forged)));
    browser.press("Go");
    browser.sees("main", &["not sent from the console's own pages"]);
    browser.open(&job);
    browser.fill("[name=confirm]", &format!("console-grave{ENTER}"));
    browser.sees("[role=alert]", &["console-graves"]);
    assert_eq!(workload.counter("console-graves", "messageCount"), 63);

    browser.fill("[name=rate]", "1");
    browser.fill("[name=confirm]", &format!("console-graves{ENTER}"));
    browser.sees("#state", &["Running"]);
    until(|| browser.evaluate("document.querySelector('main progress').value"), |done| done != 0);
    browser.review("running");
    browser.click("#cancel");
    browser.sees("#state", &["Cancelled"]);
    browser.review("cancelled");
    browser.fill("[name=rate]", "100");
    browser.fill("[name=confirm]", &format!("console-graves{ENTER}"));
    browser.sees("#state", &["Done"]);
    browser.sees(".tiles", &["To do 0 Done 60 Skipped 0 In doubt 0"]);
    browser.review("done");
    assert_eq!(workload.numbers("console.orders"), upto(60));
    assert_eq!(workload.numbers("console-graves"), upto(3));

    browser.press("console-graves");
    browser.sees("#messages", &[&odd]);
    browser.review("dead-letter-queue");
    browser.click("#messages [name=id]");
    browser.press("Preview");
    browser.sees("h1", &["Replay 1 message of"]);
    browser.visit(&agent, "/queue?queue=console.orders");
    browser.click("#messages [name=id]");
    browser.press("Next");
    browser.sees("#elsewhere", &["Ticked on other pages"]);
    browser.review("ticks");
    browser.click("tbody [name=id]");
    browser.fill("[name=target]", &format!("console-graves{ENTER}"));
    browser.sees("h1", &["Move 2 messages of"]);
    browser.press("Jobs");
    browser.sees("tbody", &["Preview Replay", "Done Replay console-graves"]);
    browser.review("jobs");
    browser.press("Audit");
    browser.sees("tbody", &["admin@127.0.0.1", "Job start", "Job cancel"]);
    browser.review("audit");

    workload.run("caller name=c reply=queue:console.replies\nsend caller=c queue=console.invoice correlation=fixed:invoice-7");
    browser.visit(&agent, "/flows");
    until(|| agent.flows("console.invoice").len(), |count| *count == 1);
    workload.bury("console.invoice");
    agent.wait_for_flows("console.invoice", &[("DEAD_LETTERED", 1)]);
    browser.fill("#search", &format!("invoice-7{ENTER}"));
    browser.sees("#verdict", &["became a dead letter", "console-graves"]);
    browser.review("dead-flow");
    browser.press("Open the dead letter");
    browser.sees("main", &["Dead letter of console.invoice", "invoice-7"]);

    browser.press("Sign out");
    browser.sees("h1", &["Sign in"]);
}

#[test]
#[ignore = "slow to set up: make test-all"]
fn messages_are_sent_shown_and_downloaded_as_they_are() {
    let web_port = free_port();
    let broker = Artemis::start(&format!("--web-port {web_port}"));
    let (browser, broker) = (Browser::start(), broker.ready(CONSOLE_READY));
    let agent = Agent::with_config(&config(&[broker.url("admin")], "")).with_status("OBSERVING");
    let mut workload = Workload::on(&broker);
    workload.run("queue name=notes create=true\nfill queue=long size=5000");
    let body = json!({"note": MARKUP, "lines": [1, 2]}).to_string();

    browser.visit(&agent, "/queue?queue=notes");
    browser.sees("#messages", &["via Core", "No message is waiting"]);
    browser.review("quiet-queue");
    browser.press("Send a message");
    browser.fill("[name=body]", &body);
    browser.fill("[name=headers]", "tries:int=many");
    browser.press("Send");
    browser.sees("[role=alert]", &["does not fit the type INT"]);
    browser.fill("[name=headers]", &format!("tries:int=3\nnote={MARKUP}"));
    browser.press("Send");
    browser.sees("[role=status]", &["Sent to notes", "via Core"]);
    browser.review("send");
    browser.fill("[name=body]", "AP9B");
    browser.click("[name=base64]");
    browser.press("Send");
    let sent = until(|| workload.inspect("notes"), |sent| sent.len() == 2);
    assert_eq!(
        (&sent[0]["body"], &sent[0]["properties"]["tries"]),
        (&json!(body), &json!("Integer 3"))
    );

    let download = || {
        let path = browser
            .evaluate("document.querySelector('[href^=\"/download\"]').getAttribute('href')");
        agent.request(path.as_str().unwrap()).send().unwrap().bytes().unwrap()
    };
    browser.visit(&agent, "/queue?queue=notes");
    browser.review("queue");
    browser.click("tbody tr:first-child a");
    browser.sees("#headers", &["tries int 3", &format!("note string {MARKUP}")]);
    let indented = serde_json::to_string_pretty(&json!({"note": MARKUP, "lines": [1, 2]})).unwrap();
    assert_eq!(browser.evaluate("document.querySelector('#body pre').textContent"), indented);
    assert_eq!(download(), body);
    browser.review("message");
    browser.press("notes");
    browser.click("tbody tr:last-child a");
    browser.sees("#body", &["This body is binary", "00 ff 41"]);
    assert_eq!(download(), [0, 255, 65][..]);
    browser.review("binary-message");

    let no_core = format!("tcp://admin:admin@127.0.0.1:{}", free_port());
    let jolokia = format!("management_urls = ['http://127.0.0.1:{web_port}/console/jolokia']");
    let agent = Agent::with_config(&config(&[no_core], &jolokia)).with_status("DEGRADED");
    browser.visit(&agent, "/queue?queue=long");
    browser.sees("#messages", &["via Jolokia", "truncated"]);
    browser.click("tbody a");
    browser.sees("#body", &["This body is truncated"]);
    assert!(!browser.text("main").contains("Download"));
    browser.review("truncated-message");
}
