//! The JVMs that workloads run in. Starting one costs seconds of CPU and its first calls are slow,
//! so a test hands its own on to the next.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdout, Stdio};
use std::sync::Mutex;

use serde_json::Value;

use super::workload::encoded;
use super::{Process, testbed};

static IDLE: Mutex<Vec<Clients>> = Mutex::new(Vec::new());

pub struct Clients {
    script: &'static str,
    is_plain: bool,
    pub process: Process,
    answers: BufReader<ChildStdout>,
}

impl Clients {
    /// `options` choose a JVM that is not handed on. `place` says where the broker is.
    pub fn get(script: &'static str, options: &[&str], place: &[(&str, String)]) -> Self {
        if let Some(mut idle) = options.is_empty().then(|| take_idle(script)).flatten() {
            let keys = place.iter().map(|(key, value)| format!(" {key}={}", encoded(value)));
            idle.ask(&format!("reset{}", keys.collect::<String>())).unwrap();
            return idle;
        }
        let mut child = testbed(script)
            .args(options)
            .args(place.iter().flat_map(|(key, value)| [format!("--{key}"), value.clone()]))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap());
        Self { script, is_plain: options.is_empty(), process: Process(child), answers }
    }

    pub fn ask(&mut self, command: &str) -> Result<Value, String> {
        let mut line = String::new();
        writeln!(self.process.0.stdin.as_ref().unwrap(), "{command}")
            .and_then(|()| self.answers.read_line(&mut line))
            .map_err(|failure| format!("{command}: {failure}"))?;
        let answer: Value = serde_json::from_str(&line).unwrap_or_default();
        if answer["ok"] == true { Ok(answer) } else { Err(format!("{command}: {line}")) }
    }

    /// Its clients are gone when this returns.
    pub fn give_back(mut self) {
        if self.is_plain && !std::thread::panicking() && self.ask("reset").is_ok() {
            IDLE.lock().unwrap().push(self);
        }
    }
}

fn take_idle(script: &str) -> Option<Clients> {
    let mut idle = IDLE.lock().unwrap();
    let warmest = idle.iter().rposition(|it| it.script == script)?;
    Some(idle.remove(warmest))
}
