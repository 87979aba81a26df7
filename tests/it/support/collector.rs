use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;

/// An OTLP/HTTP receiver that can fail on demand, which a real one cannot.
#[derive(Clone)]
pub struct Collector {
    pub url: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    keeps_spans: bool,
    spans: Vec<Span>,
    /// Statuses and bodies for the next requests, whose spans are not kept.
    faults: VecDeque<(u16, Vec<u8>)>,
}

impl Collector {
    pub fn start(port: u16, keeps_spans: bool) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let collector = Self {
            url: format!("http://127.0.0.1:{port}"),
            state: Arc::new(Mutex::new(State { keeps_spans, ..State::default() })),
        };
        let server = collector.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let server = server.clone();
                std::thread::spawn(move || server.serve(stream));
            }
        });
        collector
    }

    pub fn fail_next(&self, status: u16, body: Vec<u8>) {
        self.state.lock().unwrap().faults.push_back((status, body));
    }

    pub fn spans(&self) -> Vec<Span> {
        self.state.lock().unwrap().spans.clone()
    }

    fn serve(&self, stream: TcpStream) -> Option<()> {
        let (mut reader, mut body) = (BufReader::new(&stream), Vec::new());
        loop {
            let head: Vec<String> = reader
                .by_ref()
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            assert_eq!(head.first()?, "POST /v1/traces HTTP/1.1");
            body.resize(
                head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok())?,
                0,
            );
            reader.read_exact(&mut body).ok()?;
            let mut state = self.state.lock().unwrap();
            let fault = state.faults.pop_front();
            if fault.is_none() && state.keeps_spans {
                let resources =
                    ExportTraceServiceRequest::decode(&body[..]).unwrap().resource_spans;
                state.spans.extend(
                    resources
                        .into_iter()
                        .flat_map(|resource| resource.scope_spans)
                        .flat_map(|scope| scope.spans),
                );
            }
            let (status, answer) = fault.unwrap_or((200, Vec::new()));
            let head = format!(
                "HTTP/1.1 {status} X\r\nretry-after: 0\r\ncontent-length: {}\r\n\r\n",
                answer.len()
            );
            (&stream).write_all(&[head.as_bytes(), &answer].concat()).ok()?;
        }
    }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
