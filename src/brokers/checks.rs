//! What `doctor` and `cleanup` report of a node.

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
