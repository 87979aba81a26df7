//! The keys of a broker section that say where its tokens come from.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use url::Url;

use super::error::{invalid, key, require};
use super::login::{read_named_secret, read_secret};
use super::values::check_path;
use super::{Secret, file, http_url};
use crate::tls::TlsFiles;

#[derive(Clone, Debug, PartialEq)]
pub enum TokenSource {
    /// A file that another program keeps fresh.
    File(PathBuf),
    Endpoint(Box<ClientCredentials>),
    /// A request that is signed with the AWS credentials of the environment.
    MskIam {
        region: String,
    },
}

/// What OAuth's client credentials grant needs.
#[derive(Clone, Debug, PartialEq)]
pub struct ClientCredentials {
    pub url: Url,
    pub client_id: String,
    client_secret: Secret,
    client_secret_file: Option<PathBuf>,
    pub scope: Option<String>,
    pub audience: Option<String>,
    pub tls: TlsFiles,
}

impl ClientCredentials {
    /// Reads the secret's file again. While that is missing or empty, the secret is the one that
    /// was read with the settings.
    pub fn current_secret(&self) -> Secret {
        let file = self.client_secret_file.as_deref().filter(|path| path.is_file());
        let read = file.and_then(|path| read_secret(path).ok());
        let secret = read.as_ref().filter(|it| !it.expose().is_empty());
        Secret::new(secret.unwrap_or(&self.client_secret).expose().trim())
    }
}

pub fn resolve(section: &file::OAuth) -> Result<TokenSource> {
    check_path("oauth.token_file", section.token_file.as_deref())?;
    check_path("oauth.ca_file", section.ca_file.as_deref())?;
    match (&section.token_url, &section.token_file) {
        (Some(url), None) => Ok(TokenSource::Endpoint(client_credentials(url, section)?.into())),
        (None, Some(path)) => token_file(path, section),
        (Some(_), Some(_)) => {
            Err(invalid!("oauth.token_file", "`token_url` is set too: keep one of them"))
        }
        (None, None) => Err(invalid!(
            "oauth",
            "this says nothing of where tokens come from: set `token_url` or `token_file`"
        )),
    }
}

fn token_file(path: &Path, section: &file::OAuth) -> Result<TokenSource> {
    let keys = [
        ("client_id", section.client_id.is_some()),
        ("client_secret", section.client_secret.is_some()),
        ("client_secret_file", section.client_secret_file.is_some()),
        ("scope", !section.scope.0.is_empty()),
        ("audience", section.audience.is_some()),
        ("ca_file", section.ca_file.is_some()),
    ];
    match keys.iter().find(|(_, is_set)| *is_set) {
        Some((name, _)) => {
            Err(invalid!(format!("oauth.{name}"), "only `token_url` takes this: remove it"))
        }
        None => Ok(TokenSource::File(path.to_owned())),
    }
}

fn client_credentials(url: &str, section: &file::OAuth) -> Result<ClientCredentials> {
    let url = http_url(url, None, "https://login.example/oauth2/token")
        .context(key("oauth.token_url"))?;
    require!(
        url.username().is_empty() && url.password().is_none(),
        "oauth.token_url",
        "put the login in `client_id` and `client_secret`, not in the URL"
    );
    require!(
        section.ca_file.is_none() || url.scheme() == "https",
        "oauth.ca_file",
        "`token_url` does not use TLS, so this would be ignored: write it as https://"
    );
    let given =
        |text: Option<&str>| text.map(str::trim).filter(|it| !it.is_empty()).map(Into::into);
    let client_id = given(section.client_id.as_deref())
        .ok_or_else(|| invalid!("oauth.client_id", "`token_url` needs this: set it"))?;
    let client_secret = match (&section.client_secret, &section.client_secret_file) {
        (Some(secret), None) => secret.clone(),
        (None, Some(path)) => read_named_secret("oauth.client_secret_file", path)?,
        _ => {
            return Err(invalid!(
                "oauth.client_secret",
                "`token_url` needs one secret: set either `client_secret` or `client_secret_file`"
            ));
        }
    };
    Ok(ClientCredentials {
        url,
        client_id,
        client_secret,
        client_secret_file: section.client_secret_file.clone(),
        scope: given(Some(&section.scope.0.join(" "))),
        audience: given(section.audience.as_deref()),
        tls: TlsFiles { ca_file: section.ca_file.clone(), ..TlsFiles::default() },
    })
}

/// Parses the SASL extensions, which are written `name=value,name=value` as for other Kafka clients.
pub fn extensions(section: &file::OAuth) -> Result<Vec<(String, String)>> {
    let items = section.extensions.0.iter().flat_map(|text| text.split(','));
    let parse = |item: &str| {
        let (name, value) = item.split_once('=').map(|it| (it.0.trim(), it.1.trim()))?;
        // RFC 7628 allows only letters in a name, and keeps `auth` for the token.
        let is_name =
            name.bytes().all(|it| it.is_ascii_alphabetic()) && !["", "auth"].contains(&name);
        let is_value = !value.is_empty() && value.bytes().all(|it| it.is_ascii_graphic());
        (is_name && is_value).then(|| (name.to_owned(), value.to_owned()))
    };
    items.filter(|item| !item.trim().is_empty()).map(parse).collect::<Option<_>>().ok_or_else(
        || {
            invalid!(
                "oauth.extensions",
                "write each as name=value, such as logicalCluster=lkc-abc123"
            )
        },
    )
}
