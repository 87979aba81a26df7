//! The addresses that the tracker asks the sources to watch.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::model::Name;
use crate::model::bounds::Limits;
use crate::model::flow::ReplyKind;

/// The addresses that flows need watched.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WatchList {
    pub routes: BTreeSet<Name>,
    /// The routes on which a request has been paired with its reply.
    pub confirmed: BTreeSet<Name>,
    /// Shared reply addresses, and the temporary ones on which a request is waiting.
    pub replies: BTreeMap<Name, ReplyKind>,
    /// Each route with each of its shared reply addresses.
    pub reply_links: BTreeSet<(Name, Name)>,
    pub has_unanswered: bool,
    /// Temporary queues are tapped, so the deletion of any of them may end a call.
    pub all_temporary: bool,
}

impl WatchList {
    /// Merges the watch lists of several members. Each gets an equal share of the limit on
    /// temporary reply addresses.
    pub fn of_all(all: &[&Self]) -> Self {
        let mut merged = Self::default();
        for watch_list in all {
            let replies = watch_list.replies.iter().map(|(address, kind)| (address.clone(), *kind));
            let is_temporary = |(_, kind): &(Name, ReplyKind)| *kind == ReplyKind::Temporary;
            merged.replies.extend(
                replies
                    .clone()
                    .filter(is_temporary)
                    .take(Limits::DEFAULT.temporary_reply_addresses / all.len()),
            );
            merged.replies.extend(replies.filter(|it| !is_temporary(it)));
            merged.routes.extend(watch_list.routes.iter().cloned());
            merged.confirmed.extend(watch_list.confirmed.iter().cloned());
            merged.reply_links.extend(watch_list.reply_links.iter().cloned());
            merged.has_unanswered |= watch_list.has_unanswered;
            merged.all_temporary |= watch_list.all_temporary;
        }
        merged
    }
}
