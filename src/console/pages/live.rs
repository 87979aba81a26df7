//! Flows as they happen. The script fills the table from the templates.

use axum::extract::State as Shared;
use axum::extract::ws::WebSocketUpgrade;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use maud::{Markup, html};
use strum::IntoEnumIterator;

use super::flows;
use crate::api::problem::Query;
use crate::api::{self, Problem, access};
use crate::console::frame::{Outcome, Page};
use crate::console::link::Link;
use crate::console::request::{Visit, Visitor, credentials};
use crate::console::session::Source;
use crate::console::{Console, parts};
use crate::model::State;

pub async fn show(visit: Visit) -> Outcome {
    let problem =
        api::live::filter(&visit.console.agent, visit.get("route"), visit.get("state")).await.err();
    let content = html! {
        h1 { "Live" }
        form.filters {
            (parts::field(&visit, "Route", "route", "any"))
            (flows::state_choice(&visit))
            button { "Filter" }
            button #pause type="button" aria-pressed="false" hidden { "Pause" }
        }
        @if problem.is_some() { (parts::problem(problem.as_ref())) } @else { (table(&visit)) }
    };
    Ok(Page::new("/live", "Live", content).failing(problem.as_ref()).into())
}

fn table(visit: &Visitor) -> Markup {
    let headings = ["Sent", "Route", "State", ">Latency", "Correlation or message id"];
    html! {
        p.muted #feed-status role="status" { "This page needs JavaScript." }
        div #feed data-source=(visit.pass_on(Link::to("/live/feed"), &["route", "state"])) data-flows=(Link::to("/flows")) {
            (parts::table("Live flows", &headings, html! {}))
        }
        (parts::empty(html! { "No flow has come since this page was opened. " a href=(Link::to("/")) { "The overview" } " says how many requests are seen, and how to see more." }))
        template #row { tr { td { a {} } td.text { bdi {} } td {} td.n {} td.text.long.id { bdi {} } } }
        @for state in State::iter() { template id=(state) { (parts::state(state)) } }
    }
}

/// The API's feed, for a browser that has a cookie and cannot send a token.
pub async fn feed(
    Shared(console): Shared<Console>,
    Query(selection): Query<api::live::Selection>,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
    request: Parts,
) -> Result<Response, Problem> {
    let agent = console.agent.clone();
    let visitor = Visitor::new(console, request);
    visitor.check_reader()?;
    if visitor.source() != Source::Console {
        let detail = "this feed is for the console's own pages; programs should use /api/v1/live";
        return Err(Problem::new(StatusCode::FORBIDDEN, detail));
    }
    let Visitor { console, request, .. } = visitor;
    let may_read = Box::new(move || {
        let (credentials, _) = credentials(&console, &request.headers);
        access::check_reader(&console.agent.config.agent, &credentials).is_ok()
    });
    let client = api::live::Client { may_read, heartbeat: Some(r#"{"type":"heartbeat"}"#) };
    api::live::open(agent, selection, client, upgrade).await
}
