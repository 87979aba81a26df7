//! Who may join a cluster. No broker is needed for that.

use std::io::Write;
use std::net::TcpStream;

use tokio_tungstenite::tungstenite::{self, Message};

use crate::support::agent::Agent;
use crate::support::members::{SECRET, sections};
use crate::support::{assert_says, free_port, until};

fn member(name: &str, port: u16, join: &[u16], keys: &str) -> Agent {
    let broker = format!("[[broker]]\nurls = 'tcp://127.0.0.1:{}'", free_port());
    Agent::with_config(&(sections(name, port, join, keys) + &broker))
}

fn size(agent: &Agent) -> usize {
    until(|| agent.get("cluster")["members"].as_array().map(Vec::len), Option::is_some).unwrap()
}

#[test]
fn a_wrong_secret_or_shard_count_is_refused_with_the_cause_and_learns_nothing() {
    let (port, secret) = (free_port(), format!("secret = '{SECRET}'"));
    let first = member("first", port, &[], &secret);
    let second = member("second", free_port(), &[port], &secret);
    let strangers = [
        member("guesser", free_port(), &[port], "secret = 'another one, just as long'"),
        member("odd", free_port(), &[port], &format!("{secret}\nshards = 1024")),
    ];
    for cause in ["it has another secret", "it has 1024 shards, and this agent 8192"] {
        until(|| first.log(), |log| log.contains(cause));
        assert_says(first.command(&["cluster"]), &[cause]);
    }
    for stranger in &strangers {
        until(|| stranger.log(), |log| log.contains("no member answers"));
        assert!(size(stranger) == 1 && !stranger.log().contains("first"), "{}", stranger.log());
    }
    assert_eq!([&first, &second].map(size), [2, 2]);
    assert_eq!(first.log().matches("refused 127.0.0.1").count(), 2);
    assert!(!(first.log() + &first.metrics() + &first.get("cluster").to_string()).contains(SECRET));
}

#[test]
fn an_oversized_or_malformed_frame_is_refused_with_the_cause_and_gets_no_answer() {
    let port = free_port();
    let agent = member("first", port, &[], &format!("secret = '{SECRET}'"));
    size(&agent);
    for (frames, cause) in [
        (vec![Message::binary(vec![0; 300_000])], "an oversized frame"),
        (vec![Message::text("hello")], "a malformed frame (not binary)"),
        (vec![Message::binary(vec![1, 2, 3])], "a malformed frame (not a handshake)"),
        (vec![Message::binary(vec![9; 48])], "it has another secret"),
    ] {
        let (mut socket, _) = tungstenite::connect(format!("ws://127.0.0.1:{port}/")).unwrap();
        frames.into_iter().for_each(|frame| drop(socket.send(frame)));
        assert!(socket.read().is_err());
        until(|| agent.log(), |log| log.contains(cause));
    }
    TcpStream::connect(("127.0.0.1", port)).unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    until(|| agent.log(), |log| log.contains("not as WebSocket has it"));
    assert_eq!(size(&agent), 1);
}

#[test]
fn a_member_answers_for_a_broker_that_only_another_lists_and_tokens_still_hold() {
    let (port, secret) = (free_port(), format!("secret = '{SECRET}'"));
    let first = member("first", port, &[], &secret);
    let own = sections("second", free_port(), &[port], &secret)
        .replace("[cluster]", "admin_token = 'key'\n[cluster]");
    let second = Agent::with_config(&format!(
        "{own}[[broker]]\nname = 'other'\nurls = 'tcp://127.0.0.1:{}'",
        free_port()
    ));
    let names = || {
        second.get("brokers")["brokers"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|it| it["name"].clone())
            .collect::<Vec<_>>()
    };
    until(names, |names| *names == ["other", "main"]);
    assert_eq!(second.get("brokers/main/queues")["exact"], false);
    assert_says(second.get("brokers/neither/queues"), &["no broker is called", "other, main"]);

    let purge = ["messages", "purge", "q", "--broker", "main", "--dry-run"];
    assert_says(second.refused(&purge), &["needs the admin token"]);
    assert_eq!(first.sql("SELECT * FROM audit").len(), 0);
    assert_says(
        second.refused(&[&purge[..], &["--admin-token", "key"]].concat()),
        &["cannot reach 127.0.0.1"],
    );
    assert_eq!(first.sql("SELECT actor FROM audit")[0]["actor"], "admin@127.0.0.1 via second");
}

#[test]
fn a_cluster_port_that_is_taken_is_named_and_an_agent_without_the_section_is_alone() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let refusal =
        member("first", taken.local_addr().unwrap().port(), &[], "secret = 'x'").refusal();
    assert_says(refusal, &["cluster.bind: cannot listen on 127.0.0.1:"]);

    let alone = Agent::with_flags(&["--broker", &format!("tcp://127.0.0.1:{}", free_port())]);
    assert_eq!(size(&alone), 1);
    assert_says(alone.command(&["cluster"]), &["in no cluster"]);
    assert!(!alone.metrics().contains("memberlist") && !alone.metrics().contains("shard_"));
}
