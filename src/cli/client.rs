//! Calls a running agent's API.

use std::io::IsTerminal;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{self};
use tokio_tungstenite::{Connector, MaybeTlsStream, WebSocketStream};
use url::Url;

use super::{progress, text};
use crate::api::Problem;
use crate::api::repair_views::Scans;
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
    /// Whether a scan's progress is being shown, in place of the spinner.
    shows_scan: AtomicBool,
    tls: TlsFiles,
    http: reqwest::Client,
}

impl Client {
    pub fn new(options: AgentFlags) -> Result<Self> {
        let base =
            http_url(&options.agent, Some("http"), "http://127.0.0.1:7420").context("--agent")?;
        let tls = TlsFiles { ca_file: options.ca_file, ..TlsFiles::default() };
        let http = tls.http_client(base.scheme() == "https").context("--ca-file")?;
        let http =
            http.no_proxy().connect_timeout(CONNECT_TIMEOUT).read_timeout(TIMEOUT).build()?;
        Ok(Self {
            base,
            token: options.admin_token.or(options.token).map(|token| token.trim().to_owned()),
            wants_json: options.json,
            has_warned: false.into(),
            shows_scan: false.into(),
            tls,
            http,
        })
    }

    /// For the health check of the agent on this machine, whose certificate is for another name. The
    /// check sends no token.
    pub fn trusting_any_certificate(self) -> Result<Self> {
        let http = reqwest::Client::builder().tls_danger_accept_invalid_certs(true).no_proxy();
        Ok(Self { http: http.build()?, token: None, ..self })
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
        let remedy = match cause.contains("certificate") {
            true => {
                "use a host name that its certificate has, and give the certificate's authority with --ca-file"
            }
            false => "start one with `brokerscope run`, or give its URL with --agent",
        };
        anyhow!("no agent answers at {agent}: {cause}; {remedy}")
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

    /// Shows the progress of the scan of `queue` that `call` causes. Ctrl-C ends the process, and the
    /// agent cancels a scan whose caller has gone.
    pub async fn scanning<T>(&self, broker: &str, queue: &str, call: impl Future<Output = T>) -> T {
        if !std::io::stderr().is_terminal() {
            return call.await;
        }
        let display = async {
            tokio::time::sleep(progress::DELAY).await;
            let bar = progress::bar(1, "{pos}/{len} messages read. Ctrl-C cancels");
            loop {
                let scans = self.get(&["brokers", broker, "queues", queue, "scans"], &[]).await;
                match scans.ok().and_then(|Scans { mut scans }| scans.pop()) {
                    Some(scan) => bar.update(|state| {
                        state.set_len(scan.total.max(scan.read));
                        state.set_pos(scan.read);
                    }),
                    None => bar.tick(),
                }
                tokio::time::sleep(progress::POLL).await;
            }
        };
        self.shows_scan.store(true, Ordering::Relaxed);
        let outcome = progress::alongside(call, display).await;
        self.shows_scan.store(false, Ordering::Relaxed);
        outcome
    }

    /// Returns the response with its body still to be read.
    pub async fn download(
        &self,
        path: &[&str],
        parameters: Parameters<'_>,
    ) -> Result<reqwest::Response> {
        self.send(self.http.get(self.url(path, parameters))).await
    }

    /// Fails unless the response is a success.
    async fn send(&self, mut request: reqwest::RequestBuilder) -> Result<reqwest::Response> {
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        let response = match self.shows_scan.load(Ordering::Relaxed) {
            true => request.send().await,
            false => progress::waiting("Waiting for the agent", request.send()).await,
        };
        let response = response.map_err(|error| self.unreachable(&root_cause(&error)))?;
        match response.status().is_success() {
            true => Ok(response),
            false => Err(self.refusal(&read_body(response, MAX_ANSWER).await.unwrap_or_default())),
        }
    }

    async fn call<T: DeserializeOwned>(&self, request: reqwest::RequestBuilder) -> Result<T> {
        let body = read_body(self.send(request).await?, MAX_ANSWER).await;
        let body = body.map_err(|error| self.unreachable(&root_cause(&error)))?;
        if let Ok(PartialResult { partial: true, missing_members }) = serde_json::from_slice(&body)
            && !self.has_warned.swap(true, Ordering::Relaxed)
        {
            eprintln!(
                "warning: this is partial, as it lacks member {}",
                printable(&missing_members.join(", "))
            );
        }
        serde_json::from_slice(&body).map_err(|_| self.refusal(&body))
    }

    pub async fn check_health(&self) -> Result<()> {
        let mut url = self.base.clone();
        url.set_path(&format!("{}/healthz", self.base.path().trim_end_matches('/')));
        let request = self.http.get(url).timeout(HEALTH_TIMEOUT);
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
        let tls = (self.base.scheme() == "https").then(|| self.tls.client_config()).transpose()?;
        let connector = tls.map(|config| Connector::Rustls(Arc::new(config)));
        let connecting =
            tokio_tungstenite::connect_async_tls_with_config(request, None, false, connector);
        match tokio::time::timeout(CONNECT_TIMEOUT, connecting).await {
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
