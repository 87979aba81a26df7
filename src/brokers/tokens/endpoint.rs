//! OAuth 2.0's client credentials grant (RFC 6749, section 4.4).

use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::StatusCode;
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use serde_json::Value as Json;
use url::form_urlencoded;

use super::token::Token;
use crate::brokers::BrokerError;
use crate::clock;
use crate::config::ClientCredentials;
use crate::http::{is_tls_failure, read_body, root_cause};

const MAX_ANSWER: usize = 1 << 20;
/// The standard has the id and the secret escaped. Some servers do not undo that, so characters
/// that need no escape get none.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const CHECK_CLIENT: &str = "check `oauth.client_id` and `oauth.client_secret`, and that the client may send them by HTTP Basic authentication";
const CHECK_URL: &str = "check that `oauth.token_url` is the provider's token endpoint";
/// The standard's error codes, each with its remedy. Nothing else of a refusal is shown.
const ERRORS: [(&str, &str); 7] = [
    ("invalid_client", CHECK_CLIENT),
    (
        "unauthorized_client",
        "check `oauth.client_secret`, and allow the client the client credentials grant",
    ),
    ("unsupported_grant_type", "allow the client the client credentials grant"),
    ("invalid_scope", "check `oauth.scope`"),
    ("invalid_request", "check whether the provider needs `oauth.scope` or `oauth.audience`"),
    ("invalid_target", "check `oauth.audience`"),
    ("access_denied", "check `oauth.client_secret`, and that the client may use `oauth.audience`"),
];

pub async fn fetch(client: &ClientCredentials, timeout: Duration) -> Result<Token, BrokerError> {
    let place = format!("the token endpoint at {}", client.url.origin().ascii_serialization());
    let asked_at = clock::now();
    let request = request(client, timeout)
        .map_err(|error| BrokerError::config(format!("oauth.ca_file: {error:#}")))?;
    let exchange = async {
        let response = request.send().await?;
        reqwest::Result::Ok((response.status(), read_body(response, MAX_ANSWER).await?))
    };
    let (status, body) = exchange.await.map_err(|error| match root_cause(&error) {
        cause if is_tls_failure(&cause) => {
            BrokerError::config(format!("TLS with {place} failed: {cause}"))
                .with_remedy("set `oauth.ca_file` to its authority's certificate")
        }
        cause => {
            BrokerError::transient(format!("cannot reach {place}: {cause}")).with_remedy(CHECK_URL)
        }
    })?;

    let answer: Json = serde_json::from_slice(&body).unwrap_or_default();
    let Some(text) = answer["access_token"].as_str().filter(|_| status.is_success()) else {
        return Err(refusal(&place, status, answer["error"].as_str()));
    };
    // Some providers write the number as text.
    let life = &answer["expires_in"];
    let life = life.as_f64().or_else(|| life.as_str()?.parse().ok()).filter(|it| *it > 0.0);
    Token::parse(text, life, asked_at).map_err(|problem| {
        BrokerError::config(format!("the token from {place} {problem}")).with_remedy(CHECK_URL)
    })
}

fn request(
    client: &ClientCredentials,
    timeout: Duration,
) -> anyhow::Result<reqwest::RequestBuilder> {
    let mut form = form_urlencoded::Serializer::new(String::new());
    form.append_pair("grant_type", "client_credentials");
    for (name, value) in [("scope", &client.scope), ("audience", &client.audience)] {
        form.extend_pairs(value.iter().map(|value| (name, value)));
    }
    let escaped = |text: &str| utf8_percent_encode(text, ESCAPED).to_string();
    let secret = escaped(client.current_secret().expose());
    let http =
        client.tls.service_client(client.url.scheme() == "https")?.timeout(timeout).build()?;
    Ok(http
        .post(client.url.clone())
        .basic_auth(escaped(&client.client_id), Some(secret))
        .header(ACCEPT, "application/json")
        .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
        .body(form.finish()))
}

fn refusal(place: &str, status: StatusCode, code: Option<&str>) -> BrokerError {
    let may_pass = [StatusCode::TOO_MANY_REQUESTS, StatusCode::REQUEST_TIMEOUT].contains(&status);
    if may_pass || status.is_server_error() {
        return BrokerError::transient(format!("{place} answered {status}"))
            .with_remedy("trying again");
    }
    match ERRORS.iter().find(|(known, _)| Some(*known) == code) {
        Some((code, remedy)) => {
            BrokerError::config(format!("{place} refused the client: {code}")).with_remedy(*remedy)
        }
        None => BrokerError::config(format!("{place} answered {status}, with no token"))
            .with_remedy(if status == StatusCode::UNAUTHORIZED { CHECK_CLIENT } else { CHECK_URL }),
    }
}
