//! Admin requests about consumer groups. What `admin` says of blocking and ownership holds here
//! too.
//!
//! These requests avoid two bugs of librdkafka 2.16 that end the process:
//!
//! - A request for which librdkafka looks up the coordinator is freed twice if it times out. So
//!   each request names its broker.
//! - The answer "not the coordinator" is passed to the client's own group. So the client that asks
//!   for offsets has a group id.

use std::ptr::null;

use rdkafka::bindings::{self as sys, rd_kafka_consumer_group_state_t as State};
use rdkafka::error::RDKafkaErrorCode as Code;

use super::Offsets;
use super::admin::{Event, Owned, array, c_string, entries, failure, name};
use crate::brokers::kafka::client::{Client, GroupClient};
use crate::model::Name;

#[derive(Debug, Default)]
pub struct Group {
    /// Each member's client id, host and assigned partitions.
    pub members: Vec<(Name, Name, Offsets)>,
    pub commits: Offsets,
}

impl Client {
    fn request_of(
        &self,
        broker: i32,
        submit: impl FnOnce(*mut sys::rd_kafka_AdminOptions_t, *mut sys::rd_kafka_queue_t),
    ) -> Result<Event, Code> {
        if broker < 0 {
            return Err(Code::InvalidArgument);
        }
        self.request(|options, queue| {
            let mut problem = [0; 128];
            // SAFETY: the options are alive, and take any broker that is not negative.
            unsafe {
                sys::rd_kafka_AdminOptions_set_broker(
                    options,
                    broker,
                    problem.as_mut_ptr(),
                    problem.len(),
                );
            }
            submit(options, queue);
        })
    }

    /// The groups that `broker` coordinates and that the user may describe.
    pub fn group_names(&self, broker: i32) -> Result<Vec<Name>, Code> {
        self.list_groups(broker, |_| true)
    }

    /// Like [`Self::group_names`], but only the groups that have members.
    pub fn active_group_names(&self, broker: i32) -> Result<Vec<Name>, Code> {
        let idle =
            [State::RD_KAFKA_CONSUMER_GROUP_STATE_EMPTY, State::RD_KAFKA_CONSUMER_GROUP_STATE_DEAD];
        self.list_groups(broker, |state| !idle.contains(&state))
    }

    fn list_groups(
        &self,
        broker: i32,
        is_wanted: impl Fn(State) -> bool,
    ) -> Result<Vec<Name>, Code> {
        // SAFETY: see the top of this file.
        unsafe {
            let event = self.request_of(broker, |options, queue| {
                sys::rd_kafka_ListConsumerGroups(self.native(), options, queue);
            })?;
            let result = sys::rd_kafka_event_ListConsumerGroups_result(event.0);
            let errors =
                array(|count| sys::rd_kafka_ListConsumerGroups_result_errors(result, count));
            errors.iter().try_for_each(|error| failure(*error))?;
            let groups =
                array(|count| sys::rd_kafka_ListConsumerGroups_result_valid(result, count));
            Ok(groups
                .iter()
                .filter(|group| is_wanted(sys::rd_kafka_ConsumerGroupListing_state(**group)))
                .map(|group| name(sys::rd_kafka_ConsumerGroupListing_group_id(*group)))
                .collect())
        }
    }
}

impl GroupClient {
    pub fn group(&self, id: &str, coordinator: i32) -> Result<Group, Code> {
        Ok(Group {
            members: self.members(id, coordinator)?,
            commits: self.commits(id, coordinator)?,
        })
    }

    fn members(&self, id: &str, coordinator: i32) -> Result<Vec<(Name, Name, Offsets)>, Code> {
        let id = c_string(id)?;
        let mut members = Vec::new();
        // SAFETY: see the top of this file.
        unsafe {
            let event = self.request_of(coordinator, |options, queue| {
                sys::rd_kafka_DescribeConsumerGroups(
                    self.native(),
                    &mut id.as_ptr(),
                    1,
                    options,
                    queue,
                );
            })?;
            let result = sys::rd_kafka_event_DescribeConsumerGroups_result(event.0);
            for &found in
                array(|count| sys::rd_kafka_DescribeConsumerGroups_result_groups(result, count))
            {
                failure(sys::rd_kafka_ConsumerGroupDescription_error(found))?;
                for index in 0..sys::rd_kafka_ConsumerGroupDescription_member_count(found) {
                    let member = sys::rd_kafka_ConsumerGroupDescription_member(found, index);
                    let assignment = sys::rd_kafka_MemberDescription_assignment(member);
                    members.push((
                        name(sys::rd_kafka_MemberDescription_client_id(member)),
                        name(sys::rd_kafka_MemberDescription_host(member)),
                        entries(sys::rd_kafka_MemberAssignment_partitions(assignment)),
                    ));
                }
            }
        }
        Ok(members)
    }

    fn commits(&self, id: &str, coordinator: i32) -> Result<Offsets, Code> {
        let id = c_string(id)?;
        // SAFETY: see the top of this file.
        unsafe {
            let asked = sys::rd_kafka_ListConsumerGroupOffsets_new(id.as_ptr(), null());
            let mut asked = Owned(asked, sys::rd_kafka_ListConsumerGroupOffsets_destroy);
            let event = self.request_of(coordinator, |options, queue| {
                sys::rd_kafka_ListConsumerGroupOffsets(
                    self.native(),
                    &mut asked.0,
                    1,
                    options,
                    queue,
                );
            })?;
            let result = sys::rd_kafka_event_ListConsumerGroupOffsets_result(event.0);
            let found =
                array(|count| sys::rd_kafka_ListConsumerGroupOffsets_result_groups(result, count));
            let &found = found.first().ok_or(Code::Partial)?;
            failure(sys::rd_kafka_group_result_error(found))?;
            Ok(entries(sys::rd_kafka_group_result_partitions(found)))
        }
    }
}

#[cfg(test)]
mod tests {
    use rdkafka::mocking::{MockCluster, MockCoordinator};
    use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

    use super::*;
    use crate::brokers::kafka::client::Settings;

    /// A real coordinator cannot be made to move or fail between two given requests.
    #[test]
    fn a_coordinator_that_moves_or_is_long_gone_is_an_error_and_no_crash() {
        let cluster = MockCluster::new(2).unwrap();
        cluster.coordinator(MockCoordinator::Group("billing".into()), 1).unwrap();
        let client = Settings::plain(&cluster.bootstrap_servers()).group_client("billing").unwrap();
        let moved = RDKafkaRespErr::RD_KAFKA_RESP_ERR_NOT_COORDINATOR;
        cluster.request_errors(RDKafkaApiKey::OffsetFetch, &[moved]);
        assert_eq!(client.commits("billing", 1), Err(Code::NotCoordinator));

        cluster.broker_down(1).unwrap();
        assert!((0..3).any(|_| client.commits("billing", 1) == Err(Code::OperationTimedOut)));
        cluster.broker_up(1).unwrap();
        assert!((0..10).any(|_| client.commits("billing", 1) == Ok(Offsets::new())));
    }
}
