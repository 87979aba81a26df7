//! Finding, reading, editing and restoring dead letters.

use std::io::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::support::agent::{Agent, outcome};
use crate::support::assert_says;
use crate::support::site::Site;

fn browse(agent: &Agent, queue: &str, conditions: &[&str]) -> Vec<Value> {
    let printed = agent.command(&[&["messages", "browse", queue, "--json"], conditions].concat());
    serde_json::from_str::<Value>(&printed).unwrap()["messages"].as_array().unwrap().clone()
}

fn bodies(messages: &[Value]) -> Vec<String> {
    messages.iter().map(|it| it["body"].as_str().unwrap().to_owned()).collect()
}

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn one_selection_serves_browsing_groups_an_export_and_jobs(mut site: Site) {
    let graves = site.name("work-dlt");
    site.bury_orders("work", 300);
    let agent = site.agent("");
    let found = |conditions: &[&str]| bodies(&browse(&agent, &graves, conditions));
    assert_eq!(found(&["--field", "customer.id=c-271"]), [Site::order(271)]);
    assert_eq!(found(&["--contains", "c-27\"", "--header", "region=eu"]), [Site::order(27)]);
    assert_eq!(
        found(&["--contains", "c-29", "--offset", "0", "-n", "2"]),
        [29, 290].map(Site::order)
    );
    assert_eq!(found(&["--field", "customer.id=nobody"]), [""; 0]);
    assert_eq!(found(&["--header", "region=us"]), [""; 0]);

    let refused = |conditions: &[&str]| {
        agent.refused(&[&["messages", "browse", &graves], conditions].concat())
    };
    assert_says(refused(&["--field", "client.id=c-1"]), &["client.id"]);
    assert_says(refused(&["--field", "customer=c-1"]), &["cannot apply"]);
    assert_says(refused(&["--header", "country=eu"]), &["country"]);
    assert_says(refused(&["--group", "nowhere"]), &["nowhere", &site.name("work")]);

    let groups =
        agent.get(&format!("brokers/main/dlq/{graves}/groups?contains=c-29"))["groups"].take();
    assert_eq!(json!([groups[0]["count"], groups[1]]), json!([11, null]));
    if site.kind() == "kafka" {
        assert_eq!(groups[0]["error"], "order # has no total");
        assert_eq!(found(&["--cause", "ORDER 123 has"]), [Site::order(123)]);
    }
    // Artemis records no time of death, and these died before the agent started.
    if site.kind() == "artemis" {
        assert_says(refused(&["--died-since", "1h"]), &["time of death"]);
    } else {
        assert!(groups[0]["firstDied"].is_string());
        assert_eq!(found(&["--died-since", "1h", "--contains", "c-299"]).len(), 1);
        assert_eq!(found(&["--died-until", "1h"]).len(), 0);
    }

    let exported = lines(&agent.command(&["dlq", "export", &graves, "--contains", "c-29"]));
    let wanted: Vec<_> = [29].into_iter().chain(290..300).map(Site::order).collect();
    assert_eq!(bodies(&exported), wanted);
    assert_eq!(lines(&agent.command(&["dlq", "export", &graves])).len(), 300);

    agent.command(&["dlq", "replay", &graves, "--contains", "c-29", "--confirm", &graves]);
    assert_eq!(Vec::from_iter(site.take_bodies("work").into_iter().map(|it| it.0)), wanted);

    // Every tenth, so that no two are neighbours.
    agent.command(&["dlq", "replay", &graves, "--contains", "3\"}", "--confirm", &graves]);
    let wanted = Vec::from_iter((3..290).step_by(10).map(Site::order));
    assert_eq!(Vec::from_iter(site.take_bodies("work").into_iter().map(|it| it.0)), wanted);
}

pub fn an_edited_copy_is_replayed_and_the_original_is_archived_and_never_replayed(mut site: Site) {
    let graves = site.name("work-dlt");
    site.bury_orders("work", 3);
    let agent = site.agent("");
    let id = browse(&agent, &graves, &[])[1]["id"].as_str().unwrap().to_owned();
    let edit = ["dlq", "edit", &graves, &id, "--confirm", &graves];
    assert_says(
        agent.refused(&[&edit[..], &["--body", "{\"total\":"]].concat()),
        &["not valid JSON", "the original stays"],
    );
    assert_says(
        agent.refused(&[&edit[..], &["--body", &Site::order(1)]].concat()),
        &["changes nothing"],
    );
    assert_eq!(bodies(&browse(&agent, &graves, &[])), [0, 1, 2].map(Site::order));
    assert_eq!(site.take_bodies("work"), []);

    let corrected = Site::order(1).replace("\"ten\"", "10.987654");
    let printed = agent.command(&[&edit[..], &["--body", &corrected, "-H", "region=us"]].concat());
    assert_says(
        printed,
        &["-  \"total\": \"ten\"", "+  \"total\": 10.987654", "+header region:string=us"],
    );
    assert_eq!(site.take_bodies("work"), [(corrected, "us".to_owned())]);
    let job = agent.get("jobs?state=DONE")["jobs"][0].take();
    let archive = agent.command(&["jobs", "archive", job["id"].as_str().unwrap()]);
    assert_eq!(bodies(&lines(&archive)), [Site::order(1)]);
    let audit = agent.get("audit").to_string();
    assert!(
        audit.contains("edited: body replaced, header region set") && !audit.contains("987654"),
        "{audit}"
    );

    let rest =
        agent.preview(json!({"action": "replay", "queue": graves, "select": {"force": true}}));
    assert_eq!(agent.run_job(&rest)["done"], 2);
    assert_eq!(site.take_bodies("work"), [0, 2].map(|it| (Site::order(it), "eu".to_owned())));
}

