//! Which events of the live feed a client wants.

use crate::api::Agent;
use crate::api::views::Flow;
use crate::api::views::LiveEvent;
use crate::model::State;
use crate::model::glob::Glob;
use crate::store::Transition;
use serde::Deserialize;
use serde::Serialize;

#[derive(Clone, Serialize, Deserialize)]
pub struct LiveFilter {
    pub route: Option<String>,
    /// An empty list matches every state.
    pub states: Vec<State>,
    /// Set if `route` is a pattern.
    #[serde(default)]
    pub pattern: Option<Glob>,
}

impl LiveFilter {
    /// Returns the wanted events of one commit, as JSON. `Err` holds a number of missed commits,
    /// and gives one `Lagged` event.
    pub fn events(&self, agent: &Agent, commit: Result<&[Transition], u64>) -> Vec<String> {
        let is_wanted = |Transition { flow, .. }: &&Transition| {
            (self.states.is_empty() || self.states.contains(&flow.state))
                && match (&self.pattern, flow.request_address.as_deref()) {
                    (Some(pattern), Some(address)) => pattern.matches(address),
                    (_, address) => self.route.is_none() || self.route.as_deref() == address,
                }
        };
        let flows = commit.unwrap_or_default().iter().filter(is_wanted).map(|it| LiveEvent::Flow {
            flow: Box::new(Flow::new(&agent.config.brokers[it.broker].name, &it.flow)),
        });
        let events = flows.chain(commit.err().map(|commits| LiveEvent::Lagged { commits }));
        events.filter_map(|event| serde_json::to_string(&event).ok()).collect()
    }
}
