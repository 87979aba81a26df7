use tokio::sync::mpsc;

use super::channel::{self, LinkError};
use super::protocol::{Head, decode, encode, encode_message};
use super::*;
use crate::export::metrics::Gauges;
use crate::model::capture::offsets::{Checkpoint, Purpose, TopicOffsets};
use crate::model::capture::watch_list::WatchList;
use crate::model::cluster::{Router, RoutingContext, ShardTable};
use crate::model::event::JoinKey;
use crate::model::flow::MatchedBy;
use crate::model::testing::{at, reply, request, snapshot};
use crate::model::{Observation, TimeDelta};

const TIMEOUT: Duration = Duration::from_secs(60);

async fn eventually<T>(mut read: impl FnMut() -> Option<T>) -> T {
    let found = async {
        loop {
            match read() {
                Some(found) => return found,
                None => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
    };
    tokio::time::timeout(TIMEOUT, found).await.unwrap()
}

async fn member(name: &str, join: Option<&Cluster>) -> Arc<Cluster> {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let join = Vec::from_iter(join.map(|it| it.own.address.to_string()));
    let config = Config::from_text(&format!(
        "agent.name = '{name}'\ncluster = {{ bind = '127.0.0.1:{port}', join = {join:?}, secret = 's' }}\n[[broker]]\nurls = 'tcp://unused'"
    ));
    let cluster = Cluster::bind(&config, &Arc::default()).await.unwrap().unwrap();
    cluster.advertise(&MemberMetadata::default()).await;
    cluster.open();
    cluster
}

async fn pair() -> (Arc<Link>, Arc<Cluster>, Arc<Cluster>) {
    let first = member("first", None).await;
    let second = member("second", Some(&first)).await;
    (eventually(|| first.link(&second.own)).await, first, second)
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Echo(String);

impl Rpc for Echo {
    const NAME: &str = "echo";
    type Answer = String;
}

#[tokio::test]
async fn a_request_of_several_frames_is_answered_and_an_unknown_one_leaves_the_link_up() {
    let (link, _first, second) = pair().await;
    let long = Echo("x".repeat(channel::MAX_FRAME * 2 + 5));
    assert!(link.ask(&long, TIMEOUT).await.unwrap_err().contains("does not know the request"));
    second.serve(&(), |(), _, Echo(text)| async { text });
    assert_eq!(link.ask(&long, TIMEOUT).await, Ok(long.0));
}

#[tokio::test]
async fn a_member_that_acknowledges_nothing_costs_a_bounded_and_counted_loss() {
    let (link, first, second) = pair().await;
    let (held, mut deliveries) = mpsc::unbounded_channel();
    second.on_delivery(move |delivery| {
        held.send(delivery).unwrap();
        async {}
    });
    let megabyte =
        Dispatch { broker: "x".repeat(1 << 20).into(), message: PeerMessage::Routed(Vec::new()) };
    let epoch = link.epoch();
    for _ in 0..8 {
        link.forward(&megabyte, 10);
    }
    assert_eq!(link.epoch(), epoch);
    for _ in 0..3 {
        link.forward(&megabyte, 10);
    }
    assert_ne!(link.epoch(), epoch);

    let counts = |result: &str, count: u32| {
        let line =
            format!("{{from_node=\"first\",to_node=\"second\",result=\"{result}\"}} {count}\n");
        first.metrics.render(&Gauges::default()).unwrap().contains(&line).then_some(())
    };
    drop(deliveries.recv().await);
    eventually(|| counts("ok", 10)).await;
    second.close();
    eventually(|| counts("dropped", 30).and(counts("unacknowledged", 70))).await;
}

#[tokio::test]
async fn a_member_is_refused_for_a_malformed_message_a_wrong_clock_or_a_foreign_greeting() {
    let cluster = member("first", None).await;
    let other = Member { name: "other".into(), address: ([127, 0, 0, 1], 1).into(), generation: 1 };
    let hello = Hello { member: other, ..cluster.hello.clone() };
    let late = encode_message(
        &Head::Pong { sent_at: clock::now(), answered_at: clock::now() - TimeDelta::seconds(2) },
        &(),
    );
    let cases = [
        (hello.clone(), vec![200], "of no known kind"),
        (
            hello.clone(),
            encode_message(&Head::Dispatch { messages: 0 }, &u64::MAX),
            "its contents cannot be read",
        ),
        (hello.clone(), late, "its clock and this agent's differ"),
        (Hello { shards: 3, ..hello.clone() }, vec![0], "it has 3 shards"),
        (
            Hello { brokers: [("main".into(), "kafka".into())].into(), ..hello },
            vec![0],
            "its broker main is kafka",
        ),
    ];
    for (hello, message, cause) in cases {
        let stream = tokio::net::TcpStream::connect(cluster.own.address).await.unwrap();
        let (mut sender, mut receiver) = channel::open(stream, true, &cluster.keys).await.unwrap();
        for message in [encode(&hello), message] {
            sender.feed(&message).await.unwrap();
        }
        sender.flush().await.unwrap();
        while !matches!(receiver.next().await, Err(LinkError::Lost(_))) {}
        eventually(|| cluster.recent_refusals().into_iter().find(|it| it.cause.contains(cause)))
            .await;
    }
}

#[tokio::test]
async fn a_death_is_noticed_within_5_seconds_and_a_pause_of_3_is_not_taken_for_one() {
    let (_, first, second) = pair().await;
    tokio::time::pause();
    // Both have heard from each other on the paused clock.
    tokio::time::sleep(Duration::from_secs(2)).await;
    second.gossip.stop();
    let died_at = tokio::time::Instant::now();
    eventually(|| first.peers().is_empty().then_some(())).await;
    assert!((3_000..=5_000).contains(&died_at.elapsed().as_millis()), "{:?}", died_at.elapsed());
}

fn sample_dispatch() -> PeerMessage {
    let own = Member { name: "a".into(), address: ([127, 0, 0, 1], 1).into(), generation: 1 };
    let mut router = Router::new(
        "main".into(),
        own.clone(),
        true,
        Arc::new(ShardTable::new(16, &[(own, true)])),
    );
    let position = TopicOffsets {
        topic: "t".into(),
        purpose: Purpose::Replies,
        incarnation: 1,
        offsets: vec![Some(2)],
        since: at(3),
        through: at(4),
        reached: at(5),
        needed_at: at(6),
        is_unreadable: false,
    };
    let seen = vec![
        request("a", 0).held(9).into(),
        reply("a", 5).into(),
        Observation::Counters(snapshot(0, &[("orders", Default::default())]).into()),
        Observation::Checkpoint(Box::new(Checkpoint {
            positions: vec![position],
            ..Checkpoint::default()
        })),
    ];
    let context = RoutingContext {
        epochs: &[0],
        watch_list: &WatchList::default(),
        nodes: &[7].into(),
        now: at(10),
    };
    PeerMessage::Routed(router.route(seen, &context).remove(0))
}

/// Bytes that this version of the protocol has written. They seed the fuzzer too.
#[test]
fn recorded_messages_still_decode_to_what_they_were() {
    let recorded = include_bytes!("../../fuzz/inputs/peer-link/dispatch");
    let (_, body) = protocol::split_message(&recorded[1..]).unwrap();
    let dispatch: Dispatch = decode(body).expect("see the header of `protocol`");
    assert_eq!(encode(&dispatch.message), encode(&sample_dispatch()));
}

#[test]
fn a_field_that_is_added_to_a_struct_breaks_neither_an_older_nor_a_newer_member() {
    #[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    struct NewerKey {
        hash: u64,
        kind: MatchedBy,
        #[serde(default)]
        attempt: Option<u32>,
    }
    let kind = MatchedBy::Header;
    let older = [1, 2].map(|hash| JoinKey { hash, kind });
    let newer = |attempt| [1, 2].map(|hash| NewerKey { hash, kind, attempt });
    assert_eq!(decode(&encode(&newer(Some(3)))), Some(older));
    assert_eq!(decode(&encode(&older)), Some(newer(None)));
}

#[tokio::test]
async fn gossip_of_another_protocol_version_is_refused_with_the_cause() {
    let cluster = member("first", None).await;
    let mut datagram =
        [&cluster.config.shards.to_be_bytes()[..], &[protocol::PROTOCOL_VERSION + 1]].concat();
    cluster.keys.for_gossip().unwrap().seal(&mut datagram).unwrap();
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    socket.send_to(&datagram, cluster.own.address).await.unwrap();
    let refusal = eventually(|| cluster.recent_refusals().pop()).await;
    assert!(refusal.cause.contains("another cluster protocol"), "{refusal:?}");
}

#[tokio::test]
async fn a_member_on_every_interface_advertises_the_one_that_leads_to_the_others() {
    let text = "cluster = { bind = '0.0.0.0:7000', join = 'localhost', secret = 's' }\n[[broker]]\nurls = 'tcp://unused'";
    let address = peers::own_address(&Config::from_text(text).cluster.unwrap()).await;
    assert_eq!(address.unwrap().to_string(), "127.0.0.1:7000");
}
