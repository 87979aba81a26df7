//! Gives a running agent the routes and the credentials of settings that were read afresh.

use anyhow::{Context, Result};

use super::error::require;
use super::{BrokerConfig, BrokerKind, Config, Live, Login, NodeConfig};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Reloaded {
    /// What is in force now.
    pub applied: Vec<String>,
    /// What differs, and changes only at the next start.
    pub deferred: Vec<String>,
}

impl Config {
    /// Changes nothing if it returns an error.
    pub fn reload(&self, fresh: &Self) -> Result<Reloaded> {
        let has_token = !fresh.agent.tokens.get().is_empty();
        require!(
            has_token || self.agent.listen.ip().is_loopback(),
            "agent.token",
            "the agent listens on {} until it restarts, so it needs a token: keep one",
            self.agent.listen
        );
        for broker in fresh.brokers.iter().filter(|broker| broker.tls != Default::default()) {
            broker.tls.client_config().with_context(|| format!("broker {}: tls", broker.name))?;
        }

        let mut reloaded = Reloaded::default();
        let mut note =
            |is_changed: bool, what: String| reloaded.applied.extend(is_changed.then_some(what));
        note(self.agent.tokens.set(fresh.agent.tokens.get()), "the tokens".into());
        for broker in &self.brokers {
            let Some(new) = fresh.brokers.iter().find(|it| it.name == broker.name) else {
                continue;
            };
            broker.interpreter.set_rules(&new.routes.get());
            note(
                broker.routes.set(new.routes.get()),
                format!("the routes of broker {}", broker.name),
            );
            note(broker.adopt_logins(new), format!("the login of broker {}", broker.name));
        }
        let safety = |it: &Self| (it.bulk_cap, it.max_archive_size, it.brokers[0].management_rate);
        let sections = [
            ("[agent]", self.agent == fresh.agent),
            ("[otlp]", self.otlp == fresh.otlp),
            ("[console]", self.console == fresh.console),
            ("[safety]", safety(self) == safety(fresh)),
            ("[cluster]", self.cluster == fresh.cluster),
            ("[[broker]]", self.brokers == fresh.brokers),
        ];
        reloaded
            .deferred
            .extend(sections.iter().filter(|it| !it.1).map(|(name, _)| (*name).to_owned()));
        Ok(reloaded)
    }
}

impl BrokerConfig {
    /// Each login, with the place that it is for.
    fn logins(&self) -> Vec<(String, &Live<Login>)> {
        let (nodes, consoles): (Vec<&NodeConfig>, _) = match &self.kind {
            BrokerKind::Artemis => (self.nodes.iter().collect(), &[][..]),
            BrokerKind::RabbitMq(it) => {
                (it.nodes.iter().chain(&it.streams).collect(), &it.management[..])
            }
            BrokerKind::Kafka(it) => (it.nodes.iter().collect(), &[][..]),
        };
        let consoles = nodes.iter().filter_map(|node| node.management.as_ref()).chain(consoles);
        let of_nodes = nodes.iter().map(|node| (node.endpoint.to_string(), &node.login));
        of_nodes.chain(consoles.map(|(url, login)| (url.to_string(), login))).collect()
    }

    /// A password is never sent to a place that it was not given for. Returns whether any changed.
    fn adopt_logins(&self, fresh: &Self) -> bool {
        let new = fresh.logins();
        let mut has_changed = false;
        for (place, login) in self.logins() {
            let same_place = new.iter().find(|(other, _)| *other == place);
            has_changed |= same_place.is_some_and(|(_, new)| login.set(new.get()));
        }
        has_changed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Secret;

    #[test]
    fn routes_and_logins_change_at_once_and_the_rest_is_named() {
        for scheme in ["tcp", "amqp", "kafka"] {
            let config = |login: &str, rest: &str| {
                Config::from_text(&format!("[[broker]]\nurls = '{scheme}://{login}'\n{rest}"))
            };
            let running = config("u:old@a", "");
            let in_adapter = running.brokers[0].clone();
            assert_eq!(running.reload(&config("u:old@a", "")).unwrap(), Reloaded::default());

            let rest = "route = [{ request = 'orders', correlation_header = 'x' }]\n[agent]\nretention = '1h'";
            let Reloaded { applied, deferred } = running.reload(&config("v:new@a", rest)).unwrap();
            assert_eq!(applied, ["the routes of broker main", "the login of broker main"]);
            assert_eq!(deferred, ["[agent]"]);
            assert!(
                !in_adapter.routes.get().discovers()
                    && in_adapter.interpreter.has_custom_correlation()
            );

            let elsewhere = running.reload(&config("w:other@b", rest)).unwrap();
            assert_eq!(elsewhere.deferred, ["[agent]", "[[broker]]"]);
            let new = Login::new(Some("v".into()), Some(Secret::new("new")));
            assert!(in_adapter.logins().iter().all(|(_, login)| *login.get() == new));
        }
    }

    #[test]
    fn an_agent_that_other_machines_reach_keeps_a_token() {
        let running = Config::from_text(
            "agent = { listen = '0.0.0.0:1', token = 't' }\n[[broker]]\nurls = 'tcp://a'",
        );
        let refusal =
            running.reload(&Config::from_text("[[broker]]\nurls = 'tcp://a'")).unwrap_err();
        assert!(
            format!("{refusal:#}").contains("needs a token")
                && !running.agent.tokens.get().is_empty()
        );
    }
}
