//! Calls a running agent's API.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{self};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream};
use url::Url;

use super::text;
use crate::api::Problem;
use crate::api::views::PartialResult;
use crate::cli::agent_flags::AgentFlags;
use crate::config::http_url;
use crate::http::{read_body, root_cause};
use crate::model::text::printable;
use crate::tls::TlsFiles;

/// Long, because a preview reads a whole queue.
const TIMEOUT: Duration = Duration::from_secs(600);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const HEALTH_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_ANSWER: usize = 64 << 20;

/// Query parameters. Parameters with no value are left out.
pub type Parameters<'a> = &'a [(&'a str, &'a Option<String>)];

pub struct Client {
    base: Url,
    token: Option<String>,
    wants_json: bool,
    has_warned: AtomicBool,
    http: reqwest::Client,
}

impl Client {
    pub fn new(options: AgentFlags) -> Result<Self> {
        let base =
            http_url(&options.agent, Some("http"), "http://127.0.0.1:7420").context("--agent")?;
        let http = TlsFiles::default()
            .http_client(base.scheme() == "https")?
            .no_proxy()
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(TIMEOUT)
            .build()?;
        Ok(Self {
            base,
            token: options.admin_token.or(options.token).map(|token| token.trim().to_owned()),
            wants_json: options.json,
            has_warned: false.into(),
            http,
        })
    }

    fn url(&self, path: &[&str], parameters: Parameters) -> Url {
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(["api", "v1"]).extend(path);
        }
        url.query_pairs_mut().extend_pairs(
            parameters.iter().filter_map(|(name, value)| Some((name, value.as_ref()?))),
        );
        url
    }

    fn unreachable(&self, cause: &str) -> anyhow::Error {
        let agent = self.base.origin().ascii_serialization();
        anyhow!(
            "no agent answers at {agent}: {cause}; start one with `brokerscope run`, or give its URL with --agent"
        )
    }

    /// Turns the body of an error response into an error. A body that is no [`Problem`] is taken to
    /// come from some other server.
    fn refusal(&self, body: &[u8]) -> anyhow::Error {
        let not_ours = |_| self.unreachable("something else answered");
        serde_json::from_slice(body).map_or_else(not_ours, |problem: Problem| problem.into())
    }

    pub async fn get<T: DeserializeOwned>(
        &self,
        path: &[&str],
        parameters: Parameters<'_>,
    ) -> Result<T> {
        self.call(self.http.get(self.url(path, parameters))).await
    }

    pub async fn post<T: DeserializeOwned>(
        &self,
        path: &[&str],
        parameters: Parameters<'_>,
        body: &impl Serialize,
    ) -> Result<T> {
        self.call(self.http.post(self.url(path, parameters)).json(body)).await
    }

    pub async fn delete<T: DeserializeOwned>(
        &self,
        path: &[&str],
        parameters: Parameters<'_>,
    ) -> Result<T> {
        self.call(self.http.delete(self.url(path, parameters))).await
    }

    async fn call<T: DeserializeOwned>(&self, mut request: reqwest::RequestBuilder) -> Result<T> {
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        let failed = |error: reqwest::Error| self.unreachable(&root_cause(&error));
        let response = request.send().await.map_err(failed)?;
        let is_success = response.status().is_success();
        let body = read_body(response, MAX_ANSWER).await.map_err(failed)?;
        if let Ok(PartialResult { partial: true, missing_members }) = serde_json::from_slice(&body)
            && !self.has_warned.swap(true, Ordering::Relaxed)
        {
            eprintln!(
                "warning: this is partial, as it lacks member {}",
                printable(&missing_members.join(", "))
            );
        }
        serde_json::from_slice(&body).ok().filter(|_| is_success).ok_or_else(|| self.refusal(&body))
    }

    pub async fn check_health(&self) -> Result<()> {
        let request = self.http.get(self.base.join("healthz")?).timeout(HEALTH_TIMEOUT);
        let failed = |error: reqwest::Error| self.unreachable(&root_cause(&error));
        let response = request.send().await.and_then(|it| it.error_for_status()).map_err(failed)?;
        let body = read_body(response, MAX_ANSWER).await.map_err(failed)?;
        if body.trim_ascii() == b"ok" { Ok(()) } else { Err(self.refusal(&body)) }
    }

    pub async fn socket(
        &self,
        path: &[&str],
        parameters: Parameters<'_>,
    ) -> Result<WebSocketStream<MaybeTlsStream<tokio::net::TcpStream>>> {
        let mut request =
            self.url(path, parameters).as_str().replacen("http", "ws", 1).into_client_request()?;
        if let Some(token) = &self.token {
            let value =
                format!("Bearer {token}").parse().ok().context("--token: a token is ASCII text")?;
            request.headers_mut().insert("authorization", value);
        }
        match tokio::time::timeout(CONNECT_TIMEOUT, tokio_tungstenite::connect_async(request)).await
        {
            Ok(Ok((socket, _))) => Ok(socket),
            Ok(Err(tungstenite::Error::Http(response))) => {
                Err(self.refusal(response.body().as_deref().unwrap_or_default()))
            }
            Ok(Err(error)) => Err(self.unreachable(&root_cause(&error))),
            Err(_) => Err(self.unreachable("it did not answer in time")),
        }
    }

    pub fn wants_json(&self) -> bool {
        self.wants_json
    }

    /// Prints an answer as JSON if that was asked for, and else as `render` gives it.
    pub fn print<T: Serialize>(&self, answer: &T, render: impl FnOnce(&T) -> String) -> Result<()> {
        text::print(&if self.wants_json {
            serde_json::to_string_pretty(answer)?
        } else {
            render(answer)
        })
    }
}
