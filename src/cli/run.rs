//! `brokerscope run`

use std::sync::Arc;

use tokio::sync::broadcast::{Receiver, error::RecvError};

use super::{arguments, flows, text};
use crate::api::views;
use crate::app::Agent;
use crate::clock;
use crate::config::{Config, Overrides};
use crate::model::flow::Capture;
use crate::model::{Name, State};
use crate::store::Transition;

/// During an incident the terminal must stay readable.
const MAX_LINES_PER_SECOND: u32 = 50;

pub async fn run(options: arguments::Run) -> anyhow::Result<()> {
    let config = Config::load(&Overrides {
        capture: options.capture,
        database: options.db,
        listen: options.listen,
        otlp: options.otlp,
        ..options.target.into()
    })?;
    start_logging();
    let names: Vec<Name> = config.brokers.iter().map(|broker| broker.name.clone()).collect();
    let stop_signal = stop_signal()?;
    let agent = Agent::start(config).await?;
    if !options.quiet {
        let commits = agent.live_feed().subscribe();
        // On a thread of its own, because a terminal or a pipe can block.
        std::thread::spawn(move || print_flows(commits, &names));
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

#[cfg(unix)]
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}

/// Prints each flow that lingers or goes wrong, until the agent stops or nobody reads.
fn print_flows(mut commits: Receiver<Arc<[Transition]>>, brokers: &[Name]) -> anyhow::Result<()> {
    let (mut second, mut lines) = (0, 0);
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
            it.flow.state == State::Completed && it.flow.capture == Capture::Tap && !it.is_amendment
        };
        for Transition { broker, flow, .. } in transitions.iter().filter(|it| !is_routine(it)) {
            lines += 1;
            if lines <= MAX_LINES_PER_SECOND {
                text::print(&flows::line(&views::Flow::new(&brokers[*broker], flow)))?;
            } else if lines == MAX_LINES_PER_SECOND + 1 {
                text::print("… and more; `brokerscope flows` lists them all")?;
            }
        }
    }
}
