//! Tokens for MSK's IAM login: the URL of a `kafka-cluster:Connect` request, presigned with the
//! credentials that AWS's SDK finds.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Context;
use aws_config::Region;
use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::{StaticConfiguration, WebIdentityTokenCredentialsProvider};
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SignatureLocation, SigningSettings};
use aws_sigv4::sign::v4::SigningParams;
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use url::Url;

use super::token::Token;
use crate::brokers::BrokerError;
use crate::clock;
use crate::config::Secret;
use crate::http::{AnyError, read_body, root_cause};
use crate::model::Timestamp;
use crate::model::text::printable;
use crate::tls::TlsFiles;

const LIFE: Duration = Duration::from_secs(900);
const MAX_ANSWER: usize = 1 << 20;
const LONGEST_CAUSE: usize = 200;
const CHECK_ROLE: &str = "check the role of the pod, task or instance, or the AWS_ variables";

pub async fn fetch(region: &str, timeout: Duration) -> Result<Token, BrokerError> {
    let found = tokio::time::timeout(timeout, credentials(region)).await;
    let credentials = found.unwrap_or_else(|_| Err(CredentialsError::provider_timed_out(timeout)));
    let credentials = credentials.map_err(|error| match error {
        CredentialsError::CredentialsNotLoaded(_) => BrokerError::config("no AWS credentials were found for MSK").with_remedy("give the pod, task or instance a role, or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
        error => BrokerError::transient(format!("cannot get AWS credentials: {}", cause(&error))).with_remedy(CHECK_ROLE),
    })?;
    let now = clock::now();
    let token = sign(region, credentials, now)
        .map_err(|error| BrokerError::config(format!("cannot sign the login for MSK: {error}")))?;
    match token.is_valid_at(now) {
        true => Ok(token),
        false => {
            Err(BrokerError::transient("the AWS credentials have expired").with_remedy(CHECK_ROLE))
        }
    }
}

/// The start of the innermost cause. The rest may quote an answer or a file that holds a secret.
fn cause(error: &CredentialsError) -> String {
    let cause = root_cause(error);
    let start = cause.split(['\n', '{', '<', '"', '`']).next().unwrap_or_default();
    printable(&start.trim().chars().take(LONGEST_CAUSE).collect::<String>())
}

async fn credentials(region: &str) -> Result<Credentials, CredentialsError> {
    let region = Region::new(region.to_owned());
    let http = http_client_fn(|settings, _| {
        SharedHttpConnector::new(Connector {
            connect_timeout: settings.connect_timeout(),
            read_timeout: settings.read_timeout(),
        })
    });
    let config =
        ProviderConfig::without_region().with_region(Some(region.clone())).with_http_client(http);
    match web_identity() {
        Some(identity) => {
            let builder = WebIdentityTokenCredentialsProvider::builder().configure(&config);
            builder.static_configuration(identity).build().provide_credentials().await
        }
        None => {
            let builder = DefaultCredentialsChain::builder().configure(config).region(region);
            builder.build().await.provide_credentials().await
        }
    }
}

/// The role of an EKS service account, unless keys or a profile are named. The SDK's own chain
/// would name each session after the time, and a broker closes a connection whose principal changes
/// when it logs in again.
fn web_identity() -> Option<StaticConfiguration> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    if variable("AWS_ACCESS_KEY_ID").or(variable("AWS_PROFILE")).is_some() {
        return None;
    }
    Some(StaticConfiguration {
        web_identity_token_file: variable("AWS_WEB_IDENTITY_TOKEN_FILE")?.into(),
        role_arn: variable("AWS_ROLE_ARN")?,
        session_name: variable("AWS_ROLE_SESSION_NAME").unwrap_or("brokerscope".to_owned()),
    })
}

