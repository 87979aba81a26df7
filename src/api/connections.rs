//! Limits the open connections, so that idle ones cannot use up memory or file handles.
//!
//! At the limit the oldest connection is closed instead of the newest being refused, so that a
//! health probe always gets through.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::Router;
use axum::serve::{Listener, ListenerExt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

/// Well under the 1,024 file handles that a process usually may have.
const MAX_CONNECTIONS: usize = 256;

pub async fn serve(listener: TcpListener, router: Router) -> io::Result<()> {
    // axum gives handlers the peer's address only for its own listener types. The no-op `tap_io`
    // wraps our listener in such a type.
    let listener = Bounded { listener, open: VecDeque::new() }.tap_io(|_| {});
    axum::serve(listener, router.into_make_service_with_connect_info::<SocketAddr>()).await
}

struct Bounded {
    listener: TcpListener,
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
        (Connection { stream, eviction: Some(eviction) }, peer)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}

struct Connection {
    stream: TcpStream,
    /// Resolves when the listener evicts this connection, and is `None` from then on.
    eviction: Option<oneshot::Receiver<()>>,
}

impl Connection {
    fn stream(&mut self, context: &mut Context) -> io::Result<Pin<&mut TcpStream>> {
        self.eviction.take_if(|eviction| Pin::new(eviction).poll(context).is_ready());
        match self.eviction {
            Some(_) => Ok(Pin::new(&mut self.stream)),
            None => Err(ErrorKind::ConnectionAborted.into()),
        }
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream(context)?.poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
