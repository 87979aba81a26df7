//! Flows as they happen. The script fills the table from the templates.

use axum::extract::State as Shared;
use axum::extract::ws::WebSocketUpgrade;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use maud::html;
use strum::IntoEnumIterator;

use super::flows;
use crate::api::problem::Query;
use crate::api::{self, Problem};
use crate::console::frame::{Outcome, Page};
use crate::console::link::Link;
use crate::console::request::{Visit, Visitor};
use crate::console::session::Source;
use crate::console::{Console, parts};
use crate::model::State;

pub async fn show(visit: Visit) -> Outcome {
    api::flows::states(visit.get("state"))?;
    let headings = ["Sent", "Route", "State", ">Latency", "Correlation or message id"];
    let content = html! {
        h1 { "Live" }
        form.filters {
            (parts::field(&visit, "Route", "route", "any"))
            (flows::state_choice(&visit))
            button { "Filter" }
            button #pause type="button" aria-pressed="false" hidden { "Pause" }
        }
        p.muted #feed-status role="status" { "This page needs JavaScript." }
        div #feed data-source=(visit.pass_on(Link::to("/live/feed"), &["route", "state"])) {
            (parts::table("Live flows", &headings, html! {}))
        }
        (parts::empty(html! { "No flow has come since this page was opened. " a href="/" { "The overview" } " says how many requests are seen, and how to see more." }))
        template #row { tr { td { a {} } td.text { bdi {} } td {} td.n {} td.text.long.id { bdi {} } } }
        @for state in State::iter() { template id=(state) { (parts::state(state)) } }
    };
    Ok(Page::new("/live", "Live", content).into())
}

/// The API's feed, for a browser that has a cookie and cannot send a token.
pub async fn feed(
    Shared(console): Shared<Console>,
    selection: Query<api::live::Selection>,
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
    api::live::feed(Shared(agent), selection, upgrade).await
}
