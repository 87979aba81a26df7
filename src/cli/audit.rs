//! `brokerscope audit`

use super::client::Client;
use super::{arguments, text};
use crate::api::views::Audit;

pub async fn show(options: arguments::Audit) -> anyhow::Result<()> {
    let client = Client::new(options.agent)?;
    let audit: Audit =
        client.get(&["audit"], &[("limit", &Some(options.limit.to_string()))]).await?;
    client.print(&audit, |audit| {
        if audit.entries.is_empty() {
            return "Nobody has changed anything through this agent.".to_owned();
        }
        let rows = audit.entries.iter().cloned().map(|entry| {
            vec![
                text::time(&entry.at),
                entry.actor,
                entry.action,
                entry.broker,
                entry.subject,
                entry.detail.unwrap_or_default(),
            ]
        });
        text::table(&["TIME", "WHO", "ACTION", "BROKER", "SUBJECT", "DETAIL"], rows)
    })
}
