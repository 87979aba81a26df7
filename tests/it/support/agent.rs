use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use rusqlite::types::ValueRef;
use serde_json::Value;

use super::artemis::Artemis;
use super::{Process, free_port, scratch_folder, until};

/// The program under test. `BROKERSCOPE_UNDER_TEST` names one that was installed some other way.
pub fn program() -> String {
    std::env::var("BROKERSCOPE_UNDER_TEST").unwrap_or(env!("CARGO_BIN_EXE_brokerscope").to_owned())
}

pub fn brokerscope() -> Command {
    command_for(&program())
}

/// How an agent sees every message.
#[derive(Clone, Copy, PartialEq)]
pub enum Capture {
    Tap,
    Wire,
}

impl Capture {
    pub const fn key(self) -> &'static str {
        match self {
            Self::Tap => "capture = 'tap'\n",
            Self::Wire => "capture = 'wire'\n",
        }
    }
}

pub fn is_root() -> bool {
    Command::new("id").arg("-u").output().unwrap().stdout == b"0\n"
}

/// The program, or for the wire a copy of it with the capability that only root has anyway.
fn program_for(config: &str) -> Command {
    static CAPABLE: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| {
        if is_root() {
            return program();
        }
        let copy = concat!(env!("CARGO_TARGET_TMPDIR"), "/brokerscope-wire");
        std::fs::copy(program(), copy).unwrap();
        let status = Command::new("sudo").args(["-n", "setcap", "cap_net_raw+p", copy]).status();
        assert!(
            status.is_ok_and(|it| it.success()),
            "the wire needs root, or sudo with no password"
        );
        copy.to_owned()
    });
    if config.contains(Capture::Wire.key()) { command_for(&CAPABLE) } else { brokerscope() }
}

fn command_for(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear();
    command
}

