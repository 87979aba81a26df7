//! What surrounds every page.

use std::sync::LazyLock;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use maud::{DOCTYPE, Markup, html};

use super::link::Link;
use super::parts::{self, Tone};
use super::request::Visitor;
use super::{charts, figures};
use crate::api::Problem;
use crate::clock;
use crate::model::ids::hash;
use crate::model::text::printable;

pub const STYLE: &str = include_str!("assets/console.css");
pub const SCRIPT: &str = include_str!("assets/console.js");

/// A hash of the assets, added to their URLs so that browsers fetch them again after an upgrade.
static ASSET_HASH: LazyLock<u64> =
    LazyLock::new(|| hash(hash(0, STYLE.as_bytes()), SCRIPT.as_bytes()));

const SECTIONS: [(&str, &str); 9] = [
    ("/", "Overview"),
    ("/map", "Map"),
    ("/flows", "Flows"),
    ("/live", "Live"),
    ("/queues", "Queues"),
    ("/dlq", "Dead letters"),
    ("/jobs", "Jobs"),
    ("/audit", "Audit"),
    ("/topology", "Topology"),
];

pub type Outcome = Result<Reply, Problem>;

pub enum Reply {
    Page(Page),
    Other(Response),
}

pub struct Page {
    /// The path of the page's entry in the menu.
    section: &'static str,
    title: String,
    content: Markup,
    status: StatusCode,
    refresh_seconds: Option<u32>,
}

impl Page {
    pub fn new(section: &'static str, title: &str, content: Markup) -> Self {
        let title = printable(title);
        Self { section, title, content, status: StatusCode::OK, refresh_seconds: None }
    }

    /// Makes the page refresh itself. Use this only for a page that makes no call to a broker.
    pub fn refreshed_every(self, seconds: u32) -> Self {
        Self { refresh_seconds: Some(seconds), ..self }
    }

    /// Gives the page the HTTP status of the problem that it shows, if any.
    pub fn failing(self, problem: Option<&Problem>) -> Self {
        let status = problem.and_then(|problem| StatusCode::from_u16(problem.status).ok());
        Self { status: status.unwrap_or(self.status), ..self }
    }
}

impl From<Page> for Reply {
    fn from(page: Page) -> Self {
        Self::Page(page)
    }
}

impl From<Link> for Reply {
    fn from(link: Link) -> Self {
        Self::Other(Redirect::to(&link.public()).into_response())
    }
}

pub fn failure(problem: &Problem) -> Page {
    let content = html! {
        h1 { (problem.title) }
        (parts::problem(Some(problem)))
        p { a href=(Link::to("/")) { "Back to the overview" } }
    };
    Page::new("", &problem.title, content).failing(Some(problem))
}

pub fn wrap_page(page: Page, visit: &Visitor) -> Response {
    let may_read = visit.check_reader().is_ok();
    let refresh = page.refresh_seconds.filter(|_| !visit.is_form());
    let document = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (page.title) " · brokerscope" }
                link rel="icon" href=(Link::to("/icon.svg"));
                link rel="stylesheet" href=(Link::to("/console.css").with("v", *ASSET_HASH));
                script src=(Link::to("/console.js").with("v", *ASSET_HASH)) {}
            }
            body {
                a.skip href="#content" { "Skip to the content" }
                header.top {
                    a.brand href=(Link::to("/")) { img src=(Link::to("/icon.svg")) alt="" width="22" height="22"; "brokerscope" }
                    @if may_read { (menu(page.section, visit)) }
                    div.tools {
                        button #theme type="button" hidden { "Theme" }
                        @if may_read { (account(visit)) }
                    }
                }
                div #stale role="alert" hidden {
                    (parts::notice(Tone::Bad, html! { "This page is out of date: " span #cause {} }))
                }
                div #scan role="status" data-source=(Link::to("/scans")) hidden {
                    (parts::notice(Tone::Busy, html! {
                        div.row { span {} progress aria-label="Progress" {} button type="button" { "Cancel" } }
                    }))
                }
                main #content data-refresh=[refresh] { (page.content) }
                @if may_read {
                    footer {
                        span { (figures::name(&visit.config().agent.name)) " · version " (env!("CARGO_PKG_VERSION")) }
                        span #age { "As of " (figures::time(&clock::now().to_iso())) ". All times are in UTC." }
                        @if refresh.is_some() {
                            button #pause type="button" aria-pressed="false" hidden { "Pause updates" }
                        }
                    }
                }
                (charts::patterns())
            }
        }
    };
    (page.status, document).into_response()
}

fn menu(current: &str, visit: &Visitor) -> Markup {
    html! {
        nav aria-label="Sections" {
            @for (path, name) in SECTIONS {
                a href=(Link::to(path)) aria-current=[(path == current).then_some("page")] { (name) }
            }
        }
        form role="search" action=(Link::to("/search")) {
            input #search type="search" name="q" value=[visit.get("q")] required
                aria-label="Find a flow by its correlation, message or trace id"
                placeholder="Correlation, message or trace id";
        }
    }
}

fn account(visit: &Visitor) -> Markup {
    html! {
        @if !visit.may_change() { (parts::badge(Tone::Plain, "Read only")) }
        @if visit.session.is_some() {
            form method="post" action=(Link::to("/logout")) { button { "Sign out" } }
        } @else if !visit.may_change() {
            a.button href=(Link::to("/login").with("next", visit.here())) { "Sign in" }
        }
    }
}
