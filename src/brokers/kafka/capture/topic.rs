//! One topic that is followed: its lanes, and the feeds that fill them.

use std::sync::Arc;

use rdkafka::error::RDKafkaErrorCode as Code;

use super::partition::{Entry, Hole, Lane};
use super::probe::Probe;
use crate::brokers::Fault;
use crate::brokers::kafka::client::Client;
use crate::brokers::kafka::errors;
use crate::brokers::kafka::native::{Feed, Fetched};
use crate::brokers::kafka::record::Record;
use crate::brokers::kafka::view::{self, Conventions, Home};
use crate::clock;
use crate::model::capture::offsets::{Bookmark, Loss, Purpose};
use crate::model::cluster::Portion;
use crate::model::conventions::kafka_failures;
use crate::model::observation::Departure;
use crate::model::{Micros, Observation};

pub struct Topic {
    pub home: Home,
    pub purpose: Purpose,
    pub since: Micros,
    pub needed_at: Micros,
    pub lanes: Vec<Lane>,
    feeds: Vec<Option<Feed>>,
    incarnation: u64,
    portion: Option<Portion>,
    /// How far it is vouched for while it has no lane of ours.
    pub empty_through: Micros,
    /// Why it could not be described at the last look.
    pub undescribed: Option<Code>,
    /// The partition that last failed to be read, and why.
    unread: Option<(usize, Code)>,
}

impl Topic {
    pub fn resume(bookmark: Bookmark, portion: Option<Portion>, conventions: &Conventions) -> Self {
        let Bookmark {
            topic,
            purpose,
            incarnation,
            offsets,
            since,
            through,
            reached,
            needed_at,
            ..
        } = bookmark;
        let mut resumed = Self {
            portion,
            home: conventions.home(&topic),
            purpose,
            since,
            needed_at,
            feeds: Vec::new(),
            lanes: Vec::new(),
            incarnation,
            empty_through: through,
            undescribed: None,
            unread: None,
        };
        offsets.into_iter().for_each(|next| resumed.add_lane(Lane::new(next, through)));
        resumed.lanes.iter_mut().for_each(|lane| lane.reached = reached);
        resumed
    }

    fn add_lane(&mut self, mut lane: Lane) {
        let partition = self.lanes.len();
        lane.is_foreign =
            self.portion.as_ref().is_some_and(|it| !it.includes(&self.home.topic, partition));
        self.lanes.push(lane);
        self.feeds.push(None);
    }

    pub fn own_lanes(&self) -> impl Iterator<Item = &Lane> {
        self.lanes.iter().filter(|lane| !lane.is_foreign)
    }

    pub fn bookmark(&self) -> Bookmark {
        let is_gone = !self.lanes.is_empty() && self.undescribed.is_some_and(errors::is_missing);
        Bookmark {
            topic: self.home.topic.clone(),
            purpose: self.purpose,
            incarnation: self.incarnation,
            offsets: self.lanes.iter().map(|lane| lane.next).collect(),
            since: self.since,
            through: self.through(),
            reached: self.own_lanes().map(|lane| lane.reached).fold(self.through(), Micros::max),
            needed_at: self.needed_at,
            is_unreadable: is_gone || self.fault().is_some_and(|fault| fault.needs_a_person),
        }
    }

    pub fn through(&self) -> Micros {
        self.own_lanes().map(|lane| lane.through).min().unwrap_or(self.empty_through)
    }

    /// A topic that does not exist holds nothing that could be missed, so that is none.
    pub fn fault(&self) -> Option<Fault> {
        let code = self.undescribed.or(self.unread.map(|(_, code)| code));
        code.filter(|code| !errors::is_missing(*code))
            .map(|code| errors::of_topic(&self.home.topic, "Read", code))
    }

    pub fn close_feeds(&mut self) {
        self.feeds.fill_with(|| None);
        self.lanes.iter_mut().for_each(Lane::unplace);
    }

    pub fn has_feed(&self, partition: usize) -> bool {
        self.feeds[partition].is_some()
    }

    /// For each feed, the most memory that it has taken, and whether its lane is waiting for it.
    pub fn feed_loads(&self) -> impl Iterator<Item = (usize, bool)> {
        let feeds = self.feeds.iter().zip(&self.lanes);
        feeds.filter_map(|(feed, lane)| Some((feed.as_ref()?.most_held(), lane.is_starved())))
    }

