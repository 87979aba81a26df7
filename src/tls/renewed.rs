//! Makes rustls reload the authorities and our own certificate from files at each handshake.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, WebPkiServerVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{DigitallySignedStruct, Error, SignatureScheme};

use crate::lock;

pub struct Renewed<T> {
    read: Box<dyn Fn() -> Result<Arc<T>> + Send + Sync>,
    /// The last value that was read. It is used while the files cannot be read, as when a
    /// certificate is replaced before its key.
    last: Mutex<Arc<T>>,
}

impl<T> Renewed<T> {
    pub fn new(read: impl Fn() -> Result<Arc<T>> + Send + Sync + 'static) -> Result<Self> {
        Ok(Self { last: Mutex::new(read()?), read: Box::new(read) })
    }

    fn current(&self) -> Arc<T> {
        let mut last = lock(&self.last);
        *last = (self.read)().unwrap_or_else(|_| last.clone());
        last.clone()
    }
}

impl<T> std::fmt::Debug for Renewed<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("Renewed")
    }
}

impl ResolvesClientCert for Renewed<CertifiedKey> {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.current())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

impl ResolvesServerCert for Renewed<CertifiedKey> {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(self.current())
    }
}

/// Every check is rustls's own.
impl ServerCertVerifier for Renewed<WebPkiServerVerifier> {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.current().verify_server_cert(certificate, intermediates, name, ocsp_response, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        lock(&self.last).verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        lock(&self.last).verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        lock(&self.last).supported_verify_schemes()
    }
}