/// Runs `doctor` or `cleanup`. Returns whether it succeeded, and all that it printed.
pub fn run_once(command: &str, config: &str) -> (bool, String) {
    let folder = scratch_folder();
    std::fs::write(folder.path().join("config.toml"), config).unwrap();
    let output = program_for(config)
        .args(command.split(' '))
        .args(["--config", "config.toml"])
        .current_dir(&folder)
        .output()
        .unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// A broker section that samples quickly. `rest` holds more of its keys, then any sections.
pub fn config(urls: &[String], rest: &str) -> String {
    format!("[[broker]]\nurls = {urls:?}\nsample_interval = '200ms'\n{rest}")
}

pub fn route(request: &str, deadline: &str) -> String {
    format!("[[broker.route]]\nrequest = {request:?}\ndeadline = '{deadline}'\n")
}

pub struct Agent {
    pub process: Process,
    pub url: String,
    arguments: Vec<String>,
    folder: tempfile::TempDir,
}

impl Agent {
    /// As the user with the fewest rights that sampling needs.
    pub fn observing(broker: &Artemis, rest: &str) -> Self {
        Self::with_config(&config(&[broker.url("observer")], rest)).with_status("OBSERVING")
    }

    /// As the user with the fewest rights that a tap needs.
    pub fn tapping(nodes: &[&Artemis], rest: &str) -> Self {
        let urls: Vec<String> = nodes.iter().map(|node| node.url("tapper")).collect();
        let rest = format!("capture = 'tap'\ntap_temporary_queues = true\n{rest}");
        Self::with_config(&config(&urls, &rest)).with_status("OBSERVING")
    }

    /// As the user with the fewest rights that `capture` needs.
    pub fn capturing(capture: Capture, broker: &Artemis, rest: &str) -> Self {
        match capture {
            Capture::Tap => Self::tapping(&[broker], rest),
            Capture::Wire => Self::observing(broker, &format!("{}{rest}", capture.key())),
        }
    }

    pub fn with_config(config: &str) -> Self {
        Self::launch(program_for(config), &["--config", "config.toml"], config)
    }

    /// Linux shares the cores among sessions as it does among containers, however many threads each has.
    pub fn in_own_session(config: &str) -> Self {
        let mut setsid = command_for("/usr/bin/setsid");
        setsid.arg(program_for(config).get_program());
        Self::launch(setsid, &["--config", "config.toml"], config)
    }

    pub fn with_flags(flags: &[&str]) -> Self {
        Self::launch(brokerscope(), flags, "")
    }

    pub fn of_program(program: &str, flags: &[&str], config: &str) -> Self {
        Self::launch(command_for(program), flags, config)
    }

    fn launch(program: Command, flags: &[&str], config: &str) -> Self {
        let (folder, listen) = (scratch_folder(), format!("127.0.0.1:{}", free_port()));
        std::fs::write(folder.path().join("config.toml"), config).unwrap();
        let arguments: Vec<String> = [&["run", "--listen", &listen], flags]
            .concat()
            .into_iter()
            .map(str::to_owned)
            .collect();
        Self {
            process: spawn(program, &folder, &arguments, ""),
            url: format!("http://{listen}"),
            arguments,
            folder,
        }
    }

    /// Starts it again on the same database, once it has been ended.
    pub fn start_again(&mut self) {
        self.start_again_to_crash_at("");
    }

    /// The same, with no wait for a broker.
    pub fn spawn_again(&mut self) {
        self.process = spawn(brokerscope(), &self.folder, &self.arguments, "");
    }

    /// The same, but it will end abruptly at that step of a job.
    pub fn start_again_to_crash_at(&mut self, step: &str) {
        self.process = spawn(brokerscope(), &self.folder, &self.arguments, step);
        self.wait_for_status("OBSERVING");
    }

    /// The same, but that signal will not end it.
    pub fn start_again_ignoring_signal(&mut self, signal: &str) {
        let mut shell = Command::new("/bin/sh");
        shell.env_clear().arg("-c").arg(format!(r#"trap '' {signal}; exec "$0" "$@""#));
        shell.arg(brokerscope().get_program());
        self.process = spawn(shell, &self.folder, &self.arguments, "");
        self.wait_for_status("OBSERVING");
    }

    /// Stands for a full disk: no file may grow past `bytes`, a number or `unlimited`. The agent
    /// must ignore the signal `XFSZ`.
    pub fn limit_file_size(&self, bytes: &str) {
        let process = format!("--pid={}", self.process.0.id());
        let status = Command::new("prlimit").args([process, format!("--fsize={bytes}:")]).status();
        assert!(status.expect("prlimit, of util-linux, is needed").success());
    }

    #[track_caller]
    pub fn with_status(self, status: &str) -> Self {
        self.wait_for_status(status);
        self
    }

    /// Returns the broker as the API describes it.
    #[track_caller]
    pub fn wait_for_status(&self, status: &str) -> Value {
        until(|| self.get("brokers")["brokers"][0].clone(), |broker| broker["status"] == status)
    }

    /// Waits until a part is down, and returns why.
    #[track_caller]
    pub fn trouble(&self, part: &str) -> Value {
        let read = || self.get("brokers")["brokers"][0]["parts"][part].clone();
        until(read, |it| it["status"] == "DOWN" && !it.to_string().contains("starting"))
    }

    /// Waits for a finding of this kind.
    #[track_caller]
    pub fn finding(&self, kind: &str) -> Value {
        let find = |all: &Value| {
            all["findings"].as_array().unwrap().iter().find(|it| it["kind"] == kind).cloned()
        };
        find(&until(|| self.get("findings"), |all| find(all).is_some())).unwrap()
    }

    /// The one line with which it refuses to run.
    #[track_caller]
    pub fn refusal(mut self) -> String {
        assert_eq!(self.process.wait().code(), Some(1));
        let log = self.log();
        assert!(log.starts_with("error: ") && log.lines().count() == 1, "{log}");
        log
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.file("log")).unwrap()
    }

    pub fn printed(&self) -> String {
        std::fs::read_to_string(self.file("out")).unwrap()
    }

    pub fn request(&self, path: &str) -> reqwest::blocking::RequestBuilder {
        static CLIENT: std::sync::LazyLock<reqwest::blocking::Client> =
            std::sync::LazyLock::new(|| {
                reqwest::blocking::Client::builder().timeout(super::PATIENCE).build().unwrap()
            });
        CLIENT.get(format!(
            "{}{}{path}",
            self.url,
            if path.starts_with('/') { "" } else { "/api/v1/" }
        ))
    }

    /// Null while the agent does not answer.
    pub fn get(&self, path: &str) -> Value {
        self.request(path).send().and_then(|response| response.json()).unwrap_or_default()
    }

    /// The status and the answer.
    pub fn post(&self, path: &str, body: Value) -> (u16, Value) {
        let (client, request) = self.request(path).json(&body).build_split();
        let mut request = request.unwrap();
        *request.method_mut() = reqwest::Method::POST;
        let answer = client.execute(request).unwrap();
        (answer.status().as_u16(), answer.json().unwrap())
    }

    /// Causes one of the faults that `src/faults.rs` serves.
    pub fn inject(&self, fault: &str) {
        let (client, request) = self.request(&format!("/faults/{fault}")).build_split();
        let mut request = request.unwrap();
        *request.method_mut() = reqwest::Method::POST;
        client.execute(request).unwrap().error_for_status().unwrap();
    }

    #[track_caller]
    pub fn preview(&self, job: Value) -> Value {
        let (status, job) = self.post("jobs?dryRun=true", job);
        assert_eq!((status, &job["state"]), (200, &"PLANNED".into()), "{job}");
        job
    }

    /// Starts or resumes a job, over the cap if need be.
    #[track_caller]
    pub fn start_job(&self, job: &Value) {
        let consent = serde_json::json!({"confirm": job["queue"], "overrideCap": true});
        let (status, answer) =
            self.post(&format!("jobs/{}/start", job["id"].as_str().unwrap()), consent);
        assert_eq!(status, 200, "{answer}");
    }

    pub fn job(&self, job: &Value) -> Value {
        self.get(&format!("jobs/{}", job["id"].as_str().unwrap()))
    }

    /// Runs a job until it ends, in whatever state.
    #[track_caller]
    pub fn run_job(&self, job: &Value) -> Value {
        self.start_job(job);
        until(|| self.job(job), |job| job["state"] != "RUNNING")
    }

    pub fn metrics(&self) -> String {
        self.request("/metrics").send().unwrap().text().unwrap()
    }

    pub fn stats(&self, route: &str) -> Value {
        let stats: Value =
            self.request("rr/stats").query(&[("route", route)]).send().unwrap().json().unwrap();
        stats["routes"][0].clone()
    }

    /// What a command prints.
    #[track_caller]
    pub fn command(&self, arguments: &[&str]) -> String {
        let output = brokerscope().args(arguments).args(["--agent", &self.url]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// The error that a command ends with.
    #[track_caller]
    pub fn refused(&self, arguments: &[&str]) -> String {
        let output = brokerscope().args(arguments).args(["--agent", &self.url]).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    }

    /// Reads the database as any other program would, while the agent runs.
    pub fn sql(&self, query: &str) -> Vec<Value> {
        rows_of(&self.file("brokerscope.db"), query)
    }

    /// The flows whose request address matches an SQL `GLOB`, oldest first.
    pub fn flows(&self, routes: &str) -> Vec<Value> {
        self.sql(&format!(
            "SELECT * FROM flows WHERE request_address GLOB '{}' ORDER BY requested_at",
            routes.replace('\'', "''")
        ))
    }

    /// Waits until the flows are in just these states, and returns them.
    #[track_caller]
    pub fn wait_for_flows(&self, routes: &str, wanted: &[(&str, usize)]) -> Vec<Value> {
        let wanted: BTreeMap<String, usize> =
            wanted.iter().map(|(state, count)| (state.to_string(), *count)).collect();
        let read = || {
            let flows = self.flows(routes);
            (count_by(&flows, "state"), count_by(&flows, "reason"), flows)
        };
        until(read, |(states, ..)| *states == wanted).2
    }

    /// Waits until so many flows have their reply.
    #[track_caller]
    pub fn wait_for_replies(&self, count: usize) {
        let query = "SELECT count(*) AS answered FROM flows WHERE reply_count > 0";
        until(|| self.sql(query).remove(0), |row| row["answered"].as_u64() >= Some(count as u64));
    }

    /// Waits until there are `count` flows and each has a verdict.
    #[track_caller]
    pub fn wait_for_verdicts(&self, routes: &str, count: usize) -> Vec<Value> {
        let read = || count_by(&self.flows(routes), "state");
        until(read, |states| {
            !states.contains_key("AWAITING_REPLY") && states.values().sum::<usize>() >= count
        });
        self.flows(routes)
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the agent's log:\n{}", self.log());
        }
    }
}

fn spawn(
    mut program: Command,
    folder: &tempfile::TempDir,
    arguments: &[String],
    crash_step: &str,
) -> Process {
    let file =
        |name| File::options().create(true).append(true).open(folder.path().join(name)).unwrap();
    Process(
        program
            .args(arguments)
            .env("BROKERSCOPE_CRASH_AT", crash_step)
            .env("BROKERSCOPE_FAULTS", "1")
            .current_dir(folder)
            .stdout(file("out"))
            .stderr(file("log"))
            .spawn()
            .unwrap(),
    )
}

pub fn rows_of(database: &Path, query: &str) -> Vec<Value> {
    let connection = rusqlite::Connection::open(database).unwrap();
    let mut statement = connection.prepare(query).unwrap();
    let names: Vec<String> = statement.column_names().map(str::to_owned).collect();
    let cell = |value: ValueRef| match value {
        ValueRef::Integer(number) => Value::from(number),
        ValueRef::Real(number) => Value::from(number),
        ValueRef::Text(text) => Value::from(String::from_utf8_lossy(text)),
        _ => Value::Null,
    };
    let rows = statement.query_map([], |row| {
        Ok(names.iter().enumerate().map(|(n, name)| (name, cell(row.get_ref_unwrap(n)))).collect())
    });
    rows.unwrap().map(Result::unwrap).collect()
}

pub fn count_by(rows: &[Value], column: &str) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    rows.iter().for_each(|row| {
        *counts.entry(row[column].as_str().unwrap_or("NULL").to_owned()).or_default() += 1
    });
    counts
}

/// The values that a column has, sorted, with spaces between.
pub fn distinct(rows: &[Value], column: &str) -> String {
    count_by(rows, column).into_keys().collect::<Vec<_>>().join(" ")
}

/// A job's state, then its messages that are done, skipped and in doubt.
pub fn outcome(job: &Value) -> String {
    format!(
        "{} {}/{}/{} of {}",
        job["state"].as_str().unwrap(),
        job["done"],
        job["skipped"],
        job["inDoubt"],
        job["count"]
    )
}
