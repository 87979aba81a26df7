//! The Core client against messages from the broker's own clients.

use brokerscope::internals::core::browser::Browser;
use brokerscope::internals::core::client::Client;
use brokerscope::internals::core::consumer::Arrival;
use brokerscope::internals::core::session::Session;
use brokerscope::internals::core_codec::packet::Outgoing;
use brokerscope::internals::{Login, Secret};

use crate::support::artemis::Artemis;
use crate::support::workload::Workload;

crate::on_each_version!(
    large_and_compressed_bodies_arrive_whole,
    a_browse_finds_the_exact_end_of_a_paged_queue
);

pub fn with_session(
    broker: &Artemis,
    user: &str,
    with_bodies: bool,
    test: impl AsyncFnOnce(Session),
) {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let client = Client::start(
            tokio::net::TcpStream::connect(("127.0.0.1", broker.port)).await.unwrap(),
            std::time::Duration::ZERO,
        );
        let login = Login::new(Some(user.into()), Some(Secret::new(user)));
        let session = Session::open(&client, &login, with_bodies).await.unwrap();
        test(session.clone()).await;
        session.ask(Outgoing::CloseSession).await.unwrap();
    });
}

/// Up to `limit` messages, and whether those were all.
async fn browse(session: &Session, queue: &str, limit: usize) -> (Vec<Arrival>, bool) {
    let mut browser = Browser::open(session, queue, "TRUE").await.unwrap();
    let mut messages = Vec::new();
    while messages.len() < limit
        && let Some(arrival) = browser.next().await.unwrap()
    {
        messages.push(arrival);
    }
    let has_reached_end = browser.has_reached_end();
    browser.close().await.unwrap();
    (messages, has_reached_end)
}

fn large_and_compressed_bodies_arrive_whole(broker: &Artemis) {
    const SIZE: usize = 600_000;
    let mut workload = Workload::on(broker);
    for (name, options) in
        [("plain", ""), ("compressed", "compress=true"), ("amqp", "protocol=amqp")]
    {
        workload.run(&format!(
            "caller name={name} reply=queue:bodies.replies {options}
            send caller={name} queue=bodies size={SIZE} body=bytes"
        ));
    }
    workload.wait_for_queue("bodies", "messageCount", 3);
    let expected: Vec<u8> = (0..SIZE).map(|index| (index % 251) as u8).collect();
    with_session(broker, "observer", true, async |session| {
        let (messages, _) = browse(&session, "bodies", 200).await;
        assert_eq!(messages.len(), 3);
        assert!(messages.iter().all(|arrival| arrival.message.plain_body().unwrap() == expected));
        assert!(messages[1].message.body.as_ref().unwrap().len() < SIZE / 10);
    });
    with_session(broker, "observer", false, async |session| {
        let (messages, has_reached_end) = browse(&session, "bodies", 200).await;
        let held: Vec<_> = messages.iter().map(|arrival| arrival.message.body.is_some()).collect();
        assert_eq!((held, has_reached_end), (vec![false, true, false], true));
    });
}

fn a_browse_finds_the_exact_end_of_a_paged_queue(broker: &Artemis) {
    let mut workload = Workload::on(broker);
    workload.run(
        "caller name=c reply=queue:deep.replies\nsend caller=c queue=paged.deep count=1500 size=10",
    );
    workload.wait_for_queue("paged.deep", "messageCount", 1_500);
    with_session(broker, "observer", false, async |session| {
        for (limit, expected) in [(5_000, (1_500, true)), (200, (200, false))] {
            let (messages, has_reached_end) = browse(&session, "paged.deep", limit).await;
            assert_eq!((messages.len(), has_reached_end), expected);
        }
        let missing = Browser::open(&session, "no such queue", "TRUE").await;
        assert!(missing.is_err_and(|error| error.has_code(100)));
    });
}
