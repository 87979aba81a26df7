//! Recorded Core frames through decoding, correlation, SQLite and span export, in one process.
//!
//! `cargo bench --features internals --bench pipeline -- record` records the frames afresh.
//! `stages`, `convention`, `scaling` or `forwarding` in its place runs that part alone.

mod forwarding;
mod frames;
mod scaling;
#[allow(dead_code)]
#[path = "../../tests/it/support/mod.rs"]
mod support;

use std::sync::Arc;

use brokerscope::internals::IdleBroker;
use brokerscope::internals::core_codec::framing::Decoder;
use brokerscope::internals::core_codec::packet::{Incoming, Part};
use brokerscope::internals::model::Name;
use brokerscope::internals::model::conventions::Interpreter;
use brokerscope::internals::view;
use brokerscope::internals::view::EventContext;
use brokerscope::internals::view::Fields;
use brokerscope::internals::{self, Config, Database, Metrics, Observation, OtlpClient, Overrides};
use brokerscope::internals::{Cluster, Pipeline, WatchedBroker};
use bytes::BytesMut;

use self::frames::Recording;
use self::support::collector::Collector;
use self::support::usage::{cpu_seconds, median};
use self::support::{free_port, scratch_folder};

const FLOWS: u64 = 400_000;
/// About what one read from a busy socket brings.
const FLOWS_PER_BATCH: u64 = 100;
const RUNS: usize = 3;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Reach {
    Decoded,
    Stored,
    /// At the default limit on successes.
    Sampled,
    Exported,
}

fn main() {
    let named = Vec::from_iter(std::env::args().skip(1).filter(|it| !it.starts_with('-')));
    if named == ["record"] {
        return frames::record();
    }
    let parts: [(&str, fn()); 4] = [
        ("stages", report),
        ("convention", report_convention),
        ("scaling", scaling::report),
        ("forwarding", forwarding::report),
    ];
    for (name, report) in parts {
        if named.is_empty() || named.iter().any(|it| it == name) {
            report();
        }
    }
}

fn report() {
    println!("{FLOWS} flows, the median of {RUNS} runs");
    println!("{:<44}{:>12}{:>18}{:>14}", "", "µs a flow", "flows/CPU-second", "÷ decoding");
    let mut decoding = None;
    let mut bytes_per_flow = 0;
    for (reach, name) in [
        (Reach::Decoded, "decoded"),
        (Reach::Stored, "and correlated and stored"),
        (Reach::Sampled, "and exported, 400 successes a second"),
        (Reach::Exported, "and exported, two spans each, none sampled"),
    ] {
        let cost = median((0..RUNS).map(|_| {
            let (seconds, bytes) = runtime().block_on(run(reach, false));
            bytes_per_flow = if reach == Reach::Stored { bytes / FLOWS } else { bytes_per_flow };
            seconds / FLOWS as f64
        }));
        println!(
            "{name:<44}{:>12.2}{:>18.0}{:>14.1}",
            cost * 1e6,
            1.0 / cost,
            cost / *decoding.get_or_insert(cost)
        );
    }
    println!("database: {bytes_per_flow} bytes a flow\n");
}