fn sign(region: &str, credentials: Credentials, now: Timestamp) -> anyhow::Result<Token> {
    let time = UNIX_EPOCH + Duration::from_secs(now.whole_seconds().try_into()?);
    let end: SystemTime = credentials.expiry().map_or(time + LIFE, |end| end.min(time + LIFE));
    let mut url = Url::parse(&format!("https://kafka.{region}.amazonaws.com/"))?;
    url.query_pairs_mut().append_pair("Action", "kafka-cluster:Connect");

    let mut settings = SigningSettings::default();
    settings.signature_location = SignatureLocation::QueryParams;
    settings.expires_in = Some(LIFE);
    let identity = credentials.into();
    let parameters = SigningParams::builder()
        .identity(&identity)
        .region(region)
        .name("kafka-cluster")
        .time(time)
        .settings(settings)
        .build()?;
    let request =
        SignableRequest::new("GET", url.as_str(), [].into_iter(), SignableBody::Bytes(&[]))?;
    let (signed, _) = aws_sigv4::http_request::sign(request, &parameters.into())?.into_parts();
    // MSK wants the client's name too, outside the signature.
    url.query_pairs_mut()
        .extend_pairs(signed.params())
        .append_pair("User-Agent", crate::USER_AGENT);

    let since_epoch = end.duration_since(UNIX_EPOCH).context("the credentials' expiry")?;
    Ok(Token {
        value: Secret::new(BASE64_URL_SAFE_NO_PAD.encode(url.as_str())),
        subject: None,
        expires_at: Some(Timestamp::EPOCH + since_epoch.into()),
    })
}

/// Lets the SDK use our HTTP client, which spares the program a second one.
#[derive(Clone, Copy, Debug)]
struct Connector {
    connect_timeout: Option<Duration>,
    read_timeout: Option<Duration>,
}

impl Connector {
    async fn send(self, request: HttpRequest) -> Result<HttpResponse, AnyError> {
        let mut http = TlsFiles::default().service_client(request.uri().starts_with("https"))?;
        if let Some(timeout) = self.connect_timeout {
            http = http.connect_timeout(timeout);
        }
        if let Some(timeout) = self.read_timeout {
            http = http.read_timeout(timeout);
        }
        let request =
            request.try_into_http1x()?.map(|body| body.bytes().unwrap_or_default().to_vec());
        let answer = http.build()?.execute(request.try_into()?).await?;
        let (status, headers) = (answer.status(), answer.headers().clone());
        let body = SdkBody::from(read_body(answer, MAX_ANSWER).await?);
        let mut response = HttpResponse::new(status.into(), body);
        *response.headers_mut() = headers.try_into()?;
        Ok(response)
    }
}

impl HttpConnector for Connector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let sending = self.send(request);
        HttpConnectorFuture::new(async { sending.await.map_err(ConnectorError::io) })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::model::TimeDelta;

    /// 2026-01-02T03:04:05Z.
    const NOW: Timestamp = Timestamp::from_seconds(1_767_323_045);

    fn example(expiry: Option<SystemTime>) -> Credentials {
        let session = Some("session/token+==".to_owned());
        Credentials::new("AKIDEXAMPLE", "secret/key+example", session, expiry, "test")
    }

    /// The expected values are what aws-msk-iam-sasl-signer-python 1.0.2 gives for this input.
    #[test]
    fn a_token_is_signed_as_by_the_signer_of_aws() {
        let token = sign("eu-west-1", example(None), NOW).unwrap();
        let url = BASE64_URL_SAFE_NO_PAD.decode(token.value.expose()).unwrap();
        let url = Url::parse(std::str::from_utf8(&url).unwrap()).unwrap();
        assert!(url.as_str().starts_with("https://kafka.eu-west-1.amazonaws.com/?"));
        let expected = [
            ("Action", "kafka-cluster:Connect"),
            ("User-Agent", crate::USER_AGENT),
            ("X-Amz-Algorithm", "AWS4-HMAC-SHA256"),
            ("X-Amz-Credential", "AKIDEXAMPLE/20260102/eu-west-1/kafka-cluster/aws4_request"),
            ("X-Amz-Date", "20260102T030405Z"),
            ("X-Amz-Expires", "900"),
            ("X-Amz-Security-Token", "session/token+=="),
            ("X-Amz-Signature", "2dc281d9a33e2fdc19e9a4e63d8bf1a67416f53fbc56c00a823e7733b8ab5d9a"),
            ("X-Amz-SignedHeaders", "host"),
        ];
        let expected = BTreeMap::from(expected.map(|(name, value)| (name.into(), value.into())));
        assert_eq!(BTreeMap::from_iter(url.query_pairs()), expected);
        assert_eq!(token.expires_at, Some(NOW + TimeDelta::minutes(15)));
    }

    #[test]
    fn a_token_ends_with_its_credentials() {
        let end = NOW + TimeDelta::minutes(2);
        let credentials = example(Some(UNIX_EPOCH + end.since_epoch().as_duration()));
        assert_eq!(sign("eu-west-1", credentials, NOW).unwrap().expires_at, Some(end));
    }
}
