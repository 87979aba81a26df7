//! Storms, reloads and signals.

use crate::support::agent::{Agent, distinct, route};
use crate::support::site::Site;
use crate::support::{assert_says, until};

/// `STORM_CALLS` sets another size.
pub fn a_storm_of_dead_letters_gives_no_timeout(mut site: Site) {
    const AT_ONCE: usize = 2_000;
    let count = std::env::var("STORM_CALLS").map_or(2 * AT_ONCE, |count| count.parse().unwrap());
    site.prepare_storm();
    let agent = Agent::with_config(&site.config_with("main", "", "20s")).with_status("OBSERVING");
    (0..count).step_by(AT_ONCE).for_each(|first| site.bury_calls(first, AT_ONCE));
    let states = "SELECT state, count(*) AS flows FROM flows GROUP BY state";
    until(
        || agent.sql(states),
        |it| *it == [serde_json::json!({"state": "DEAD_LETTERED", "flows": count})],
    );
    let metrics = agent.metrics();
    assert!(
        !metrics.contains("flow_amendments_total{") && !metrics.contains("dropped_total{"),
        "{metrics}"
    );
}

pub fn a_reload_takes_new_routes_keeps_open_flows_and_refuses_a_bad_file(mut site: Site) {
    let (calls, more) = (site.name("calls"), site.name("more"));
    site.attach("");
    site.declare(&more);
    let settings = site.config_with("main", "", "10m");
    let agent = Agent::with_config(&settings).with_status("OBSERVING");
    site.call(1);
    site.workload
        .run(&format!("stop name=responder\nsend caller=caller queue={calls} timeout=600000"));
    agent.wait_for_flows("*", &[("AWAITING_REPLY", 1), ("COMPLETED", 1)]);
    let reload = |text: String, answer: &str| {
        std::fs::write(agent.file("config.toml"), text).unwrap();
        agent.process.signal("HUP");
        until(|| agent.log(), |log| log.contains(answer))
    };

    let log =
        reload(format!("{settings}{}", route(&more, "soon")), "the settings were not reloaded");
    assert_says(log, &["config.toml", "deadline"]);
    let changed = format!("{settings}{}[agent]\nretention = '1d'", route(&more, "10m"));
    assert_says(
        reload(changed, "changed in [agent]"),
        &["reloaded the settings: the routes of broker main"],
    );

    site.workload.run(&format!(
        "responder name=responder queue={calls}\nresponder name=second queue={more}"
    ));
    agent.wait_for_flows(&calls, &[("COMPLETED", 2)]);
    let call_more = || {
        site.workload
            .run(&format!("send caller=caller queue={more} timeout=10000\nawait caller=caller"));
        distinct(&agent.flows(&more), "state")
    };
    until(call_more, |states| states.contains("COMPLETED"));
    let gaps = agent
        .sql("SELECT * FROM coverage_gaps WHERE reason IN ('OBSERVATIONS_SHED', 'AGENT_STOPPED')");
    assert!(gaps.is_empty(), "{gaps:?}");
}

pub fn a_signal_that_ends_the_agent_removes_its_tap_and_a_timed_one_is_taken_up_again(
    mut site: Site,
) {
    site.attach("");
    let mut agent = Agent::with_config(&site.config("main").replace("capture = 'tap'", ""))
        .with_status("OBSERVING");
    agent.command(&["tap", "*", "--for", "1h"]);
    let taps = agent.get("taps")["taps"].take();
    for (round, signal) in ["QUIT", "USR1", "ALRM"].into_iter().enumerate() {
        site.call(1);
        agent.wait_for_flows("*", &[("COMPLETED", round + 1)]);
        assert!(agent.process.end(signal).success(), "{signal}");
        site.assert_clean();
        agent.start_again();
        until(|| agent.get("taps")["taps"].take(), |now| *now == taps);
    }
    // A log is read in full, and so has no tap.
    let resumed = agent.sql("SELECT * FROM audit WHERE action = 'TAP_RESUMED'").len();
    assert_eq!(resumed, if site.kind() == "kafka" { 0 } else { 3 });

    agent.command(&["tap", "--stop"]);
    agent.process.end("KILL");
    agent.start_again();
    assert_eq!(agent.get("taps")["taps"], serde_json::json!([]));
}
