//! Sends the outbox to the trace store, oldest first, and removes only what that has answered for.

use std::sync::Arc;
use std::time::Duration;

use ractor::{Actor, ActorRef};
use tokio::sync::Notify;

use super::watched::Round;
use super::{Outcome, off_thread};
use crate::backoff::Backoff;
use crate::export::metrics::Metrics;
use crate::export::otlp::{self, OtlpClient};
use crate::store::{Consignment, Database, Outbox};

const REQUEST_BYTES: usize = 1 << 20;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// What is not sent by then waits in the database for the next start.
const LAST_CALL: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct SpanExporter {
    pub client: OtlpClient,
    pub database: Database,
    pub metrics: Arc<Metrics>,
    pub spans_stored: Arc<Notify>,
}

pub struct State {
    outbox: Option<Outbox>,
    /// The last parcel that was dealt with, in case removing it failed.
    sent_through: i64,
    backoff: Backoff,
    waiting: Option<tokio::task::JoinHandle<()>>,
    last_complaint: Option<String>,
}

/// When to look at the outbox again.
enum Next {
    Now,
    After(Duration),
    WhenSpansAreStored,
}

impl Actor for SpanExporter {
    type Msg = Round;
    type State = State;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Round>, (): ()) -> Outcome<State> {
        myself.cast(Round)?;
        let backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(5));
        Ok(State {
            outbox: Some(Outbox::open(&self.database)?),
            sent_through: 0,
            backoff,
            waiting: None,
            last_complaint: None,
        })
    }

    async fn handle(&self, myself: ActorRef<Round>, Round: Round, state: &mut State) -> Outcome {
        let (next, spans_stored) = (self.send_next(state).await?, self.spans_stored.clone());
        // The wait is outside the handler, so that a shutdown need not sit it out.
        state.waiting = Some(tokio::spawn(async move {
            match next {
                Next::Now => {}
                Next::After(pause) => tokio::time::sleep(pause).await,
                Next::WhenSpansAreStored => spans_stored.notified().await,
            }
            let _ = myself.cast(Round);
        }));
        Ok(())
    }

    async fn post_stop(&self, _: ActorRef<Round>, state: &mut State) -> Outcome {
        let send_all = async { while let Ok(Next::Now) = self.send_next(state).await {} };
        let _ = tokio::time::timeout(LAST_CALL, send_all).await;
        Ok(())
    }
}

impl Drop for State {
    /// A wait left over from a crash would take the wake-up that is meant for its successor.
    fn drop(&mut self) {
        self.waiting.iter().for_each(tokio::task::JoinHandle::abort);
    }
}

impl SpanExporter {
    async fn send_next(&self, state: &mut State) -> Outcome<Next> {
        let after = state.sent_through;
        let Some(Consignment { last_id: last, request, spans, damaged_spans }) =
            off_thread(&mut state.outbox, move |outbox| outbox.peek(after, REQUEST_BYTES))
                .await??
        else {
            return Ok(Next::WhenSpansAreStored);
        };
        let destination = self.client.destination();
        match self.client.send(request.into()).await {
            otlp::Outcome::TryAgain { cause, after } => {
                state.complain(format!("cannot export spans to {destination}: {cause}. They are kept in the database until it works"));
                return Ok(Next::After(
                    state.backoff.next_pause().max(after.unwrap_or_default()).min(LONGEST_PAUSE),
                ));
            }
            otlp::Outcome::Refused { cause } => {
                state.complain(format!("{destination} refused spans for good: {cause}; see its log. The flows stay in the database"));
                self.metrics.count_dropped("export", "refused", spans);
            }
            otlp::Outcome::Accepted { rejected, message } => {
                if rejected > 0 {
                    state.complain(format!("{destination} rejected some spans: {message}"));
                } else if state.last_complaint.take().is_some() {
                    tracing::info!("exporting spans to {destination} again");
                }
                self.metrics.count_dropped("export", "rejected", rejected.min(spans));
                self.metrics.spans_exported.inc_by(spans.saturating_sub(rejected));
            }
        }
        self.metrics.count_dropped("export", "damaged", damaged_spans);
        state.backoff.reset();
        state.sent_through = last;
        // If the database is busy, the next removal takes these too.
        let _ = off_thread(&mut state.outbox, move |outbox| outbox.remove_through(last)).await?;
        Ok(Next::Now)
    }
}

impl State {
    fn complain(&mut self, complaint: String) {
        if self.last_complaint.as_ref() != Some(&complaint) {
            tracing::warn!("{complaint}");
            self.last_complaint = Some(complaint);
        }
    }
}