/// Plain flows and flows whose bodies are read take turns, so that both meet the same noise.
fn report_convention() {
    let cost =
        |reads_bodies| runtime().block_on(run(Reach::Stored, reads_bodies)).0 * 1e6 / FLOWS as f64;
    let rounds = Vec::from_iter((0..RUNS).map(|_| [false, true].map(cost)));
    println!(
        "stored, µs a flow: {:.2} plain, {:.2} with both 1 kB JSON bodies read; ratio {:.2}\n",
        median(rounds.iter().map(|round| round[0])),
        median(rounds.iter().map(|round| round[1])),
        median(rounds.iter().map(|[plain, read]| read / plain)),
    );
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// An agent's pipeline, with no broker before it.
struct InProcess {
    pipeline: Pipeline,
    broker: Arc<WatchedBroker>,
    cluster: Option<Arc<Cluster>>,
    metrics: Arc<Metrics>,
    database: Store,
}

struct Store(tempfile::TempDir);

impl InProcess {
    async fn start(sections: &str) -> Self {
        let (folder, metrics) = (scratch_folder(), Arc::new(Metrics::default()));
        let config_file = folder.path().join("config.toml");
        std::fs::write(&config_file, format!("{sections}\n[[broker]]\nurls = 'tcp://unused'"))
            .unwrap();
        let config =
            Config::load(&Overrides { config_file: Some(config_file), ..Overrides::default() });
        let (config, database) =
            (Arc::new(config.unwrap()), Database::open(&folder.path().join("bench.db")).unwrap());
        let cluster = Cluster::bind(&config, &metrics).await.unwrap();
        let broker = Arc::new(WatchedBroker::new(
            config.brokers[0].clone(),
            Arc::new(IdleBroker(view::SAMPLING)),
            cluster.as_ref(),
        ));
        let (brokers, exporter) = (
            Arc::from([broker.clone()]),
            config.otlp.as_ref().map(|otlp| Arc::new(OtlpClient::new(otlp).unwrap()) as _),
        );
        let pipeline =
            Pipeline::start(&config, &brokers, &database, exporter, &metrics).await.unwrap();
        cluster.iter().for_each(Cluster::open);
        Self { pipeline, broker, cluster, metrics, database: Store(folder) }
    }
}

impl Store {
    fn number(&self, query: &str) -> u64 {
        let connection = rusqlite::Connection::open(self.0.path().join("bench.db")).unwrap();
        connection.query_row(query, [], |row| row.get::<_, i64>(0)).unwrap() as u64
    }

    fn last_row(&self) -> u64 {
        self.number("SELECT coalesce(max(seq), 0) FROM rr_flow")
    }

    fn completed(&self) -> u64 {
        self.number("SELECT count(*) FROM flows WHERE state = 'COMPLETED'")
    }

    /// Also those that have been deleted.
    fn total(&self, state: &str) -> u64 {
        self.number(&format!("SELECT sum({state}) FROM route_stats"))
    }
}

/// Decodes the recorded frames, and hands them over in batches.
struct Feed {
    recording: Recording,
    /// Each route's request and reply address.
    routes: Vec<[Name; 2]>,
    fed: u64,
    interpreter: Interpreter,
}

impl Feed {
    fn over(routes: u64) -> Self {
        let route =
            |number| [format!("{}.{number}", frames::REQUESTS).into(), frames::REPLIES.into()];
        Self {
            recording: Recording::load(),
            routes: (0..routes).map(route).collect(),
            fed: 0,
            interpreter: Interpreter::default(),
        }
    }

    async fn next(&mut self, flows: u64, mut take: impl AsyncFnMut(Vec<Observation>)) {
        let interpreter = self.interpreter.clone();
        let (mut decoder, mut buffer) = (Decoder::default(), BytesMut::new());
        for _ in 0..flows / FLOWS_PER_BATCH {
            let now = internals::now();
            for flow in self.fed..self.fed + FLOWS_PER_BATCH {
                self.recording.append_flow(flow, now.0 / 1_000, &mut buffer);
            }
            let routes = self.routes.iter().cycle().skip(self.fed as usize % self.routes.len());
            let observations = routes.flatten().map_while(|address| {
                let frame = decoder.decode(&mut buffer).unwrap()?;
                let Incoming::Delivery { part: Part::Whole(message), .. } = frame.packet else {
                    unreachable!()
                };
                let fields = Fields::from_message(&message, &interpreter).unwrap();
                let event = fields
                    .into_event(EventContext::published(address.clone(), 0, now), &interpreter);
                Some(Observation::Message(Box::new(event)))
            });
            take(observations.collect()).await;
            self.fed += FLOWS_PER_BATCH;
            tokio::task::yield_now().await;
        }
    }
}

/// Returns the CPU time that it took, and the size of the database.
async fn run(reach: Reach, reads_bodies: bool) -> (f64, u64) {
    let collector = Collector::start(free_port(), false);
    let otlp = if reach >= Reach::Sampled { collector.url.as_str() } else { "" };
    let limit = if reach == Reach::Sampled { 400 } else { 0 };
    let section = format!("otlp = {{ endpoint = '{otlp}', max_successes_per_second = {limit} }}");
    let section = section + if reads_bodies { frames::CONVENTION } else { "" };
    let InProcess { pipeline, broker, metrics, database, .. } = InProcess::start(&section).await;
    let recording = if reads_bodies { Recording::with_json_bodies() } else { Recording::load() };
    let mut feed =
        Feed { recording, interpreter: broker.config.interpreter.clone(), ..Feed::over(1) };
    let started = cpu_seconds(std::process::id());
    feed.next(FLOWS, async |observations| {
        if reach != Reach::Decoded {
            pipeline.senders[0].send(observations).await;
        }
    })
    .await;
    pipeline.stop().await;
    let seconds = cpu_seconds(std::process::id()) - started;

    // A figure counts only if all the work was done.
    assert_eq!(database.completed(), if reach == Reach::Decoded { 0 } else { FLOWS });
    let named = database.number("SELECT count(*) FROM flows WHERE operation = 'quote'");
    assert_eq!(named, if reads_bodies { FLOWS } else { 0 });
    let spans = metrics.spans_exported.get();
    assert_eq!(
        (spans > 0, spans == 2 * FLOWS),
        (reach >= Reach::Sampled, reach == Reach::Exported)
    );
    (
        seconds,
        database.number("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"),
    )
}
