//! The conditions that select messages, as parameters and as a form. Browsing, grouping, an export
//! and a job all take them.

use maud::{Markup, html};

use crate::api::Problem;
use crate::console::figures::name;
use crate::console::link::Link;
use crate::console::pages::place::Place;
use crate::console::parts;
use crate::console::request::Visitor;
use crate::model::repair::Select;

/// The conditions that the form always shows. The others are folded away until one is used.
const ALWAYS_SHOWN: usize = 4;

fn names() -> [&'static str; Select::CONDITIONS.len()] {
    Select::CONDITIONS.map(|(name, _)| name)
}

fn example(condition: &str) -> &'static str {
    match condition {
        "field" => "customer.id=4711",
        "header" => "region=eu",
        "filter" => "region = 'eu'",
        "diedSince" | "since" => "2h, or 06:17",
        "diedUntil" | "until" => "now",
        _ => "",
    }
}

pub fn is_given(visit: &Visitor) -> bool {
    names().iter().any(|name| visit.get(name).is_some())
}

/// Adds this request's conditions to `link`.
pub fn pass_on(visit: &Visitor, link: Link) -> Link {
    visit.pass_on(visit.pass_on(link, &names()), &["node"])
}

pub fn select(visit: &Visitor) -> Result<Select, Problem> {
    let mut select = Select::default();
    for name in names() {
        if !visit
            .all(name)
            .filter(|it| !it.trim().is_empty())
            .all(|value| select.add_condition(name, value))
        {
            return Err(Problem::bad_parameter(name, "it is given twice; give it once"));
        }
    }
    Ok(select)
}

pub fn hidden(visit: &Visitor) -> Markup {
    parts::hidden(visit, &names())
}

/// Each condition's label and value.
pub fn labelled(select: &Select) -> impl Iterator<Item = (&'static str, &str)> {
    let label = |name| Select::CONDITIONS.into_iter().find(|it| it.0 == name).unwrap_or_default().1;
    select.conditions().map(move |(name, value)| (label(name), value))
}

pub fn in_words(visit: &Visitor) -> Markup {
    let select = select(visit).unwrap_or_default();
    html! {
        @for (index, (label, value)) in labelled(&select).enumerate() {
            @if index > 0 { "; " } (label) ": " strong { (name(value)) }
        }
    }
}

pub fn fields(visit: &Visitor) -> Markup {
    let (first, rest) = Select::CONDITIONS.split_at(ALWAYS_SHOWN);
    let fields = |conditions: &[(&str, &str)]| {
        html! {
            div.filters.even {
                @for (name, label) in conditions {
                    (parts::field(visit, label, name, example(name)))
                    @for value in visit.all(name).skip(1) { label { (label) input name=(name) value=(value); } }
                }
            }
        }
    };
    html! {
        (fields(first))
        details open[rest.iter().any(|(name, _)| visit.get(name).is_some())] { summary { "More conditions" } (fields(rest)) }
    }
}

/// The search form of `page`. `more` has further fields.
pub fn form(visit: &Visitor, place: &Place, page: &str, more: Markup) -> Markup {
    html! {
        form.card.stack #find {
            (parts::hidden(visit, &["broker", "queue", "node", "read"]))
            (fields(visit))
            div.filters {
                (more)
                button.primary { "Search" }
                @if is_given(visit) { a.button href=(place.link(page)) { "Clear" } }
                a.button href=(pass_on(visit, place.link("/export"))) {
                    @if is_given(visit) { "Export the matches" } @else { "Export all" }
                }
            }
        }
    }
}
