//! `brokerscope tap`

use super::client::Client;
use super::{arguments, text};
use crate::api::views::{Tap, TapRequest, Taps};
use crate::model::ids::printable;

pub async fn tap(options: arguments::Tap) -> anyhow::Result<()> {
    let (client, broker) = (Client::new(options.agent)?, options.broker);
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

fn render(taps: &Taps, if_none: &str, line: impl Fn(&Tap) -> String) -> String {
    let lines: Vec<String> = taps.taps.iter().map(|tap| printable(&line(tap))).collect();
    let lines = if lines.is_empty() { if_none.to_owned() } else { lines.join("\n") };
    text::paragraphs([lines, text::notes("", &taps.notes)])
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
