//! As much of an MQTT 5 client as a caller and a responder need, at QoS 0.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use crate::support::artemis::Artemis;

const CONNECT: u8 = 0x10;
const CONNACK: u8 = 0x20;
const PUBLISH: u8 = 0x30;
const SUBSCRIBE: u8 = 0x82;
const SUBACK: u8 = 0x90;
const EXPIRY_INTERVAL: u8 = 0x02;
const RESPONSE_TOPIC: u8 = 0x08;
const CORRELATION_DATA: u8 = 0x09;

#[derive(Clone, Debug, Default)]
pub struct Properties {
    pub response_topic: Option<String>,
    pub correlation_data: Option<Vec<u8>>,
    pub expiry_seconds: Option<u32>,
}

pub struct Mqtt(TcpStream);

impl Mqtt {
    pub fn subscribed(broker: &Artemis, client_id: &str, filter: &str) -> Self {
        let mut client = Self(TcpStream::connect(("127.0.0.1", broker.port)).unwrap());
        client.0.set_read_timeout(Some(Duration::from_secs(180))).unwrap();
        // Version 5, a login and a clean start, no keep-alive, and no properties.
        let start = [sized(b"MQTT"), vec![5, 0xc2, 0, 0, 0]].concat();
        let login = [client_id, "admin", "admin"].map(|text| sized(text.as_bytes())).concat();
        client.write(CONNECT, &[start, login].concat());
        assert_eq!(client.read(CONNACK)[1], 0);
        client.write(SUBSCRIBE, &[vec![0, 1, 0], sized(filter.as_bytes()), vec![0]].concat());
        assert_eq!(client.read(SUBACK).last(), Some(&0));
        client
    }

    pub fn publish(&mut self, topic: &str, properties: &Properties) {
        let mut encoded = Vec::new();
        if let Some(topic) = &properties.response_topic {
            encoded.extend([vec![RESPONSE_TOPIC], sized(topic.as_bytes())].concat());
        }
        if let Some(data) = &properties.correlation_data {
            encoded.extend([vec![CORRELATION_DATA], sized(data)].concat());
        }
        if let Some(seconds) = properties.expiry_seconds {
            encoded.extend([&[EXPIRY_INTERVAL][..], &seconds.to_be_bytes()].concat());
        }
        self.write(PUBLISH, &[sized(topic.as_bytes()), counted(&encoded), b"1".to_vec()].concat());
    }

    /// The properties of the next message.
    pub fn receive(&mut self) -> Properties {
        let packet = self.read(PUBLISH);
        let mut rest = &packet[..];
        read_sized(&mut rest);
        let encoded = read_counted(&mut rest);
        let (mut rest, mut properties) = (&encoded[..], Properties::default());
        while let Some(&id) = rest.split_off_first() {
            match id {
                RESPONSE_TOPIC => {
                    properties.response_topic = String::from_utf8(read_sized(&mut rest)).ok()
                }
                CORRELATION_DATA => properties.correlation_data = Some(read_sized(&mut rest)),
                EXPIRY_INTERVAL => {
                    properties.expiry_seconds = Some(u32::from_be_bytes(read(&mut rest)))
                }
                _ => panic!("property {id} was not expected"),
            }
        }
        properties
    }

    pub fn answer(&mut self, request: Properties) {
        let reply = Properties { correlation_data: request.correlation_data, ..Default::default() };
        self.publish(&request.response_topic.unwrap(), &reply);
    }

    fn write(&mut self, kind: u8, packet: &[u8]) {
        self.0.write_all(&[vec![kind], counted(packet)].concat()).unwrap();
    }

    fn read(&mut self, kind: u8) -> Vec<u8> {
        assert_eq!(read(&mut self.0), [kind]);
        read_counted(&mut self.0)
    }
}

/// After a length of two bytes.
fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

/// After a length of seven bits a byte.
fn counted(bytes: &[u8]) -> Vec<u8> {
    let (mut length, mut encoded) = (bytes.len(), Vec::new());
    while length > 0x7f {
        encoded.push(length as u8 | 0x80);
        length >>= 7;
    }
    [&encoded, &[length as u8][..], bytes].concat()
}

fn read<const N: usize>(from: &mut impl Read) -> [u8; N] {
    let mut bytes = [0; N];
    from.read_exact(&mut bytes).unwrap();
    bytes
}

fn read_sized(from: &mut impl Read) -> Vec<u8> {
    let mut bytes = vec![0; u16::from_be_bytes(read(from)).into()];
    from.read_exact(&mut bytes).unwrap();
    bytes
}

fn read_counted(from: &mut impl Read) -> Vec<u8> {
    let mut length = 0;
    for shift in (0..).step_by(7) {
        let [byte] = read(from);
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            break;
        }
    }
    let mut bytes = vec![0; length];
    from.read_exact(&mut bytes).unwrap();
    bytes
}
