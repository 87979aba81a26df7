use serde_json::{Value, json};

use super::artemis::Artemis;
use super::clients::Clients;
use super::until;

/// The broker's own Java clients; `testbed/README.md` lists the commands.
pub struct Workload(Option<Clients>);

impl Workload {
    pub fn on(broker: &Artemis) -> Self {
        let options = [(broker.is_tuned(), "--tuned"), (broker.is_oldest(), "--clients-2.18")];
        let options = Vec::from_iter(options.into_iter().filter(|it| it.0).map(|it| it.1));
        Self::start("workload", &options, &[("port", broker.port.to_string())])
    }

    pub fn start(script: &'static str, options: &[&str], place: &[(&str, String)]) -> Self {
        Self(Some(Clients::get(script, options, place)))
    }

    pub fn process_id(&self) -> u32 {
        self.0.as_ref().unwrap().process.0.id()
    }

    /// Runs each line, and returns the answer to the last.
    #[track_caller]
    pub fn run(&mut self, commands: &str) -> Value {
        match self.try_run(commands) {
            Ok(answer) => answer,
            Err(failure) => panic!("{failure}"),
        }
    }

    /// Stops at the first line that fails.
    pub fn try_run(&mut self, commands: &str) -> Result<Value, String> {
        let mut answer = Value::Null;
        for command in commands.lines().map(str::trim).filter(|line| !line.is_empty()) {
            answer = self.0.as_mut().unwrap().ask(command)?;
        }
        Ok(answer)
    }

    /// Calls a management operation on the broker.
    #[track_caller]
    pub fn manage(&mut self, operation: &str, arguments: Value) -> Value {
        self.manage_on("broker", operation, arguments)
    }

    #[track_caller]
    pub fn manage_on(&mut self, resource: &str, operation: &str, arguments: Value) -> Value {
        let (resource, arguments) = (encoded(resource), encoded(&arguments.to_string()));
        self.run(&format!("manage resource={resource} operation={operation} args={arguments}"))["result"].take()
    }

    /// Has the dead letters of addresses that match go to a new queue.
    pub fn set_dead_letter_queue(&mut self, addresses: &str, queue: &str) {
        self.run(&format!("queue name={} create=true", encoded(queue)));
        let version = self.run("manage resource=broker attribute=version")["result"].take();
        let arguments = if version == "2.18.0" {
            // Before 2.32 each setting is an argument. The others are as the testbed has them.
            let others = r#""ExpiryQueue", -1, false, 10, -1, 10485760, 5, 0, 1.0, 0, -1, false,
                "PAGE", -1, 5, "NOTIFY", true, false, true, false"#;
            serde_json::from_str(&format!("[{addresses:?}, {queue:?}, {others}]")).unwrap()
        } else {
            json!([addresses, json!({"deadLetterAddress": queue}).to_string()])
        };
        self.manage("addAddressSettings", arguments);
    }

    /// Has the broker give up on all that a queue holds.
    pub fn bury(&mut self, queue: &str) {
        self.manage_on(&format!("queue.{queue}"), "sendMessagesToDeadLetterAddress", json!([""]));
    }

    pub fn counter(&mut self, queue: &str, name: &str) -> u64 {
        self.run(&format!("queue name={}", encoded(queue)))[name].as_u64().unwrap()
    }

    pub fn inspect(&mut self, queue: &str) -> Vec<Value> {
        self.run(&format!("inspect queue={}", encoded(queue)))["messages"]
            .as_array()
            .unwrap()
            .clone()
    }

    /// The numbers that `fill` gave a queue's messages, sorted.
    pub fn numbers(&mut self, queue: &str) -> Vec<u64> {
        let number = |message: &Value| {
            message["properties"]["n"].as_str()?.strip_prefix("Integer ")?.parse().ok()
        };
        let mut numbers: Vec<u64> =
            self.inspect(queue).iter().map(|message| number(message).unwrap()).collect();
        numbers.sort_unstable();
        numbers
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

impl Drop for Workload {
    fn drop(&mut self) {
        self.0.take().unwrap().give_back();
    }
}

/// For a value in a command, or a name in a URL.
pub fn encoded(text: &str) -> String {
    percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC).to_string()
}

/// The numbers that `fill` gives.
pub fn upto(count: u64) -> Vec<u64> {
    (0..count).collect()
}
