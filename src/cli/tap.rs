//! `brokerscope tap`

use super::client::Client;
use super::{arguments, text};
use crate::api::views::{Brokers, Tap, TapRequest, Taps};
use crate::model::explain::diagnostics::NoteKind;
use crate::model::text::printable;

pub async fn tap(options: arguments::Tap) -> anyhow::Result<()> {
    let client = Client::new(options.agent)?;
    let broker = options.broker;
    if options.stop {
        let stopped =
            client.delete(&["taps"], &[("route", &options.route), ("broker", &broker)]).await?;
        return client.print(&stopped, |taps| {
            render(taps, "No such tap is running.", |tap| {
                format!("Stopped tapping {}.", subject(tap))
            })
        });
    }
    let taps = match options.route {
        Some(route) => {
            announce_cost(&client, broker.as_deref()).await?;
            client
                .post(&["taps"], &[], &TapRequest { route, r#for: options.length, broker })
                .await?
        }
        None => client.get(&["taps"], &[]).await?,
    };
    client.print(&taps, |taps| {
        render(taps, "No tap is running. `brokerscope tap ROUTE --for 10m` starts one.", running)
    })
}

async fn announce_cost(client: &Client, chosen: Option<&str>) -> anyhow::Result<()> {
    let Brokers { brokers, .. } = client.get(&["brokers"], &[]).await?;
    for broker in brokers.iter().filter(|broker| chosen.is_none_or(|name| name == broker.name)) {
        if let Some(cost) = &broker.tap_cost {
            eprintln!("{}", printable(&format!("On {}, {cost}.", broker.name)));
        }
    }
    Ok(())
}

fn render(taps: &Taps, if_none: &str, line: impl Fn(&Tap) -> String) -> String {
    let lines: Vec<String> = taps.taps.iter().map(|tap| printable(&line(tap))).collect();
    let lines = if lines.is_empty() { if_none.to_owned() } else { lines.join("\n") };
    let notes: Vec<_> =
        taps.notes.iter().filter(|it| it.kind != NoteKind::TapCost).cloned().collect();
    text::paragraphs([lines, text::notes("", &notes)])
}

fn subject(tap: &Tap) -> String {
    format!("{} on {}", if tap.route == "*" { "every route" } else { &tap.route }, tap.broker)
}

fn running(tap: &Tap) -> String {
    let end = tap.until.as_deref().map_or("the agent stops".to_owned(), text::time);
    let caveat =
        if tap.in_place { "" } else { " It is not in place yet; `brokerscope queues` says why." };
    format!("Tapping {} until {end}.{caveat}", subject(tap))
}
