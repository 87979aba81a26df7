//! One message, on a page or as a file.

use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use maud::{Markup, html};

use super::planner;
use crate::api::Problem;
use crate::console::body;
use crate::console::figures::{self, name, sentence};
use crate::console::frame::{Outcome, Page, Reply};
use crate::console::link::Link;
use crate::console::pages::place::Place;
use crate::console::parts::{self, Tone};
use crate::console::request::{Visit, Visitor};
use crate::model::message::{Header, HeaderType, Message};

/// The most bytes of a text body that the page shows.
const TEXT_SHOWN: usize = 128 << 10;
const BYTES_SHOWN: usize = 1_024;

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

async fn read(visit: &Visitor, place: &Place) -> Result<Message, Problem> {
    visit.read(visit.pass_on(place.messages(Some(visit.require("id")?)), &["node"])).await
}

fn page(place: &Place, id: &str, tools: Markup, content: Markup) -> Page {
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
    let text = message.body.as_deref().unwrap_or_default();
    let start = &text[..text.floor_char_boundary(TEXT_SHOWN)];
    let note = |tone, words: &str| parts::advice(tone, sentence(words), "");
    html! {
        @if message.body_truncated {
            (note(Tone::Warn, &format!("This body is truncated: {}", message.body_note.as_deref().unwrap_or("it could not be read whole"))))
        } @else if let Some(words) = &message.body_note {
            (note(Tone::Info, words))
        }
        @if message.is_base64() {
            @let bytes = message.body_bytes().unwrap_or_default();
            @let read = if message.body_truncated { " were read" } else { "" };
            @let part = if bytes.len() > BYTES_SHOWN { format!(" The first {} are shown.", figures::count(BYTES_SHOWN as u64)) } else { String::new() };
            (note(Tone::Info, &format!("This body is binary: {}{read}.{part}", figures::counted(bytes.len() as u64, "byte"))))
            pre.dump tabindex="0" { (body::hex_dump(&bytes[..bytes.len().min(BYTES_SHOWN)])) }
        } @else if start.len() < text.len() {
            (note(Tone::Info, &format!("Only the first {} of {} are shown.", figures::count(start.len() as u64), figures::counted(text.len() as u64, "byte"))))
            pre tabindex="0" { (body::lines(start)) }
        } @else if let Some(json) = body::indent_json(text) {
            pre tabindex="0" { (body::lines(&json)) }
            p.muted { "JSON, indented here. The download has it as it was sent." }
        } @else if !text.is_empty() {
            pre tabindex="0" { (body::lines(text)) }
        } @else if !message.body_truncated {
            p.muted { "The body is empty." }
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
            td.text.id { @if inner.is_none() { (name(&header.text())) } }
        }
        @for (index, item) in inner.iter().flatten().enumerate() {
            @let path = if item.name.is_empty() { format!("{path}[{index}]") } else { format!("{path}.{}", item.name) };
            (header_rows(&path, item))
        }
    }
}
