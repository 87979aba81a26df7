//! `brokerscope dlq`

use anyhow::Result;

use super::arguments::Dlq;
use super::{connect, jobs};
use crate::api::repair_views::{DeadLetterQueues, Groups};
use crate::cli::text;
use crate::model::repair::Action;
use crate::model::stats::queue_snapshot::QueueKind;

pub async fn execute(command: Dlq) -> Result<()> {
    match command {
        Dlq::List(place) => {
            let (client, broker) = connect(place).await?;
            client.print(&client.get(&["brokers", &broker, "dlq"], &[]).await?, render_queues)
        }
        Dlq::Groups { queue, place } => {
            let (client, broker) = connect(place).await?;
            client.print(
                &client.get(&["brokers", &broker, "dlq", &queue, "groups"], &[]).await?,
                render_groups,
            )
        }
        Dlq::Replay(job) => jobs::plan_and_run(Action::Replay, None, job).await,
        Dlq::Purge(job) => jobs::plan_and_run(Action::Purge, None, job).await,
    }
}

fn render_queues(DeadLetterQueues { queues, exact }: &DeadLetterQueues) -> String {
    if queues.is_empty() {
        return "No dead-letter or expiry queue was found. [[broker.dlq]] can name one.".to_owned();
    }
    let rows = queues.iter().map(|queue| {
        let kind = if queue.kind == QueueKind::Expiry { "expired" } else { "dead letters" };
        vec![
            queue.name.clone(),
            kind.to_owned(),
            match (queue.upper_bound, queue.exact) {
                (true, _) => format!("at most {}", queue.count),
                (_, true) => queue.count.to_string(),
                _ => format!("{} (not exact)", queue.count),
            },
        ]
    });
    let caveat =
        (!exact).then(|| "There may be more: not every node or setting has been read.".to_owned());
    text::paragraphs(
        [text::table(&["QUEUE", "TAKES", ">MESSAGES"], rows)].into_iter().chain(caveat),
    )
}

fn render_groups(Groups { groups, exact }: &Groups) -> String {
    let rows = groups.iter().map(|group| {
        let origin = match (&group.origin_address, &group.origin_queue) {
            (Some(address), Some(queue)) if address != queue => format!("{address}::{queue}"),
            (address, _) => text::or_none(address.as_ref()),
        };
        let [oldest, newest] = [&group.oldest, &group.newest]
            .map(|time| text::or_none(time.as_deref().map(text::time)));
        let cause = group.cause.clone().unwrap_or("not recorded".to_owned());
        vec![
            group.id.clone(),
            origin,
            cause,
            group.count.to_string(),
            group.requests.to_string(),
            oldest,
            newest,
            group.example_id.clone(),
        ]
    });
    let headings = [
        "GROUP",
        "ORIGIN",
        "CAUSE",
        ">MESSAGES",
        ">REQUESTS",
        "OLDEST SENT",
        "NEWEST SENT",
        "EXAMPLE",
    ];
    let table = if groups.is_empty() {
        "No message is waiting.".to_owned()
    } else {
        text::table(&headings, rows)
    };
    let caveat = (!exact).then(|| {
        "Some messages are in delivery, scheduled, too deep in the queue or on a node that was not read.".to_owned()
    });
    text::paragraphs([table].into_iter().chain(caveat))
}