    /// Takes in what the cluster says of it. `room` is how many more lanes there may be.
    pub fn describe(
        &mut self,
        described: Result<(u64, usize), Code>,
        asked_at: Micros,
        room: &mut usize,
    ) {
        self.undescribed = described.err();
        let Ok((incarnation, partitions)) = described else {
            // The places are kept: a broker that has just started may not know the topic yet.
            self.close_feeds();
            if self.undescribed.is_some_and(errors::is_missing) {
                self.empty_through = asked_at;
            }
            return;
        };
        let through = self.through();
        // Brokers before 2.8 give no id.
        let is_replaced = ![0, incarnation].contains(&self.incarnation) && incarnation != 0;
        if is_replaced {
            self.feeds.clear();
            self.lanes.clear();
            (self.since, self.empty_through, self.unread) = (through, through, None);
        }
        let Some(rest) = room.checked_sub(partitions.saturating_sub(self.lanes.len())) else {
            self.undescribed = Some(Code::QueueFull);
            return;
        };
        (*room, self.incarnation) = (rest, incarnation);
        while self.lanes.len() < partitions {
            let mut lane = Lane::new(None, through);
            lane.hole = is_replaced.then_some(Hole::Lost(0));
            self.add_lane(lane);
        }
    }

    /// Gives each lane its watermarks, and a feed if it has none.
    pub fn add_probe(&mut self, probe: &Probe, client: &Arc<Client>) {
        for (partition, (lane, feed)) in (0..).zip(self.lanes.iter_mut().zip(&mut self.feeds)) {
            let place = (self.home.topic.clone(), partition);
            let Some((stable, high)) = probe.ends(&place) else { continue };
            if feed.is_none()
                && let Some((low, first)) = probe.starts(&place, lane.next.is_none())
            {
                let start = lane.place(low..high, first.unwrap_or(high).min(high));
                match Feed::open(client, &place.0, partition, start) {
                    Ok(opened) => *feed = Some(opened),
                    Err(_) => lane.unplace(),
                }
            }
            lane.add_watermarks(stable, high, probe.asked_at);
        }
    }

    /// Fills a lane if it is running low, and settles it.
    pub fn fill(
        &mut self,
        partition: usize,
        conventions: &Conventions,
        losses: &mut Vec<Loss>,
        now: Micros,
    ) {
        let lane = &mut self.lanes[partition];
        let is_doubted = self.unread.is_some_and(|(failed, _)| failed == partition);
        if let Some(feed) = &mut self.feeds[partition] {
            let (home, purpose, earliest) = (&self.home, self.purpose, lane.through);
            let (mut failure, mut has_answered) = (None, false);
            if lane.is_running_low() {
                lane.fill(|| {
                    let fetched = match feed
                        .poll(|record| entry(record, home, purpose, earliest, conventions))
                    {
                        Fetched::Record(entry) => Ok(entry),
                        Fetched::End(end) => Err(end),
                        Fetched::Failed(code) => {
                            failure = Some(code);
                            return None;
                        }
                        Fetched::Nothing => return None,
                    };
                    has_answered = true;
                    Some(fetched)
                });
            }
            match failure {
                Some(Code::AutoOffsetReset) => {
                    self.feeds[partition] = None;
                    lane.unplace();
                    lane.is_out_of_range = true;
                }
                Some(code) => {
                    self.unread = Some((partition, code));
                    lane.give_up_waiting();
                }
                None if has_answered && is_doubted => self.unread = None,
                None => {}
            }
        }
        if let Some((hole, period)) = lane.settle(now) {
            self.since = self.since.max(period.through);
            if let Hole::Lost(offsets) = hole {
                losses.push(Loss { topic: self.home.topic.clone(), period, offsets });
            }
        }
    }
}

fn entry(
    record: &Record,
    home: &Home,
    purpose: Purpose,
    earliest: Micros,
    conventions: &Conventions,
) -> Entry {
    let sent = view::moment(record, Some(earliest), clock::now());
    let observation = match purpose {
        Purpose::DeadLetters => departure(record, home, sent.estimate(), conventions),
        _ => conventions
            .sighting(home, (record.partition, record.offset), record, sent)
            .map(|sighting| Observation::Message(Box::new(sighting))),
    };
    Entry { offset: record.offset, time: sent.estimate(), observation }
}

/// Only a dead letter that was a request bears on a flow.
fn departure(
    record: &Record,
    home: &Home,
    at: Micros,
    conventions: &Conventions,
) -> Option<Observation> {
    let failure = kafka_failures::read(record.view())?;
    let (origin, place) = (failure.topic?, failure.partition.zip(failure.offset)?);
    let sent = view::moment(record, None, at);
    let request = conventions.sighting(&conventions.home(&origin), place, record, sent)?;
    request.asks_for_reply().filter(|_| conventions.rules.may_trace(&origin))?;
    let message_id = Some(record.id().to_string().into());
    Some(Observation::Departed(
        request.locator,
        Departure::DeadLettered { at, queue: home.topic.clone(), message_id },
    ))
}
