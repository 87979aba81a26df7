//! Sends the outbox to the trace store, failures first and at the configured pace. Spans are
//! removed from the outbox only after the store has answered for them.

use std::sync::Arc;
use std::time::Duration;

use ractor::{Actor, ActorRef};
use tokio::sync::Notify;

use super::{Outcome, off_thread};
use crate::backoff::Backoff;
use crate::clock;
use crate::export::metrics::Metrics;
use crate::export::otlp::{self, TraceStore};
use crate::export::pace::{Bucket, Pace};
use crate::model::TimeDelta;
use crate::store::{Database, ExportRequest, Outbox, SentThrough};

const REQUEST_BYTES: usize = 1 << 20;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How long exporting goes on at shutdown. Unsent spans stay in the database for the next start.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);
/// Lets small batches gather into one request while the pace holds them back.
const SHORTEST_WAIT: Duration = Duration::from_millis(100);
/// Spans that have waited this long are a backlog, for which new successes make room.
const BACKLOG_AGE: TimeDelta = TimeDelta::seconds(30);

#[derive(Clone)]
pub struct SpanExporter {
    pub client: Arc<dyn TraceStore>,
    pub pace: Arc<Pace>,
    pub database: Database,
    pub metrics: Arc<Metrics>,
    pub spans_stored: Arc<Notify>,
}

pub struct State {
    outbox: Option<Outbox>,
    /// How far the outbox has been sent, so that spans are not sent again if their removal failed.
    sent_through: SentThrough,
    bucket: Bucket,
    backoff: Backoff,
    waiting: Option<tokio::task::JoinHandle<()>>,
    last_warning: Option<String>,
}

/// Tells the exporter to check the outbox.
pub struct Export;

/// When to check the outbox again.
enum Next {
    Now,
    AtPace(Duration),
    AfterFailure(Duration),
    WhenSpansAreStored,
}

impl Actor for SpanExporter {
    type Msg = Export;
    type State = State;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Export>, (): ()) -> Outcome<State> {
        myself.cast(Export)?;
        let backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(5));
        Ok(State {
            outbox: Some(Outbox::open(&self.database)?),
            sent_through: SentThrough::default(),
            bucket: Bucket::empty(),
            backoff,
            waiting: None,
            last_warning: None,
        })
    }

    async fn handle(&self, myself: ActorRef<Export>, Export: Export, state: &mut State) -> Outcome {
        let next = self.send_next(state).await?;
        let spans_stored = self.spans_stored.clone();
        // Wait outside the handler, so that the wait does not delay a shutdown.
        state.waiting = Some(tokio::spawn(async move {
            match next {
                Next::Now => {}
                Next::AtPace(pause) | Next::AfterFailure(pause) => tokio::time::sleep(pause).await,
                Next::WhenSpansAreStored => spans_stored.notified().await,
            }
            let _ = myself.cast(Export);
        }));
        Ok(())
    }

    async fn post_stop(&self, _: ActorRef<Export>, state: &mut State) -> Outcome {
        let send_all = async {
            loop {
                match self.send_next(state).await {
                    Ok(Next::Now) => {}
                    Ok(Next::AtPace(pause)) => tokio::time::sleep(pause).await,
                    _ => return,
                }
            }
        };
        let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, send_all).await;
        Ok(())
    }
}

impl Drop for State {
    /// A task left waiting after a crash would take the wake-up meant for the restarted actor.
    fn drop(&mut self) {
        if let Some(waiting) = &self.waiting {
            waiting.abort();
        }
    }
}

impl SpanExporter {
    async fn send_next(&self, state: &mut State) -> Outcome<Next> {
        let after = state.sent_through;
        let rate = self.pace.rate();
        let most = rate.map_or(u32::MAX, |rate| state.bucket.available(rate));
        let next =
            off_thread(&mut state.outbox, move |outbox| outbox.peek(after, REQUEST_BYTES, most));
        let Some(ExportRequest { through, stored_at, traces, request, spans, damaged_spans }) =
            next.await??
        else {
            self.pace.set_backlog(false);
            return Ok(Next::WhenSpansAreStored);
        };
        if let Some(wait) = rate.and_then(|rate| state.bucket.wait_for(traces, rate)) {
            if clock::now() - stored_at > BACKLOG_AGE {
                self.pace.set_backlog(true);
            }
            return Ok(Next::AtPace(wait.max(SHORTEST_WAIT)));
        }

        let destination = self.client.destination();
        let outcome = self.client.send(request.into()).await;
        // Count every request against the pace: the store may have ingested one that seemed to
        // fail.
        if let Some(rate) = rate {
            state.bucket.take(traces, rate);
        }

        let mut next = Next::Now;
        match outcome {
            otlp::Outcome::TryAgain { cause, after } => {
                state.warn_once(format!("cannot export spans to {destination}: {cause}. They are kept in the database until it works"));
                return Ok(Next::AfterFailure(
                    state.backoff.next_pause().max(after.unwrap_or_default()).min(LONGEST_PAUSE),
                ));
            }
            otlp::Outcome::Refused { cause } => {
                state.warn_once(format!("{destination} refused spans for good: {cause}; see its log. The flows stay in the database"));
                self.metrics.count_dropped("export", "refused", spans);
                // Back off, so that a passing problem does not cost the whole outbox.
                next = Next::AfterFailure(state.backoff.next_pause());
            }
            otlp::Outcome::Accepted { rejected, message } => {
                if rejected > 0 {
                    state.warn_once(format!("{destination} rejected some spans: {message}"));
                } else if state.last_warning.take().is_some() {
                    tracing::info!("exporting spans to {destination} again");
                }
                state.backoff.reset();
                self.metrics.count_dropped("export", "rejected", rejected.min(spans));
                self.metrics.spans_exported.inc_by(spans.saturating_sub(rejected));
            }
        }

        self.metrics.count_dropped("export", "damaged", damaged_spans);
        state.sent_through = through;
        // If the database is busy, the next removal takes these too.
        let _ = off_thread(&mut state.outbox, move |outbox| outbox.remove_through(through)).await?;
        Ok(next)
    }
}

impl State {
    fn warn_once(&mut self, warning: String) {
        if self.last_warning.as_ref() != Some(&warning) {
            tracing::warn!("{warning}");
            self.last_warning = Some(warning);
        }
    }
}
