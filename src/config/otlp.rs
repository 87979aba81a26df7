//! Where spans go: the `[otlp]` section, which wins over the standard `OTEL_*` variables.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use percent_encoding::percent_decode_str;
use url::Url;

use super::error::{invalid, key};
use super::values::check_path;
use super::{Environment, Secret, file, http_url};
use crate::tls::TlsFiles;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OtlpProtocol {
    HttpProtobuf,
    Grpc,
}

#[derive(Clone, Debug, PartialEq)]
pub struct OtlpConfig {
    /// Includes the path for HTTP. Any credentials in the URL have been moved to `headers`.
    pub url: Url,
    pub protocol: OtlpProtocol,
    pub headers: Vec<(String, Secret)>,
    pub gzip: bool,
    pub timeout: Duration,
    pub tls: TlsFiles,
    /// Also sets the pace of all traces, failures included. 0 means no limit.
    pub max_successes_per_second: u32,
    /// The requester's name on routes that give none.
    pub service_name: Option<String>,
    pub resource_attributes: BTreeMap<String, String>,
}

pub fn resolve(
    section: file::Otlp,
    flag: Option<&str>,
    environment: Environment,
) -> Result<Option<OtlpConfig>> {
    let variable = |name: &str| {
        environment(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
    };
    let traces = |name: &str| variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"));
    let option =
        |name: &str| traces(name).or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")));
    let is = |value: Option<String>, word: &str| {
        value.is_some_and(|text| text.eq_ignore_ascii_case(word))
    };
    let is_off =
        is(variable("OTEL_SDK_DISABLED"), "true") || is(variable("OTEL_TRACES_EXPORTER"), "none");
    if is_off && flag.is_none() {
        return Ok(None);
    }

    let given = flag.map(str::to_owned).or(section.endpoint).filter(|text| !text.trim().is_empty());
    let is_whole_url = given.is_none() && traces("ENDPOINT").is_some();
    let Some(endpoint) = given.or_else(|| option("ENDPOINT")) else { return Ok(None) };

    let named_protocol = section.protocol.or_else(|| option("PROTOCOL"));
    let named_protocol = named_protocol.map(|name| name.trim().to_lowercase());
    let is_plain = named_protocol.as_deref() != Some("grpc") || is(option("INSECURE"), "true");
    let scheme = if is_plain { "http" } else { "https" };
    let mut url =
        http_url(&endpoint, Some(scheme), "http://tempo:4318").context(key("otlp.endpoint"))?;
    let protocol = match named_protocol.as_deref() {
        Some("grpc") => OtlpProtocol::Grpc,
        Some("http/protobuf" | "http") => OtlpProtocol::HttpProtobuf,
        Some(other) => {
            return Err(invalid!(
                "otlp.protocol",
                "{other:?} is not supported: use \"http/protobuf\" or \"grpc\""
            ));
        }
        // The port that is registered for OTLP over gRPC.
        None if url.port() == Some(4317) => OtlpProtocol::Grpc,
        None => OtlpProtocol::HttpProtobuf,
    };
    if protocol == OtlpProtocol::HttpProtobuf
        && !is_whole_url
        && !url.path().ends_with("/v1/traces")
    {
        url.set_path(&format!("{}/v1/traces", url.path().trim_end_matches('/')));
    }

    let mut headers: Vec<_> = pairs(option("HEADERS"), "OTEL_EXPORTER_OTLP_HEADERS")?
        .into_iter()
        .map(|(name, value)| (name, Secret::new(value)))
        .collect();
    headers.extend(take_credentials(&mut url).map(|value| ("authorization".to_owned(), value)));
    let timeout = option("TIMEOUT").map(|text| text.parse()).transpose();
    let timeout = timeout
        .ok()
        .context("OTEL_EXPORTER_OTLP_TIMEOUT must be a whole number of milliseconds")?;
    let mut resource_attributes =
        pairs(variable("OTEL_RESOURCE_ATTRIBUTES"), "OTEL_RESOURCE_ATTRIBUTES")?;
    let named_in_attributes = resource_attributes.remove("service.name");
    let file = |name: &str| {
        let path = option(name).map(PathBuf::from);
        check_path(&format!("OTEL_EXPORTER_OTLP_{name}"), path.as_deref()).map(|()| path)
    };
    Ok(Some(OtlpConfig {
        url,
        protocol,
        headers,
        gzip: is(option("COMPRESSION"), "gzip"),
        timeout: Duration::from_millis(timeout.filter(|millis| *millis > 0).unwrap_or(10_000)),
        tls: TlsFiles {
            ca_file: file("CERTIFICATE")?,
            cert_file: file("CLIENT_CERTIFICATE")?,
            key_file: file("CLIENT_KEY")?,
        },
        max_successes_per_second: section.max_successes_per_second.map_or(400, |count| count.0),
        service_name: variable("OTEL_SERVICE_NAME").or(named_in_attributes),
        resource_attributes,
    }))
}

/// Moves a URL's user and password into the value of an `Authorization` header.
fn take_credentials(url: &mut Url) -> Option<Secret> {
    use base64::Engine;
    let credentials = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    url.set_username("").and(url.set_password(None)).ok().filter(|()| credentials != ":")?;
    let bytes: Vec<u8> = percent_decode_str(&credentials).collect();
    Some(Secret::new(format!("Basic {}", base64::prelude::BASE64_STANDARD.encode(bytes))))
}

fn pairs(list: Option<String>, variable: &str) -> Result<BTreeMap<String, String>> {
    let decode = |text: &str| percent_decode_str(text.trim()).decode_utf8_lossy().into_owned();
    let items = list.iter().flat_map(|list| list.split(',')).filter(|item| !item.trim().is_empty());
    let pairs =
        items.map(|item| item.split_once('=').map(|(key, value)| (decode(key), decode(value))));
    pairs
        .collect::<Option<_>>()
        .with_context(|| format!("{variable} must read key1=value1,key2=value2"))
}
