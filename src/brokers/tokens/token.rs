//! A bearer token, and what it says of itself.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::Value as Json;

use crate::config::Secret;
use crate::model::{TimeDelta, Timestamp};

/// No token is taken to last longer, so that an absurd expiry overflows no sum.
const LONGEST_LIFE: TimeDelta = TimeDelta::minutes(365 * 24 * 60);

#[derive(Debug)]
pub struct Token {
    pub value: Secret,
    /// Whom a JWT is for. It is not verified, and so is only for messages.
    pub subject: Option<String>,
    pub expires_at: Option<Timestamp>,
}

impl Token {
    /// `life` is how long the issuer said, at `now`, that the token lasts. An error completes the
    /// sentence "the token …".
    pub(super) fn parse(text: &str, life: Option<f64>, now: Timestamp) -> Result<Self, String> {
        let text = text.trim();
        let text = text.strip_prefix("Bearer ").unwrap_or(text).trim_matches('"');
        if text.is_empty() {
            return Err("is empty".to_owned());
        } else if text.starts_with('{') || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err("is not one word of ASCII text, as an access token alone is".to_owned());
        }

        let claims = claims(text).unwrap_or_default();
        let longest = LONGEST_LIFE.as_seconds_f64();
        let after = |seconds: f64| now + TimeDelta((seconds.clamp(-longest, longest) * 1e6) as i64);
        let claimed =
            claims["exp"].as_f64().map(|at| after(at - now.since_epoch().as_seconds_f64()));
        let stated = life.map(after);
        // An issuer may repeat a token with its first `life`, and our clock may be ahead of the
        // issuer's. So the earlier time counts, unless it has passed already.
        let ends = || claimed.into_iter().chain(stated);
        let expires_at = ends().filter(|end| *end > now).min();
        if expires_at.is_none() && ends().next().is_some() {
            return Err("has expired by this machine's clock".to_owned());
        }
        let subject = claims["sub"].as_str().map(str::to_owned);
        Ok(Self { value: Secret::new(text), subject, expires_at })
    }

    pub(super) fn is_valid_at(&self, now: Timestamp) -> bool {
        self.expires_at.is_none_or(|end| end > now)
    }
}

/// Returns `None` for a token that is no JWT.
fn claims(token: &str) -> Option<Json> {
    let payload = token.split('.').nth(1)?.trim_end_matches('=');
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(payload).ok()?).ok()
}
