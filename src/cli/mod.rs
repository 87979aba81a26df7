//! The command line. `run` starts an agent, `doctor` and `cleanup` connect to a broker directly,
//! `backup` reads the database, and the other commands are clients of an agent's API.

pub mod agent_flags;
mod arguments;
mod audit;
mod backup;
mod cleanup;
mod client;
mod cluster;
mod doctor;
mod errors;
mod flows;
mod health;
mod queues;
mod repair;
mod run;
mod signals;
mod stats;
mod tap;
mod text;
mod topology;
mod why;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use self::arguments::{Arguments, Command};

/// Runs the `brokerscope` command with the process's arguments.
pub fn main() -> ExitCode {
    let command = match Arguments::try_parse() {
        Ok(arguments) => arguments.command,
        Err(error) => errors::exit_with_usage(&error),
    };
    limit_malloc_arenas();
    // With two threads, a tap's copies are read while verdicts are decided, which keeps the tap
    // from falling behind on a busy machine. More threads would only cost memory.
    let outcome = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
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
            errors::print(&error);
            ExitCode::FAILURE
        }
    }
}

/// Limits glibc's allocator to one arena. Actors move between threads, so each thread's own arena
/// would grow to hold all of the actors' state.
pub fn limit_malloc_arenas() {
    // SAFETY: `mallopt` takes no pointer, and only limits the arenas that are created from now on.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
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
        Command::Topology(options) => topology::show(options).await,
        Command::Cluster(agent) => cluster::show(agent).await,
        Command::Doctor(options) => doctor::run_checks(options).await,
        Command::Cleanup(target) => cleanup::clean_up(target).await,
        Command::Why(options) => why::show(options).await,
        Command::Tap(options) => tap::tap(options).await,
        Command::Audit(options) => audit::show(options).await,
        Command::Messages(command) => repair::messages::execute(command).await,
        Command::Dlq(command) => repair::dlq::execute(command).await,
        Command::Jobs(options) => repair::jobs::execute(options).await,
        Command::Backup(options) => backup::back_up(options),
        Command::Health(options) => health::check(options).await,
        Command::Completions { shell } => print_completions(shell),
    }
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // Writing straight to a closed pipe would panic.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "brokerscope", &mut script);
    text::print(&String::from_utf8(script)?)
}
