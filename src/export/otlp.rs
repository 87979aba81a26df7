//! Sends encoded spans to a trace store, over HTTP or gRPC.
//!
//! The client does not retry. It classifies each attempt as an [`Outcome`], which tells the caller
//! whether to keep the spans. Unlike the OTLP specification, it treats a wrong endpoint or wrong
//! credentials as retryable, so that a mistake in the settings does not discard spans.

use std::io::Write;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, anyhow};
use bytes::{BufMut, Bytes};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use prost::Message;
use reqwest::header::{
    CONTENT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER,
};
use tonic::codec::{Codec, CompressionEncoding, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity};
use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::config::{OtlpConfig, OtlpProtocol};
use crate::http::{read_body, root_cause};
use crate::lock;
use crate::model::text::printable;
use crate::tls::TlsFiles;

const MAX_ANSWER: usize = 64 << 10;
const LONGEST_QUOTE: usize = 200;
const GRPC_METHOD: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The request was accepted, except for `rejected` spans, which must not be sent again.
    Accepted { rejected: u64, message: String },
    /// The spans should be kept: the trace store is unreachable or busy, or our settings are wrong.
    TryAgain { cause: String, after: Option<Duration> },
    /// The trace store will never accept these spans.
    Refused { cause: String },
}

#[derive(Clone)]
enum Transport {
    Http(reqwest::Client),
    Grpc(Channel),
}

/// Where spans go.
#[async_trait::async_trait]
pub trait TraceStore: Send + Sync {
    /// The trace store's name for the log, with nothing secret in it.
    fn destination(&self) -> String;

    /// Sends an encoded `ExportTraceServiceRequest`.
    async fn send(&self, request: Bytes) -> Outcome;
}

pub struct OtlpClient {
    config: OtlpConfig,
    headers: HeaderMap,
    transport: Mutex<Transport>,
}

impl Transport {
    fn new(config: &OtlpConfig) -> anyhow::Result<Self> {
        let uses_tls = config.url.scheme() == "https";
        Ok(match config.protocol {
            OtlpProtocol::HttpProtobuf => Self::Http(config.tls.http_client(uses_tls)?.build()?),
            OtlpProtocol::Grpc => {
                let endpoint = Channel::from_shared(config.url.origin().ascii_serialization())?
                    .user_agent(crate::USER_AGENT)?;
                let endpoint =
                    if uses_tls { endpoint.tls_config(grpc_tls(config)?)? } else { endpoint };
                Self::Grpc(endpoint.connect_timeout(config.timeout).connect_lazy())
            }
        })
    }
}

#[async_trait::async_trait]
impl TraceStore for OtlpClient {
    fn destination(&self) -> String {
        self.config.url.origin().ascii_serialization()
    }

    async fn send(&self, request: Bytes) -> Outcome {
        let transport = lock(&self.transport).clone();
        let sent = async {
            match transport {
                Transport::Http(client) => self.post(&client, request).await,
                Transport::Grpc(channel) => self.call(channel, request).await,
            }
        };
        let outcome = tokio::time::timeout(self.config.timeout, sent).await;
        let outcome = outcome.unwrap_or_else(|_| try_again("it did not answer in time"));

        // Rebuild the gRPC channel: it keeps the certificates that it was made with, and they may
        // have been renewed.
        if matches!(outcome, Outcome::TryAgain { .. })
            && self.config.protocol == OtlpProtocol::Grpc
            && self.config.tls != TlsFiles::default()
            && let Ok(renewed) = Transport::new(&self.config)
        {
            *lock(&self.transport) = renewed;
        }
        outcome
    }
}

impl OtlpClient {
    pub fn new(config: &OtlpConfig) -> anyhow::Result<Self> {
        let mut headers = HeaderMap::new();
        for (name, value) in &config.headers {
            let invalid = || {
                anyhow!(
                    "OTEL_EXPORTER_OTLP_HEADERS holds a character that no header may have; percent-encode it"
                )
            };
            let mut value = HeaderValue::from_str(value.expose()).map_err(|_| invalid())?;
            value.set_sensitive(true);
            headers.insert(HeaderName::try_from(name).map_err(|_| invalid())?, value);
        }
        Ok(Self { config: config.clone(), headers, transport: Transport::new(config)?.into() })
    }

    async fn post(&self, client: &reqwest::Client, request: Bytes) -> Outcome {
        let post = client
            .post(self.config.url.clone())
            .headers(self.headers.clone())
            .header(CONTENT_TYPE, "application/x-protobuf");
        let post = match self.config.gzip.then(|| gzip(&request)) {
            Some(Ok(compressed)) => post.header(CONTENT_ENCODING, "gzip").body(compressed),
            _ => post.body(request),
        };
        let response = match post.send().await {
            Ok(response) => response,
            Err(error) => return try_again(&root_cause(&error)),
        };

        let status = response.status();
        let after = response.headers().get(RETRY_AFTER).and_then(retry_after);
        let body = read_body(response, MAX_ANSWER).await.unwrap_or_default();
        match status.as_u16() {
            200..300 => accepted(ExportTraceServiceResponse::decode(&body[..]).unwrap_or_default()),
            429 | 502..=504 => Outcome::TryAgain { cause: format!("it answered {status}"), after },
            401 | 403 | 407 => misconfigured(&format!(
                "it answered {status}; check the credentials in OTEL_EXPORTER_OTLP_HEADERS"
            )),
            300..=399 | 404 | 405 | 415 => {
                misconfigured(&format!("it answered {status}; check the endpoint and the protocol"))
            }
            _ => Outcome::Refused { cause: format!("it answered {status}") },
        }
    }

