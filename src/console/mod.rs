//! The web console, rendered on the server.
//!
//! Pages call the API's router in process with the visitor's credentials, so they can show and do
//! nothing that the visitor's token could not. A form is accepted only from the console's own
//! pages, and every response has a content security policy that allows no inline script.

mod charts;
mod figures;
mod frame;
mod link;
mod pages;
mod parts;
mod request;
mod session;
mod submissions;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter, get, on};
use axum::{Router, middleware};
use tower::ServiceExt;

use self::frame::{Outcome, Reply};
use self::link::{BASE_PATH, Link};
use self::pages::*;
use self::request::{Visit, Visitor};
use self::submissions::Submissions;
use crate::api::repair_views::Sent;
use crate::api::{Agent, Problem, SignOuts};
use crate::clock;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

const GET: MethodFilter = MethodFilter::GET;
const POST: MethodFilter = MethodFilter::POST;

#[derive(Clone)]
pub struct Console {
    agent: Arc<Agent>,
    api: Router,
    sign_outs: Arc<SignOuts>,
    sends: Arc<Submissions<Arc<Sent>>>,
    starts: Arc<Submissions<()>>,
}

/// Serves the pages, and leaves every other path to `api`.
pub fn router(agent: Arc<Agent>, api: Router, sign_outs: Arc<SignOuts>) -> Router {
    let (sends, starts) = (Submissions::since(clock::now()), Submissions::since(clock::now()));
    let console =
        Console { agent, api, sign_outs, sends: Arc::new(sends), starts: Arc::new(starts) };
    Router::new()
        .route("/", page(GET, overview::show))
        .route("/map", page(GET, map::show))
        .route("/route", page(GET, route::show))
        .route("/taps/start", page(POST, taps::start))
        .route("/taps/stop", page(POST, taps::stop))
        .route("/flows", page(GET, flows::list))
        .route("/flows/{id}", page(GET, flow::show))
        .route("/search", page(GET, flows::search))
        .route("/live", page(GET, live::show))
        .route("/live/feed", get(live::feed))
        .route("/queues", page(GET, queues::list))
        .route("/queue", page(GET, queue::show).merge(page(POST, queue::turn_page)))
        .route("/message", page(GET, message::show))
        .route("/download", page(GET, message::download))
        .route("/export", page(GET, queue::export))
        .route("/scans", page(GET, queue::scans))
        .route("/edit", page(GET, edit::show).merge(page(POST, edit::plan)))
        .route("/send", page(GET, send::show).merge(page(POST, send::send)))
        .route("/dlq", page(GET, dead_letters::list))
        .route("/dlq/groups", page(GET, dead_letters::groups))
        .route("/jobs", page(GET, jobs::list).merge(page(POST, planner::plan)))
        .route("/jobs/{id}", page(GET, job::show).merge(page(POST, job::act)))
        .route("/archive", page(GET, job::archive))
        .route("/audit", page(GET, audit::list))
        .route("/topology", page(GET, topology::show))
        .route("/login", open_page(GET, login::show).merge(open_page(POST, login::sign_in)))
        .route("/logout", open_page(POST, login::sign_out))
        .route("/console.css", asset("text/css", frame::STYLE))
        .route("/console.js", asset("text/javascript", frame::SCRIPT))
        .route("/icon.svg", asset("image/svg+xml", include_str!("assets/icon.svg")))
        .layer(middleware::map_response(harden))
        .fallback(api_or_missing_page)
        .with_state(console)
}

/// A browser that asks for a path that nothing serves gets a page, and not the API's JSON.
async fn api_or_missing_page(State(console): State<Console>, request: Request) -> Response {
    let accept = request.headers().get(header::ACCEPT).and_then(|it| it.to_str().ok());
    let wants_page = accept.is_some_and(|it| it.contains("text/html"))
        && !request.uri().path().starts_with("/api/");
    let (parts, body) = request.into_parts();
    let asked = wants_page.then(|| Request::from_parts(parts.clone(), Default::default()));
    let response =
        console.api.clone().oneshot(Request::from_parts(parts, body)).await.into_response();
    match asked.filter(|_| response.status() == StatusCode::NOT_FOUND) {
        Some(asked) => harden(respond(console, asked, missing_page).await).await,
        None => response,
    }
}

async fn missing_page(visit: Visit) -> Outcome {
    let uri = &visit.request.uri;
    match uri.path().strip_suffix('/').filter(|path| login::is_own_path(path)) {
        Some(path) => Ok(Link::to(
            path.to_owned() + &uri.query().map(|it| format!("?{it}")).unwrap_or_default(),
        )
        .into()),
        None => Err(Problem::new(StatusCode::NOT_FOUND, "there is no such page")),
    }
}

/// A page that needs read access, and admin access for a form. A visitor without a valid token is
/// asked to sign in.
fn page<Rendered>(method: MethodFilter, render: fn(Visit) -> Rendered) -> MethodRouter<Console>
where
    Rendered: Future<Output = Outcome> + Send + 'static,
{
    open_page(method, move |visit: Visit| async move {
        match visit.check_reader() {
            Ok(()) if visit.is_form() && !visit.may_change() => {
                let detail = "nothing was changed: this needs the admin token; sign in with that";
                Err(Problem::new(StatusCode::FORBIDDEN, detail))
            }
            Ok(()) => render(visit).await,
            Err(problem) => login::demand(&visit, problem),
        }
    })
}

/// A page that needs no sign-in.
fn open_page<Rendered>(
    method: MethodFilter,
    render: impl FnOnce(Visit) -> Rendered + Clone + Send + Sync + 'static,
) -> MethodRouter<Console>
where
    Rendered: Future<Output = Outcome> + Send + 'static,
{
    on(method, move |State(console): State<Console>, request: Request| {
        respond(console, request, render)
    })
}

/// Reads the form, if any, and puts what `render` makes in the common frame.
async fn respond<Rendered: Future<Output = Outcome>>(
    console: Console,
    request: Request,
    render: impl FnOnce(Visit) -> Rendered,
) -> Response {
    let base_path = console.agent.config.agent.serving.base_path.as_str().into();
    let (parts, body) = request.into_parts();
    let mut visitor = Visitor::new(console, parts);
    let read = visitor.read_form(body).await;
    let visit = Arc::new(visitor);
    let rendered = async move {
        let outcome = match read {
            Ok(()) => render(visit.clone()).await,
            Err(problem) => Err(problem),
        };
        match outcome.unwrap_or_else(|problem| frame::failure(&problem).into()) {
            Reply::Page(page) => frame::wrap_page(page, &visit),
            Reply::Other(response) => response,
        }
    };
    BASE_PATH.scope(base_path, rendered).await
}

fn asset(kind: &'static str, text: &'static str) -> MethodRouter<Console> {
    let headers = [(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "max-age=86400")];
    get(async move || (headers, text).into_response())
}

async fn harden(mut response: Response) -> Response {
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // With no referrer at all, browsers would send forms with `Origin: null`.
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
