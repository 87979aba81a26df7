//! Finds the topics that hold requests or dead letters, by sampling their latest records.
//!
//! Each round samples a bounded number of topics, partitions and offsets, and only records that are
//! new since the topic's last sample. A topic that shows nothing is sampled with exponential
//! backoff.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{ControlFlow, Range};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::connection::{Connection, Link};
use super::range_scan::{OffsetRanges, RangeScan};
use super::view::{self, LiveConventions};
use crate::brokers::BrokerError;
use crate::model::Name;
use crate::model::conventions::dead_letters::{holders, topics};
use crate::model::glob::Glob;
use crate::{clock, lock};

const TOPICS_PER_ROUND: usize = 20;
const PARTITIONS_PER_PROBE: usize = 3;
/// The offsets sampled from each partition. Some may be transaction markers, or records of another
/// kind.
const OFFSETS_PER_PROBE: i64 = 20;
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// For each topic and partition, the offsets that it holds, if its leader said.
pub type Watermarks = BTreeMap<Name, Vec<Option<Range<i64>>>>;

#[derive(Clone, Debug, Default)]
pub struct DiscoveredTopics {
    pub requests: BTreeSet<Name>,
    pub dead_letters: BTreeSet<Name>,
    /// Why a topic could not be sampled.
    pub refused: BTreeMap<Name, BrokerError>,
}

/// A topic in which nothing has been found so far.
struct ProbeBackoff {
    /// Each partition's end offset when it was last sampled.
    ends: BTreeMap<usize, i64>,
    pause: Duration,
    due_at: Instant,
}

pub struct TopicDiscovery {
    connection: Arc<Connection>,
    conventions: Arc<LiveConventions>,
    configured: Vec<Glob>,
    discovered: Mutex<DiscoveredTopics>,
    backoffs: tokio::sync::Mutex<BTreeMap<Name, ProbeBackoff>>,
}

impl TopicDiscovery {
    pub fn new(
        connection: Arc<Connection>,
        conventions: Arc<LiveConventions>,
        configured: &[String],
    ) -> Self {
        let configured = configured.iter().map(|name| Glob::new(name.trim())).collect();
        Self {
            connection,
            conventions,
            configured,
            discovered: Mutex::default(),
            backoffs: Default::default(),
        }
    }

    pub fn discovered(&self) -> DiscoveredTopics {
        lock(&self.discovered).clone()
    }

    pub fn is_dead_letter_topic(&self, topic: &str) -> bool {
        self.is_configured_or_discovered(topic)
            || (holders::has_dead_letter_suffix(topic) && !self.is_declared(topic))
    }

    /// Whether `topic` is configured or discovered as a dead-letter topic. Such a topic takes dead
    /// letters whatever its name says, and so from any topic.
    pub fn is_configured_or_discovered(&self, topic: &str) -> bool {
        self.configured.iter().any(|glob| glob.matches(topic))
            || holders::is_error_topic(&self.conventions.get().dead_letters, topic)
            || lock(&self.discovered).dead_letters.contains(topic)
    }

    fn is_declared(&self, topic: &str) -> bool {
        self.conventions
            .get()
            .rules
            .declared
            .iter()
            .any(|rule| rule.request.literal() == Some(topic))
    }

    fn is_candidate(&self, topic: &str) -> bool {
        (self.conventions.get().rules.may_trace(topic)
            || holders::is_likely_dead_letter_topic(topic))
            && !self.is_declared(topic)
            && !self.is_dead_letter_topic(topic)
            && !lock(&self.discovered).requests.contains(topic)
    }

