//! What `doctor` and `cleanup` report of a node.

use crate::model::conventions::calls::Convention;
use crate::model::conventions::dead_letters::Declared;
use serde::Serialize;

use super::BrokerError;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Grade {
    Ok,
    /// The agent works, but cannot see something, or has a side effect worth knowing.
    Limited,
    /// The agent cannot work as it is configured.
    Failed,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Check {
    pub name: &'static str,
    pub grade: Grade,
    pub message: String,
    pub remedy: Option<String>,
    /// The lines of configuration that the remedy refers to.
    pub lines: Option<String>,
}

impl Check {
    pub fn ok(name: &'static str, message: impl Into<String>) -> Self {
        Self { name, grade: Grade::Ok, message: message.into(), remedy: None, lines: None }
    }

    pub fn limited(
        name: &'static str,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { grade: Grade::Limited, remedy: Some(remedy.into()), ..Self::ok(name, message) }
    }

    pub fn failed(name: &'static str, error: &BrokerError) -> Self {
        Self { grade: Grade::Failed, remedy: error.remedy.clone(), ..Self::ok(name, &error.cause) }
    }

    /// A `Limited` check, for an error in a feature that the agent can work without.
    pub fn lacking(name: &'static str, error: &BrokerError) -> Self {
        Self { grade: Grade::Limited, ..Self::failed(name, error) }
    }

    pub fn with_lines(self, lines: impl Into<String>) -> Self {
        Self { lines: Some(lines.into()), ..self }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct DoctorReport {
    pub node: String,
    pub version: Option<String>,
    pub checks: Vec<Check>,
}

#[derive(Debug)]
pub struct CleanupReport {
    pub node: String,
    /// A line for each thing that was found.
    pub outcome: Result<Vec<String>, BrokerError>,
}

/// Says what each of the user's conventions for calls will do on a broker. A convention whose keys
/// contradict each other has been refused with the rest of the configuration.
pub fn conventions(config: &crate::config::BrokerConfig) -> Vec<Check> {
    let rules = config.routes.get();
    let has_call_fields = config.kind.for_conventions().has_call_fields();
    let check = |convention: &Convention| {
        let Convention { name, request, reply, .. } = convention;
        let limited = |problem: &str, remedy: &str| {
            Check::limited("convention", format!("{name} {problem}"), remedy)
        };
        let is_named = rules.declared.iter().any(|rule| rule.convention.as_ref() == Some(name));
        if request.when.is_empty() && !is_named {
            return limited(
                "applies to no message",
                "set `request.when`, or name the convention in a route's `convention`",
            );
        } else if !has_call_fields && request.id.is_empty() {
            return limited(
                "names no id, and this broker's messages have none of their own",
                "set `request.id` and `reply.id`, or leave this broker out of `brokers`",
            );
        } else if !has_call_fields && request.reply_to.is_empty() && !is_named {
            return limited(
                "names no reply address, and this broker's messages have none of their own",
                "set `request.reply_to`, or name the convention in a route that has one `reply`",
            );
        }
        let read = [
            (true, "requests"),
            (!request.one_way.is_empty(), "one-way messages"),
            (!request.operation.is_empty(), "operations"),
            (!reply.error.is_empty(), "errors"),
            (!reply.progress.is_empty(), "progress replies"),
        ];
        let read: Vec<&str> = read.iter().filter(|(is_read, _)| *is_read).map(|it| it.1).collect();
        let source = if convention.reads_body() { "headers and bodies" } else { "headers" };
        Check::ok("convention", format!("{name} reads {} from {source}", read.join(", ")))
    };
    let calls = rules.conventions.iter().map(|convention| check(convention));
    calls.chain(config.dead_letter_conventions.iter().map(dead_letter_convention)).collect()
}

fn dead_letter_convention(declared: &Declared) -> Check {
    let name = &declared.name;
    match Vec::from_iter(declared.holders()).join(", ") {
        holders if holders.is_empty() => {
            Check::ok("convention", format!("{name} reads dead letters"))
        }
        holders => {
            Check::ok("convention", format!("{name} reads dead letters, and lists {holders}"))
        }
    }
}
