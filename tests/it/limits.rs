//! Input past each limit, given to an agent whose memory is capped. Every wait here has a deadline.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;

use tokio_tungstenite::tungstenite::{self, Message};

use crate::support::agent::Agent;
use crate::support::{assert_says, free_port, until};

/// An allocation past 256 MB then fails, which ends the process.
fn capped(agent: Agent) -> Agent {
    let process = agent.process.0.id().to_string();
    let capping = Command::new("prlimit").args(["--pid", &process, "--data=256000000"]).status();
    assert!(capping.expect("this needs util-linux").success());
    agent
}

fn agent_beside(port: u16) -> Agent {
    capped(Agent::with_flags(&["--broker", &format!("tcp://127.0.0.1:{port}")])).with_status("DOWN")
}

fn connect(agent: &Agent) -> TcpStream {
    let stream = TcpStream::connect(agent.url.trim_start_matches("http://")).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    stream
}

/// The answer, which may come before all of the request has been read.
fn ask(agent: &Agent, head: &str, body: &[u8]) -> String {
    let (mut stream, mut answer) = (connect(agent), Vec::new());
    let length = body.len();
    let head = format!(
        "{head}\r\nhost: localhost\r\nconnection: close\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n\r\n"
    );
    let _ = stream.write_all(head.as_bytes()).and_then(|()| stream.write_all(body));
    let _ = stream.read_to_end(&mut answer);
    String::from_utf8(answer).unwrap()
}

#[test]
fn a_request_that_is_too_large_or_too_deep_is_refused() {
    let agent = agent_beside(free_port());
    let (send, jobs) =
        ("POST /api/v1/brokers/main/queues/q/messages HTTP/1.1", "POST /api/v1/jobs HTTP/1.1");
    assert_says(ask(&agent, send, &vec![b' '; (48 << 20) + 1]), &["413", "48 MiB"]);
    let ids = format!(
        r#"{{"action":"purge","queue":"q","select":{{"ids":[{}""]}}}}"#,
        r#""","#.repeat(15_000_000)
    );
    assert_says(ask(&agent, jobs, ids.as_bytes()), &["413", "values"]);
    let zeros = format!(r#"{{"headers":[{{"name":"n","value":[{}0]}}]}}"#, "0,".repeat(20_000_000));
    assert_says(ask(&agent, send, zeros.as_bytes()), &["413", "values"]);
    let deep = format!(r#"{{"headers":[{{"name":"n","value":{}"#, "[".repeat(100_000));
    assert_says(ask(&agent, send, deep.as_bytes()), &["400", "recursion limit"]);
    let long_header = format!("GET /healthz HTTP/1.1\r\nx: {}", "x".repeat(500_000));
    assert_says(ask(&agent, &long_header, b""), &["431"]);
    agent.wait_for_status("DOWN");
}

#[test]
fn a_client_too_many_is_refused_and_one_that_talks_is_closed() {
    let agent = agent_beside(free_port());
    let live = format!("{}/api/v1/live", agent.url.replace("http", "ws"));
    let open =
        || tungstenite::client(&live, connect(&agent)).map(|(socket, _)| socket).map_err(Box::new);
    let mut clients: Vec<_> = (0..32).map(|_| open().unwrap()).collect();
    assert_says(open().unwrap_err(), &["503"]);
    let _ = clients[0].send(Message::binary(vec![0; 2_000]));
    until(|| open().is_ok(), |is_taken| *is_taken);
}

#[test]
fn silent_connections_make_way_for_a_probe() {
    let agent = agent_beside(free_port());
    let mut silent: Vec<_> = (0..400).map(|_| connect(&agent)).collect();
    assert_says(ask(&agent, "GET /healthz HTTP/1.1", b""), &["200"]);
    assert!(silent[..140].iter_mut().all(|stream| matches!(stream.read(&mut [0]), Ok(0))));
}

/// No real broker announces a frame of two gigabytes.
#[test]
fn a_frame_that_is_too_large_is_refused_at_its_first_bytes() {
    let listener = TcpListener::bind(("127.0.0.1", free_port())).unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut written = stream.write_all(&[0x7f, 0xff, 0xff, 0xff, 20]);
            while written.is_ok() {
                written = stream.write_all(&[0; 65_536]);
            }
        }
    });
    let agent = capped(Agent::with_flags(&["--broker", &format!("tcp://127.0.0.1:{port}")]));
    until(|| agent.log(), |log| log.contains("Core protocol"));
}

/// The AMQP library reads 64 levels, and drops the connection at more.
#[cfg(feature = "broker-tests")]
#[test]
fn a_header_that_is_nested_too_deeply_does_not_cut_the_firehose() {
    use crate::support::rabbitmq::Rabbit;
    use crate::support::site::Site;

    let rabbit = Rabbit::shared();
    let mut site = Site::rabbitmq(rabbit, "nested");
    site.attach("");
    let agent = capped(site.agent(""));
    let nested = (0..100).fold(serde_json::json!(1), |inner, _| serde_json::json!({"n": inner}));
    let message = serde_json::json!({
        "properties": {"headers": nested}, "routing_key": "nowhere", "payload": "", "payload_encoding": "string"
    });
    rabbit.call(1, reqwest::Method::POST, "exchanges/nested/amq.default/publish", message);
    site.call(10);
    agent.wait_for_flows("*", &[("COMPLETED", 10)]);
    assert_eq!(agent.sql("SELECT reason FROM coverage_gaps"), [serde_json::Value::Null; 0]);
}
