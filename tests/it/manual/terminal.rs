//! A reader's shell: a folder, the programs that the manual uses, and an agent to ask.

use std::fs::File;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;

use super::check;
use super::pages::root;
use crate::support::agent::brokerscope;
use crate::support::{Process, free_port, scratch_folder, until};

/// With `brokerscope`, all that is on the `PATH`.
const TOOLS: [&str; 7] = ["curl", "sqlite3", "mkdir", "grep", "head", "tail", "wc"];

pub struct Terminal {
    /// Where its agent listens, or would.
    pub address: String,
    pub agent: Option<Process>,
    folder: tempfile::TempDir,
}

impl Terminal {
    /// `config` is its `brokerscope.toml`.
    pub fn open(config: &str) -> Self {
        let address = format!("127.0.0.1:{}", free_port());
        let terminal = Self { address, agent: None, folder: scratch_folder() };
        let programs = terminal.folder.path().join("bin");
        std::fs::create_dir(&programs).unwrap();
        symlink(brokerscope().get_program(), programs.join("brokerscope")).unwrap();
        TOOLS.iter().for_each(|tool| symlink(installed(tool), programs.join(tool)).unwrap());
        for examples in ["config", "deploy"] {
            symlink(root().join(examples), terminal.folder.path().join(examples)).unwrap();
        }
        terminal.write("brokerscope.toml", config);
        // An HTTP error fails the line, and whatever host it names, only the agent is reached.
        let options = format!("fail\nsilent\nshow-error\nconnect-to = \"::{}\"", terminal.address);
        terminal.write(".curlrc", &options);
        terminal
    }

    pub fn write(&self, name: &str, text: &str) {
        std::fs::write(self.folder.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    fn bash(&self, script: &str) -> Command {
        let mut bash = Command::new(installed("bash"));
        bash.args(["--norc", "-e", "-o", "pipefail", "-c", script])
            .current_dir(&self.folder)
            .stdin(Stdio::null())
            .env_clear()
            .env("HOME", self.folder.path())
            .env("PATH", self.folder.path().join("bin"))
            .env("BROKERSCOPE_LISTEN", &self.address)
            .env("BROKERSCOPE_AGENT", format!("http://{}", self.address))
            .env("BROKERSCOPE_TOKEN", "to-read")
            .env("BROKERSCOPE_ADMIN_TOKEN", "to-change");
        bash
    }

    /// What a script prints, or how it failed.
    pub fn run(&self, script: &str) -> Result<String, String> {
        let output = self.bash(script).output().unwrap();
        let [printed, said] =
            [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        check(output.status.success(), || format!("{}\n{printed}{said}", output.status))?;
        Ok(printed.into_owned())
    }

    /// Null while the command fails.
    pub fn json(&self, script: &str) -> Value {
        self.run(script).ok().and_then(|it| serde_json::from_str(&it).ok()).unwrap_or_default()
    }

    /// Starts a script that goes on until it is stopped, and waits for it to say `greeting`.
    pub fn start(&self, script: &str, log: &str, greeting: &str) -> Result<Process, String> {
        let file = File::create(self.folder.path().join(log)).unwrap();
        let child = self.bash(script).stdout(Stdio::null()).stderr(file).spawn();
        let mut process = Process(child.unwrap());
        let (end, said) = until(
            || (process.0.try_wait().unwrap(), self.read(log)),
            |(end, said)| end.is_some() || said.contains(greeting),
        );
        check(end.is_none(), || said)?;
        Ok(process)
    }

    /// Stops its agent, which must then end well.
    pub fn close(mut self) -> Result<(), String> {
        let Some(status) = self.agent.as_mut().map(|agent| agent.end("TERM")) else {
            return Ok(());
        };
        check(status.success(), || format!("{status}\n{}", self.read("agent.log")))
    }
}

fn installed(program: &str) -> PathBuf {
    let folders = std::env::var_os("PATH").unwrap();
    let found = std::env::split_paths(&folders).map(|it| it.join(program)).find(|it| it.is_file());
    found.unwrap_or_else(|| panic!("{program} is not installed"))
}
