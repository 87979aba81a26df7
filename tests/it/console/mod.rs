//! The console beside real brokers: in a real browser, and in `forms` over plain HTTP.

mod dead_letters;
mod flows;
mod forms;
mod incident;
mod topology;

use crate::support::agent::Agent;
use crate::support::browser::Browser;

/// Would show as an element, or run, if a page took it for markup.
const MARKUP: &str = "<i>\"'&amp;</i><img src=x onerror=alert(1)>";

impl Browser {
    #[track_caller]
    fn visit(&self, agent: &Agent, path: &str) {
        self.open(&format!("{}{path}", agent.url));
    }

    /// Waits for the page that has this in its heading, and reviews it.
    #[track_caller]
    fn arrives(&self, heading: &str, name: &str) {
        self.sees("h1", &[heading]);
        self.review(name);
    }
}
