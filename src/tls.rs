//! TLS from PEM files: as a client of brokers and trace stores, and as the server of the console.

mod renewed;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustls::client::{Resumption, WebPkiServerVerifier};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde::Deserialize;

use self::renewed::Renewed;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsFiles {
    /// Trusted instead of the system's authorities.
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
}

impl TlsFiles {
    /// The files are read again for each connection, so that renewed ones need no restart.
    pub fn client_config(&self) -> Result<ClientConfig> {
        let builder = match &self.ca_file {
            Some(path) => {
                let path = path.clone();
                let verifier = Renewed::new(move || verifier(&path))?;
                builder()?.dangerous().with_custom_certificate_verifier(Arc::new(verifier))
            }
            None => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
                builder()?.with_root_certificates(roots)
            }
        };
        let mut config = match (self.cert_file.clone(), self.key_file.clone()) {
            (None, None) => builder.with_no_client_auth(),
            (Some(cert_file), Some(key_file)) => {
                builder.with_client_cert_resolver(Arc::new(Renewed::new(move || {
                    identity(&cert_file, &key_file)
                })?))
            }
            _ => bail!("a client certificate needs both `cert_file` and `key_file`"),
        };
        if *self != Self::default() {
            // A resumed session would go on with the old certificates.
            config.resumption = Resumption::disabled();
        }
        Ok(config)
    }

    /// An HTTP client that follows no redirect, since that would carry credentials elsewhere.
    pub fn http_client(&self, uses_tls: bool) -> Result<reqwest::ClientBuilder> {
        // The system's authorities take memory and time to load, and may be missing altogether.
        let trusts_nobody = || {
            anyhow::Ok(
                builder()?.with_root_certificates(RootCertStore::empty()).with_no_client_auth(),
            )
        };
        let config = if uses_tls { self.client_config()? } else { trusts_nobody()? };
        Ok(reqwest::Client::builder()
            .tls_backend_preconfigured(config)
            .redirect(reqwest::redirect::Policy::none())
            .user_agent(crate::USER_AGENT))
    }

    /// An HTTP client for a service that hands out credentials. It uses the environment's proxy
    /// only with TLS, as the proxy could otherwise read them.
    pub fn service_client(&self, uses_tls: bool) -> Result<reqwest::ClientBuilder> {
        let client = self.http_client(uses_tls)?;
        Ok(if uses_tls { client } else { client.no_proxy() })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServerTls {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

impl ServerTls {
    /// The files are read again for each connection, so that renewed ones need no restart.
    pub fn server_config(&self) -> Result<ServerConfig> {
        let Self { cert_file, key_file } = self.clone();
        let certificate = Renewed::new(move || identity(&cert_file, &key_file))?;
        Ok(ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(certificate)))
    }
}

fn builder() -> Result<rustls::ConfigBuilder<ClientConfig, rustls::WantsVerifier>> {
    Ok(ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?)
}

fn verifier(ca_file: &Path) -> Result<Arc<WebPkiServerVerifier>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(ca_file)?);
    let verifier =
        WebPkiServerVerifier::builder_with_provider(roots.into(), default_provider().into())
            .build();
    verifier.with_context(|| format!("{} holds no certificate that can be read", ca_file.display()))
}

fn identity(cert_file: &Path, key_file: &Path) -> Result<Arc<CertifiedKey>> {
    refuse_unreadable_format(key_file)?;
    refuse_encrypted_key(key_file)?;
    let key = PrivateKeyDer::from_pem_file(key_file).map_err(|error| {
        anyhow!("{}: {error}; give an unencrypted PEM private key", key_file.display())
    })?;
    let identity = CertifiedKey::from_der(certificates(cert_file)?, key, &default_provider());
    Ok(identity
        .with_context(|| {
            format!("{} is not the key of {}", key_file.display(), cert_file.display())
        })?
        .into())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    refuse_unreadable_format(path)?;
    let shown = path.display();
    let found: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|error| anyhow!("cannot read {shown}: {error}; give a PEM certificate file"))?;
    ensure!(
        !found.is_empty(),
        "{shown} holds no PEM certificate; export one from a Java store with `keytool -exportcert -rfc`"
    );
    Ok(found)
}

/// Names the formats in which keys are often handed out, each with the command that converts it.
fn refuse_unreadable_format(path: &Path) -> Result<()> {
    const TO_PEM: &str = "`openssl pkcs12 -in FILE.p12 -nodes -out FILE.pem`";
    let shown = path.display();
    // A file that cannot be read is reported by the parser, and a pipe can be read only once.
    let bytes = path.is_file().then(|| std::fs::read(path).ok()).flatten().unwrap_or_default();
    match bytes[..] {
        [0xfe, 0xed, 0xfe, 0xed, ..] | [0xce, 0xce, 0xce, 0xce, ..] => bail!(
            "{shown} is a Java key store, not PEM; convert it with `keytool -importkeystore -srckeystore FILE.jks -destkeystore FILE.p12`, then {TO_PEM}"
        ),
        // A DER sequence that starts with the version 3.
        [0x30, 0x82, _, _, 2, 1, 3, ..]
        | [0x30, 0x83, _, _, _, 2, 1, 3, ..]
        | [0x30, 0x80, 2, 1, 3, ..] => {
            bail!("{shown} is a PKCS#12 store, not PEM; convert it with {TO_PEM}")
        }
        _ => Ok(()),
    }
}

fn refuse_encrypted_key(path: &Path) -> Result<()> {
    let text = path.is_file().then(|| std::fs::read_to_string(path).ok()).flatten();
    let marks = ["BEGIN ENCRYPTED PRIVATE KEY", "Proc-Type: 4,ENCRYPTED"];
    ensure!(
        !text.is_some_and(|text| marks.iter().any(|mark| text.contains(mark))),
        "the key in {} is encrypted; decrypt it with `openssl pkey -in FILE -out plain.key`",
        path.display()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_in_another_format_is_named_with_the_command_that_converts_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        for (bytes, remedy) in [
            (&b"\xfe\xed\xfe\xed\0\0\0\x02"[..], "keytool -importkeystore"),
            (b"\x30\x82\x04\x1a\x02\x01\x03\x30", "PKCS#12 store"),
            (b"-----BEGIN ENCRYPTED PRIVATE KEY-----\n", "openssl pkey"),
            (b"-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\n", "openssl pkey"),
        ] {
            std::fs::write(&path, bytes).unwrap();
            let error = identity(&path, &path).unwrap_err().to_string();
            assert!(error.contains(remedy), "{error}");
        }
    }
}
