//! Helpers for the HTTP clients.

use std::error::Error;

use hyper::client::conn::http1;
use hyper::header::{HOST, USER_AGENT};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use url::Position;

pub type AnyError = Box<dyn Error + Send + Sync>;

/// One HTTP connection that is never replaced, unlike those of a client's pool. Behind a TCP load
/// balancer, all of its requests reach the same server.
pub struct SingleConnection(tokio::sync::Mutex<http1::SendRequest<reqwest::Body>>);

impl SingleConnection {
    pub async fn over(
        socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<Self, AnyError> {
        let (sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
        // The task ends when the sender is dropped, or the server closes the connection.
        tokio::spawn(connection);
        Ok(Self(sender.into()))
    }

    pub async fn send(&self, request: reqwest::Request) -> Result<reqwest::Response, AnyError> {
        let url = request.url().clone();
        let mut request = hyper::Request::try_from(request)?;
        *request.uri_mut() = url[Position::BeforePath..].parse()?;
        request.headers_mut().insert(HOST, url[Position::BeforeHost..Position::AfterPort].parse()?);
        request.headers_mut().insert(USER_AGENT, env!("CARGO_PKG_NAME").parse()?);
        let mut sender = self.0.lock().await;
        sender.ready().await?;
        Ok(sender.send_request(request).await?.map(reqwest::Body::wrap).into())
    }
}

/// Reads an answer's body, up to `limit` bytes of it.
pub async fn read_body(mut response: reqwest::Response, limit: usize) -> reqwest::Result<Vec<u8>> {
    let mut body = Vec::new();
    while body.len() < limit
        && let Some(chunk) = response.chunk().await?
    {
        body.extend_from_slice(&chunk);
    }
    body.truncate(limit);
    Ok(body)
}

/// Whether a [`root_cause`] is a failure of TLS, which a retry does not mend.
pub fn is_tls_failure(cause: &str) -> bool {
    ["certificate", "corrupt message", "alert"].iter().any(|sign| cause.contains(sign))
}

/// The innermost cause, which says what happened and, unlike the outer ones, quotes no URL.
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| (*error).source())
        .last()
        .unwrap_or(error)
        .to_string()
}
