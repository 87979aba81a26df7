//! What a tracker gives the store, and how it resumes from what the store gives back.

use super::{Reported, Tracker};
use crate::model::capture::offsets::TopicOffsets;
use crate::model::correlate::join::Ids;
use crate::model::correlate::request::{Reply, Request};
use crate::model::correlate::route_table::Route;
use crate::model::correlate::verdict::Verdict;
use crate::model::flow::ReplyTo;
use crate::model::stats::coverage::{Counted, CounterSample};
use crate::model::time_bounds::TimeBounds;
use crate::model::{Flow, FlowId, Gap, Name, NodeIndex, State, Timestamp};

/// Something for the store to write.
#[derive(Clone, Debug)]
pub enum Change {
    Flow(Box<FlowChange>),
    /// A reply that was reported as a stray has found its request.
    Withdrawn {
        row: u64,
    },
    /// An unanswered flow has left memory, so a restart need not bring it back.
    Closed {
        id: FlowId,
        row: u64,
    },
    /// Another member has taken a flow over.
    HandedOff {
        id: FlowId,
        row: u64,
    },
    Route(Route),
    /// A route is traced no longer, and none of its flows is in memory.
    RouteForgotten(Name),
    Counted(Counted),
    Gap(Gap),
    /// The place in a topic, or nothing once it is followed no longer.
    TopicOffsets(Name, Option<Box<TopicOffsets>>),
    Kept(FlowId, Option<Box<KeptReply>>),
}

#[derive(Clone, Debug)]
pub struct FlowChange {
    /// Rises with each new flow, and stays with it.
    pub row: u64,
    pub is_new: bool,
    pub flow: Flow,
    pub first_seen: Timestamp,
    /// The ids of those of its messages that may be seen again after they have been forgotten.
    pub may_reappear: Ids,
    /// What is needed to take the flow up again after a restart, while it is unanswered.
    pub open: Option<Box<Request>>,
    /// The state in which another member has counted and exported it.
    pub imported: Option<State>,
}

/// What an earlier run left behind.
#[derive(Debug, Default)]
pub struct Saved {
    /// With whether a pair has been seen on each.
    pub routes: Vec<(Name, bool)>,
    pub reply_addresses: Vec<(Name, ReplyTo)>,
    pub readings: Vec<(Name, NodeIndex, CounterSample)>,
    pub open: Vec<(u64, Verdict, Request)>,
    pub positions: Vec<TopicOffsets>,
    pub kept_replies: Vec<KeptReply>,
}

impl Saved {
    /// For a clock that has gone back to `now`. Requests that seem yet to come count from now,
    /// unless they have their verdict: a reply to one of those would seem to be in time.
    pub fn bring_back_to(&mut self, now: Timestamp) {
        self.open.retain_mut(|(_, verdict, request)| {
            if request.sent.latest <= now {
                return true;
            }
            request.sent = TimeBounds { clock: request.sent.clock, ..TimeBounds::seen_at(now) };
            request.last_seen = now;
            *verdict == Verdict::AWAITING
        });
        self.readings.iter_mut().for_each(|(.., reading)| reading.at = reading.at.min(now));
        self.positions.iter_mut().for_each(|position| position.bring_back_to(now));
    }
}

impl Tracker {
    pub(super) fn restore(&mut self, saved: Saved) {
        self.admit_routes(saved.routes.clone());
        let untraced = saved.routes.into_iter().filter(|(it, _)| self.routes.find(it).is_none());
        self.changes.extend(untraced.map(|(address, _)| Change::RouteForgotten(address)));
        for (address, reply_to) in saved.reply_addresses {
            if let Some(route) = self.routes.find(&address) {
                self.reply_addresses.link(&reply_to, route, Timestamp::MAX);
            }
        }
        for (address, node, reading) in saved.readings {
            if self.routes.find(&address).is_some() {
                self.counter.restore(address, node, reading);
            }
        }
        for (row, verdict, request) in saved.open {
            let id = request.id;
            let route = self.routes.admit_for_open_flow(&request.address);
            self.add_request(request, route);
            if let Some(held) = self.index.requests.get_mut(&id) {
                // The evidence for an old verdict is gone, so it counts as long settled.
                let since =
                    if verdict == Verdict::AWAITING { Timestamp::MAX } else { Timestamp::MIN };
                held.progress.reported = Some(Reported { row, verdict, since, digest: 0 });
                held.progress.was_handed_off = self.routing_gaps.is_some();
            }
        }
        self.resume_log(saved.positions, saved.kept_replies);
    }
}

/// A reply whose flow is not complete. It will not be read again, so it must outlast a restart.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct KeptReply {
    pub reply: Reply,
    /// If it has been reported as a stray.
    pub row: Option<u64>,
}
