//! As much of AMQP 0-9-1 as it takes to send and get messages byte for byte. Client libraries
//! insist on text in a short string.

use std::io::{Read, Write};
use std::net::TcpStream;

use bytes::Buf;

use crate::support::rabbitmq::Vhost;

pub struct RawClient(TcpStream);

pub struct RawMessage {
    pub key: Vec<u8>,
    /// The flags, and the properties that they announce.
    pub properties: Vec<u8>,
}

pub fn short(bytes: &[u8]) -> Vec<u8> {
    [&[bytes.len().try_into().unwrap()], bytes].concat()
}

pub fn long(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

impl RawClient {
    pub fn connect(vhost: &Vhost) -> Self {
        let mut client =
            Self(TcpStream::connect(("127.0.0.1", vhost.rabbit.amqp_port(1))).unwrap());
        client.0.write_all(b"AMQP\0\0\x09\x01").unwrap();
        client.frame();
        let login = [long(b""), short(b"PLAIN"), long(b"\0guest\0guest"), short(b"en_US")];
        client.method(0, [10, 11], &login.concat());
        let tune = client.frame();
        client.method(0, [10, 31], &[&tune[4..10], &[0, 0]].concat());
        client.method(0, [10, 40], &[short(vhost.name.as_bytes()), vec![0, 0]].concat());
        client.frame();
        client.method(1, [20, 10], &[0]);
        client.frame();
        client.method(1, [85, 10], &[0]);
        client.frame();
        client
    }

    /// Publishes a message with an empty body, and waits for its confirm.
    pub fn publish(&mut self, exchange: &str, key: &[u8], properties: &[u8]) {
        self.method(
            1,
            [60, 40],
            &[&[0, 0], &short(exchange.as_bytes())[..], &short(key), &[0]].concat(),
        );
        self.send(2, 1, &[&[0, 60], &[0; 10][..], properties].concat());
        assert_eq!(self.frame()[..4], [0, 60, 0, 80]);
    }

    pub fn take(&mut self, queue: &str) -> Option<RawMessage> {
        self.get(queue, |tag| (80, [tag, &[0]].concat()))
    }

    pub fn reject(&mut self, queue: &str) {
        self.get(queue, |tag| (90, [tag, &[0]].concat())).unwrap();
    }

    /// `settle` gives the method and arguments with which to answer for a delivery tag.
    fn get(&mut self, queue: &str, settle: fn(&[u8]) -> (u8, Vec<u8>)) -> Option<RawMessage> {
        self.method(1, [60, 70], &[&[0, 0], &short(queue.as_bytes())[..], &[0]].concat());
        let answer = self.frame();
        let arguments = answer.strip_prefix(&[0, 60, 0, 71])?;
        let key = &arguments[10 + usize::from(arguments[9])..];
        let key = key[1..=key[0].into()].to_vec();
        let properties = self.frame().split_off(12);
        let (method, arguments) = settle(&arguments[..8]);
        self.method(1, [60, method], &arguments);
        Some(RawMessage { key, properties })
    }

    fn method(&mut self, channel: u8, [class, method]: [u8; 2], arguments: &[u8]) {
        self.send(1, channel, &[&[0, class, 0, method], arguments].concat());
    }

    fn send(&mut self, kind: u8, channel: u8, payload: &[u8]) {
        self.0.write_all(&[&[kind, 0, channel], &long(payload)[..], &[0xce]].concat()).unwrap();
    }

    fn frame(&mut self) -> Vec<u8> {
        let mut start = [0; 7];
        self.0.read_exact(&mut start).unwrap();
        let mut payload = vec![0; (&start[3..]).get_u32() as usize + 1];
        self.0.read_exact(&mut payload).unwrap();
        payload.pop();
        payload
    }
}
