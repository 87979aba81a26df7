//! The `[console]` section.

use anyhow::{Context, Result};
use url::Url;

use super::error::{key, require};
use super::{file, http_url};

#[derive(Clone, Debug, PartialEq)]
pub struct ConsoleConfig {
    /// Grafana's URL as a browser reaches it. The agent only links to Grafana, and never calls it.
    pub grafana_url: Option<Url>,
    /// The uid of Grafana's data source for Tempo.
    pub tempo_datasource: String,
}

pub fn resolve(section: file::Console) -> Result<ConsoleConfig> {
    let given =
        |text: Option<String>| text.map(|it| it.trim().to_owned()).filter(|it| !it.is_empty());
    Ok(ConsoleConfig {
        grafana_url: given(section.grafana_url).map(grafana_url).transpose()?,
        tempo_datasource: given(section.tempo_datasource).unwrap_or_else(|| "tempo".to_owned()),
    })
}

fn grafana_url(text: String) -> Result<Url> {
    let url = http_url(&text, Some("http"), "http://localhost:3000")
        .context(key("console.grafana_url"))?;
    require!(
        url.username().is_empty() && url.password().is_none(),
        "console.grafana_url",
        "every visitor would see its login: leave that out"
    );
    Ok(url)
}
