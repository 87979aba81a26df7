//! `brokerscope cleanup`

use super::{arguments, text};
use crate::app;
use crate::config::{Config, Overrides};
use crate::model::text::printable;

pub async fn clean_up(target: arguments::Target) -> anyhow::Result<()> {
    let config = Config::load(&Overrides::from(target))?;
    let mut errors = Vec::new();
    for broker in &config.brokers {
        for report in app::visit(&config, broker, async |adapter| adapter.clean_up().await).await? {
            let lines = match report.outcome {
                Ok(lines) if lines.is_empty() => vec!["nothing of ours is there".to_owned()],
                Ok(lines) => lines,
                Err(error) => {
                    errors.push(error.to_string());
                    continue;
                }
            };
            for line in lines {
                text::print(&printable(&format!("{} at {}: {line}", broker.name, report.node)))?;
            }
        }
    }
    anyhow::ensure!(errors.is_empty(), "not everything was cleaned: {}", errors.join(". "));
    Ok(())
}
