//! Client-side TLS from PEM files, for brokers and trace stores alike.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use serde::Deserialize;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsFiles {
    /// Trusted instead of the system's authorities.
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
}

impl TlsFiles {
    pub fn client_config(&self) -> Result<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.ca_file {
            Some(path) => certificates(path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        let builder = builder()?.with_root_certificates(roots);
        match (&self.cert_file, &self.key_file) {
            (None, None) => Ok(builder.with_no_client_auth()),
            (Some(cert_file), Some(key_file)) => {
                let key = PrivateKeyDer::from_pem_file(key_file).map_err(|error| {
                    anyhow!("{}: {error}; give an unencrypted PEM private key", key_file.display())
                })?;
                builder.with_client_auth_cert(certificates(cert_file)?, key).with_context(|| {
                    format!("{} is not the key of {}", key_file.display(), cert_file.display())
                })
            }
            _ => bail!("a client certificate needs both `cert_file` and `key_file`"),
        }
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
}

fn builder() -> Result<rustls::ConfigBuilder<ClientConfig, rustls::WantsVerifier>> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    Ok(ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?)
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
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
