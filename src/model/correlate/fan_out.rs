//! Decides which branch of a fan-out a reply belongs to.
//!
//! Requests on several routes can share an id and a reply address for two reasons. A request that
//! was *forwarded* is one call, and one reply ends all its hops. The *branches* of a fan-out all
//! come from one sender, and each needs a reply of its own. A reply belongs to the branch whose
//! consumer sent it. Where a source shows no clients, all such requests count as forwarded.

use smallvec::SmallVec;

use super::request::{Reply, Request};
use crate::model::call::Likeness;

fn sent_by_consumer_of(request: &Request, earlier: &Request) -> Likeness {
    let was_delivered = earlier.transit.delivered_after.is_some_and(|it| it <= request.sent.latest);
    let is_later = was_delivered && earlier.sent.latest < request.sent.latest;
    Likeness::of(request.handling().sender.as_ref().filter(|_| is_later), earlier.consumer())
}

/// One process can be both the caller and a responder, so the closer likeness decides.
fn are_branches(one: &Request, other: &Request) -> bool {
    let senders = Likeness::of(one.handling().sender.as_ref(), other.handling().sender.as_ref());
    senders > sent_by_consumer_of(one, other).max(sent_by_consumer_of(other, one))
}

/// Takes one request for each route, with whether it has its replies already. Returns for each the
/// number of branches that `reply` may belong to: 1 if it surely answers that request, and 0 if not.
pub fn shares(reply: &Reply, requests: &[(&Request, bool)]) -> SmallVec<[u8; 2]> {
    let others = |id| requests.iter().map(|(it, _)| *it).filter(move |it| it.id != id);
    let sent_reply = |request: &Request| Likeness::of(reply.sender.as_deref(), request.consumer());
    let ranks = requests.iter().map(|&(request, is_answered)| {
        others(request.id).any(|other| are_branches(request, other)).then(|| {
            // A branch's consumer may have forwarded the request to the client that replied.
            let via_hops = others(request.id)
                .map(|hop| sent_by_consumer_of(hop, request).min(sent_reply(hop)));
            let was_delivered = !request.transit.is_pending_at(reply.sent.latest);
            (was_delivered, via_hops.fold(sent_reply(request), Likeness::max), !is_answered)
        })
    });
    let ranks: SmallVec<[_; 2]> = ranks.collect();
    let best = ranks.iter().copied().max().flatten();
    let tied = ranks.iter().filter(|rank| **rank == best).count();
    let share = |rank: &Option<_>| match rank {
        None => 1,
        _ if *rank == best => u8::try_from(tied).unwrap_or(u8::MAX),
        _ => 0,
    };
    ranks.iter().map(share).collect()
}
