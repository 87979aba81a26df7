//! JMS bodies that are not text, as each of the broker's clients encodes them.

use super::{dead_letters, declare, preview_replay, repairing};
use crate::support::agent::outcome;
use crate::support::artemis::Artemis;
use crate::support::assert_says;

crate::on_each_version!(maps_lists_and_objects_are_readable_and_found_and_a_replay_keeps_them);

fn maps_lists_and_objects_are_readable_and_found_and_a_replay_keeps_them(broker: &Artemis) {
    let (agent, mut workload) = repairing(broker, "");
    for protocol in broker.protocols() {
        let name = format!("shapes-{protocol}");
        let dead = format!("{name}.dead");
        declare(&mut workload, &name, serde_json::json!({}));
        for (number, shape) in ["map", "stream", "object"].into_iter().enumerate() {
            dead_letters(
                &mut workload,
                &name,
                &format!("shape={shape} text=Ada-{{n}} from={number} protocol={protocol}"),
            );
        }
        let read = |queue: &str, query: &str| {
            let listed = agent.get(&format!("brokers/main/queues/{queue}/messages?{query}"));
            listed["messages"].as_array().unwrap_or_else(|| panic!("{listed}")).clone()
        };
        let before = read(&dead, "");
        let wanted = [
            &["\"text\": \"Ada-0\"", "map"][..],
            &["\"Ada-1\",", "list"],
            &["Ada-2", "java.util.ArrayList", "Java"],
        ];
        for (number, (message, words)) in before.iter().zip(wanted).enumerate() {
            assert_says(
                agent.command(&["messages", "show", &dead, message["id"].as_str().unwrap()]),
                words,
            );
            assert_eq!(
                read(&dead, &format!("contains=Ada-{number}"))[0]["id"],
                message["id"],
                "{protocol}"
            );
        }
        assert_eq!(read(&dead, "field=text%3DAda-0").len(), 1);

        assert_eq!(outcome(&agent.run_job(&preview_replay(&agent, &name))), "DONE 3/0/0 of 3");
        let contents = |it: &serde_json::Value| (it["body"].clone(), it["decoded"].clone());
        let after = read(&name, "");
        assert!(after.iter().map(contents).eq(before.iter().map(contents)), "{after:?}");
        assert!(after.iter().all(|it| it["origin"].is_null()), "{after:?}");
    }
}
