//! An OAuth token endpoint whose tokens the testbed's brokers accept.

use std::sync::{Arc, Mutex};

use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use serde_json::{Value, json};

use super::server::serve;
use crate::support::agent::Agent;
use crate::support::{now, until};

pub const SECRET: &str = "s3cret+~";
/// Long enough for a busy machine to renew a token in the second half.
pub const LIFE_SECONDS: i64 = 8;
/// The key in `testbed/lib/rabbitmq-config.sh`.
const SIGNING_KEY: &[u8] = b"the testbed signs its tokens with this key";

pub fn signed(claims: &Value) -> String {
    let content = content(json!({"alg": "HS256", "kid": "testbed"}), claims);
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SIGNING_KEY), content.as_bytes());
    format!("{content}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

/// The testbed's Kafka checks a token's claims, and takes only unsigned ones.
pub fn unsigned(claims: &Value) -> String {
    format!("{}.", content(json!({"alg": "none"}), claims))
}

fn content(header: Value, claims: &Value) -> String {
    [&header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".")
}

#[derive(Default)]
pub struct State {
    pub is_down: bool,
    /// Each token, with its expiry in seconds.
    pub issued: Vec<(String, i64)>,
}

pub struct Issuer {
    url: String,
    pub state: Arc<Mutex<State>>,
}

impl Issuer {
    /// Each token has the scope and the audience that were asked for.
    pub fn start(subject: &'static str, encode: fn(&Value) -> String) -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        let login = format!("Basic {}", BASE64_STANDARD.encode("agent:s3cret%2B~"));
        let url = serve(move |request| {
            let mut state = shared.lock().unwrap();
            let form = &request.form;
            if state.is_down {
                return ("503 Service Unavailable", String::new());
            } else if request.line != "POST /token" || form["grant_type"] != "client_credentials" {
                return ("404 Not Found", String::new());
            } else if request.headers["authorization"] != login {
                let refusal = json!({"error": "invalid_client", "error_description": SECRET});
                return ("401 Unauthorized", refusal.to_string());
            }
            let expiry = now() / 1_000 + LIFE_SECONDS;
            let token = encode(&json!({
                "sub": subject,
                "exp": expiry,
                "aud": form.get("audience"),
                "scope": form.get("scope").map_or("none", |it| it),
                // Real tokens are too large for the first frames of AMQP 1.0.
                "padding": "x".repeat(600),
            }));
            state.issued.push((token.clone(), expiry));
            ("200 OK", json!({"access_token": token, "expires_in": LIFE_SECONDS}).to_string())
        });
        Self { url, state }
    }

    /// The keys of a broker section.
    pub fn keys(&self) -> String {
        format!(
            "oauth.token_url = '{}/token'\noauth.client_id = 'agent'\noauth.client_secret = '{SECRET}'\n",
            self.url
        )
    }

    /// Waits until every token issued so far, and the one after them, has expired.
    pub fn outlast_tokens(&self) {
        let count = self.state.lock().unwrap().issued.len();
        let expiry = || self.state.lock().unwrap().issued.get(count).map(|it| it.1);
        until(expiry, |expiry| expiry.is_some_and(|at| now() / 1_000 > at));
    }

    #[track_caller]
    pub fn assert_nothing_leaked(&self, agent: &Agent) {
        let files = ["log", "out", "brokerscope.db", "brokerscope.db-wal"];
        let files = files.map(|name| std::fs::read(agent.file(name)).unwrap()).concat();
        let all = format!("{}{}", String::from_utf8_lossy(&files), agent.get("brokers"));
        let issued = &self.state.lock().unwrap().issued;
        assert!(!all.contains(SECRET) && issued.iter().all(|(token, _)| !all.contains(token)));
    }
}
