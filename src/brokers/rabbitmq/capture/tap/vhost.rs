//! A virtual host's settings, and how to switch its tracing without changing the others.
//!
//! The only call that switches tracing also writes the description, the tags and the default queue
//! type. How that call treats the default queue type differs from version to version.

use std::collections::BTreeMap;

use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::catalog::or_default;
use crate::brokers::rabbitmq::management::{Management, ManagementApi};
use crate::brokers::rabbitmq::permissions::quoted;
use crate::model::Name;
use crate::model::version::Version;

/// How the broker writes a setting that has no value.
const UNSET: &str = "undefined";

/// A virtual host, as one node reports it.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Vhost {
    pub name: String,
    pub tracing: bool,
    description: Json,
    tags: Json,
    /// From 4.0.5 this is the node's default where the virtual host has none of its own.
    default_queue_type: Json,
    #[serde(deserialize_with = "or_default")]
    pub cluster_state: BTreeMap<Name, String>,
}

impl Vhost {
    /// Lists all virtual hosts to find this one, as only an administrator may ask for one by name.
    pub async fn read(
        management_api: &ManagementApi,
        name: &str,
    ) -> Result<Option<Self>, BrokerError> {
        let all: Option<Vec<Self>> = management_api
            .call(Method::GET, &["vhosts"], &[("disable_stats", "true")], None)
            .await?;
        Ok(all.into_iter().flatten().find(|vhost| vhost.name == name))
    }

    /// The body of the `PUT` that changes only `tracing`.
    pub fn update(
        &self,
        version: Option<Version>,
        inherits_queue_type: bool,
        tracing: bool,
    ) -> Json {
        let mut body = json!({"tracing": tracing});
        if !self.description.is_null() {
            body["description"] = self.description.clone();
        }
        if is_set(&self.tags) {
            body["tags"] = self.tags.clone();
        }
        let is_kept_if_left_out =
            version.is_some_and(|it| it.is_at_least([4, 0])) && !overwrites_queue_type(version);
        if inherits_queue_type && takes_unset(version) {
            body["default_queue_type"] = UNSET.into();
        } else if is_set(&self.default_queue_type) && !is_kept_if_left_out {
            body["default_queue_type"] = self.default_queue_type.clone();
        }
        body
    }

    pub fn inheritance_error(&self) -> BrokerError {
        let name = quoted(&self.name);
        let queue_type = quoted(self.default_queue_type.as_str().unwrap_or("classic"));
        BrokerError::config(format!("virtual host {name} inherits its default queue type, and this version's API cannot turn tracing on without fixing that type for good")).with_remedy(format!("run `rabbitmqctl update_vhost_metadata {name} --default-queue-type {queue_type}`, \
             or PUT that `default_queue_type` with its description and tags to the management API's /api/vhosts/NAME, \
             or run `rabbitmqctl trace_on -p {name}` on each node for as long as you tap"))
    }
}

fn is_set(setting: &Json) -> bool {
    !setting.is_null() && setting != UNSET && setting != ""
}

/// Whether a `PUT` that leaves the default queue type out stores the node's default.
pub fn overwrites_queue_type(version: Option<Version>) -> bool {
    version.is_some_and(|version| version.is_at_least([4, 1, 1]))
}

/// Whether a `PUT` accepts [`UNSET`] as "no default queue type". Earlier versions would take the
/// word for a queue type, and later ones store the node's default.
fn takes_unset(version: Option<Version>) -> bool {
    version.is_some_and(|it| (Version([4, 2, 3])..=Version([4, 2, 7])).contains(&it))
}

/// Whether a virtual host that inherits its default queue type can still do so after a `PUT`.
pub fn keeps_inheritance(version: Option<Version>) -> bool {
    !overwrites_queue_type(version) || takes_unset(version)
}

/// Whether the virtual host has no default queue type of its own. Only the definitions show what is
/// stored. They are costly to export, so this is asked only when tracing is to be switched.
pub async fn inherits_queue_type(management: &Management) -> Result<bool, BrokerError> {
    let definitions: Json = management.list("definitions", &[("columns", "metadata")]).await?;
    Ok(!is_set(&definitions["metadata"]["default_queue_type"]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_is_sent_the_queue_type_that_leaves_the_stored_one_alone() {
        for (version, reported, inherits, sent) in [
            ("3.13.7", "quorum", false, json!("quorum")),
            ("3.13.7", UNSET, false, Json::Null),
            ("4.0.9", "classic", false, Json::Null),
            ("4.1.0", "quorum", false, Json::Null),
            ("4.1.1", "quorum", false, json!("quorum")),
            ("4.2.2", "classic", true, json!("classic")),
            ("4.2.5", "classic", true, json!(UNSET)),
            ("4.2.5", "classic", false, json!("classic")),
        ] {
            let vhost = Vhost { default_queue_type: reported.into(), ..Vhost::default() };
            let body = vhost.update(Version::parse(version), inherits, true);
            assert_eq!(body["default_queue_type"], sent, "{version} {reported}");
        }
        let versions = ["3.13.7", "4.1.0", "4.1.1", "4.2.2", "4.2.3", "4.2.7", "4.2.8", "4.3.0"];
        let keeping = versions.into_iter().filter(|it| keeps_inheritance(Version::parse(it)));
        assert_eq!(Vec::from_iter(keeping), ["3.13.7", "4.1.0", "4.2.3", "4.2.7"]);
    }
}
