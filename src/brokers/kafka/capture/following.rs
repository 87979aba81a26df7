//! Decides which topics are read: the routes' topics, the reply topics that their requests name,
//! and their dead-letter topics.
//!
//! At most [`MAX_TOPICS`] are followed. A topic's [`Purpose`] can only rise. A request topic is
//! followed for as long as it exists. Any other topic is dropped once nothing has needed it for a
//! day, or sooner if it does not exist.

use foldhash::HashMap;

use super::topic::Topic;
use crate::brokers::kafka::connection::ClusterMetadata;
use crate::brokers::kafka::errors;
use crate::brokers::kafka::topic_discovery::TopicDiscovery;
use crate::brokers::kafka::view::Conventions;
use crate::model::capture::offsets::{Purpose, SKEW, TopicOffsets};
use crate::model::capture::partition_assignment::PartitionAssignment;
use crate::model::conventions::dead_letters::names::topic_name;
use crate::model::{MessageEvent, Name, TimeDelta, Timestamp};

pub const MAX_TOPICS: usize = 1_000;
const UNNAMED_LIFE: TimeDelta = TimeDelta::minutes(24 * 60);
const MISSING_LIFE: TimeDelta = TimeDelta::minutes(15);

pub struct Following {
    pub topics: Vec<Topic>,
    /// A topic that was wanted, but not followed because of [`MAX_TOPICS`].
    pub left_out: Option<Name>,
    pub assignment: Option<PartitionAssignment>,
    by_name: HashMap<Name, usize>,
    /// Replies from before this time were read by an earlier run, and are forgotten.
    resumed_at: Timestamp,
}

impl Following {
    pub fn resume(
        mut positions: Vec<TopicOffsets>,
        assignment: Option<PartitionAssignment>,
        conventions: &Conventions,
    ) -> Self {
        positions
            .retain(|it| it.purpose != Purpose::Requests || conventions.rules.may_trace(&it.topic));
        let replies = positions.iter().filter(|position| position.purpose == Purpose::Replies);
        let resumed_at = replies.map(|position| position.through).max().unwrap_or(Timestamp::MIN);
        let topics = positions
            .into_iter()
            .map(|position| Topic::resume(position, assignment.clone(), conventions))
            .collect();
        let mut following =
            Self { topics, left_out: None, assignment, by_name: HashMap::default(), resumed_at };
        following.index();
        following
    }

    fn index(&mut self) {
        self.by_name =
            self.topics.iter().map(|topic| topic.topic_context.topic.clone()).zip(0..).collect();
    }

    /// Follows the topic `name` for `purpose`. Returns whether the topic was added or its purpose
    /// raised.
    fn want(
        &mut self,
        name: &Name,
        purpose: Purpose,
        since: Timestamp,
        now: Timestamp,
        conventions: &Conventions,
    ) -> bool {
        if let Some(topic) = self.by_name.get(name).map(|index| &mut self.topics[*index]) {
            let is_raised = purpose > topic.purpose;
            if is_raised {
                // The records read so far were read for the old purpose, so they do not count for
                // the new one.
                topic.close_feeds();
                let has_begun = topic.own_partition_readers().any(|reader| reader.next.is_some());
                topic.purpose = purpose;
                topic.since = if has_begun { now } else { topic.since };
            }
            topic.needed_at = now;
            return is_raised;
        }
        if self.topics.len() >= MAX_TOPICS {
            self.left_out = Some(name.clone());
            return false;
        }
        let position = TopicOffsets {
            topic: name.clone(),
            purpose,
            incarnation: 0,
            offsets: Vec::new(),
            since,
            through: since,
            reached: Timestamp::MIN,
            needed_at: now,
            is_unreadable: false,
        };
        self.by_name.insert(name.clone(), self.topics.len());
        self.topics.push(Topic::resume(position, self.assignment.clone(), conventions));
        true
    }

