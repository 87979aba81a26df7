//! A running `testbed/framework`; `testbed/README.md` describes its lines.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use serde::Deserialize;

use crate::support::{Process, testbed};

/// It only ends a test that hangs, and leaves time to install the framework.
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Fate {
    Answer,
    Error,
    Drop,
    Late,
    OneWay,
}

/// One call, as its caller saw it.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Call {
    /// What the responder was asked to do.
    pub kind: String,
    pub fate: Fate,
    pub queue: String,
    pub correlation_id: Option<String>,
    pub operation: Option<String>,
    pub error_type: Option<String>,
}

pub struct Program {
    process: Process,
    lines: Receiver<String>,
}

impl Program {
    /// Returns once its clients are connected. They stay so until it is dropped.
    pub fn start(command: &str, port: u16, prefix: &str, vhost: &str) -> Self {
        let mut words = command.split(' ');
        let mut child = testbed("framework")
            .args(words.next())
            .args([&port.to_string(), "--prefix", prefix, "--vhost", vhost])
            .args(words)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (output, (sender, lines)) = (BufReader::new(child.stdout.take().unwrap()), channel());
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        let program = Self { process: Process(child), lines };
        assert_eq!(program.line(), "ready");
        program
    }

    /// Makes one call that is to be answered.
    pub fn probe(&self) -> Call {
        self.say("probe");
        parse(&self.line())
    }

    /// Makes every call of its plan.
    pub fn run(&self) -> Vec<Call> {
        self.say("go");
        let lines = std::iter::repeat_with(|| self.line()).take_while(|line| line != "done");
        lines.map(|line| parse(&line)).collect()
    }

    fn say(&self, line: &str) {
        writeln!(self.process.0.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    fn line(&self) -> String {
        self.lines.recv_timeout(PATIENCE).expect("the framework's program has ended, or hangs")
    }
}

fn parse(line: &str) -> Call {
    serde_json::from_str(line).unwrap_or_else(|failure| panic!("{failure}: {line}"))
}
