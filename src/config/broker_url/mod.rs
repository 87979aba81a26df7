//! Parses broker URLs as people paste them: with raw passwords, failover lists and lists of hosts.
//!
//! The `url` crate reads none of those three, so this module splits the text and gives the crate
//! only each host and port. Text that can be read as two different hosts is refused. No error
//! repeats any part of a URL but its first scheme: in a malformed URL, any other part may be a
//! password.

mod login;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::percent_decode_str;
use url::{Host, ParseError, Url};

use super::endpoint::{Endpoint, Protocol};
use super::{Login, Secret};

/// What can stand between the URLs of a list. Celery's lists have semicolons.
const URL_SEPARATORS: [char; 6] = [',', ';', ' ', '\t', '\r', '\n'];
const OPTION_SEPARATORS: [char; 3] = ['?', '&', ';'];

pub struct Parsed {
    pub endpoint: Endpoint,
    pub login: Login,
    /// A virtual host.
    pub path: Option<String>,
}

/// The protocol that the first scheme of a URL or a list names.
pub fn protocol_of(text: &str) -> Option<Protocol> {
    let (scheme, _) = split_scheme(without_failover(text).trim_start_matches(['(', ' ']))?;
    Some(Protocol::of_scheme(scheme)?.0)
}

/// Reads one URL, several, or a JMS failover list such as `(tcp://a:61616,tcp://b:61616)?ha=true`.
pub fn parse(text: &str, protocol: Protocol) -> Result<Vec<Parsed>> {
    let text = without_failover(text);
    let Some(list) = text.strip_prefix('(') else { return parse_list(text, "", protocol) };
    // A password or an option may hold a `)` too, as Artemis's ENC(…) does, so try each `)` as the
    // end of the list.
    let splits = list.match_indices(')').map(|(at, _)| (&list[..at], &list[at + 1..]));
    let readings = splits
        .filter(|(_, options)| {
            matches!(options.trim_start_matches('/').chars().next(), None | Some('?'))
        })
        .map(|(urls, options)| parse_list(urls, options, protocol));
    let (valid, invalid): (Vec<_>, Vec<_>) = readings.partition(Result::is_ok);
    let mut readings = valid.into_iter().chain(invalid);
    let first = readings.next().context(
        "the failover list has no closing bracket; write it as (tcp://a:61616,tcp://b:61616)?ha=true",
    )??;
    let hosts = |nodes: &[Parsed]| Vec::from_iter(nodes.iter().map(|it| it.endpoint.to_string()));
    ensure!(
        readings.flatten().all(|other| hosts(&other) == hosts(&first)),
        "this list can be read as different hosts; write each ) in a password or an option as %29"
    );
    Ok(first)
}

fn without_failover(text: &str) -> &str {
    text.trim().trim_start_matches("failover:").trim_start_matches("//")
}

fn split_scheme(url: &str) -> Option<(&str, &str)> {
    let fits = |character: char| character.is_ascii_alphabetic() || "+-_".contains(character);
    url.split_once("://").filter(|(scheme, _)| !scheme.is_empty() && scheme.chars().all(fits))
}

fn parse_list(urls: &str, shared_options: &str, protocol: Protocol) -> Result<Vec<Parsed>> {
    // A URL starts only where a scheme follows the separator, since a password may hold separators.
    let starts = urls.match_indices(URL_SEPARATORS).map(|(at, _)| at + 1);
    let ends = starts.filter(|at| split_scheme(&urls[*at..]).is_some()).chain([urls.len()]);
    let mut nodes = Vec::new();
    let mut start = 0;
    for end in ends {
        let url = urls[start..end].trim_start_matches(URL_SEPARATORS);
        // A separator that ends the whole text may be the end of a password option.
        let url = if end < urls.len() { url.trim_end_matches(URL_SEPARATORS) } else { url };
        if let Some((scheme, _)) = split_scheme(url).filter(|_| !nodes.is_empty()) {
            ensure!(
                Protocol::of_scheme(scheme).is_some(),
                "a URL after the first has an unknown scheme; write each as {}",
                protocol.example()
            );
        }
        if !url.is_empty() || start == 0 && end == urls.len() {
            nodes.extend(parse_url(url, shared_options, protocol)?);
        }
        start = end;
    }
    Ok(nodes)
}

/// What follows a URL's login.
struct Location<'a> {
    /// A list of hosts, each with an optional port.
    servers: &'a str,
    path: &'a str,
    options: &'a str,
}

impl<'a> Location<'a> {
    fn of(text: &'a str) -> Self {
        let (place, options) = text.split_once('?').unwrap_or((text, ""));
        let (servers, path) = place.split_once('/').unwrap_or((place, ""));
        Self { servers, path, options }
    }
}

fn split_servers(servers: &str) -> impl Iterator<Item = &str> {
    servers.trim_end_matches([',', ' ']).split(',').map(str::trim)
}

