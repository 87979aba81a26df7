//! Finds where a URL's login ends, although a raw password may hold `@`, `/` and `?`.
//!
//! The login ends at the last `@`. If a host could also start earlier, the URL has two readings,
//! and is refused: a wrong guess would send the password to another host, perhaps without TLS.

use anyhow::{Result, ensure};

use super::{Location, OPTION_SEPARATORS, decode, is_host, split_port, split_servers};
use crate::config::endpoint::Protocol;
use crate::config::{Login, Secret};

/// Splits what follows a scheme into the login and the rest.
pub fn split(text: &str, protocol: Protocol) -> Result<(Login, &str)> {
    let mut ends = text.match_indices('@').map(|(at, _)| at);
    let Some(end) = ends.rfind(|at| !is_in_login_option(&text[..*at])) else {
        return Ok((Login::default(), text));
    };
    let mut earlier_starts = ends.map(|at| at + 1).chain([0]);
    ensure!(
        !earlier_starts.any(|start| could_be_location(&text[start..], start > 0, protocol)),
        "this URL can be read as two different hosts; write each @ but the one before the host as %40, \
         and percent-encode the password or give it as `password`"
    );
    let (user, password) = match text[..end].split_once(':') {
        Some((user, password)) => (user, Some(Secret::new(decode(password)))),
        None => (&text[..end], None),
    };
    let user = Some(decode(user)).filter(|user| !user.is_empty());
    Ok((Login::new(user, password), &text[end + 1..]))
}

/// Whether the text ends within the value of a `user` or `password` option.
fn is_in_login_option(text: &str) -> bool {
    let last =
        text.split_once('?').and_then(|(_, options)| options.rsplit(OPTION_SEPARATORS).next());
    last.is_some_and(|option| option.starts_with("user=") || option.starts_with("password="))
}

/// Whether `text`, which contains an `@`, could also be read as hosts, a path and options.
fn could_be_location(text: &str, follows_login: bool, protocol: Protocol) -> bool {
    let Location { servers, path, options } = Location::of(text);
    let are_servers = |servers: &str, allows_typo: bool| {
        split_servers(servers).all(|server| could_be_server(server, allows_typo))
    };
    if let Some((before, _)) = servers.split_once('@') {
        // A list in which a later host has a login of its own: a:1,user:password@b:1
        let listed = before.rsplit_once([',', ' ']);
        return listed
            .is_some_and(|(servers, login)| login.contains(':') && are_servers(servers, false));
    }
    if path.contains('@') {
        let takes_path = matches!(protocol, Protocol::Amqp | Protocol::Stream);
        let is_plainly_server = follows_login && servers.contains(':');
        return (takes_path || is_plainly_server) && are_servers(servers, follows_login);
    }
    let is_in_value = options.split('@').next().is_some_and(|before| before.contains('='));
    is_in_value && are_servers(servers, true)
}

/// With `allows_typo`, a port such as `616l6` counts, so that a typo cannot change the host.
fn could_be_server(server: &str, allows_typo: bool) -> bool {
    let (host, port) = split_port(server);
    let could_be_port = |port: &str| {
        let is_digit = |character: char| character.is_ascii_digit();
        port.starts_with(is_digit) && (allows_typo || port.chars().all(is_digit))
    };
    is_host(host) && port.is_none_or(could_be_port)
}
