//! Takes plain IPv4 connections to a broker by another way, for clients that know no other.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, Mutex};

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsConnector;

/// A connection's bytes, as pieces: 0 for the client or 1 for the broker, a length in two bytes, and
/// that many bytes.
type Recording = Arc<Mutex<Vec<u8>>>;

pub struct Tunnel {
    pub port: u16,
    recordings: Arc<Mutex<Vec<Recording>>>,
    _runtime: tokio::runtime::Runtime,
}

impl Tunnel {
    /// With a `ca` it speaks TLS to the broker.
    pub fn start(target: SocketAddr, ca: Option<&Path>) -> Self {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let (port, tls) = (listener.local_addr().unwrap().port(), ca.map(connector));
        let recordings = Arc::<Mutex<Vec<Recording>>>::default();
        let all = recordings.clone();
        runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let (broker, recording) = (TcpStream::connect(target).await?, Recording::default());
                client.set_nodelay(true).and(broker.set_nodelay(true))?;
                all.lock().unwrap().push(recording.clone());
                match &tls {
                    Some(tls) => {
                        join(client, tls.connect(target.ip().into(), broker).await?, recording)
                    }
                    None => join(client, broker, recording),
                }
            }
            std::io::Result::Ok(())
        });
        Self { port, recordings, _runtime: runtime }
    }

    /// Of the connections since the last call.
    pub fn take_recordings(&self) -> Vec<Vec<u8>> {
        self.recordings.lock().unwrap().drain(..).map(|it| it.lock().unwrap().clone()).collect()
    }
}

fn connector(ca: &Path) -> TlsConnector {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(ca).unwrap()).unwrap();
    let provider = rustls::crypto::aws_lc_rs::default_provider().into();
    let builder = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap();
    Arc::new(builder.with_root_certificates(roots).with_no_client_auth()).into()
}

fn join(
    client: TcpStream,
    broker: impl AsyncRead + AsyncWrite + Send + 'static,
    recording: Recording,
) {
    let ((from_client, to_client), (from_broker, to_broker)) =
        (client.into_split(), tokio::io::split(broker));
    tokio::spawn(pass(from_client, to_broker, 0, recording.clone()));
    tokio::spawn(pass(from_broker, to_client, 1, recording));
}

async fn pass(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    side: u8,
    recording: Recording,
) -> std::io::Result<()> {
    let mut buffer = vec![0; u16::MAX.into()];
    while let Ok(length @ 1..) = from.read(&mut buffer).await {
        let piece = [&[side], &(length as u16).to_be_bytes()[..], &buffer[..length]].concat();
        recording.lock().unwrap().extend(piece);
        to.write_all(&buffer[..length]).await?;
        to.flush().await?;
    }
    to.shutdown().await
}
