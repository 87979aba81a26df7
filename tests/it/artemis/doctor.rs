//! `doctor`, and the roles that it and the manual give.

use serde_json::Value;

use crate::support::agent::brokerscope;
use crate::support::artemis::Artemis;
use crate::support::free_port;
use crate::support::workload::Workload;

/// Whether it succeeded, and what it printed.
fn doctor(url: &str, flags: &str) -> (bool, String) {
    let output = brokerscope()
        .args(["doctor", "--broker", url])
        .args(flags.split_whitespace())
        .output()
        .unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}

fn failed_checks(url: &str, flags: &str) -> Vec<Value> {
    let (is_well, printed) = doctor(url, &format!("{flags} --json"));
    let report: Value = serde_json::from_str(&printed).unwrap();
    let mut checks = report["brokers"][0]["nodes"][0]["checks"].as_array().unwrap().clone();
    checks.retain(|check| check["grade"] == "FAILED");
    assert_eq!(is_well, checks.is_empty());
    checks
}

#[test]
fn each_missing_right_is_found_with_the_lines_that_grant_it_and_nothing_is_left_behind() {
    let broker = Artemis::start("");
    let mut workload = Workload::on(&broker);
    workload.run("queue name=limited.orders create=true");
    let (is_well, printed) = doctor(&broker.url("tapper"), "--capture tap");
    for part in [
        "version 2.40.0",
        "may tap",
        "tap_temporary_queues = true",
        "SEND_DELIVERED_NOTIFICATIONS",
        "limited.orders will not be browsed",
        "global-max-messages",
    ] {
        assert!(is_well && printed.contains(part), "{part} is not in {printed}");
    }
    assert!(failed_checks(&broker.url("observer"), "").is_empty());
    assert!(!broker.log().contains("ERROR"), "{}", broker.log());
    for (user, flags, name, line) in [
        ("observer", "--capture tap", "tap", r#"match="brokerscope.tap.#""#),
        ("nobrowse", "", "browsing", r#"type="browse""#),
        ("nonotify", "", "notifications", r#"match="activemq.notifications""#),
        ("nomanage", "", "connection", r#"type="manage""#),
    ] {
        let [check] = failed_checks(&broker.url(user), flags).try_into().unwrap();
        assert!(
            check["name"] == name && check["lines"].as_str().unwrap().contains(line),
            "{check}"
        );
    }
    assert!(workload.tap_objects("addressNames").is_empty());
    let [check] =
        failed_checks(&format!("tcp://127.0.0.1:{}", free_port()), "").try_into().unwrap();
    assert!(check["message"].as_str().unwrap().starts_with("cannot reach"));
}

/// The rights that `role` has in some `<security-setting>`s, leaving out those that repeat `#`.
fn rights_of(role: &str, xml: &str) -> Vec<(String, String)> {
    let (mut rights, mut addresses) = (Vec::new(), "");
    for line in xml.lines() {
        match line.trim().split('"').collect::<Vec<_>>()[..] {
            ["<security-setting match=", pattern, _] => addresses = pattern,
            ["<permission type=", kind, _, roles, _]
                if roles.split(',').any(|it| it == role)
                    && (kind != "browse" || addresses == "#") =>
            {
                rights.push((addresses.to_owned(), kind.to_owned()));
            }
            _ => {}
        }
    }
    rights.sort();
    rights
}

#[test]
fn the_roles_that_the_tests_run_as_are_those_that_doctor_and_the_manual_give() {
    let read = |path: &str| {
        std::fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    };
    let (sampling, tap) = (read("docs/artemis.md"), read("docs/tap.md"));
    for (mode, user, manual) in
        [("sample", "observer", sampling.clone()), ("tap", "tapper", sampling + &tap)]
    {
        let tested = rights_of(user, &read("testbed/etc/security.xml"));
        assert!(tested.len() > 5);
        assert_eq!(
            rights_of(
                "brokerscope",
                &doctor("tcp://unused", &format!("--offline --capture {mode}")).1
            ),
            tested
        );
        assert_eq!(rights_of("brokerscope", &manual), tested);
    }
}
