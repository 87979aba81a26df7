//! A node's web console, which answers even while the node is passive.

use std::time::Duration;

use serde_json::{Value as Json, json};
use url::Url;

use crate::config::{Login, Secret};
use crate::tls::TlsFiles;

const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_ANSWER: usize = 1 << 20;

pub struct Jolokia {
    http: reqwest::Client,
    url: Url,
    login: Login,
}

impl Jolokia {
    pub fn new(url: &Url, login: &Login, tls: &TlsFiles) -> anyhow::Result<Self> {
        let http = tls.http_client(url.scheme() == "https")?.no_proxy().timeout(TIMEOUT).build()?;
        Ok(Self { http, url: url.clone(), login: login.clone() })
    }

    /// True only if the console is reached and says so.
    pub async fn is_passive(&self) -> bool {
        let question = json!({"type": "read", "mbean": "org.apache.activemq.artemis:broker=*", "attribute": "Active"});
        let answer = self.post(&question).await.unwrap_or_default();
        let brokers = answer["value"].as_object();
        brokers.is_some_and(|all| {
            !all.is_empty() && all.values().all(|broker| broker["Active"] == false)
        })
    }

    async fn post(&self, question: &Json) -> Option<Json> {
        // By default the console allows only its own host as the origin.
        let origin = self.url.origin().ascii_serialization();
        let mut request = self.http.post(self.url.clone()).header("origin", origin).json(question);
        if let Some(user) = &self.login.user {
            request = request.basic_auth(user, self.login.password.as_ref().map(Secret::expose));
        }
        let body = crate::http::read_body(request.send().await.ok()?, MAX_ANSWER).await.ok()?;
        serde_json::from_slice(&body).ok()
    }
}
