//! `brokerscope dlq`

use anyhow::Result;

use super::arguments::Dlq;
use super::{borrowed, connect, download, edit, jobs, parameters};
use crate::api::repair_views::{DeadLetterQueues, Group, Groups};
use crate::cli::text;
use crate::model::repair::Action;
use crate::model::stats::queue_snapshot::QueueKind;
use crate::model::text::printable;

pub async fn execute(command: Dlq) -> Result<()> {
    match command {
        Dlq::List(place) => {
            let (client, broker) = connect(place).await?;
            client.print(&client.get(&["brokers", &broker, "dlq"], &[]).await?, render_queues)
        }
        Dlq::Groups { queue, selection, place } => {
            let (client, broker) = connect(place).await?;
            let parameters = parameters(&(*selection).into(), []);
            let (path, parameters) =
                (["brokers", &broker, "dlq", &queue, "groups"], borrowed(&parameters));
            let groups = client.scanning(&broker, &queue, client.get(&path, &parameters)).await?;
            client.print(&groups, render_groups)
        }
        Dlq::Export(options) => download::export(options).await,
        Dlq::Edit(options) => edit::edit(options).await,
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

fn render_groups(Groups { groups, warnings, .. }: &Groups) -> String {
    let time = |time: &Option<String>| text::or_none(time.as_deref().map(text::time));
    let origin = |group: &Group| match (&group.origin_address, &group.origin_queue) {
        (Some(address), Some(queue)) if address != queue => format!("{address}::{queue}"),
        (address, _) => text::or_none(address.as_ref()),
    };
    let cause = |group: &Group| {
        let parts = [group.cause.as_deref().or(Some("not recorded")), group.error.as_deref()];
        parts.into_iter().flatten().collect::<Vec<_>>().join(": ")
    };
    let has_deaths = groups.iter().any(|group| group.first_died.is_some());
    type Column<'a> = (&'a str, bool, &'a dyn Fn(&Group) -> String);
    let columns: [Column; 11] = [
        ("GROUP", true, &|it| it.id.clone()),
        ("ORIGIN", true, &origin),
        (">MESSAGES", true, &|it| it.count.to_string()),
        (">REQUESTS", true, &|it| it.requests.to_string()),
        (">REPLAYED", groups.iter().any(|it| it.replayed > 0), &|it| it.replayed.to_string()),
        ("FIRST DIED", has_deaths, &|it| time(&it.first_died)),
        ("LAST DIED", has_deaths, &|it| time(&it.last_died)),
        ("OLDEST SENT", !has_deaths, &|it| time(&it.oldest)),
        ("NEWEST SENT", !has_deaths, &|it| time(&it.newest)),
        ("EXAMPLE", true, &|it| it.example_id.clone()),
        ("CAUSE", true, &cause),
    ];
    let columns = || columns.iter().filter(|(_, is_shown, _)| *is_shown);
    let rows = groups.iter().map(|group| columns().map(|(.., cell)| cell(group)).collect());
    let table = match groups.is_empty() {
        true => "No waiting message matches.".to_owned(),
        false => text::table(&Vec::from_iter(columns().map(|(heading, ..)| *heading)), rows),
    };
    let notes = warnings.iter().map(|warning| format!("Note: {}", printable(warning)));
    text::paragraphs([table, notes.collect::<Vec<_>>().join("\n")])
}
