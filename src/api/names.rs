//! Checks the broker and the route that a caller names. A name that matches nothing is an error,
//! since an empty answer would read as "all is well".

use axum::http::StatusCode;

use super::{Agent, Problem};
use crate::model::glob::Glob;
use crate::model::text::alternatives;
use crate::query::snapshot::Depth;

/// A request address, or a pattern of them.
#[derive(Clone)]
pub struct RouteChoice {
    pub text: String,
    pub pattern: Option<Glob>,
}

impl RouteChoice {
    pub fn matches(&self, address: &str) -> bool {
        self.pattern.as_ref().map_or(self.text == address, |pattern| pattern.matches(address))
    }
}

pub fn no_such_route<'a>(typed: &str, routes: impl IntoIterator<Item = &'a str>) -> Problem {
    let remedy = match alternatives(typed, routes) {
        names if names.is_empty() => {
            "there is no route yet, and `brokerscope stats` says why".to_owned()
        }
        names => format!("give a whole name or a pattern with *; the routes are {names}"),
    };
    Problem::new(StatusCode::NOT_FOUND, format!("{typed:?} is not a route; {remedy}"))
}

impl Agent {
    /// Accepts a broker that any member watches, or that stored flows belong to.
    pub(super) async fn check_broker(&self, name: Option<&str>) -> Result<(), Problem> {
        let Some(name) = name else { return Ok(()) };
        if self.broker(name).is_ok() || self.lister_of(name).is_some() {
            return Ok(());
        }
        let (routes, _) = self.queries.route_names().await?;
        routes
            .iter()
            .any(|route| *route.broker == *name)
            .then_some(())
            .ok_or_else(|| self.no_such_broker(name))
    }

    /// Accepts a route that has been traced or is declared, and any address that a broker has.
    pub(super) async fn choose_route(
        &self,
        broker: Option<&str>,
        typed: Option<&str>,
    ) -> Result<Option<RouteChoice>, Problem> {
        let Some(typed) = typed.filter(|it| !it.trim().is_empty()) else { return Ok(None) };
        let is_wanted = |name: &str| broker.is_none_or(|wanted| wanted == name);
        let (mut routes, partial_result) = self.queries.route_names().await?;
        routes.retain(|route| is_wanted(&route.broker));
        let routes = || routes.iter().map(|route| &*route.address);
        // A name can itself have spaces or wildcards.
        if let Some(name) =
            [typed, typed.trim()].into_iter().find(|name| routes().any(|it| it == *name))
        {
            return Ok(Some(RouteChoice { text: name.to_owned(), pattern: None }));
        }
        let text = typed.trim();
        let pattern = Some(Glob::new(text)).filter(|glob| glob.literal().is_none());
        let choice = RouteChoice { text: text.to_owned(), pattern };
        if partial_result.partial || text == "*" || routes().any(|it| choice.matches(it)) {
            return Ok(Some(choice));
        }
        let cluster_snapshot = self.queries.cluster_snapshot(Depth::Queues).await;
        let mut brokers = cluster_snapshot.brokers.iter().filter(|it| is_wanted(&it.config.name));
        let exists = brokers.any(|broker| {
            let views = broker.current_views();
            let mut addresses = views.iter().flat_map(|(_, view)| view.snapshot.addresses.keys());
            broker.config.routes.get().rule_for(text).is_some()
                || addresses.any(|it| choice.matches(it))
        });
        if exists { Ok(Some(choice)) } else { Err(no_such_route(text, routes())) }
    }
}
