//! `brokerscope why`

use super::client::Client;
use super::{arguments, text};
use crate::api::views::{RouteExplanation, Why};
use crate::model::text::printable;

pub async fn show(options: arguments::Why) -> anyhow::Result<()> {
    let client = Client::new(options.agent)?;
    let route = Some(options.route);
    let window = Some(options.window);
    let parameters = [("route", &route), ("window", &window), ("broker", &options.broker)];
    let why: Why = client.get(&["rr", "why"], &parameters).await?;
    client.print(&why, |why| text::paragraphs(why.routes.iter().map(render)))
}

fn render(summary: &RouteExplanation) -> String {
    let mut lines = vec![printable(&format!("{} on {}", summary.request_address, summary.broker))];
    let remedy = summary.remedy.iter().map(|remedy| format!("Remedy: {remedy}."));
    lines.extend(
        summary
            .sentences
            .iter()
            .cloned()
            .chain(remedy)
            .map(|line| format!("  {}", printable(&line))),
    );
    text::paragraphs([lines.join("\n"), text::notes("  ", &summary.notes)])
}
