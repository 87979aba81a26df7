//! Links from the calls on the map to their flows.

use super::trends;
use crate::api::map::MapCall;
use crate::console::link::Link;
use crate::console::request::Visitor;
use crate::model::bounds::OTHER;

/// The flows of this page's window that have each of `names`, as far as a filter can tell.
pub fn flows_of<'a>(
    visit: &Visitor,
    names: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
) -> Link {
    let all = Link::to("/flows").with("seenSince", trends::window(visit));
    names
        .into_iter()
        .fold(all, |link, (parameter, name)| link.maybe(parameter, name.filter(|it| *it != OTHER)))
}

/// The filters that find the flows of a call's route and operation.
pub fn operation_of(call: &MapCall) -> [(&'static str, Option<&str>); 3] {
    [
        ("broker", Some(&call.broker)),
        ("route", Some(&call.request_address)),
        ("operation", call.operation.as_deref()),
    ]
}
