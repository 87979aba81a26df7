//! The nodes that one of the testbed's scripts keeps running.

use std::fs::File;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::{Process, testbed, until};

pub struct Nodes {
    pub folder: PathBuf,
    /// They are numbered from 1.
    pub count: u16,
    script: &'static str,
    _process: Process,
}

impl Nodes {
    /// A static is never dropped, so its folder has a fixed name and is cleared by the next run.
    pub fn start(script: &'static str, name: &str, port: u16, options: &str) -> Self {
        let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("{script}-{name}"));
        let _ = std::fs::remove_dir_all(&folder);
        std::fs::create_dir_all(&folder).unwrap();
        let log = File::create(folder.join("out")).unwrap();
        let mut process = Process(
            testbed(script)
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
        let count = if options.contains("--nodes 3") { 3 } else { 1 };
        Self { folder, count, script, _process: process }
    }

    pub fn ca(&self) -> PathBuf {
        self.folder.join("ca.pem")
    }

    /// Runs one of the script's commands, and returns what it prints.
    #[track_caller]
    pub fn control(&self, command: &str) -> String {
        self.try_control(command).unwrap()
    }

    fn try_control(&self, command: &str) -> Result<String, String> {
        let output =
            testbed(self.script).arg(&self.folder).args(command.split(' ')).output().unwrap();
        match output.status.success() {
            true => Ok(String::from_utf8(output.stdout).unwrap().trim().to_owned()),
            false => Err(format!("{command}: {output:?}")),
        }
    }

    /// Returns when the node is dead, which the others notice some seconds later.
    #[track_caller]
    pub fn kill(&self, node: u16) {
        self.signal(node, "KILL");
        until(|| self.try_control(&format!("pid {node}")), Result::is_err).unwrap_err();
    }

    #[track_caller]
    pub fn signal(&self, node: u16, name: &str) {
        let kill = format!("kill -{name} {}", self.control(&format!("pid {node}")));
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }
}
