//! `brokerscope run`

use std::sync::Arc;

use tokio::sync::broadcast::{Receiver, error::RecvError};

use super::signals::{Hangups, stop_signal};
use super::{arguments, errors, flows, text};
use crate::api::views;
use crate::app::Agent;
use crate::brokers::wire;
use crate::clock;
use crate::config::{Config, Overrides, Reloaded};
use crate::model::flow::Capture;
use crate::model::{Name, State};
use crate::store::Transition;
use crate::wire::PacketSocket;

/// Keeps the terminal readable during an incident.
const MAX_LINES_PER_SECOND: u32 = 50;

/// What must be done while the process has only one thread.
pub struct Prepared {
    config: Config,
    overrides: Overrides,
    sockets: Vec<PacketSocket>,
    is_quiet: bool,
    wants_json: bool,
}

pub fn prepare(options: arguments::Run) -> anyhow::Result<Prepared> {
    let overrides = Overrides {
        capture: options.capture,
        database: options.db,
        listen: options.listen,
        otlp: options.otlp,
        ..options.target.into()
    };
    let config = Config::load(&overrides)?;
    let on_wire = config.brokers.iter().filter(|broker| broker.capture == Capture::Wire);
    let sockets = match on_wire.map(|broker| broker.nodes.len()).sum() {
        0 => Vec::new(),
        count => wire::open_sockets(count)?,
    };
    Ok(Prepared { config, overrides, sockets, is_quiet: options.quiet, wants_json: options.json })
}

pub async fn run(
    Prepared { config, overrides, sockets, is_quiet, wants_json }: Prepared,
) -> anyhow::Result<()> {
    start_logging();
    let names: Vec<Name> = config.brokers.iter().map(|broker| broker.name.clone()).collect();
    let stop_signal = stop_signal()?;
    tokio::spawn(reload_at_each_hangup(Hangups::listen()?, config.clone(), overrides));
    let agent = Agent::start(config, sockets).await?;
    if !is_quiet {
        let commits = agent.live_feed().subscribe();
        // Print on a separate thread, because writing to a terminal or a pipe can block.
        std::thread::spawn(move || print_flows(commits, &names, wants_json));
    }
    agent.run_until(stop_signal).await
}

fn start_logging() {
    use tracing_subscriber::layer::SubscriberExt;
    use tracing_subscriber::util::SubscriberInitExt;
    // Libraries log URLs and headers, so only our own lines are let through.
    let ours =
        tracing_subscriber::filter::Targets::new().with_target("brokerscope", tracing::Level::INFO);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(ours).init();
}

async fn reload_at_each_hangup(mut hangups: Hangups, running: Config, overrides: Overrides) {
    while hangups.next().await.is_some() {
        let running = running.clone();
        let overrides = overrides.clone();
        let reload =
            tokio::task::spawn_blocking(move || running.reload(&Config::load(&overrides)?));
        match reload.await.unwrap_or_else(|crash| Err(crash.into())) {
            Ok(Reloaded { applied, deferred }) => {
                let applied = if applied.is_empty() {
                    "no route or credential has changed".to_owned()
                } else {
                    applied.join(", ")
                };
                tracing::info!("reloaded the settings: {applied}");
                if !deferred.is_empty() {
                    tracing::warn!(
                        "other settings have changed in {}, and a reload takes only routes and credentials; restart the agent for those",
                        deferred.join(", ")
                    );
                }
            }
            Err(error) => tracing::error!(
                "the settings were not reloaded, and the old ones stand: {}",
                errors::describe(&error)
            ),
        }
    }
}

/// Prints every flow except one under full capture whose first verdict is `COMPLETED`. Returns when the agent
/// stops or stdout is closed.
fn print_flows(
    mut commits: Receiver<Arc<[Transition]>>,
    brokers: &[Name],
    as_json: bool,
) -> anyhow::Result<()> {
    let mut second = 0;
    let mut lines = 0;
    loop {
        let transitions = match commits.blocking_recv() {
            Err(RecvError::Lagged(_)) => continue,
            received => received?,
        };
        let now = clock::now().whole_seconds();
        if std::mem::replace(&mut second, now) != now {
            lines = 0;
        }
        let is_routine = |it: &&Transition| {
            it.flow.state == State::Completed
                && it.flow.capture != Capture::Sample
                && !it.is_amendment
        };
        for Transition { broker, flow, .. } in transitions.iter().filter(|it| !is_routine(it)) {
            lines += 1;
            if lines <= MAX_LINES_PER_SECOND {
                let flow = views::Flow::new(&brokers[*broker], flow);
                text::print(&if as_json {
                    serde_json::to_string(&flow)?
                } else {
                    flows::line(&flow)
                })?;
            } else if lines == MAX_LINES_PER_SECOND + 1 {
                const MORE: &str = "… and more; `brokerscope flows` lists them all";
                if as_json { tracing::info!("{MORE}") } else { text::print(MORE)? }
            }
        }
    }
}
