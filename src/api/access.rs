//! Who may call the API.
//!
//! Every guarded route needs read access, which either token gives. An agent that listens on
//! loopback and has no reader token also answers local calls from no other origin. A handler that
//! changes something takes an [`Admin`] as well. A request that another member relays has had its
//! token checked there, and is not checked again.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{ConnectInfo, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;

use super::{Agent, Problem, Shared};
use crate::config::AgentConfig;

pub async fn require_reader(
    agent: Shared,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    if request.extensions().get::<Relayed>().is_none() {
        check_reader(&agent.config.agent, request.headers())?;
    }
    Ok(next.run(request).await)
}

/// A caller who may make changes, under the name that the audit log records.
pub struct Admin(pub String);

impl FromRequestParts<Arc<Agent>> for Admin {
    type Rejection = Problem;

    /// [`require_reader`] has already accepted the caller.
    async fn from_request_parts(parts: &mut Parts, agent: &Arc<Agent>) -> Result<Self, Problem> {
        if let Some(Relayed { admin }) = parts.extensions.get() {
            return admin
                .clone()
                .map(Self)
                .ok_or_else(|| Problem::new(StatusCode::FORBIDDEN, "this needs the admin token"));
        }
        let credential = check_admin(&agent.config.agent, &parts.headers)?;
        let peer = parts.extensions.get::<ConnectInfo<SocketAddr>>();
        Ok(Self(peer.map_or(credential.to_owned(), |peer| format!("{credential}@{}", peer.ip()))))
    }
}

/// Returns the name of the credential for the audit log: `admin`, or `local` if no token is set.
pub fn check_admin(config: &AgentConfig, headers: &HeaderMap) -> Result<&'static str, Problem> {
    let tokens = config.tokens.get();
    let detail = match (&tokens.admin, &tokens.reader) {
        (None, None) => return Ok("local"),
        (Some(token), _) if bearer(headers).is_some_and(|offered| token.matches(offered)) => {
            return Ok("admin");
        }
        (Some(_), _) => {
            "this needs the admin token; send it as `Authorization: Bearer TOKEN`, or set BROKERSCOPE_ADMIN_TOKEN for the command line"
        }
        (None, Some(_)) => {
            "agent.token only lets a client read; set agent.admin_token to allow changes"
        }
    };
    Err(Problem::new(StatusCode::FORBIDDEN, detail))
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

pub fn check_reader(config: &AgentConfig, headers: &HeaderMap) -> Result<(), Problem> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let tokens = config.tokens.get();
    if bearer(headers).is_some_and(|offered| tokens.all().any(|token| token.matches(offered))) {
        return Ok(());
    }
    if tokens.reader.is_some() || !config.serving.listen.ip().is_loopback() {
        let detail = "the token is missing or wrong; send it as `Authorization: Bearer TOKEN`, or set BROKERSCOPE_TOKEN for the command line";
        return Err(Problem::new(StatusCode::UNAUTHORIZED, detail));
    }
    // With no token, the credential is being on this machine. A web page open in a local browser
    // must not gain access that way, so the host and the origin are checked.
    let host = text(header::HOST).unwrap_or("localhost");
    // A link or an image on a page sends no `Origin`, so `Sec-Fetch-Site` is checked too. Even a
    // `GET` matters, because browsing a queue may disturb the queue.
    let is_same_origin =
        headers.get("sec-fetch-site").is_none_or(|it| it == "same-origin" || it == "none")
            && text(header::ORIGIN)
                .is_none_or(|origin| origin.split_once("://").is_some_and(|it| it.1 == host));
    if is_loopback_name(host) && is_same_origin {
        Ok(())
    } else {
        let detail = "without a token, only calls to localhost from no other origin are answered; set agent.token to allow others";
        Err(Problem::new(StatusCode::FORBIDDEN, detail))
    }
}

fn is_loopback_name(host: &str) -> bool {
    let Ok(authority) = host.parse::<axum::http::uri::Authority>() else { return false };
    let name = authority.host().trim_matches(['[', ']']);
    name.eq_ignore_ascii_case("localhost")
        || name.parse::<std::net::IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// Marks a request relayed by another member, which has already checked the caller's token.
#[derive(Clone)]
pub struct Relayed {
    /// The caller's name for the audit log, if the caller may make changes.
    pub admin: Option<String>,
}
