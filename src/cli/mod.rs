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
mod map;
mod progress;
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
    let outcome = execute(command);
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

fn execute(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Run(options) => block_on(run::run(run::prepare(options)?)),
        Command::Stats(options) => block_on(stats::show(options)),
        Command::Map(scope) => block_on(map::show(scope)),
        Command::Flows(options) => block_on(flows::list(options)),
        Command::Flow(options) => block_on(flows::show(options)),
        Command::Watch(options) => block_on(flows::watch(options)),
        Command::Queues(options) => block_on(queues::show(options)),
        Command::Topology(options) => block_on(topology::show(options)),
        Command::Cluster(agent) => block_on(cluster::show(agent)),
        Command::Doctor(options) => block_on(doctor::run_checks(options)),
        Command::Cleanup(options) => block_on(cleanup::clean_up(options)),
        Command::Why(options) => block_on(why::show(options)),
        Command::Tap(options) => block_on(tap::tap(options)),
        Command::Audit(options) => block_on(audit::show(options)),
        Command::Messages(command) => block_on(repair::messages::execute(command)),
        Command::Dlq(command) => block_on(repair::dlq::execute(command)),
        Command::Jobs(options) => block_on(repair::jobs::execute(options)),
        Command::Backup(options) => block_on(backup::back_up(options)),
        Command::Health(options) => block_on(health::check(options)),
        Command::Completions { shell } => print_completions(shell),
    }
}

fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    // With two threads, a tap's copies are read while verdicts are decided, which keeps the tap
    // from falling behind on a busy machine. More threads would only cost memory.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let outcome = runtime.block_on(command);
    // A name lookup or a blocked terminal must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // Writing straight to a closed pipe would panic.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "brokerscope", &mut script);
    text::print(&String::from_utf8(script)?)
}
