use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdout, Stdio};

use serde_json::Value;

use super::artemis::Artemis;
use super::{Process, testbed, until};

/// The broker's own JMS clients; `testbed/README.md` lists the commands.
pub struct Workload {
    pub process: Process,
    answers: BufReader<ChildStdout>,
}

impl Workload {
    pub fn on(broker: &Artemis) -> Self {
        let mut command = testbed("workload");
        let mut child = command
            .args(broker.is_tuned().then_some("--tuned"))
            .args(["--port", &broker.port.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Self { answers: BufReader::new(child.stdout.take().unwrap()), process: Process(child) }
    }

    /// Runs each line, and returns the answer to the last.
    #[track_caller]
    pub fn run(&mut self, commands: &str) -> Value {
        let mut answer = Value::Null;
        for command in commands.lines().map(str::trim).filter(|line| !line.is_empty()) {
            writeln!(self.process.0.stdin.as_ref().unwrap(), "{command}").unwrap();
            let mut line = String::new();
            self.answers.read_line(&mut line).unwrap();
            answer = serde_json::from_str(&line).unwrap_or_default();
            assert!(answer["ok"] == true, "{command}: {line}");
        }
        answer
    }

    /// Calls a management operation on the broker.
    #[track_caller]
    pub fn manage(&mut self, operation: &str, arguments: Value) -> Value {
        let arguments = arguments.to_string().replace('%', "%25").replace(' ', "%20");
        self.run(&format!("manage resource=broker operation={operation} args={arguments}"))["result"].take()
    }

    /// The names of a kind, such as `divertNames`, that belong to a tap.
    pub fn tap_objects(&mut self, attribute: &str) -> Vec<String> {
        let names: Vec<String> = serde_json::from_value(
            self.run(&format!("manage resource=broker attribute={attribute}"))["result"].take(),
        )
        .unwrap();
        names.into_iter().filter(|name| name.starts_with("brokerscope.tap.")).collect()
    }

    /// What really became of each request.
    pub fn fates(&mut self) -> Vec<Value> {
        self.run("fates")["requests"].as_array().unwrap().clone()
    }

    #[track_caller]
    pub fn wait_for_queue(&mut self, queue: &str, counter: &str, value: u64) {
        until(|| self.run(&format!("queue name={queue}")), |counters| counters[counter] == value);
    }
}
