//! The Core client against messages from the broker's own clients.

use brokerscope::internals::core::client::Client;
use brokerscope::internals::core::packet::Outgoing;
use brokerscope::internals::core::session::Session;
use brokerscope::internals::{Login, Secret};

use crate::support::artemis::Artemis;
use crate::support::workload::Workload;

crate::on_each_version!(
    large_and_compressed_bodies_arrive_whole,
    a_browse_finds_the_exact_end_of_a_paged_queue,
    scans_that_share_a_connection_each_read_the_whole_queue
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
        let login = Login { user: Some(user.into()), password: Some(Secret::new(user)) };
        let session = Session::open(&client, &login, with_bodies).await.unwrap();
        test(session.clone()).await;
        session.ask(Outgoing::CloseSession).await.unwrap();
    });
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
        let browsed = session.browse("bodies", 200).await.unwrap();
        assert_eq!(browsed.messages.len(), 3);
        assert!(
            browsed
                .messages
                .iter()
                .all(|arrival| arrival.message.plain_body().unwrap() == expected)
        );
        assert!(browsed.messages[1].message.body.as_ref().unwrap().len() < SIZE / 10);
    });
    with_session(broker, "observer", false, async |session| {
        let browsed = session.browse("bodies", 200).await.unwrap();
        let held: Vec<bool> =
            browsed.messages.iter().map(|arrival| arrival.message.body.is_some()).collect();
        assert_eq!((held, browsed.reached_end), (vec![false, true, false], true));
    });
}

fn a_browse_finds_the_exact_end_of_a_paged_queue(broker: &Artemis) {
    let mut workload = Workload::on(broker);
    workload.run(
        "caller name=c reply=queue:deep.replies\nsend caller=c queue=paged.deep count=1500 size=10",
    );
    workload.wait_for_queue("paged.deep", "messageCount", 1_500);
    with_session(broker, "observer", false, async |session| {
        let (all, page) = (
            session.browse("paged.deep", 5_000).await.unwrap(),
            session.browse("paged.deep", 200).await.unwrap(),
        );
        assert_eq!(
            [(all.messages.len(), all.reached_end), (page.messages.len(), page.reached_end)],
            [(1_500, true), (200, false)]
        );
        assert!(session.browse("no such queue", 1).await.unwrap_err().has_code(100));
    });
}

/// While one fills the socket, the broker gives the others a pass with nothing in it.
fn scans_that_share_a_connection_each_read_the_whole_queue(broker: &Artemis) {
    const COUNT: usize = 300;
    Workload::on(broker).run(&format!("fill queue=crowded count={COUNT} size=20000"));
    with_session(broker, "observer", false, async |session| {
        let scan = async || {
            let mut seen = 0;
            let visit = |_| {
                seen += 1;
                std::ops::ControlFlow::Continue(())
            };
            session.scan("crowded", None, visit).await.unwrap();
            seen
        };
        assert_eq!(futures_util::future::join_all([(); 16].map(|()| scan())).await, [COUNT; 16]);
    });
}
