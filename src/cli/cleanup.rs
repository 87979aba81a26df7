//! `brokerscope cleanup`

use serde_json::json;

use super::{arguments, progress, text};
use crate::app;
use crate::config::{Config, Overrides};
use crate::model::text::printable;

pub async fn clean_up(options: arguments::Cleanup) -> anyhow::Result<()> {
    let config = Config::load(&Overrides::from(options.target))?;
    let (mut nodes, mut errors) = (Vec::new(), Vec::new());
    for broker in &config.brokers {
        let visit = app::visit(&config, broker, async |adapter| adapter.clean_up().await);
        for report in progress::waiting("Cleaning up", visit).await? {
            let error = report.outcome.as_ref().err().map(ToString::to_string);
            let mut lines = report.outcome.unwrap_or_default();
            nodes.push(json!({"broker": broker.name, "node": report.node, "actions": lines, "error": error}));
            if lines.is_empty() && error.is_none() {
                lines.push("nothing of ours is there".to_owned());
            }
            errors.extend(error);
            for line in lines.iter().filter(|_| !options.json) {
                text::print(&printable(&format!("{} at {}: {line}", broker.name, report.node)))?;
            }
        }
    }
    if options.json {
        text::print(&serde_json::to_string_pretty(&json!({"nodes": nodes}))?)?;
    }
    anyhow::ensure!(errors.is_empty(), "not everything was cleaned: {}", errors.join(". "));
    Ok(())
}
