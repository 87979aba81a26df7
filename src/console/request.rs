//! One request for a page: the visitor, the parameters, and API calls made as that visitor.

use std::net::SocketAddr;
use std::str::FromStr;
use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::extract::{ConnectInfo, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tower::ServiceExt;

use super::Console;
use super::link::Link;
use super::session::{self, Session, Source};
use crate::api::{Problem, access, views};
use crate::clock;
use crate::config::Config;

const MAX_FORM: usize = 4 << 20;
/// The limit for a visitor who may not change anything, and so only needs to send a sign-in token.
const MAX_NON_ADMIN_FORM: usize = 64 << 10;

pub type Visit = Arc<Visitor>;

pub struct Visitor {
    pub console: Console,
    pub request: Parts,
    /// The headers that API calls carry: the host, and the token that the cookie stands for.
    credentials: HeaderMap,
    /// The query's parameters, then the form's. Empty values are left out.
    parameters: Vec<(String, String)>,
    pub session: Option<Session>,
}

/// A path under `/api/v1`.
pub fn api(segments: &[&str]) -> Link {
    Link::to_segments(&[&["api", "v1"], segments].concat())
}

fn parse(bytes: &[u8]) -> impl Iterator<Item = (String, String)> {
    url::form_urlencoded::parse(bytes).into_owned().filter(|(_, value)| !value.is_empty())
}

/// Returns the headers for API calls, and the session if the cookie has one that is still valid.
pub fn credentials(console: &Console, headers: &HeaderMap) -> (HeaderMap, Option<Session>) {
    let mut credentials: HeaderMap = [header::HOST, header::AUTHORIZATION]
        .into_iter()
        .filter_map(|name| Some((name.clone(), headers.get(name)?.clone())))
        .collect();
    let tokens = console.agent.config.agent.tokens.get();
    let signed_in = tokens.all().find_map(|token| {
        let session = session::signed_by(token, headers, clock::now())
            .filter(|it| !console.sign_outs.has(&it.id))?;
        Some((format!("Bearer {}", token.expose()).parse().ok()?, session))
    });
    let (bearer, session) = signed_in.unzip();
    credentials.extend(bearer.map(|bearer| (header::AUTHORIZATION, bearer)));
    (credentials, session)
}

impl Visitor {
    pub fn new(console: Console, request: Parts) -> Self {
        let (credentials, session) = credentials(&console, &request.headers);
        let parameters = parse(request.uri.query().unwrap_or_default().as_bytes()).collect();
        Self { console, request, credentials, parameters, session }
    }

    pub async fn read_form(&mut self, body: Body) -> Result<(), Problem> {
        if !self.is_form() {
            return Ok(());
        }
        if self.source() != Source::Console {
            let detail = "this form was not sent from the console's own pages, so nothing was done; programs should use the API";
            return Err(Problem::new(StatusCode::FORBIDDEN, detail));
        }
        let limit = if self.may_change() { MAX_FORM } else { MAX_NON_ADMIN_FORM };
        let too_long = |_| {
            let detail = format!(
                "the form is cut short, or over {limit} bytes; `brokerscope messages send` takes larger messages"
            );
            Problem::new(StatusCode::PAYLOAD_TOO_LARGE, detail)
        };
        self.parameters.extend(parse(&to_bytes(body, limit).await.map_err(too_long)?));
        Ok(())
    }

    pub fn is_form(&self) -> bool {
        self.request.method == Method::POST
    }

    pub fn source(&self) -> Source {
        session::source(&self.request.headers)
    }

    pub fn config(&self) -> &Config {
        &self.console.agent.config
    }

    pub fn check_reader(&self) -> Result<(), Problem> {
        access::check_reader(&self.config().agent, &self.credentials)
    }

    pub fn may_change(&self) -> bool {
        self.check_reader().is_ok()
            && access::check_admin(&self.config().agent, &self.credentials).is_ok()
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.parameters.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn get<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.all(name).next()
    }

    pub fn require<'a>(&'a self, name: &'a str) -> Result<&'a str, Problem> {
        self.get(name).ok_or_else(|| Problem::bad_parameter(name, "it is missing; give one"))
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>, Problem> {
        let bad = |_| Problem::bad_parameter(name, "give a whole number, with digits alone");
        self.get(name).map(|text| text.trim().parse().map_err(bad)).transpose()
    }

    /// The id that the path ends with.
    pub fn id(&self) -> String {
        let last = self.request.uri.path().rsplit('/').next().unwrap_or_default();
        percent_encoding::percent_decode_str(last).decode_utf8_lossy().into_owned()
    }

    /// This page, with its query.
    pub fn here(&self) -> Link {
        let query = parse(self.request.uri.query().unwrap_or_default().as_bytes());
        query.fold(Link::to(self.request.uri.path()), |link, (name, value)| link.with(&name, value))
    }

    /// Adds to `link` each parameter in `names` that this request has.
    pub fn pass_on(&self, link: Link, names: &[&str]) -> Link {
        names
            .iter()
            .fold(link, |link, name| self.all(name).fold(link, |link, it| link.with(name, it)))
    }

    /// Returns the broker that the `broker` parameter names, or else the first, and all brokers.
    pub async fn broker(&self) -> Result<(views::Broker, Vec<views::Broker>), Problem> {
        let views::Brokers { brokers, .. } = self.read(api(&["brokers"])).await?;
        let wanted = self.get("broker");
        let found = brokers.iter().find(|it| wanted.is_none_or(|name| name == it.name)).cloned();
        let missing = || self.console.agent.no_such_broker(wanted.unwrap_or_default());
        Ok((found.ok_or_else(missing)?, brokers))
    }

    pub async fn read<T: DeserializeOwned>(&self, target: Link) -> Result<T, Problem> {
        json(self.open(target).await?).await
    }

    /// The API's answer as it comes, for a download.
    pub async fn open(&self, target: Link) -> Result<Response, Problem> {
        self.call(Method::GET, target, Vec::new()).await
    }

    pub async fn change<T: DeserializeOwned>(
        &self,
        method: Method,
        target: Link,
        body: impl Serialize,
    ) -> Result<T, Problem> {
        json(self.call(method, target, serde_json::to_vec(&body).unwrap_or_default()).await?).await
    }

    async fn call(&self, method: Method, target: Link, body: Vec<u8>) -> Result<Response, Problem> {
        let request = Request::builder().method(method).uri(target.to_string());
        let mut request = request
            .header(header::CONTENT_TYPE, "application/json")
            .body(Body::from(body))
            .map_err(|error| Problem::new(StatusCode::BAD_REQUEST, error.to_string()))?;
        request.headers_mut().extend(self.credentials.clone());
        if let Some(peer) = self.request.extensions.get::<ConnectInfo<SocketAddr>>() {
            request.extensions_mut().insert(*peer);
        }
        let response = self.console.api.clone().oneshot(request).await.into_response();
        if response.status().is_success() { Ok(response) } else { Err(json(response).await?) }
    }
}

async fn json<T: DeserializeOwned>(response: Response) -> Result<T, Problem> {
    let answer = to_bytes(response.into_body(), usize::MAX).await.unwrap_or_default();
    serde_json::from_slice(&answer).map_err(|error| {
        Problem::new(StatusCode::BAD_GATEWAY, format!("the API's answer cannot be read: {error}"))
    })
}
