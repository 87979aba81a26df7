//! Processes for tests and benchmarks. Each ends with its owner, or with the process that started it.

pub mod agent;
pub mod amqp;
pub mod artemis;
pub mod browser;
mod clients;
pub mod collector;
pub mod kafka;
pub mod members;
pub mod nodes;
pub mod rabbitmq;
pub mod rabbitmq_api;
pub mod relay;
pub mod site;
pub mod stomp;
pub mod tempo;
pub mod truth;
pub mod tunnel;
pub mod usage;
pub mod workload;

use std::fmt::Debug;
use std::net::TcpListener;
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant, SystemTime};

/// It only ends a test that hangs, so it is far more than the slowest machine needs.
const PATIENCE: Duration = Duration::from_secs(180);

/// Declares tests that run against each broker version.
#[macro_export]
macro_rules! on_each_version {
    ($($test:ident),* $(,)?) => {
        mod on_2_40 {
            $(#[test] fn $test() { super::$test($crate::support::artemis::Artemis::shared()) })*
        }
        mod on_2_57 {
            $(
                #[test]
                #[ignore = "slow to set up: make test-all"]
                fn $test() { super::$test($crate::support::artemis::Artemis::shared_2_57()) }
            )*
        }
    };
}

/// Reads a value until it passes, and shows the last one if it never does.
#[track_caller]
pub fn until<T: Debug>(mut read: impl FnMut() -> T, passes: impl Fn(&T) -> bool) -> T {
    let started = Instant::now();
    loop {
        let asked = Instant::now();
        let value = read();
        if passes(&value) {
            return value;
        }
        assert!(
            started.elapsed() < PATIENCE,
            "gave up waiting; the last value was {:.6000}",
            format!("{value:?}")
        );
        // A costly read would otherwise take a core from what it waits for.
        std::thread::sleep(
            asked.elapsed().clamp(Duration::from_millis(50), Duration::from_secs(1)),
        );
    }
}

/// In milliseconds, as the workloads count it.
pub fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

/// For a fault or a stretch of traffic that is to last a given time.
pub fn let_pass(millis: i64) {
    let end = now() + millis;
    until(now, |now| *now >= end);
}

#[track_caller]
pub fn assert_says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    parts.iter().for_each(|part| assert!(text.contains(part), "{part} is not in {text}"));
}

/// From below the range that outgoing connections use, so that none takes it before it is bound.
pub fn free_port() -> u16 {
    static HANDED_OUT: AtomicU32 = AtomicU32::new(0);
    let next = || {
        (20_000 + (std::process::id() * 400 + HANDED_OUT.fetch_add(1, Ordering::Relaxed)) % 12_000)
            as u16
    };
    std::iter::repeat_with(next)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

pub fn testbed(script: &str) -> Command {
    Command::new(format!("{}/testbed/{script}", env!("CARGO_MANIFEST_DIR")))
}

pub fn scratch_folder() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

pub struct Process(pub Child);

impl Process {
    pub fn signal(&self, name: &str) {
        assert!(
            Command::new("sh")
                .arg("-c")
                .arg(format!("kill -{name} {}", self.0.id()))
                .status()
                .unwrap()
                .success()
        );
    }

    pub fn wait(&mut self) -> ExitStatus {
        until(|| self.0.try_wait().unwrap(), Option::is_some).unwrap()
    }

    pub fn end(&mut self, signal: &str) -> ExitStatus {
        self.signal(signal);
        self.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
