//! Limits the open connections, so that idle ones cannot use up memory or file handles.
//!
//! At the limit the oldest connection is closed instead of the newest being refused, so that a
//! health probe always gets through.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::extract::Request;
use axum::serve::{Listener, ListenerExt};
use axum::{Router, ServiceExt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio_rustls::{Accept, TlsAcceptor};
use tower::util::MapRequest;

use super::base_path;

/// Well under the 1,024 file handles that a process usually may have.
const MAX_CONNECTIONS: usize = 256;

pub async fn serve(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    base_path: String,
    router: Router,
) -> io::Result<()> {
    // axum gives handlers the peer's address only for its own listener types. The no-op `tap_io`
    // wraps our listener in such a type.
    let listener = Bounded { listener, tls, open: VecDeque::new() }.tap_io(|_| {});
    let service = MapRequest::new(router, move |it: Request| base_path::strip(&base_path, it));
    axum::serve(listener, service.into_make_service_with_connect_info::<SocketAddr>()).await
}

struct Bounded {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    /// One sender for each connection, oldest first. Dropping a sender closes its connection.
    open: VecDeque<oneshot::Sender<()>>,
}

impl Listener for Bounded {
    type Io = Connection;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Connection, SocketAddr) {
        let (stream, peer) = Listener::accept(&mut self.listener).await;
        self.open.retain(|slot| !slot.is_closed());
        if self.open.len() >= MAX_CONNECTIONS {
            self.open.pop_front();
        }
        let (slot, eviction) = oneshot::channel();
        self.open.push_back(slot);
        let stream = match &self.tls {
            Some(acceptor) => Stream::Handshake(Box::new(acceptor.accept(stream))),
            None => Stream::Open(Box::new(stream)),
        };
        (Connection { stream, eviction: Some(eviction) }, peer)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

/// The TLS handshake runs in the connection's own task, so that a silent client delays no other,
/// and counts towards the limit.
enum Stream {
    Handshake(Box<Accept<TcpStream>>),
    Open(Box<dyn Socket>),
    Closed,
}

struct Connection {
    stream: Stream,
    /// Resolves when the listener evicts this connection, and is `None` from then on.
    eviction: Option<oneshot::Receiver<()>>,
}

impl Connection {
    fn stream(&mut self, context: &mut Context) -> Poll<io::Result<Pin<&mut dyn Socket>>> {
        if self.eviction.take_if(|eviction| Pin::new(eviction).poll(context).is_ready()).is_some() {
            self.stream = Stream::Closed;
        }
        if let Stream::Handshake(handshake) = &mut self.stream {
            let secured = ready!(Pin::new(handshake).poll(context));
            self.stream = secured.map_or(Stream::Closed, |it| Stream::Open(Box::new(it)));
        }
        Poll::Ready(match &mut self.stream {
            Stream::Open(socket) => Ok(Pin::new(&mut **socket)),
            _ => Err(ErrorKind::ConnectionAborted.into()),
        })
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        ready!(self.stream(context))?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.stream(context))?.poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.stream(context))?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.stream(context))?.poll_shutdown(context)
    }
}
