//! A real node's management API that claims another version, for versions that cannot be installed.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use super::rabbitmq::Rabbit;

pub struct DisguisedApi {
    pub port: u16,
    /// The first line of each request that was not a `GET`. None is passed on.
    pub changes: Arc<Mutex<Vec<String>>>,
}

impl DisguisedApi {
    pub fn start(rabbit: &'static Rabbit, version: &'static str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let api = Self { port: listener.local_addr().unwrap().port(), changes: Arc::default() };
        let changes = api.changes.clone();
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let lines = BufReader::new(&client).lines().map_while(Result::ok);
                let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
                let Some(request) = head.first() else { continue };
                let Some(target) = request.strip_prefix("GET /api/") else {
                    changes.lock().unwrap().push(request.clone());
                    continue;
                };
                let mut answer = rabbit.get(target.split(' ').next().unwrap());
                if target.starts_with("overview") {
                    answer["rabbitmq_version"] = version.into();
                }
                let status = if answer.is_null() { "404 Not Found" } else { "200 OK" };
                let _ = write!(client, "HTTP/1.1 {status}\r\nconnection: close\r\n\r\n{answer}");
            }
        });
        api
    }

    /// A configuration of the node, changed to use this API.
    pub fn redirect(&self, rabbit: &Rabbit, config: &str) -> String {
        config.replace(&format!(":{}", rabbit.http_port(1)), &format!(":{}", self.port))
    }
}