pub fn a_purge_is_undone_once_and_its_archive_can_be_downloaded(mut site: Site) {
    let graves = site.name("work-dlt");
    site.bury_orders("work", 5);
    let agent = site.agent("");
    let death = |all: &[Value]| json!([all[0]["group"], all[0]["diedAt"]]);
    let first_death = death(&browse(&agent, &graves, &[]));
    let purge = agent.run_job(&agent.preview(json!({"action": "purge", "queue": graves})));
    assert_eq!((outcome(&purge), &purge["undoable"]), ("DONE 5/0/0 of 5".to_owned(), &json!(true)));
    assert_eq!(browse(&agent, &graves, &[]).len(), 0);
    let (id, all) = (purge["id"].as_str().unwrap(), [0, 1, 2, 3, 4].map(Site::order));
    assert_eq!(bodies(&lines(&agent.command(&["jobs", "archive", id]))), all);

    let preview = || agent.post(&format!("jobs/{id}/undo"), json!({})).1;
    assert_eq!([preview(), preview()].map(|it| outcome(&it)), ["PLANNED 0/0/0 of 5"; 2]);
    agent.command(&["jobs", "undo", id, "--confirm", &graves]);
    let (status, _) = agent.post(&format!("jobs/{id}/undo"), json!({"confirm": graves}));
    assert_eq!((status, &agent.job(&purge)["undoable"]), (409, &json!(false)));
    let restored = browse(&agent, &graves, &[]);
    assert_eq!((bodies(&restored), death(&restored)), (all.to_vec(), first_death));

    agent.command(&["dlq", "replay", &graves, "--confirm", &graves]);
    assert_eq!(site.take_bodies("work"), all.map(|it| (it, "eu".to_owned())));
}

pub fn a_compressed_body_is_read_within_bounds_and_stays_text(mut site: Site) {
    let queue = site.name("zipped");
    site.declare(&queue);
    let agent = site.agent("");
    let gzip = |text: &[u8]| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(text).unwrap();
        encoder.finish().unwrap()
    };
    // Members of a gzip stream can be joined, which makes 512 MiB without compressing that much.
    let bomb = gzip(&vec![b'a'; 1 << 20]).repeat(512);
    let sent =
        [gzip("Ada \u{1b}[2J<i>\u{202e}".as_bytes()), bomb, gzip("[".repeat(1_000_000).as_bytes())];
    for bytes in &sent {
        let message = json!({"body": BASE64_STANDARD.encode(bytes), "bodyEncoding": "BASE64"});
        assert_eq!(agent.post(&format!("brokers/main/queues/{queue}/messages"), message).0, 200);
    }

    let listed = browse(&agent, &queue, &[]);
    let id = |index: usize| listed[index]["id"].as_str().unwrap();
    let shown = agent.command(&["messages", "show", &queue, id(0)])
        + &agent.command(&["messages", "browse", &queue]);
    assert!(
        shown.contains("Ada \\u{1b}[2J<i>") && !shown.contains(['\u{1b}', '\u{202e}']),
        "{shown}"
    );
    let page = agent.request(&format!("/message?queue={queue}&id={}&read=1", id(0)));
    assert_says(
        page.header("sec-fetch-site", "same-origin").send().unwrap().text().unwrap(),
        &["[2J&lt;i&gt;\\u{202e}"],
    );
    for (index, words) in [(1, "more than 8 MiB"), (2, "200 levels deep")] {
        let message = agent.get(&format!("brokers/main/queues/{queue}/messages/{}", id(index)));
        assert_says(&message["decoded"]["description"], &[words]);
        assert_eq!(BASE64_STANDARD.decode(message["body"].as_str().unwrap()).unwrap(), sent[index]);
    }
    assert_eq!(browse(&agent, &queue, &["--contains", "Ada"]).len(), 1);
}
