//! Passes what one node's capture has read into the pipeline, with the gaps and claims for it.

use std::sync::Arc;

use super::source::Source;
use crate::actors::Outcome;
use crate::actors::polling::Poller;
use crate::clock;
use crate::model::capture::wire::audit::{Audit, Listing};
use crate::model::capture::wire::counters::CounterCheck;
use crate::model::{Observation, QueueSnapshot, TimeDelta, Timestamp};
use crate::wire::{PacketCapture, Report};

/// How long a broker may take to describe a new connection.
const LISTING_DELAY: TimeDelta = TimeDelta::seconds(6);

#[derive(Clone)]
pub struct WireReader(pub Source, pub Arc<PacketCapture>);

#[derive(Default)]
pub struct State {
    /// An earlier run of this actor may have lost what it had taken.
    started_at: Timestamp,
    audit: Audit,
    counters: CounterCheck,
    /// These wait until the packets up to their time have been read. A newer one does not take their
    /// place, or a capture that stays behind would never reach any.
    listing: Option<Arc<Listing>>,
    snapshot: Option<Arc<QueueSnapshot>>,
    listed_at: Timestamp,
    counted_at: Timestamp,
    /// The broker's counters cover all its servers, so they check only an agent that reads them all.
    reads_all_servers: bool,
}

impl Poller for WireReader {
    type State = State;

    async fn start(&self) -> Outcome<State> {
        self.0.outputs().wire_unbroken.send_replace(None);
        Ok(State { started_at: clock::now(), ..State::default() })
    }

    async fn poll(&self, state: &mut State) -> Outcome {
        let Self(source, capture) = self;
        let Some((report, _permit)) = capture.reports.lock().await.recv().await else {
            // The surveyor reports why the capture has ended.
            return std::future::pending().await;
        };
        let Report { mut observations, counts, unread, captured, since, through } = report;
        let since = since.max(state.started_at);
        state.audit.unread.merge(unread);
        state.counters.add_seen(counts);

        let view = source.view().borrow().clone();
        let newest = view.map(|view| view.snapshot.clone());
        state.snapshot =
            state.snapshot.take().or(newest.filter(|it| it.asked_at > state.counted_at.max(since)));
        if let Some(snapshot) = state.snapshot.take_if(|it| it.answered_at <= through) {
            state.counted_at = snapshot.asked_at;
            let mut gaps = state.counters.add_snapshot(&snapshot);
            let watch_list = source.broker.watch_list.borrow().clone();
            let is_traced = |address| {
                watch_list.routes.contains(address) || watch_list.replies.contains_key(address)
            };
            gaps.retain(|_| state.reads_all_servers);
            let traced = gaps.iter().filter(|gap| gap.address.as_ref().is_some_and(is_traced));
            observations.extend(traced.cloned().map(Observation::Gap));
        }

        let newest = source.outputs().listing.borrow().clone();
        // Until the agent's own connections are listed, their bytes would be taken for a gap.
        let is_usable = |it: &Arc<Listing>| {
            it.asked_at > state.listed_at.max(since)
                && (it.is_whole || state.listed_at > since || it.asked_at > since + LISTING_DELAY)
        };
        state.listing = state.listing.take().or(newest.filter(is_usable));
        if let Some(listing) = state.listing.take_if(|it| it.asked_at <= through) {
            state.listed_at = listing.asked_at;
            state.reads_all_servers = listing.servers.len() == captured.len();
            observations.extend(state.audit.close_period(
                source.node.index,
                &listing,
                &captured,
                since,
            ));
            if let Some(Observation::Captured(claim)) = observations.last() {
                source.outputs().wire_unbroken.send_replace(Some(claim.unbroken));
            }
        }
        source.sender.send(observations).await;
        Ok(())
    }
}
