//! The rights that the pages tell a reader to grant, against those that `doctor` asks for.

use super::pages::{self, lines_of};
use crate::support::agent::brokerscope;

/// A tap's rights include those of sampling.
fn asked_for(url: &str) -> Vec<String> {
    let arguments = ["doctor", "--offline", "--json", "--capture", "tap", "--broker", url];
    let output = brokerscope().args(arguments).output().unwrap();
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    lines_of(report["brokers"][0]["permissions"].as_str().unwrap())
}

fn lines_in(language: &str, is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
    let pages = pages::all();
    let blocks = pages.iter().flat_map(|page| page.blocks(language));
    blocks.filter(|block| is_wanted(block)).flat_map(lines_of).collect()
}

#[test]
fn the_settings_for_artemis_are_those_that_doctor_prints() {
    let written = lines_in("xml", |block| block.contains("<security-setting"));
    assert_eq!(written, asked_for("tcp://unused"));
}

#[test]
fn the_commands_for_rabbitmq_are_those_that_doctor_prints() {
    let written = lines_in("sh", |block| block.contains("rabbitmqctl set_permissions"));
    assert_eq!(written, asked_for("amqp://USER:secret@unused/VHOST"));
}
