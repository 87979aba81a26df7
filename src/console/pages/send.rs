//! Sending one message to a queue.

use std::sync::Arc;

use axum::http::Method;
use maud::{Markup, html};

use crate::api::Problem;
use crate::api::repair_views::Sent;
use crate::console::figures::name;
use crate::console::frame::{Outcome, Page};
use crate::console::link::Link;
use crate::console::pages::place::Place;
use crate::console::parts::{self, Tone};
use crate::console::request::{Visit, Visitor};
use crate::console::submissions::{self, Submitted};
use crate::model::message::{BodyEncoding, Header, Message};

pub async fn show(visit: Visit) -> Outcome {
    let place = Place::of(&visit).await?;
    if place.readings.is_empty() {
        place.now(&visit).await?;
    }
    Ok(page(&visit, &place, html! {}).into())
}

/// Sends the message, and shows the form again as it was filled in, whether or not the send worked.
pub async fn send(visit: Visit) -> Outcome {
    let place = Place::of(&visit).await?;
    let Submitted { answer, is_repeat } = match compose(&visit) {
        Ok(message) => send_once(&visit, &place, message).await,
        Err(problem) => Submitted { answer: Err(problem), is_repeat: false },
    };
    let report = html! {
        @match &answer {
            Ok(sent) => (confirmation(&place, sent)),
            Err(problem) => (parts::problem(Some(problem))),
        }
        @if is_repeat {
            (parts::notice(Tone::Info, html! { "This form was submitted again, and nothing more was sent. Press Send to send another message." }))
        }
    };
    Ok(page(&visit, &place, report).failing(answer.as_ref().err()).into())
}

async fn send_once(visit: &Visit, place: &Place, message: Message) -> Submitted<Arc<Sent>> {
    let sender = visit.clone();
    let target = place.messages(None);
    let contents = serde_json::json!([target.to_string(), message]).to_string();
    let token = submissions::token(visit);
    let action = async move { sender.change(Method::POST, target, message).await };
    visit.console.sends.run(&token, contents.as_bytes(), action).await
}

fn confirmation(place: &Place, sent: &Sent) -> Markup {
    let words = html! {
        "Sent to " a href=(place.link("/queue")) { (name(&place.queue)) } " on " (name(&sent.node)) " " (parts::transport(sent.transport))
    };
    html! { div role="status" { (parts::notice(Tone::Good, words)) } }
}

pub fn typed_headers(visit: &Visitor) -> Result<Vec<Header>, Problem> {
    let lines = visit.get("headers").unwrap_or_default().lines().filter(|it| !it.trim().is_empty());
    let headers = lines.map(|line| line.trim_start().parse()).collect::<Result<_, String>>();
    headers.map_err(|problem| Problem::bad_parameter("headers", problem))
}

fn compose(visit: &Visitor) -> Result<Message, Problem> {
    let is_base64 = visit.get("base64").is_some();
    // Browsers send each line end as CRLF, whatever was typed.
    let body =
        visit.get("body").unwrap_or_default().replace("\r\n", if is_base64 { "" } else { "\n" });
    Ok(Message {
        body: Some(body),
        body_encoding: Some(if is_base64 { BodyEncoding::Base64 } else { BodyEncoding::Text }),
        content_type: visit.get("type").map(|kind| kind.trim().to_owned()),
        headers: typed_headers(visit)?,
        properties: visit
            .get("key")
            .map(|key| ("key".to_owned(), key.to_owned()))
            .into_iter()
            .collect(),
        ..Message::default()
    })
}

fn page(visit: &Visitor, place: &Place, report: Markup) -> Page {
    let typed = |parameter| visit.get(parameter).unwrap_or_default();
    let form = html! {
        form.card.stack method="post" action=(place.link("/send")) {
            (submissions::field())
            (parts::text_area("Body", "body", 10, typed("body")))
            label.check { input type="checkbox" name="base64" checked[visit.get("base64").is_some()]; "The body is binary, written in base64" }
            (parts::text_area("Headers, one a line, as name=text or name:int=3", "headers", 4, typed("headers")))
            div.filters {
                (parts::field(visit, "Content type", "type", "optional"))
                @if place.broker.has_keys { (parts::field(visit, "Key", "key", "optional")) }
                button.primary { "Send" }
            }
            p.muted { "Consumers of this queue get it at once. The audit log records that it was sent." }
        }
    };
    let content = html! {
        div {
            p.crumbs {
                a href=(Link::to("/queues").with("broker", &place.broker.name)) { "Queues" } " / "
                a href=(place.link("/queue")) { (name(&place.queue)) }
            }
            h1 { "Send to " (name(&place.queue)) }
        }
        (report)
        (parts::for_admins(visit, form))
    };
    Page::new("/queues", &format!("Send to {}", place.queue), content)
}
