//! Every line of every `sh` block, typed into a shell beside real brokers.
//!
//! A line asks the agent that its block started last, or else one that watches Artemis.

use super::pages::{self, lines_of, uncommented, words_of};
use super::stage::Stage;
use super::terminal::Terminal;
use super::{assert_faultless, check};
use crate::support::until;

const RUN: [&str; 6] = ["brokerscope", "curl", "sqlite3", "export", "mkdir", "source"];

/// These build or deploy the program, or belong to a broker.
const PASSED_OVER: [&str; 7] = ["cargo", "cd", "docker", "git", "kubectl", "make", "rabbitmqctl"];

/// The ids that the manual makes up, each with a command that lists real ones and where the first is.
const IDS: [(&str, &str, &str); 3] = [
    ("0123456789abcdef", "brokerscope flows --json", "/flows/0/id"),
    ("4711", "brokerscope messages browse DLQ --json", "/messages/0/id"),
    ("JOB_ID", "brokerscope dlq replay DLQ --dry-run --json", "/id"),
];

/// One block, as it is typed.
struct Reader<'a> {
    stage: &'a Stage,
    standing: &'a Terminal,
    own: Option<Terminal>,
    /// Its own agent watches Artemis, and may not have found the routes yet.
    is_discovering: bool,
    /// Its `export` lines so far.
    exports: String,
}

impl Reader<'_> {
    fn terminal(&self) -> &Terminal {
        self.own.as_ref().unwrap_or(self.standing)
    }

    fn type_in(&mut self, line: &str) -> Result<(), String> {
        match words_of(line)[..] {
            ["export", ..] => {
                self.exports.extend([line, " ; "]);
                Ok(())
            }
            ["brokerscope", "run", ..] => self.start_agent(line),
            ["brokerscope", "watch", ..] => {
                let script = self.script(&replacing_the_shell(line))?;
                self.terminal().start(&script, "watch.log", "Watching").map(drop)
            }
            _ => {
                if std::mem::take(&mut self.is_discovering) {
                    wait_for_routes(self.terminal());
                }
                let printed = self.terminal().run(&self.script(line)?)?;
                // A job that selects nothing succeeds, whatever is wrong with its selection.
                check(!printed.contains(" 0 messages of "), || printed)
            }
        }
    }

    fn start_agent(&mut self, line: &str) -> Result<(), String> {
        self.stop_agent()?;
        self.own = Some(Terminal::open(&self.stage.artemis_config()));
        let script = self.script(&replacing_the_shell(line))?;
        let agent = self.terminal().start(&script, "agent.log", "observing")?;
        self.own.as_mut().unwrap().agent = Some(agent);
        self.is_discovering = self.stage.settings_beside(&script).is_none();
        Ok(())
    }

    fn stop_agent(&mut self) -> Result<(), String> {
        self.own.take().map_or(Ok(()), Terminal::close)
    }

    /// The line after the block's exports, with real hosts, ports and ids.
    fn script(&self, line: &str) -> Result<String, String> {
        let terminal = self.terminal();
        let mut script = format!("{}{line}", self.exports);
        for (placeholder, listing, place) in IDS.iter().filter(|it| line.contains(it.0)) {
            let listed = terminal.json(listing);
            let id = listed.pointer(place).and_then(|it| it.as_str());
            script = script.replace(placeholder, id.ok_or(format!("no id from {listing}"))?);
        }
        script = self.stage.aim(&script, &terminal.address)?;
        if let Some(settings) = self.stage.settings_beside(&script) {
            terminal.write("beside.toml", &settings);
            script.insert_str(0, "export BROKERSCOPE_CONFIG=beside.toml; ");
        }
        Ok(script)
    }
}

/// So that a signal reaches the program itself.
fn replacing_the_shell(line: &str) -> String {
    line.trim_end_matches('&').replacen("brokerscope ", "exec brokerscope ", 1)
}

/// As a reader would, before asking about one.
fn wait_for_routes(terminal: &Terminal) {
    for route in ["orders", "pricing.quote"] {
        let listing = format!("brokerscope flows --route {route} --json");
        until(|| terminal.json(&listing), |listed| listed["flows"][0].is_object());
    }
}

#[test]
fn every_command_succeeds() {
    let mut stage = Stage::start();
    let mut standing = Terminal::open(&stage.artemis_config());
    let script = "exec brokerscope run --config brokerscope.toml";
    standing.agent = Some(standing.start(script, "agent.log", "observing").unwrap());
    wait_for_routes(&standing);

    let mut outcomes = Vec::new();
    for page in pages::all() {
        for block in page.blocks("sh") {
            stage.restock();
            let mut reader = Reader {
                stage: &stage,
                standing: &standing,
                own: None,
                is_discovering: false,
                exports: String::new(),
            };
            for line in lines_of(block) {
                let program = words_of(&line).first().copied().unwrap_or_default();
                if PASSED_OVER.contains(&program) {
                    continue;
                }
                let outcome = check(RUN.contains(&program), || "an unknown kind of line".into())
                    .and_then(|()| reader.type_in(uncommented(&line)));
                outcomes.push(outcome.map_err(|why| format!("{}: {line}\n{why}", page.name)));
            }
            reader.stop_agent().unwrap_or_else(|log| panic!("{}: {log}", page.name));
        }
    }
    assert_faultless(outcomes);
}