    /// Samples some of the topics that have new records. Returns whether every such topic has now
    /// been sampled at least once.
    pub async fn discover(&self, link: &Arc<Link>, watermarks: &Watermarks) -> bool {
        let mut backoffs = self.backoffs.lock().await;
        let now = Instant::now();
        backoffs.retain(|topic, _| watermarks.contains_key(topic));
        {
            let DiscoveredTopics { requests, dead_letters, refused } = &mut *lock(&self.discovered);
            refused.retain(|topic, _| watermarks.contains_key(topic));
            for found in [requests, dead_letters] {
                found.retain(|topic| watermarks.contains_key(topic));
            }
        }

        let mut due = Vec::new();
        for (topic, partitions) in watermarks.iter().filter(|(topic, _)| self.is_candidate(topic)) {
            let known = backoffs.get(topic);
            let unseen = unseen(partitions, known.map(|known| &known.ends));
            if !unseen.is_empty() && known.is_none_or(|known| known.due_at <= now) {
                due.push((known.map(|known| known.due_at), topic, unseen, partitions.len()));
            }
        }
        due.sort_by_key(|(due_at, ..)| *due_at);
        let is_through = due.get(TOPICS_PER_ROUND).is_none_or(|(due_at, ..)| due_at.is_some());

        for (_, topic, unseen, count) in due.into_iter().take(TOPICS_PER_ROUND) {
            let fresh = ProbeBackoff { ends: BTreeMap::new(), pause: SHORTEST_PAUSE, due_at: now };
            let known = backoffs.entry(topic.clone()).or_insert(fresh);
            let offsets =
                (0..count).map(|partition| unseen.get(&partition).cloned().unwrap_or(0..0));
            let ranges = OffsetRanges::of(topic.clone(), offsets.collect());
            let sampled = self.look(link, ranges).await;
            let refused = &mut lock(&self.discovered).refused;
            match sampled {
                Ok(()) => {
                    refused.remove(topic);
                    known.ends.extend(
                        unseen.into_iter().map(|(partition, offsets)| (partition, offsets.end)),
                    );
                }
                Err(error) if error.is_permanent() => drop(refused.insert(topic.clone(), error)),
                Err(_) => {}
            }
            known.due_at = Instant::now() + known.pause;
            known.pause = LONGEST_PAUSE.min(known.pause * 2);
        }
        is_through
    }

    async fn look(&self, link: &Arc<Link>, ranges: OffsetRanges) -> Result<(), BrokerError> {
        let topic_context = self.conventions.get().topic_context(&ranges.topic);
        let mut has_request = false;
        let mut has_dead_letter = false;
        let visit = |record: &crate::protocols::kafka_record::Record| {
            // A dead letter keeps the headers of the request that it was.
            if topics::read(&self.conventions.get().dead_letters, record)
                .is_some_and(|failure| failure.origin.as_ref() != Some(&topic_context.topic))
            {
                has_dead_letter = true;
            } else {
                let sent = view::time_bounds(record, None, clock::now());
                let event = self.conventions.get().event(&topic_context, (0, 0), record, sent);
                has_request = event.is_some_and(|event| event.asks_for_reply().is_some());
            }
            if has_request { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        RangeScan::new(&self.connection, link, ranges)?.each(visit).await?;
        if has_request && self.conventions.get().rules.may_trace(&topic_context.topic) {
            lock(&self.discovered).requests.insert(topic_context.topic);
        } else if has_dead_letter && !holders::has_retry_name(&topic_context.topic) {
            lock(&self.discovered).dead_letters.insert(topic_context.topic);
        }
        Ok(())
    }
}

/// The last offsets of the partitions that have grown most since they were last sampled.
fn unseen(
    partitions: &[Option<Range<i64>>],
    ends: Option<&BTreeMap<usize, i64>>,
) -> BTreeMap<usize, Range<i64>> {
    let grown = partitions.iter().enumerate().filter_map(|(partition, held)| {
        let held = held.clone()?;
        let end = ends.and_then(|ends| ends.get(&partition));
        // A topic that was made again is shorter than it was.
        let first =
            end.copied().filter(|end| held.contains(end) || *end == held.end).unwrap_or(held.start);
        (first < held.end).then_some((partition, first..held.end))
    });
    let mut grown: Vec<_> = grown.collect();
    grown.sort_by_key(|(_, new)| new.start.saturating_sub(new.end));
    let tails = grown.into_iter().take(PARTITIONS_PER_PROBE);
    tails
        .map(|(partition, new)| {
            (partition, new.start.max(new.end.saturating_sub(OFFSETS_PER_PROBE))..new.end)
        })
        .collect()
}
