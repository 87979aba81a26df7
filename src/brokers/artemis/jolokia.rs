//! A client for a node's Jolokia management API, which answers even while the node is passive.

use std::time::Duration;

use reqwest::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};
use url::Url;

use crate::config::{Live, Login, Secret};
use crate::http::{read_body, root_cause};
use crate::protocols::core::{self, CoreError};
use crate::tls::TlsFiles;

const READ_TIMEOUT: Duration = Duration::from_secs(3);
const OPERATION_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_ANSWER: usize = 32 << 20;
const LONGEST_ERROR: usize = 300;
const ANY_BROKER: &str = "org.apache.activemq.artemis:broker=*";

#[derive(Clone)]
pub struct Jolokia {
    http: reqwest::Client,
    url: Url,
    login: Live<Login>,
}

impl Jolokia {
    pub fn new(url: &Url, login: &Live<Login>, tls: &TlsFiles) -> anyhow::Result<Self> {
        let http = tls
            .http_client(url.scheme() == "https")?
            .no_proxy()
            .connect_timeout(READ_TIMEOUT)
            .build()?;
        Ok(Self { http, url: url.clone(), login: login.clone() })
    }

    /// True only if Jolokia is reachable and reports that the broker is not active.
    pub async fn is_passive(&self) -> bool {
        let payload = json!({"type": "read", "mbean": ANY_BROKER, "attribute": "Active"});
        let answer: Json = self.post(payload, READ_TIMEOUT).await.unwrap_or_default();
        answer.as_object().is_some_and(|all| {
            !all.is_empty() && all.values().all(|broker| broker["Active"] == false)
        })
    }

    pub async fn jolokia_endpoint(&self) -> core::Result<JolokiaEndpoint> {
        Ok(JolokiaEndpoint { broker: self.find(ANY_BROKER).await?, jolokia: self.clone() })
    }

    async fn find(&self, pattern: &str) -> core::Result<String> {
        let names: Vec<String> =
            self.post(json!({"type": "search", "mbean": pattern}), READ_TIMEOUT).await?;
        let [name] = names
            .try_into()
            .map_err(|_| CoreError::Management(format!("the console has no single {pattern}")))?;
        Ok(name)
    }

    async fn post<T: DeserializeOwned>(
        &self,
        mut payload: Json,
        timeout: Duration,
    ) -> core::Result<T> {
        payload["config"] = json!({"maxCollectionSize": 0, "maxObjects": 0, "includeStackTrace": false, "includeRequest": false});
        // By default Jolokia allows only its own host as the origin.
        let origin = self.url.origin().ascii_serialization();
        let mut request = self
            .http
            .post(self.url.clone())
            .timeout(timeout)
            .header("origin", origin)
            .json(&payload);
        let login = self.login.current();
        if let Some(user) = &login.user {
            request = request.basic_auth(user, login.password.as_ref().map(Secret::expose));
        }

        let failed =
            |error: reqwest::Error| CoreError::Io(format!("its console: {}", root_cause(&error)));
        let response = request.send().await.map_err(failed)?;
        if matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            return Err(CoreError::JolokiaRefused("the login".to_owned()));
        }
        let body = read_body(response, MAX_ANSWER).await.map_err(failed)?;

        let unreadable =
            |_| CoreError::Malformed("an answer that is not Jolokia's, or is over 32 MiB");
        let mut answer: serde_json::Map<String, Json> =
            serde_json::from_slice(&body).map_err(unreadable)?;
        let error: String = answer
            .get("error")
            .and_then(Json::as_str)
            .unwrap_or_default()
            .chars()
            .take(LONGEST_ERROR)
            .collect();
        match answer.get("status").and_then(Json::as_u64) {
            Some(200) => serde_json::from_value(answer.remove("value").unwrap_or_default())
                .map_err(unreadable),
            Some(403) => Err(CoreError::JolokiaRefused(format!("the call ({error})"))),
            _ => Err(CoreError::Management(error)),
        }
    }
}

/// A Jolokia client, with the MBean name of its broker.
pub struct JolokiaEndpoint {
    jolokia: Jolokia,
    broker: String,
}

impl JolokiaEndpoint {
    pub async fn operation<T: DeserializeOwned>(
        &self,
        resource: &str,
        operation: &str,
        arguments: &[Json],
    ) -> core::Result<T> {
        let mbean = self.mbean(resource).await?;
        self.jolokia.post(json!({"type": "exec", "mbean": mbean, "operation": operation, "arguments": arguments}), OPERATION_TIMEOUT).await
    }

    pub async fn attribute<T: DeserializeOwned>(
        &self,
        resource: &str,
        name: &str,
    ) -> core::Result<T> {
        let mbean = self.mbean(resource).await?;
        let (first, rest) = name.split_at(1);
        self.jolokia
            .post(
                json!({"type": "read", "mbean": mbean, "attribute": first.to_uppercase() + rest}),
                READ_TIMEOUT,
            )
            .await
    }

    async fn mbean(&self, resource: &str) -> core::Result<String> {
        let broker = &self.broker;
        match resource.split_once('.') {
            None => Ok(broker.clone()),
            Some(("address", name)) => {
                Ok(format!("{broker},component=addresses,address={}", quoted(name)))
            }
            Some((kind, name)) => {
                self.jolokia.find(&format!("{broker},{kind}={},*", quoted(name))).await
            }
        }
    }
}

fn quoted(name: &str) -> String {
    let escaped = ['\\', '"', '*', '?']
        .iter()
        .fold(name.to_owned(), |name, it| name.replace(*it, &format!("\\{it}")));
    format!("\"{}\"", escaped.replace('\n', "\\n"))
}
