//! Passes TCP and UDP from one loopback port to another, and fails as networks do.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::spawn;

/// All is dropped if there is no port, and otherwise the datagrams from that port.
type Block = Option<Option<u16>>;

/// What becomes of TCP connections.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Passage {
    #[default]
    Open,
    /// Bytes wait, and are passed on once it is open again.
    Stalled,
    /// Every connection is closed, and so is each new one.
    Cut,
}

#[derive(Default)]
struct Streams {
    passage: Passage,
    /// By the client's port.
    clients: HashMap<u16, TcpStream>,
    /// The clients that have been cut off while the server is not to hear of it.
    unnoticed: Vec<u16>,
}

#[derive(Clone)]
pub struct Relay {
    pub port: u16,
    pub target: u16,
    block: Arc<Mutex<Block>>,
    streams: Arc<(Mutex<Streams>, Condvar)>,
}

impl Relay {
    pub fn start(port: u16, target: u16) -> Self {
        let relay = Self { port, target, block: Arc::default(), streams: Arc::default() };
        let (listener, socket) = (
            TcpListener::bind(("127.0.0.1", port)).unwrap(),
            UdpSocket::bind(("127.0.0.1", port)).unwrap(),
        );
        let (for_streams, for_datagrams) = (relay.clone(), relay.clone());
        spawn(move || {
            listener.incoming().flatten().for_each(|client| drop(for_streams.connect(client)))
        });
        spawn(move || for_datagrams.pass_datagrams(&socket));
        relay
    }

    pub fn block(&self, block: Block) {
        *self.block.lock().unwrap() = block;
    }

    pub fn set(&self, passage: Passage) {
        let mut streams = self.streams.0.lock().unwrap();
        streams.passage = passage;
        streams.unnoticed.clear();
        if passage == Passage::Cut {
            streams.clients.drain().for_each(|(_, client)| drop(client.shutdown(Shutdown::Both)));
        }
        self.streams.1.notify_all();
    }

    /// As a firewall that loses its state: the clients' ends are closed, and the server's stay open
    /// until the next `set`.
    pub fn cut_unnoticed(&self) {
        let mut streams = self.streams.0.lock().unwrap();
        streams.unnoticed = streams.clients.keys().copied().collect();
        streams.clients.drain().for_each(|(_, client)| drop(client.shutdown(Shutdown::Both)));
    }

    fn wait_while_stalled(&self) {
        let (streams, changed) = &*self.streams;
        drop(changed.wait_while(streams.lock().unwrap(), |it| it.passage == Passage::Stalled));
    }

    fn drops(&self, from: Option<u16>) -> bool {
        self.block.lock().unwrap().is_some_and(|port| port.is_none() || port == from)
    }

    fn connect(&self, client: TcpStream) -> std::io::Result<()> {
        let (mut streams, port) = (self.streams.0.lock().unwrap(), client.peer_addr()?.port());
        if streams.passage == Passage::Cut {
            return Ok(());
        }
        let server = TcpStream::connect(("127.0.0.1", self.target))?;
        streams.clients.insert(port, client.try_clone()?);
        for (mut from, mut to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
            let (relay, mut buffer) = (self.clone(), vec![0; 65_536]);
            to.set_nodelay(true)?;
            spawn(move || {
                let mut is_cut = false;
                while let Ok(length @ 1..) = from.read(&mut buffer) {
                    relay.wait_while_stalled();
                    is_cut |= relay.drops(None);
                    if !is_cut && to.write_all(&buffer[..length]).is_err() {
                        break;
                    }
                }
                let (streams, changed) = &*relay.streams;
                let streams =
                    changed.wait_while(streams.lock().unwrap(), |it| it.unnoticed.contains(&port));
                streams.unwrap().clients.remove(&port);
                to.shutdown(Shutdown::Both)
            });
        }
        Ok(())
    }

    fn pass_datagrams(&self, front: &UdpSocket) {
        let (mut backs, mut buffer) = (HashMap::new(), vec![0; 65_536]);
        while let Ok((length, from)) = front.recv_from(&mut buffer) {
            let back = backs.entry(from).or_insert_with(|| {
                let back = UdpSocket::bind("127.0.0.1:0").unwrap();
                let (answers, front, mut buffer) =
                    (back.try_clone().unwrap(), front.try_clone().unwrap(), vec![0; 65_536]);
                spawn(move || {
                    while let Ok(length) = answers.recv(&mut buffer) {
                        let _ = front.send_to(&buffer[..length], from);
                    }
                });
                back
            });
            if !self.drops(Some(from.port())) {
                let _ = back.send_to(&buffer[..length], ("127.0.0.1", self.target));
            }
        }
    }
}
