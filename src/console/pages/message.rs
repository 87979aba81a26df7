//! One message, on a page or as a file.

use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use maud::{Markup, html};

use super::planner;
use crate::api::Problem;
use crate::console::figures::{self, name, sentence};
use crate::console::frame::{Outcome, Page, Reply};
use crate::console::link::Link;
use crate::console::pages::place::Place;
use crate::console::parts::{self, Tone};
use crate::console::request::{Visit, Visitor};
use crate::model::body::decoding::MAX_TEXT;
use crate::model::message::{BodyFormat, Header, HeaderType, Message};
use crate::model::text::printable_lines;

pub async fn show(visit: Visit) -> Outcome {
    let place = Place::of(&visit).await?;
    let id = visit.require("id")?;
    if let Some(gate) = place.gate(&visit) {
        return Ok(page(&place, id, html! {}, gate).into());
    }
    let message = read(&visit, &place).await?;
    let file = visit.pass_on(place.link("/download"), &["id", "node"]);
    let tools = html! {
        @if let Some(transport) = message.transport { (parts::transport(transport)) }
        @if !message.body_truncated {
            a.button href=(file) { "Download the body" }
            a.button href=(file.clone().with("as", "json")) { "Download as JSON" }
        }
        @if message.origin.is_some() && visit.may_change() {
            (planner::replay_button(visit.pass_on(place.link("/jobs"), &["id", "node"]), "Preview a replay"))
            @if !message.body_truncated { a.button href=(visit.pass_on(place.link("/edit"), &["id", "node"])) { "Edit and replay" } }
        }
    };
    let content = html! {
        section.card #body { h2 { "Body" } (contents(&message)) }
        div.columns {
            section.card { h2 { "Fields" } (fields(&message)) }
            section.card #headers { h2 { "Headers" } (headers(&message.headers)) }
        }
    };
    Ok(page(&place, id, tools, content).into())
}

pub async fn download(visit: Visit) -> Outcome {
    let place = Place::of(&visit).await?;
    let id = visit.require("id")?;
    if let Some(gate) = place.gate(&visit) {
        return Ok(page(&place, id, html! {}, gate).into());
    }
    let message = read(&visit, &place).await?;
    if message.body_truncated {
        let why = message.body_note.unwrap_or_default();
        return Err(Problem::new(
            StatusCode::CONFLICT,
            format!("the body cannot be had whole: {why}"),
        ));
    }
    let (bytes, ending) = match visit.get("as") {
        Some("json") => (serde_json::to_vec(&message).map_err(|error| error.to_string()), "json"),
        _ => (message.body_bytes(), if message.is_base64() { "bin" } else { "txt" }),
    };
    let bytes = bytes.map_err(|error| Problem::new(StatusCode::BAD_GATEWAY, error))?;
    let digits: String = id.chars().filter(char::is_ascii_digit).collect();
    // Never use the sender's content type, which could make a browser run the body.
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (
            header::CONTENT_DISPOSITION,
            format!("attachment; filename=\"message-{digits}.{ending}\""),
        ),
    ];
    Ok(Reply::Other((headers, bytes).into_response()))
}

pub async fn read(visit: &Visitor, place: &Place) -> Result<Message, Problem> {
    visit.read(visit.pass_on(place.messages(Some(visit.require("id")?)), &["node"])).await
}

pub fn page(place: &Place, id: &str, tools: Markup, content: Markup) -> Page {
    let content = html! {
        div.heading {
            div {
                p.crumbs {
                    a href=(Link::to("/queues").with("broker", &place.broker.name)) { "Queues" } " / "
                    a href=(place.link("/queue")) { (name(&place.queue)) }
                }
                h1 { "Message " (name(id)) }
            }
            div.row { (tools) }
        }
        (content)
    };
    Page::new("/queues", &format!("Message {id}"), content)
}

fn contents(message: &Message) -> Markup {
    let note = |tone, words: &str| parts::advice(tone, sentence(words), "");
    html! {
        @if message.body_truncated {
            (note(Tone::Warn, &format!("This body is truncated: {}", message.body_note.as_deref().unwrap_or("it could not be read whole"))))
        } @else if let Some(words) = &message.body_note {
            (note(Tone::Info, words))
        }
        @if let Some(decoded) = &message.decoded {
            p.muted {
                "This body is " (name(&decoded.description)) "."
                @if decoded.is_cut { " Only its start is shown." }
                @if decoded.format == BodyFormat::Binary && !decoded.text.is_empty() { " Its readable strings come first." }
                " The download has it as it was sent."
            }
            @if !decoded.text.is_empty() { pre tabindex="0" { (printable_lines(&decoded.text)) } }
            @if let Some(hex) = &decoded.hex { pre.dump tabindex="0" { (hex) } }
        } @else if let (Some(start), false) = (&message.body, message.is_base64()) {
            pre tabindex="0" { (printable_lines(&start[..start.floor_char_boundary(MAX_TEXT)])) }
        }
    }
}

fn fields(message: &Message) -> Markup {
    let text = |value: &Option<String>| value.as_deref().map(name);
    let properties = message
        .properties
        .iter()
        .map(|(key, value)| html! { div { (name(key)) ": " (name(value)) } });
    parts::facts([
        ("Message id", text(&message.message_id)),
        ("Sent", message.timestamp.as_deref().map(figures::exact_time)),
        ("Expires", message.expires_at.as_deref().map(figures::exact_time)),
        ("Dead letter of", text(&message.origin)),
        ("Died", message.died_at.as_deref().map(figures::exact_time)),
        ("Cause", text(&message.cause)),
        ("Error", text(&message.error)),
        ("Replayed", message.replayed.then(|| html! { "yes" })),
        ("Flow", message.flow_id.as_deref().map(|id| html! { a href=(Link::flow(id)) { (id) } })),
        ("Content type", text(&message.content_type)),
        ("Body type", message.body_type.map(|kind| html! { (figures::words(kind)) })),
        ("Durable", message.durable.map(|it| html! { @if it { "yes" } @else { "no" } })),
        ("Priority", message.priority.map(|priority| html! { (priority) })),
        ("Node", text(&message.node)),
        ("Properties", (properties.len() > 0).then(|| html! { @for it in properties { (it) } })),
    ])
}

fn headers(headers: &[Header]) -> Markup {
    let rows = html! { @for header in headers { (header_rows(&header.name, header)) } };
    html! {
        @if headers.is_empty() { p.muted { "It has none." } } @else { (parts::table("Headers", &["Name", "Type", "Value"], rows)) }
    }
}

/// Renders a header's row. A table or an array is followed by a row for each of its items.
fn header_rows(path: &str, header: &Header) -> Markup {
    let inner: Option<Vec<Header>> = serde_json::from_value(header.value.clone()).ok();
    html! {
        tr {
            td.text.id { (name(path)) }
            td.muted { (figures::words(header.r#type).to_lowercase()) @if header.r#type == HeaderType::Bytes { ", in base64" } }
            td.text.id { @if inner.is_none() { (name(&header.shown())) } }
        }
        @for (index, item) in inner.iter().flatten().enumerate() {
            @let path = if item.name.is_empty() { format!("{path}[{index}]") } else { format!("{path}.{}", item.name) };
            (header_rows(&path, item))
        }
    }
}
