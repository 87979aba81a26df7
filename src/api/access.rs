//! Who may call the API.

use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;

use super::{Problem, Shared};
use crate::config::AgentConfig;

pub async fn require_reader(
    agent: Shared,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    check_reader(&agent.config.agent, request.headers())?;
    Ok(next.run(request).await)
}

fn check_reader(config: &AgentConfig, headers: &HeaderMap) -> Result<(), Problem> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let offered = text(header::AUTHORIZATION)
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let mut tokens = config.token.iter().chain(&config.admin_token);
    if offered.is_some_and(|(_, offered)| tokens.any(|token| token.matches(offered.trim()))) {
        return Ok(());
    }
    if config.token.is_some() || !config.listen.ip().is_loopback() {
        let detail = "the token is missing or wrong; send it as `Authorization: Bearer TOKEN`, or set BROKERSCOPE_TOKEN for the command line";
        return Err(Problem::new(StatusCode::UNAUTHORIZED, detail));
    }
    // With no token, being on this machine is the credential, and a web page must not borrow it.
    let host = text(header::HOST).unwrap_or("localhost");
    let is_same_origin =
        text(header::ORIGIN).is_none_or(|origin| origin.strip_prefix("http://") == Some(host));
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
