use std::process::Command;

use super::{Place, WIRE};
use crate::support::agent::{config, is_root, program, run_once};
use crate::support::{assert_says, free_port, scratch_folder};

const CAP_NET_RAW: u64 = 1 << 13;

#[test]
fn without_the_capability_the_start_fails_with_the_remedy() {
    let folder = scratch_folder();
    let settings = config(&[format!("tcp://127.0.0.1:{}", free_port())], WIRE);
    std::fs::write(folder.path().join("config.toml"), settings).unwrap();
    for command in ["run", "doctor"] {
        let mut unprivileged = Command::new("setpriv");
        unprivileged.args(is_root().then_some("--bounding-set=-net_raw")).arg(program());
        let output = unprivileged
            .args([command, "--config", "config.toml"])
            .current_dir(&folder)
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_says(said, &["CAP_NET_RAW", "setcap cap_net_raw+p"]);
    }
}

#[test]
fn no_thread_keeps_the_capability_and_no_tap_is_started() {
    let place = Place::on_rabbitmq("capability");
    let agent = place.agent("");
    let mut checked = 0;
    for thread in std::fs::read_dir(format!("/proc/{}/task", agent.process.0.id())).unwrap() {
        let status =
            std::fs::read_to_string(thread.unwrap().path().join("status")).unwrap_or_default();
        for set in status.lines().filter_map(|line| line.strip_prefix("CapPrm:\t")) {
            assert_eq!(u64::from_str_radix(set, 16).unwrap() & CAP_NET_RAW, 0);
            checked += 1;
        }
    }
    assert!(checked > 1);
    assert_says(agent.command(&["tap", "*"]), &["shows every request already"]);
    let (is_fit, said) = run_once("doctor", &place.section);
    assert!(is_fit, "{said}");
}
