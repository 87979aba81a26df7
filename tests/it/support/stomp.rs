use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use super::artemis::Artemis;

/// STOMP is text on a socket, and Artemis ships no client for it.
pub struct Stomp(BufReader<TcpStream>, &'static str);

impl Stomp {
    pub fn connect(broker: &Artemis) -> Self {
        Self::connect_to(broker.port, "broker", "admin")
    }

    /// For a user whose password is its name.
    pub fn connect_to(port: u16, host: &str, user: &str) -> Self {
        let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.set_read_timeout(Some(super::PATIENCE)).unwrap();
        let mut client = Self(BufReader::new(stream), "ANYCAST");
        client.write(
            "CONNECT",
            &format!("accept-version:1.2\nhost:{host}\nlogin:{user}\npasscode:{user}"),
        );
        client.read("CONNECTED");
        client
    }

    /// Makes its destinations topics, on which a subscription is a temporary queue.
    pub fn on_topics(self) -> Self {
        Self(self.0, "MULTICAST")
    }

    pub fn subscribe(&mut self, queue: &str) {
        self.write(
            "SUBSCRIBE",
            &format!("id:1\ndestination:{queue}\nsubscription-type:{}\nreceipt:1", self.1),
        );
        self.read("RECEIPT");
    }

    pub fn send(&mut self, queue: &str, headers: &str) {
        self.write("SEND", &format!("destination:{queue}\ndestination-type:{}\n{headers}", self.1));
    }

    /// The headers of the next message.
    pub fn receive(&mut self) -> BTreeMap<String, String> {
        self.read("MESSAGE")
    }

    fn write(&mut self, command: &str, headers: &str) {
        self.0.get_mut().write_all(format!("{command}\n{headers}\n\n\0").as_bytes()).unwrap();
    }

    fn read(&mut self, command: &str) -> BTreeMap<String, String> {
        let mut bytes = Vec::new();
        self.0.read_until(0, &mut bytes).unwrap();
        let frame = String::from_utf8_lossy(&bytes);
        let mut lines = frame.trim_start().lines().take_while(|line| !line.is_empty());
        assert_eq!(lines.next(), Some(command), "{frame}");
        lines
            .filter_map(|line| line.split_once(':'))
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }
}
