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
    /// A reply that was reported as an orphan has found its request.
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
    /// Messages on a route that the broker's counters include, and that start no flow.
    NotRequests {
        address: Name,
        at: Timestamp,
        count: u64,
    },
    Gap(Gap),
    /// A topic's offsets, or `None` once the topic is no longer read.
    TopicOffsets(Name, Option<Box<TopicOffsets>>),
    /// A reply to save for a restart, or `None` to delete the saved reply.
    Kept(FlowId, Option<Box<KeptReply>>),
}

#[derive(Clone, Debug)]
pub struct FlowChange {
    /// The flow's row in the store. Row numbers rise with each new flow, and a flow keeps its
    /// number.
    pub row: u64,
    pub is_new: bool,
    pub flow: Flow,
    pub first_seen: Timestamp,
    /// The ids of the flow's messages that may be seen again after the tracker has evicted them.
    pub may_reappear: Ids,
    /// While the flow is unanswered, the request from which a restart resumes it.
    pub open: Option<Box<Request>>,
    /// The state in which another member has counted and exported the flow.
    pub imported: Option<State>,
}

/// What an earlier run left behind.
#[derive(Debug, Default)]
pub struct Saved {
    /// Each route's address, and whether a request and its reply have been seen on it.
    pub routes: Vec<(Name, bool)>,
    pub reply_addresses: Vec<(Name, ReplyTo)>,
    pub readings: Vec<(Name, NodeIndex, CounterSample)>,
    pub open: Vec<(u64, Verdict, Request)>,
    pub positions: Vec<TopicOffsets>,
    pub kept_replies: Vec<KeptReply>,
}

impl Saved {
    /// Adjusts the saved state to a clock that has stepped back to `now`. An open request that now
    /// seems to be in the future counts as sent at `now`. If it has a verdict it is dropped
    /// instead, because a reply to it would seem to be in time.
    pub fn clamp_to(&mut self, now: Timestamp) {
        self.open.retain_mut(|(_, verdict, request)| {
            if request.sent.latest <= now {
                return true;
            }
            request.sent = TimeBounds { clock: request.sent.clock, ..TimeBounds::seen_at(now) };
            request.last_seen = now;
            *verdict == Verdict::AWAITING
        });
        for (.., sample) in &mut self.readings {
            sample.at = sample.at.min(now);
        }
        for offsets in &mut self.positions {
            offsets.clamp_to(now);
        }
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
        for (address, node, sample) in saved.readings {
            if self.routes.find(&address).is_some() {
                self.counter.restore(address, node, sample);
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

/// A reply from a log whose flow is not complete. The record will not be read again, so the reply
/// is saved for a restart.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct KeptReply {
    pub reply: Reply,
    /// The reply's row, if it has been reported as an orphan.
    pub row: Option<u64>,
}
