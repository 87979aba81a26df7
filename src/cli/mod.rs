//! The command line: `run` starts an agent, and the other commands are clients of one.

mod arguments;
mod client;
mod flows;
mod queues;
mod run;
mod stats;
mod text;

use std::process::ExitCode;

use clap::Parser;

use self::arguments::{Arguments, Command};
use crate::model::ids::printable;

/// Runs the `brokerscope` command with the process's arguments.
pub fn main() -> ExitCode {
    let command = Arguments::parse().command;
    // One thread is enough for the agent, as SQLite has its own, and it keeps the memory small.
    let outcome = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(anyhow::Error::from)
        .and_then(|runtime| {
            let outcome = runtime.block_on(execute(command));
            // A name lookup or a blocked terminal must not hold up the exit.
            runtime.shutdown_background();
            outcome
        });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error.downcast_ref().is_some_and(|error: &std::io::Error| {
                error.kind() == std::io::ErrorKind::BrokenPipe
            }) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {}", printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

async fn execute(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Run(options) => run::run(options).await,
        Command::Stats(options) => stats::show(options).await,
        Command::Flows(options) => flows::list(options).await,
        Command::Flow(options) => flows::show(options).await,
        Command::Watch(options) => flows::watch(options).await,
        Command::Queues(options) => queues::show(options).await,
    }
}
