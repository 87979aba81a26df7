//! The session cookie, and the check of which site a request comes from.
//!
//! The cookie never holds the token. It holds a random id, an expiry time, and an HMAC of those and
//! the host, with the token as the key. The agent stores only the sessions that were signed out, so a
//! restart signs nobody out, and changing a token signs out everybody who used it.

use aws_lc_rs::hmac;
use axum::http::{HeaderMap, header};

use crate::config::Secret;
use crate::model::{TimeDelta, Timestamp};

const LIFETIME: TimeDelta = TimeDelta::minutes(12 * 60);

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn host(headers: &HeaderMap) -> &str {
    text(headers, "host").unwrap_or_default()
}

/// The name includes the port: browsers share cookies between ports, and two agents may run on one
/// machine.
fn cookie_name(headers: &HeaderMap) -> String {
    let port = host(headers).rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
    format!("brokerscope_{}", port.unwrap_or_default())
}

#[derive(Clone, Debug)]
pub struct Session {
    pub id: String,
    pub ends: Timestamp,
}

impl Session {
    /// Returns the HMAC key and the message that a cookie signs.
    fn claim(&self, token: &Secret, headers: &HeaderMap) -> (hmac::Key, Vec<u8>) {
        let message =
            format!("session {} at {} until {}", self.id, host(headers), self.ends.whole_seconds());
        (hmac::Key::new(hmac::HMAC_SHA256, token.expose().as_bytes()), message.into())
    }
}

/// Returns the value of `Set-Cookie`. With no token, the browser forgets its cookie.
pub fn cookie(token: Option<&Secret>, headers: &HeaderMap, path: &str, now: Timestamp) -> String {
    let (value, age) = token.map_or_else(Default::default, |token| {
        let session =
            Session { id: uuid::Uuid::new_v4().simple().to_string(), ends: now + LIFETIME };
        let (key, message) = session.claim(token, headers);
        let signature = const_hex::encode(hmac::sign(&key, &message).as_ref());
        (
            format!("{}.{}.{signature}", session.ends.whole_seconds(), session.id),
            LIFETIME.whole_seconds(),
        )
    });
    let is_secure = text(headers, "origin").is_some_and(|origin| origin.starts_with("https://"));
    let secure = if is_secure { "; Secure" } else { "" };
    let name = cookie_name(headers);
    let path = if path.is_empty() { "/" } else { path };
    format!("{name}={value}; Path={path}; Max-Age={age}; HttpOnly; SameSite=Lax{secure}")
}

/// The session of a cookie that `token` has signed and that has not expired.
pub fn signed_by(token: &Secret, headers: &HeaderMap, now: Timestamp) -> Option<Session> {
    let name = cookie_name(headers);
    let lines = headers.get_all(header::COOKIE).into_iter();
    let mut cookies = lines.flat_map(|line| line.as_bytes().split(|byte| *byte == b';'));
    cookies.find_map(|cookie| {
        let value = std::str::from_utf8(cookie).ok()?.trim().strip_prefix(&name)?;
        let (ends, rest) = value.strip_prefix('=')?.split_once('.')?;
        let (id, signature) = rest.split_once('.')?;
        let ends = ends.parse().ok().map(Timestamp::from_seconds).filter(|ends| *ends > now)?;
        let session = Session { id: id.to_owned(), ends };
        let (key, message) = session.claim(token, headers);
        hmac::verify(&key, &message, &const_hex::decode(signature).ok()?).ok().map(|()| session)
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Console,
    OtherSite,
    /// The URL was typed, or the browser does not say where the request comes from.
    Unknown,
}

/// Falls back to `Origin` and `Referer`, because browsers send no `Sec-Fetch-Site` over plain HTTP
/// to another machine.
pub fn source(headers: &HeaderMap) -> Source {
    let is_ours = |url: &str| {
        let authority = url.split_once("://").and_then(|(_, rest)| rest.split('/').next());
        authority.is_some_and(|it| it.eq_ignore_ascii_case(host(headers)))
    };
    match (text(headers, "sec-fetch-site"), text(headers, "origin").or(text(headers, "referer"))) {
        (Some("same-origin"), _) => Source::Console,
        (Some("none"), _) | (None, None) => Source::Unknown,
        (None, Some(url)) if is_ours(url) => Source::Console,
        _ => Source::OtherSite,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::at;

    fn headers(pairs: &[(&str, &str)]) -> HeaderMap {
        pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn a_cookie_holds_for_its_token_its_host_and_its_time() {
        let token = Secret::new("hunter2");
        let set = cookie(Some(&token), &headers(&[("host", "a:1")]), "", at(0));
        assert!(!set.contains("hunter2"));
        let sent = format!("other=a.b; {}", set.split(';').next().unwrap());
        let holds = |token, host, sent: &str, now| {
            signed_by(&Secret::new(token), &headers(&[("host", host), ("cookie", sent)]), now)
                .is_some()
        };
        assert!(holds("hunter2", "a:1", &sent, at(1_000)));
        assert!(!holds("hunter3", "a:1", &sent, at(1_000)));
        assert!(!holds("hunter2", "b:1", &sent, at(1_000)));
        assert!(!holds("hunter2", "a:1", &sent, at(0) + LIFETIME));
        assert!(!holds("hunter2", "a:1", &sent.replace("_1=", "_1=9"), at(1_000)));
        let with_other_id = sent.replacen("0.", "0.f", 1);
        assert!(!holds("hunter2", "a:1", &with_other_id, at(1_000)));
    }

    #[test]
    fn only_this_origin_is_the_console() {
        for (name, value, expected) in [
            ("sec-fetch-site", "same-origin", Source::Console),
            ("sec-fetch-site", "same-site", Source::OtherSite),
            ("sec-fetch-site", "none", Source::Unknown),
            ("origin", "http://a:1", Source::Console),
            ("origin", "http://a:12", Source::OtherSite),
            ("origin", "null", Source::OtherSite),
            ("referer", "https://a:1/queue?x", Source::Console),
            ("referer", "http://b/http://a:1", Source::OtherSite),
            ("accept", "*/*", Source::Unknown),
        ] {
            assert_eq!(source(&headers(&[("host", "a:1"), (name, value)])), expected, "{value}");
        }
    }
}
