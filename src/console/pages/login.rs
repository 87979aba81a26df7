//! Signing in with a token, and out.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Redirect};
use maud::html;

use crate::api::Problem;
use crate::clock;
use crate::config::Secret;
use crate::console::frame::{Outcome, Page, Reply};
use crate::console::link::Link;
use crate::console::request::{Visit, Visitor};
use crate::console::{parts, session};

pub async fn show(visit: Visit) -> Outcome {
    let agent = &visit.config().agent;
    if agent.tokens.get().is_empty() {
        return Ok(Link::to("/").into());
    }
    Ok(form(next(&visit), None).into())
}

/// Shows the sign-in form in place of a page that the visitor may not read.
pub fn demand(visit: &Visitor, problem: Problem) -> Outcome {
    if problem.status != StatusCode::UNAUTHORIZED {
        return Err(problem);
    }
    let next = if visit.is_form() { Link::to("/") } else { visit.here() };
    let ended =
        Problem::new(StatusCode::UNAUTHORIZED, "nothing was done, as you are not signed in");
    Ok(form(&next.to_string(), Some(&ended).filter(|_| visit.is_form()))
        .failing(Some(&problem))
        .into())
}

pub async fn sign_in(visit: Visit) -> Outcome {
    let agent = &visit.config().agent;
    let offered = visit.get("token").unwrap_or_default().trim();
    match agent.tokens.get().all().find(|token| token.matches(offered)) {
        Some(token) => Ok(set_cookie(&visit, Some(token), next(&visit))),
        None => {
            let wrong =
                Problem::new(StatusCode::UNAUTHORIZED, "That is not a token of this agent.");
            Ok(form(next(&visit), Some(&wrong)).failing(Some(&wrong)).into())
        }
    }
}

pub async fn sign_out(visit: Visit) -> Outcome {
    if let Some(session) = visit.session.clone() {
        visit.console.sign_outs.add(session.id, session.ends).await;
    }
    Ok(set_cookie(&visit, None, "/"))
}

fn set_cookie(visit: &Visitor, token: Option<&Secret>, next: &str) -> Reply {
    let base_path = &visit.config().agent.serving.base_path;
    let cookie = session::cookie(token, &visit.request.headers, base_path, clock::now());
    Reply::Other(
        ([(header::SET_COOKIE, cookie)], Redirect::to(&Link::to(next).public())).into_response(),
    )
}

fn next(visit: &Visitor) -> &str {
    visit.get("next").filter(|path| is_own_path(path)).unwrap_or("/")
}

/// Whether a redirect to `path` stays on this site. Browsers read `//host` and `/\host` as another
/// site, and ignore tabs and line ends.
pub fn is_own_path(path: &str) -> bool {
    path.starts_with('/')
        && !path.starts_with("//")
        && path.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\')
}

fn form(next: &str, problem: Option<&Problem>) -> Page {
    let content = html! {
        form.card.stack.narrow method="post" action=(Link::to("/login").with("next", next)) {
            h1 { "Sign in" }
            (parts::problem(problem))
            label { "Token" input type="password" name="token" required autofocus autocomplete="current-password"; }
            button.primary { "Sign in" }
            p.muted {
                code { "agent.token" } " lets you read. " code { "agent.admin_token" }
                " also lets you tap, send and repair."
            }
        }
    };
    Page::new("", "Sign in", content)
}

#[cfg(test)]
mod tests {
    #[test]
    fn signing_in_leads_to_no_other_site() {
        assert!(super::is_own_path("/flows?route=a%2Fb"));
        for path in ["//a.test", "/\\a.test", "/\t/a.test", "https://a.test", "/é"] {
            assert!(!super::is_own_path(path), "{path}");
        }
    }
}
