//! The `[[convention]]` sections, in which users describe their own frameworks.

use std::sync::Arc;

use anyhow::Result;
use serde::Deserialize;

use super::error::{invalid, require};
use crate::model::conventions::Broker;
use crate::model::conventions::calls::{Convention, Definition, OneOrMany, ReplyKeys, RequestKeys};
use crate::model::conventions::dead_letters::Declared;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Section {
    name: String,
    #[serde(default)]
    brokers: OneOrMany<Broker>,
    request: Option<RequestKeys>,
    reply: Option<ReplyKeys>,
    dead_letter: Option<Declared>,
}

#[derive(Debug, Default)]
pub struct Conventions {
    calls: Vec<Arc<Convention>>,
    dead_letters: Vec<Declared>,
}

impl Conventions {
    pub fn for_calls(&self, broker: Broker) -> Vec<Arc<Convention>> {
        self.calls.iter().filter(|convention| convention.applies_to(broker)).cloned().collect()
    }

    pub fn for_dead_letters(&self, broker: Broker) -> Arc<[Declared]> {
        self.dead_letters.iter().filter(|it| it.broker() == broker).cloned().collect()
    }
}

pub fn resolve(sections: Vec<Section>) -> Result<Conventions> {
    let mut conventions = Conventions::default();
    let mut names = Vec::new();
    for (index, section) in sections.into_iter().enumerate() {
        let key = |key: &str| format!("convention[{index}].{key}");
        let Section { name, brokers, request, reply, dead_letter } = section;
        let name = name.trim().to_lowercase();
        require!(!name.is_empty(), key("name"), "give the convention a name, such as \"acme-rpc\"");
        require!(
            !names.contains(&name),
            key("name"),
            "two conventions are called {name:?}: give each its own `name`"
        );
        names.push(name.clone());

        let has_calls = request.is_some() || reply.is_some();
        require!(
            has_calls || dead_letter.is_some(),
            key("request"),
            "the convention describes nothing: add a [convention.request] or [convention.dead_letter] section"
        );
        if let Some(mut declared) = dead_letter {
            declared.check().map_err(|(name, problem)| {
                invalid!(key(&format!("dead_letter.{name}")), "{problem}")
            })?;
            let broker = declared.broker();
            require!(
                brokers.is_empty() || brokers.contains(&broker),
                key("brokers"),
                "[convention.dead_letter] describes dead letters on {broker}: add that here, or give the section a convention of its own"
            );
            declared.name = name.as_str().into();
            conventions.dead_letters.push(declared);
        }
        if !has_calls {
            continue;
        }
        let (request, reply) = (request.unwrap_or_default(), reply.unwrap_or_default());
        let convention = Convention::new(Definition { name: name.into(), brokers, request, reply })
            .map_err(|(name, problem)| invalid!(key(name), "{problem}"))?;
        conventions.calls.push(convention.into());
    }
    Ok(conventions)
}
