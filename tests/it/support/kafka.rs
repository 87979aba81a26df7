use std::fs::File;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};

use super::agent::Agent;
use super::workload::Workload;
use super::{Process, free_port, testbed, until};

/// One node, or three. They are numbered from 1, as their broker ids are.
pub struct Kafka {
    pub folder: PathBuf,
    port: u16,
    nodes: u16,
    tuned: bool,
    _process: Process,
}

impl Kafka {
    /// Tests keep apart on it by the names of their topics.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Kafka> = OnceLock::new();
        SHARED.get_or_init(|| Self::start("shared", "--secure"))
    }

    /// For one test at a time, which leaves all three running.
    pub fn cluster() -> MutexGuard<'static, Self> {
        static CLUSTER: LazyLock<Mutex<Kafka>> =
            LazyLock::new(|| Kafka::start("cluster", "--nodes 3").into());
        CLUSTER.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A static is never dropped, so its folder has a fixed name and is cleared by the next run.
    pub fn start(name: &str, options: &str) -> Self {
        let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("kafka-{name}"));
        let _ = std::fs::remove_dir_all(&folder);
        std::fs::create_dir_all(&folder).unwrap();
        let (port, log) = (free_ports(), File::create(folder.join("out")).unwrap());
        let mut process = Process(
            testbed("kafka")
                .arg(&folder)
                .args(["--port", &port.to_string(), "--until-eof"])
                .args(options.split_whitespace())
                .stdin(Stdio::piped())
                .stderr(log.try_clone().unwrap())
                .stdout(log)
                .spawn()
                .unwrap(),
        );
        let printed = || std::fs::read_to_string(folder.join("out")).unwrap();
        // The script has a deadline of its own.
        while !printed().lines().any(|line| line == "ready") {
            assert!(process.0.try_wait().unwrap().is_none(), "{}", printed());
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        let nodes = if options.contains("--nodes 3") { 3 } else { 1 };
        Self { folder, port, nodes, tuned: options.contains("--tuned"), _process: process }
    }

    pub fn port(&self, node: u16) -> u16 {
        self.port + node - 1
    }

    pub fn sasl_ssl_port(&self, node: u16) -> u16 {
        self.port(node) + 3
    }

    pub fn sasl_plaintext_port(&self, node: u16) -> u16 {
        self.port(node) + 6
    }

    pub fn ca(&self) -> PathBuf {
        self.folder.join("ca.pem")
    }

    pub fn url(&self, node: u16) -> String {
        format!("kafka://127.0.0.1:{}", self.port(node))
    }

    pub fn urls(&self) -> Vec<String> {
        (1..=self.nodes).map(|node| self.url(node)).collect()
    }

    /// A broker section for the plain listeners.
    pub fn config(&self, rest: &str) -> String {
        format!("[[broker]]\nkind = 'kafka'\nurls = {:?}\n{rest}", self.urls())
    }

    #[track_caller]
    pub fn agent(&self, rest: &str) -> Agent {
        Agent::with_config(&self.config(rest)).with_status("OBSERVING")
    }

    pub fn workload(&self) -> Workload {
        let mut command = testbed("kafka-workload");
        command.args(self.tuned.then_some("--tuned")).args(["--nodes", &self.nodes.to_string()]);
        Workload::start(command, self.port)
    }

    /// Stops a node cleanly, which hands its partitions over first.
    #[track_caller]
    pub fn down(&self, node: u16) {
        self.control("down", node).unwrap();
    }

    /// Returns when the node serves.
    #[track_caller]
    pub fn up(&self, node: u16) {
        self.control("up", node).unwrap();
    }

    /// Returns when the node is dead, which the others notice some seconds later.
    #[track_caller]
    pub fn kill(&self, node: u16) {
        self.signal(node, "KILL");
        until(|| self.control("pid", node), Result::is_err).unwrap_err();
    }

    #[track_caller]
    pub fn signal(&self, node: u16, name: &str) {
        let kill = format!("kill -{name} {}", self.control("pid", node).unwrap());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// What the script prints, or its complaint.
    fn control(&self, verb: &str, node: u16) -> Result<String, String> {
        let output =
            testbed("kafka").arg(&self.folder).args([verb, &node.to_string()]).output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }
}

/// The first of twelve in a row.
fn free_ports() -> u16 {
    loop {
        let first = free_port();
        if (1..12).all(|offset| free_port() == first + offset) {
            return first;
        }
    }
}