/// One node for each host of the URL.
fn parse_url(url: &str, shared_options: &str, protocol: Protocol) -> Result<Vec<Parsed>> {
    let example = protocol.example();
    let (scheme, rest) = split_scheme(url).unwrap_or(("", url));
    let scheme_uses_tls = scheme_uses_tls(scheme, protocol)?;
    let (login, location) = login::split(rest, protocol)?;
    let location = Location::of(location);
    let options = Options::of([location.options, shared_options])?;
    ensure!(
        !(scheme_uses_tls && options.uses_tls == Some(false)),
        "the scheme asks for TLS, and an option turns it off; remove one of them"
    );
    let uses_tls = options.uses_tls.unwrap_or(scheme_uses_tls);
    let login = options.login.or(&login);

    let endpoints = split_servers(location.servers).map(|it| endpoint(it, protocol, uses_tls));
    let endpoints = endpoints.collect::<Result<Vec<_>>>()?;
    let mut path = Some(decode(location.path)).filter(|path| !path.is_empty());
    if protocol == Protocol::Core {
        ensure!(
            endpoints.len() == 1,
            "this lists several hosts with no scheme before each; write tcp://a:61616,tcp://b:61616 for Artemis, or kafka://a:9092,b:9092 for Kafka"
        );
        ensure!(
            path.take().is_none_or(|path| path.trim_matches('/').is_empty()),
            "an Artemis URL has no path; write it as {example}"
        );
    }
    let parsed = |endpoint| Parsed { endpoint, login: login.clone(), path: path.clone() };
    Ok(endpoints.into_iter().map(parsed).collect())
}

fn scheme_uses_tls(scheme: &str, protocol: Protocol) -> Result<bool> {
    let example = protocol.example();
    match Protocol::of_scheme(scheme) {
        Some((named, uses_tls)) if named == protocol => Ok(uses_tls),
        // How Kafka names a listener with TLS.
        Some((Protocol::Core, true)) if protocol == Protocol::Kafka => Ok(true),
        Some(_) => {
            bail!(
                "{scheme}:// does not fit this key, or this kind of broker; write it as {example}"
            )
        }
        None if scheme.is_empty() => Ok(false),
        None if scheme.to_ascii_lowercase().starts_with("http") => bail!(
            "that is the address of a web console; give the port that applications use: write it as {example}"
        ),
        None => bail!(
            "{scheme}:// is not supported: this version reads ActiveMQ Artemis over tcp:// or ssl://, RabbitMQ over amqp:// or amqps://, and Kafka over kafka:// or kafka+ssl://"
        ),
    }
}

fn split_port(server: &str) -> (&str, Option<&str>) {
    match server.rsplit_once(':') {
        Some((host, port)) if !server.ends_with(']') => (host, Some(port)),
        _ => (server, None),
    }
}

fn is_host(text: &str) -> bool {
    // `Host` also takes characters such as & and =, which no resolver does.
    let fits = |character: char| character.is_alphanumeric() || "._-[:]".contains(character);
    text.chars().all(fits) && Host::parse(text).is_ok()
}

fn endpoint(server: &str, protocol: Protocol, uses_tls: bool) -> Result<Endpoint> {
    let example = protocol.example();
    let bad_port = || anyhow!("the port is not a number from 1 to 65535; write it as {example}");
    let bad_host = || anyhow!("the host name is missing or malformed; write it as {example}");
    let url = Url::parse(&format!("tcp://{server}"))
        .map_err(|error| if error == ParseError::InvalidPort { bad_port() } else { bad_host() })?;
    // Keep the host as it was typed, since the host is the node's name.
    let (host, typed_port) = split_port(server);
    ensure!(is_host(host), bad_host());
    let port = match typed_port {
        Some(_) => {
            url.port().filter(|port| *port > 0 && url.fragment().is_none()).ok_or_else(bad_port)?
        }
        None => protocol.default_port(uses_tls),
    };
    Ok(Endpoint { host: host.trim_matches(['[', ']']).to_owned(), port, uses_tls })
}

/// The URL options that the agent uses. Other options tune a client library, and are ignored.
#[derive(Default)]
struct Options {
    login: Login,
    uses_tls: Option<bool>,
}

impl Options {
    fn of(lists: [&str; 2]) -> Result<Self> {
        let mut options = Self::default();
        let items = lists.into_iter().flat_map(|list| list.split(OPTION_SEPARATORS));
        for (key, value) in items.filter_map(|item| item.split_once('=')) {
            match (key.to_ascii_lowercase().as_str(), value.to_ascii_lowercase().as_str()) {
                ("user", _) => options.login.user = Some(decode(value)),
                ("password", _) => options.login.password = Some(Secret::new(decode(value))),
                ("sslenabled" | "ssl" | "tls", "true" | "1")
                | ("security.protocol", "ssl" | "sasl_ssl") => options.uses_tls = Some(true),
                ("sslenabled" | "ssl" | "tls", "false" | "0")
                | ("security.protocol", "plaintext" | "sasl_plaintext") => {
                    options.uses_tls = Some(false);
                }
                ("sslenabled" | "ssl" | "tls", _) => {
                    bail!("the option {key} must be true or false")
                }
                ("security.protocol", _) => {
                    bail!("the option {key} must be PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL")
                }
                _ => {}
            }
        }
        Ok(options)
    }
}

/// Percent-decodes `text`. If the result is not UTF-8, the text was typed raw and is kept as it is.
fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8().unwrap_or(text.into()).into_owned()
}