    /// Follows the topics that other readers follow. Returns whether any topic or purpose is new.
    pub fn adopt(
        &mut self,
        positions: &[TopicOffsets],
        now: Timestamp,
        conventions: &Conventions,
    ) -> bool {
        let mut has_update = false;
        for position in positions
            .iter()
            .filter(|it| it.purpose != Purpose::Requests || conventions.rules.may_trace(&it.topic))
        {
            let needed_at =
                self.by_name.get(&position.topic).map(|index| self.topics[*index].needed_at);
            // A topic that every reader is about to drop is not taken up again.
            if needed_at.is_none() && now - position.needed_at >= MISSING_LIFE {
                continue;
            }
            has_update |=
                self.want(&position.topic, position.purpose, position.since, now, conventions);
            if let Some(topic) =
                self.by_name.get(&position.topic).map(|index| &mut self.topics[*index])
            {
                topic.needed_at = position.needed_at.max(needed_at.unwrap_or(Timestamp::MIN));
                topic.empty_through = topic.empty_through.max(position.through);
            }
        }
        has_update
    }

    /// Follows the reply topic of `request`, which was read from the topic at `index`. Returns
    /// whether it is new as a reply topic.
    pub fn add_request(
        &mut self,
        index: usize,
        request: &mut MessageEvent,
        now: Timestamp,
        conventions: &Conventions,
    ) -> bool {
        let Some(named) = request.asks_for_reply().map(|it| it.address.clone()) else {
            return false;
        };
        // Open flows then share one copy of the name.
        if let Some((reply_to, (name, _))) =
            request.call.reply_to.as_mut().zip(self.by_name.get_key_value(&named))
        {
            reply_to.address = name.clone();
        }
        // On a topic for both ways, no reply can have been passed over before its request.
        let own = &mut self.topics[index];
        if own.topic_context.topic == named {
            own.purpose = Purpose::Replies;
        }
        // Older requests may still be unread on the request topic's other partitions.
        let since = self.topics[index].through().min(request.sent.estimate()) - SKEW;
        let fault_to = request.call.request.as_ref().and_then(|details| details.fault_to.as_ref());
        let is_new_for_faults = fault_to
            .is_some_and(|it| self.want(&it.address, Purpose::Replies, since, now, conventions));
        self.want(&named, Purpose::Replies, since, now, conventions) || is_new_for_faults
    }

    /// Follows the declared and discovered topics from `since` on, and drops unused topics.
    pub fn review(
        &mut self,
        discovery: &TopicDiscovery,
        metadata: &ClusterMetadata,
        since: Timestamp,
        now: Timestamp,
        conventions: &Conventions,
    ) {
        let rules = &conventions.rules;
        let since = since.max(self.resumed_at);
        let legal = |name: &str| topic_name(name.as_bytes()).map(Name::from);
        let traced = || rules.declared.iter().filter(|rule| rule.expect_replies > 0);
        for name in
            traced().flat_map(|rule| &rule.replies).filter_map(|glob| legal(glob.literal()?))
        {
            self.want(&name, Purpose::Replies, since - SKEW, now, conventions);
        }
        let declared = traced().filter_map(|rule| legal(rule.request.literal()?));
        for name in declared.chain(discovery.discovered().requests) {
            self.want(&name, Purpose::Requests, since, now, conventions);
        }
        for name in metadata.topics.keys().filter(|name| discovery.is_dead_letter_topic(name)) {
            let is_of_route = |suffix: usize| {
                self.by_name.contains_key(&name[..name.len().saturating_sub(suffix)])
            };
            if !self.topics.is_empty()
                && (discovery.is_configured_or_discovered(name) || is_of_route("-dlt".len()))
            {
                self.want(name, Purpose::DeadLetters, since, now, conventions);
            }
        }

        let count = self.topics.len();
        self.topics.retain_mut(|topic| {
            let is_missing = topic.describe_error.is_some_and(errors::is_missing);
            if topic.purpose == Purpose::Requests && !is_missing {
                topic.needed_at = now;
            }
            // Until the topic has been read up to the present, a request may yet name it.
            let read_at = if is_missing { now } else { topic.through() };
            read_at - topic.needed_at < if is_missing { MISSING_LIFE } else { UNNAMED_LIFE }
        });
        if self.topics.len() < count {
            self.left_out = None;
            self.index();
        }
    }
}
