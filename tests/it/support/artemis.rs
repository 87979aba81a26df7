use std::fs::File;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::OnceLock;

use super::{Process, free_port, scratch_folder, testbed, until};

pub const LIVE: &str = "AMQ221007";
pub const BACKUP_ANNOUNCED: &str = "AMQ221031";
pub const TOOK_OVER: &str = "AMQ221010";
pub const BRIDGE_CONNECTED: &str = "AMQ221027";
pub const CONSOLE_READY: &str = "AMQ241004";

pub struct Artemis {
    pub port: u16,
    pub process: Process,
    options: String,
    folder: PathBuf,
    _cleanup: Option<tempfile::TempDir>,
}

impl Artemis {
    /// With the notification plugin. Tests keep apart on it by naming their own queues.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Artemis> = OnceLock::new();
        SHARED.get_or_init(|| Self::lasting("2.40"))
    }

    pub fn shared_2_57() -> &'static Self {
        static SHARED: OnceLock<Artemis> = OnceLock::new();
        SHARED.get_or_init(|| Self::lasting("2.57"))
    }

    /// The oldest supported version, 2.18. It has no tap, and takes no address settings as JSON.
    pub fn shared_oldest() -> &'static Self {
        static SHARED: OnceLock<Artemis> = OnceLock::new();
        SHARED.get_or_init(|| Self::lasting("2.18"))
    }

    fn lasting(version: &str) -> Self {
        Self::lasting_with(version, &format!("--plugin --version {version}"))
    }

    /// A static is never dropped, so its folder has a fixed name and is cleared by the next run.
    pub fn lasting_with(name: &str, options: &str) -> Self {
        let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("artemis-{name}"));
        let _ = std::fs::remove_dir_all(&folder);
        std::fs::create_dir_all(&folder).unwrap();
        Self::launch_in(folder, None, free_port(), options).ready(LIVE)
    }

    pub fn start(options: &str) -> Self {
        Self::launch(free_port(), options).ready(LIVE)
    }

    pub fn launch(port: u16, options: &str) -> Self {
        let folder = scratch_folder();
        Self::launch_in(folder.path().to_owned(), Some(folder), port, options)
    }

    fn launch_in(
        folder: PathBuf,
        cleanup: Option<tempfile::TempDir>,
        port: u16,
        options: &str,
    ) -> Self {
        Self {
            port,
            process: spawn(&folder, port, options),
            options: options.to_owned(),
            folder,
            _cleanup: cleanup,
        }
    }

    /// Two nodes of one cluster.
    pub fn cluster() -> [Self; 2] {
        let (first, second) = (free_port(), free_port());
        let nodes = [(first, second), (second, first)]
            .map(|(own, other)| Self::launch(own, &format!("--cluster-with {other}")));
        nodes.map(|node| node.ready(BRIDGE_CONNECTED))
    }

    /// A primary and its passive backup.
    pub fn pair(backup_options: &str) -> [Self; 2] {
        let (first, second, store) = (free_port(), free_port(), scratch_folder());
        let shared = format!("--shared-store {}", store.path().join("store").display());
        let folder = store.path().to_owned();
        let primary = Self::launch_in(
            folder,
            Some(store),
            first,
            &format!("--role primary --cluster-with {second} {shared}"),
        )
        .ready(LIVE);
        [
            primary,
            Self::launch(
                second,
                &format!("--role backup --cluster-with {first} {shared} {backup_options}"),
            )
            .ready(BACKUP_ANNOUNCED),
        ]
    }

    pub fn ready(self, log_code: &str) -> Self {
        until(|| self.log(), |log| log.contains(log_code));
        self
    }

    /// Starts it again on the same data, once it has been ended.
    pub fn start_again(&mut self) {
        self.process = spawn(&self.folder, self.port, &self.options);
        until(|| self.log(), |log| log.contains(LIVE));
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.folder.join("log")).unwrap_or_default()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.join("instance").join(name)
    }

    /// With the login of a test user whose password is its name.
    pub fn url(&self, user: &str) -> String {
        format!("tcp://{user}:{user}@127.0.0.1:{}", self.port)
    }

    pub fn is_tuned(&self) -> bool {
        self.options.contains("--tuned")
    }

    pub fn is_oldest(&self) -> bool {
        self.options.contains("2.18")
    }

    pub fn is_2_57(&self) -> bool {
        self.options.contains("2.57")
    }

    /// The 2.57 jars that can be had do not speak OpenWire.
    pub fn protocols(&self) -> &'static [&'static str] {
        if self.is_2_57() { &["core", "amqp"] } else { &["core", "amqp", "openwire"] }
    }
}

fn spawn(folder: &std::path::Path, port: u16, options: &str) -> Process {
    let log = File::create(folder.join("log")).unwrap();
    let mut command = testbed("artemis");
    command
        .arg(folder.join("instance"))
        .args(["--port", &port.to_string(), "--until-eof"])
        .args(options.split_whitespace());
    Process(
        command.stdin(Stdio::piped()).stderr(log.try_clone().unwrap()).stdout(log).spawn().unwrap(),
    )
}
