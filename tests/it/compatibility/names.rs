//! The names that need no broker: routes and JSON fields, commands and flags, and views.

use serde_json::Value;

use super::assert_kept;
use crate::support::agent::{Agent, brokerscope};
use crate::support::free_port;

fn idle_agent() -> Agent {
    Agent::with_flags(&["--broker", &format!("tcp://127.0.0.1:{}", free_port())])
        .with_status("DOWN")
}

/// One line for each leaf. Order and prose promise nothing, so they are left out.
fn flatten(path: &str, value: &Value, facts: &mut Vec<String>) {
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            let is_prose = |key: &str| ["description", "summary", "tags"].contains(&key);
            let has_names = path.ends_with("properties");
            for (key, field) in fields.iter().filter(|(key, _)| has_names || !is_prose(key)) {
                flatten(format!("{path} {key}").trim_start(), field, facts);
            }
            // So that what has only prose, as most responses do, is still a fact.
            facts.extend(fields.keys().all(|key| is_prose(key)).then(|| path.to_owned()));
        }
        Value::Array(items) => {
            for item in items {
                match item["name"].as_str() {
                    Some(name) => flatten(&format!("{path} {name}"), item, facts),
                    None => flatten(path, item, facts),
                }
            }
        }
        leaf => facts.push(format!("{path} {leaf}")),
    }
}

#[test]
fn the_openapi_document_only_grows() {
    let (document, mut facts) = (idle_agent().get("/openapi.json"), Vec::new());
    flatten("", &document["paths"], &mut facts);
    flatten("", &document["components"]["schemas"], &mut facts);
    assert_kept("openapi.txt", facts);
}

#[test]
fn the_views_only_grow() {
    let columns = idle_agent().sql(
        "SELECT v.name || ' ' || c.cid || ' ' || c.name AS fact
         FROM sqlite_schema v, pragma_table_info(v.name) c WHERE v.type = 'view'",
    );
    assert_kept("views.txt", columns.iter().map(|it| it["fact"].as_str().unwrap().to_owned()));
}

#[test]
fn the_names_of_states_and_reasons_keep_their_stored_numbers() {
    let names = idle_agent().sql("SELECT list || ' ' || name || ' ' || code AS fact FROM rr_name");
    assert_kept("codes.txt", names.iter().map(|it| it["fact"].as_str().unwrap().to_owned()));
}

fn flags_of(command: &[&str], facts: &mut Vec<String>) {
    let help =
        String::from_utf8(brokerscope().args(command).arg("-h").output().unwrap().stdout).unwrap();
    let mut heading = "";
    for line in help.lines() {
        let words = line.split_whitespace().map(|word| word.trim_end_matches([',', '.']));
        match words.clone().next() {
            Some(_) if !line.starts_with(' ') => heading = line,
            Some(name) if heading == "Commands:" && name != "help" && !line.starts_with("   ") => {
                flags_of(&[command, &[name]].concat(), facts);
            }
            _ => {
                let flags = words.take_while(|word| word.starts_with('-'));
                facts.extend(
                    flags.map(|flag| [&["brokerscope"], command, &[flag]].concat().join(" ")),
                );
            }
        }
    }
}

#[test]
fn the_commands_and_their_flags_only_grow() {
    let mut facts = Vec::new();
    flags_of(&[], &mut facts);
    facts.retain(|fact| !fact.ends_with(" -h"));
    assert_kept("flags.txt", facts);
}
