//! The URLs of HTTP services: management APIs, trace stores, Grafana and the agent itself.

use anyhow::{Context, Result, ensure};
use url::{Position, Url};

/// Parses an HTTP or HTTPS URL, adding `default_scheme` if the text has no scheme. No error repeats
/// the text, which may hold a password.
pub fn http_url(text: &str, default_scheme: Option<&str>, example: &str) -> Result<Url> {
    let text = text.trim();
    let whole = match default_scheme {
        Some(scheme) if !text.contains("://") => format!("{scheme}://{text}"),
        _ => text.to_owned(),
    };
    let url = Url::parse(&whole).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url
        .with_context(|| format!("this is not an http or https URL: give one such as {example}"))?;
    // In http://me:12/34@host, the parser takes the start of the login for the host and port.
    ensure!(
        !url[Position::BeforePath..].contains('@'),
        "this URL can be read as two different hosts: percent-encode the password, and write any other @ as %40"
    );
    Ok(url)
}
