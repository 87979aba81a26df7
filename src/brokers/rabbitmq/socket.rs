//! The socket under `lapin`, which passes every frame through a [`Rewriter`].

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use async_rs::traits::Reactor;
use async_rs::util::RuntimeParts;
use async_rs::{Runtime, Tokio};
use bytes::{Buf, BytesMut};
use futures_io::{AsyncRead, AsyncWrite};
use futures_util::{Stream, TryFutureExt};
use lapin::tcp::AsyncTcpStream;

use crate::protocols::amqp091::Rewriter;

const READ_SIZE: usize = 32 << 10;

/// A TCP or TLS stream.
type Inner = AsyncTcpStream<<Tokio as Reactor>::TcpStream>;

/// The SASL mechanisms that the broker offered, which `lapin` does not tell.
pub type Offered = Arc<OnceLock<String>>;

pub struct EscapingSocket {
    /// Taken at the first read, which holds the broker's `connection.start`.
    offered: Option<Offered>,
    inner: Inner,
    incoming: Rewriter,
    outgoing: Rewriter,
    scratch: Vec<u8>,
    unread: BytesMut,
    unsent: BytesMut,
}

impl EscapingSocket {
    pub fn new(inner: Inner, offered: Option<Offered>) -> Self {
        Self {
            offered,
            inner,
            incoming: Rewriter::escaping(),
            outgoing: Rewriter::unescaping(),
            scratch: vec![0; READ_SIZE],
            unread: BytesMut::new(),
            unsent: BytesMut::new(),
        }
    }

    fn poll_send(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.inner).poll_write(context, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                length => self.unsent.advance(length),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for EscapingSocket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let Self { inner, incoming, scratch, unread, offered, .. } = self.get_mut();
        while unread.is_empty() {
            match ready!(Pin::new(&mut *inner).poll_read(context, scratch))? {
                0 => break,
                length => incoming.feed(&scratch[..length], unread),
            }
        }
        if let Some(offered) = offered.take()
            && let Some(mechanisms) = mechanisms_of_start(unread)
        {
            offered.get_or_init(|| mechanisms);
        }
        let length = buffer.len().min(unread.len());
        unread.copy_to_slice(&mut buffer[..length]);
        Poll::Ready(Ok(length))
    }
}

fn mechanisms_of_start(frame: &[u8]) -> Option<String> {
    // The frame's header, the method's number, and the protocol's version.
    let [1, 0, 0, _, _, _, _, 0, 10, 0, 10, 0, 9, fields @ ..] = frame else { return None };
    let mut fields = fields;
    let mut sized = || fields.try_get_u32().ok().and_then(|size| fields.split_off(..size as usize));
    let _server_properties = sized()?;
    String::from_utf8(sized()?.to_vec()).ok()
}

impl AsyncWrite for EscapingSocket {
    /// Takes more only once all that it took before has been sent, so that one write is the most
    /// that waits here. `lapin` flushes after each write.
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let socket = self.get_mut();
        ready!(socket.poll_send(context))?;
        socket.outgoing.feed(bytes, &mut socket.unsent);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(context))?;
        Pin::new(&mut self.inner).poll_flush(context)
    }

    /// Sends nothing more, as a broker that has blocked the connection would never read it.
    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_close(context)
    }
}

/// Tokio, with `EscapingSocket` as its stream. `lapin` takes the type of its socket from its
/// runtime.
#[derive(Clone, Debug)]
pub struct EscapingReactor(Tokio);

pub fn runtime() -> Runtime<RuntimeParts<Tokio, EscapingReactor>> {
    Runtime::new(RuntimeParts::new(Tokio::current(), EscapingReactor(Tokio::current())))
}

impl Reactor for EscapingReactor {
    type TcpStream = EscapingSocket;
    type Sleep = <Tokio as Reactor>::Sleep;

    fn register<H: Read + Write + AsFd + AsRawFd + Send + 'static>(
        &self,
        socket: H,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        self.0.register(socket)
    }

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.0.sleep(duration)
    }

    fn interval(&self, period: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.0.interval(period)
    }

    fn tcp_connect_addr(
        &self,
        address: SocketAddr,
    ) -> impl Future<Output = io::Result<EscapingSocket>> + Send + 'static {
        self.0.tcp_connect_addr(address).map_ok(|it| EscapingSocket::new(Inner::Plain(it), None))
    }
}
