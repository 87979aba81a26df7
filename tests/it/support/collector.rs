use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;

use super::now;
use super::tempo::LiveTraces;

/// An OTLP/HTTP receiver that can fail on demand, which a real one cannot. It keeps only what Tempo would.
#[derive(Clone)]
pub struct Collector {
    pub url: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    keeps_spans: bool,
    spans: Vec<Span>,
    live: LiveTraces,
    span_count: usize,
    /// Those of the requests that a fault answered with 200.
    rejected: Vec<Span>,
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

    /// Of those accepted, whether or not they are kept.
    pub fn span_count(&self) -> usize {
        self.state.lock().unwrap().span_count
    }

    /// Forgets the faults that no request has met.
    pub fn mend(&self) {
        self.state.lock().unwrap().faults.clear();
    }

    /// Takes the spans that need not be sent again: those accepted, and those rejected for good.
    pub fn take_answered(&self) -> Vec<Span> {
        let State { spans, rejected, .. } = &mut *self.state.lock().unwrap();
        spans.drain(..).chain(rejected.drain(..)).collect()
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
                head.iter().find_map(|line| {
                    line.to_lowercase().strip_prefix("content-length: ")?.parse().ok()
                })?,
                0,
            );
            reader.read_exact(&mut body).ok()?;
            let mut state = self.state.lock().unwrap();
            let fault = state.faults.pop_front();
            state.span_count += if fault.is_none() { count_spans(&body, &[1, 2, 2]) } else { 0 };
            if fault.as_ref().is_none_or(|(status, _)| *status == 200) && state.keeps_spans {
                let resources =
                    ExportTraceServiceRequest::decode(&body[..]).unwrap().resource_spans;
                let State { spans, rejected, live, .. } = &mut *state;
                let kept = if fault.is_none() { spans } else { rejected };
                kept.extend(
                    resources
                        .into_iter()
                        .flat_map(|resource| resource.scope_spans)
                        .flat_map(|scope| scope.spans)
                        .filter(|span| live.admit(&span.trace_id, now())),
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

/// Follows field numbers down a message. Decoding it would take a benchmark's CPU.
fn count_spans(mut message: &[u8], path: &[u32]) -> usize {
    let [wanted, deeper @ ..] = path else { return 1 };
    let mut count = 0;
    // At these levels every field has a length.
    while let Ok((field, _)) = prost::encoding::decode_key(&mut message) {
        let length = prost::encoding::decode_varint(&mut message).unwrap() as usize;
        let value;
        (value, message) = message.split_at(length);
        count += if field == *wanted { count_spans(value, deeper) } else { 0 };
    }
    count
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