    async fn call(&self, channel: Channel, request: Bytes) -> Outcome {
        let mut grpc = tonic::client::Grpc::new(channel)
            .accept_compressed(CompressionEncoding::Gzip)
            .max_decoding_message_size(MAX_ANSWER);
        if self.config.gzip {
            grpc = grpc.send_compressed(CompressionEncoding::Gzip);
        }
        if let Err(error) = grpc.ready().await {
            return try_again(&root_cause(&error));
        }

        let mut request = tonic::Request::new(request);
        *request.metadata_mut() = tonic::metadata::MetadataMap::from_headers(self.headers.clone());
        let method = tonic::codegen::http::uri::PathAndQuery::from_static(GRPC_METHOD);
        grpc.unary(request, method, Encoded)
            .await
            .map_or_else(|status| grpc_failure(&status), |response| accepted(response.into_inner()))
    }
}

fn quote(text: &str) -> String {
    printable(&text.chars().take(LONGEST_QUOTE).collect::<String>())
}

fn try_again(cause: &str) -> Outcome {
    Outcome::TryAgain { cause: quote(cause), after: None }
}

/// The outcome for an error in our settings. OTLP treats such errors as final, but the spans are
/// not the cause, so they are kept until the settings are fixed.
fn misconfigured(cause: &str) -> Outcome {
    Outcome::TryAgain { cause: cause.to_owned(), after: Some(Duration::from_secs(30)) }
}

fn accepted(response: ExportTraceServiceResponse) -> Outcome {
    let partial = response.partial_success.unwrap_or_default();
    Outcome::Accepted {
        rejected: partial.rejected_spans.max(0).cast_unsigned(),
        message: quote(&partial.error_message),
    }
}

pub(super) fn grpc_failure(status: &Status) -> Outcome {
    let after = status.get_details_retry_info().and_then(|info| info.retry_delay);
    let cause = format!("{:?}: {}", status.code(), quote(status.message()));
    // An error with a source arose on our side of the wire, so the trace store has not refused the
    // spans.
    if let Some(source) = std::error::Error::source(status) {
        return try_again(&root_cause(source));
    }
    match status.code() {
        Code::Cancelled
        | Code::DeadlineExceeded
        | Code::Aborted
        | Code::OutOfRange
        | Code::Unavailable
        | Code::DataLoss => Outcome::TryAgain { cause, after },
        // Tempo 2 marks a temporary rate limit only by this word in the message.
        Code::ResourceExhausted if after.is_some() || status.message().contains("RATE_LIMITED") => {
            Outcome::TryAgain { cause, after }
        }
        Code::Unauthenticated | Code::PermissionDenied | Code::Unimplemented => {
            misconfigured(&format!("{cause}; check the endpoint, the protocol and the credentials"))
        }
        _ => Outcome::Refused { cause },
    }
}

/// Parses `Retry-After`, which is a number of seconds or an HTTP date.
fn retry_after(value: &HeaderValue) -> Option<Duration> {
    let text = value.to_str().ok()?.trim();
    text.parse().map(Duration::from_secs).ok().or_else(|| {
        let date = jiff::fmt::rfc2822::parse(text).ok()?.timestamp();
        Some((crate::model::Timestamp(date.as_microsecond()) - crate::clock::now()).as_duration())
    })
}

fn gzip(bytes: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes)?;
    encoder.finish()
}

fn grpc_tls(config: &OtlpConfig) -> anyhow::Result<ClientTlsConfig> {
    // Called only for its errors, which are clearer than tonic's.
    config.tls.client_config()?;
    let read = |path: &std::path::PathBuf| {
        std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
    };
    let tls = match &config.tls.ca_file {
        Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(path)?)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    Ok(match config.tls.cert_file.as_ref().zip(config.tls.key_file.as_ref()) {
        Some((certificate, key)) => {
            tls.identity(Identity::from_pem(read(certificate)?, read(key)?))
        }
        None => tls,
    })
}

/// A codec that sends a request as the outbox stores it, without decoding it first.
struct Encoded;

impl Codec for Encoded {
    type Encode = Bytes;
    type Decode = ExportTraceServiceResponse;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, request: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put(request);
        Ok(())
    }
}

impl Decoder for Encoded {
    type Item = ExportTraceServiceResponse;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Self::Item>, Status> {
        Ok(Some(Self::Item::decode(buffer).unwrap_or_default()))
    }
}
