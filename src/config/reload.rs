//! Applies the routes and credentials of freshly read settings to a running agent.

use anyhow::{Context, Result};

use super::error::require;
use super::{BrokerConfig, BrokerKind, Config, Live, Login, LoginMethod, NodeConfig, TokenSource};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Reloaded {
    /// The changes that have taken effect.
    pub applied: Vec<String>,
    /// The sections with changes that take effect only at the next start.
    pub deferred: Vec<String>,
}

impl Config {
    /// Takes the tokens, routes and logins from `fresh`. Changes nothing if it returns an error.
    pub fn reload(&self, fresh: &Self) -> Result<Reloaded> {
        let has_token = !fresh.agent.tokens.get().is_empty();
        require!(
            has_token || self.agent.serving.listen.ip().is_loopback(),
            "agent.token",
            "the agent listens on {} until it restarts, so it needs a token: keep one",
            self.agent.serving.listen
        );
        for broker in fresh.brokers.iter().filter(|broker| broker.tls != Default::default()) {
            broker.tls.client_config().with_context(|| format!("broker {}: tls", broker.name))?;
        }

        let mut reloaded = Reloaded::default();
        let mut note = |is_changed: bool, what: String| {
            if is_changed {
                reloaded.applied.push(what);
            }
        };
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
    /// Each login, with the endpoint or management URL that it is for.
    fn logins(&self) -> Vec<(String, &Live<Login>)> {
        let (nodes, management): (Vec<&NodeConfig>, _) = match &self.kind {
            BrokerKind::Artemis => (self.nodes.iter().collect(), &[][..]),
            BrokerKind::RabbitMq(it) => {
                (it.nodes.iter().chain(&it.streams).collect(), &it.management[..])
            }
            BrokerKind::Kafka(it) => (it.nodes.iter().collect(), &[][..]),
        };
        let management = nodes.iter().filter_map(|node| node.management.as_ref()).chain(management);
        let of_nodes = nodes.iter().map(|node| (node.endpoint.to_string(), &node.login));
        of_nodes.chain(management.map(|(url, login)| (url.to_string(), login))).collect()
    }

    fn token_source(&self) -> Option<&Live<TokenSource>> {
        match &self.kind {
            BrokerKind::Artemis => None,
            BrokerKind::RabbitMq(it) => it.tokens.as_ref(),
            BrokerKind::Kafka(it) => it.sasl.as_ref()?.tokens.as_ref(),
        }
    }

    /// Takes the logins of `fresh` for the endpoints that both settings list, so that a password is
    /// never sent to an endpoint that it was not given for. An adapter is set up for one method of
    /// login, so a change of method is left for the next start. Returns whether any login changed.
    fn adopt_logins(&self, fresh: &Self) -> bool {
        let new = fresh.logins();
        let mut has_changed = false;
        let mut keeps_token_endpoints = true;
        for (endpoint, login) in self.logins() {
            let method = login.get().method;
            match new.iter().find(|(other, new)| *other == endpoint && new.get().method == method) {
                Some((_, new)) => has_changed |= login.set(new.get()),
                None => keeps_token_endpoints &= method != LoginMethod::Token,
            }
        }
        if let (Some(source), Some(new)) = (self.token_source(), fresh.token_source()) {
            has_changed |= keeps_token_endpoints && source.set(new.get());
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
    fn a_token_source_changes_at_once_unless_the_endpoint_or_the_method_changes_too() {
        for scheme in ["amqp", "kafka"] {
            let config = |host: &str, login: &str| {
                Config::from_text(&format!("[[broker]]\nurls = '{scheme}://{host}'\n{login}"))
            };
            let running = config("a", "oauth.token_file = 'old'");
            let source = running.brokers[0].token_source().unwrap().clone();
            for unfit in [config("b", "oauth.token_file = 'other'"), config("u:p@a", "")] {
                let Reloaded { applied, deferred } = running.reload(&unfit).unwrap();
                assert_eq!((applied, deferred), (vec![], vec!["[[broker]]".to_owned()]));
            }
            let reloaded = running.reload(&config("a", "oauth.token_file = 'new'")).unwrap();
            assert_eq!((reloaded.applied.len(), reloaded.deferred.len()), (1, 0));
            assert_eq!(*source.get(), TokenSource::File("new".into()));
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
