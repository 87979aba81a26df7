//! The `[[convention]]` sections, in which users describe their own frameworks.

use std::sync::Arc;

use anyhow::Result;
use serde::Deserialize;

use super::error::{invalid, require};
use crate::model::conventions::Broker;
use crate::model::conventions::calls::{Convention, Definition, OneOrMany, ReplyKeys, RequestKeys};

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Section {
    name: String,
    #[serde(default)]
    brokers: OneOrMany<Broker>,
    request: Option<RequestKeys>,
    reply: Option<ReplyKeys>,
}

#[derive(Debug, Default)]
pub struct Conventions {
    calls: Vec<Arc<Convention>>,
}

impl Conventions {
    pub fn for_calls(&self, broker: Broker) -> Vec<Arc<Convention>> {
        self.calls.iter().filter(|convention| convention.applies_to(broker)).cloned().collect()
    }
}

pub fn resolve(sections: Vec<Section>) -> Result<Conventions> {
    let mut conventions = Conventions::default();
    let mut names = Vec::new();
    for (index, section) in sections.into_iter().enumerate() {
        let key = |key: &str| format!("convention[{index}].{key}");
        let Section { name, brokers, request, reply } = section;
        let name = name.trim().to_lowercase();
        require!(!name.is_empty(), key("name"), "give the convention a name, such as \"acme-rpc\"");
        require!(
            !names.contains(&name),
            key("name"),
            "two conventions are called {name:?}: give each its own `name`"
        );
        names.push(name.clone());

        require!(
            request.is_some() || reply.is_some(),
            key("request"),
            "the convention describes nothing: add a [convention.request] section"
        );
        let (request, reply) = (request.unwrap_or_default(), reply.unwrap_or_default());
        let convention = Convention::new(Definition { name: name.into(), brokers, request, reply })
            .map_err(|(name, problem)| invalid!(key(name), "{problem}"))?;
        conventions.calls.push(convention.into());
    }
    Ok(conventions)
}
