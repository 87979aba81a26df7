//! Admin requests about topics and offsets, and the deletion of records.
//!
//! Each call blocks. librdkafka copies a call's arguments, and owns its answer until the event is
//! destroyed, so everything is copied out before that.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char};

use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::{Offset, TopicPartitionList, bindings as sys};

use super::{bytes_of, slice_of};
use crate::brokers::kafka::client::{Client, TIMEOUT};
use crate::model::{Name, Timestamp};

/// A topic and one of its partitions.
pub type TopicPartition = (Name, i32);
pub type Offsets = BTreeMap<TopicPartition, Result<i64, Code>>;

#[derive(Clone, Copy, Debug)]
pub enum Watermark {
    Low,
    High,
    /// Where the oldest open transaction starts, or else the high watermark.
    Stable,
}

#[derive(Clone, Debug, Default)]
pub struct Described {
    pub incarnation: u64,
    /// In the order of their numbers.
    pub partitions: Vec<Partition>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Partition {
    pub has_leader: bool,
}

/// Frees what librdkafka made for us.
pub(super) struct Owned<T>(pub *mut T, pub unsafe extern "C" fn(*mut T));

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: each is made with the function that frees its kind, and is freed once.
            unsafe { (self.1)(self.0) }
        }
    }
}

pub(super) type Event = Owned<sys::rd_kafka_event_t>;

impl Client {
    /// `submit` must start exactly one request, with the options and queue that it is given.
    pub(super) fn request(
        &self,
        submit: impl FnOnce(*mut sys::rd_kafka_AdminOptions_t, *mut sys::rd_kafka_queue_t),
    ) -> Result<Event, Code> {
        let millis = TIMEOUT.as_millis() as i32;
        let mut problem = [0; 128];
        // SAFETY: the client is alive, and the options and the queue outlive their use.
        unsafe {
            let any = sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_ANY;
            let options = sys::rd_kafka_AdminOptions_new(self.native(), any);
            let options = Owned(options, sys::rd_kafka_AdminOptions_destroy);
            sys::rd_kafka_AdminOptions_set_request_timeout(
                options.0,
                millis,
                problem.as_mut_ptr(),
                problem.len(),
            );
            let queue = Owned(sys::rd_kafka_queue_new(self.native()), sys::rd_kafka_queue_destroy);
            submit(options.0, queue.0);
            let event =
                Owned(sys::rd_kafka_queue_poll(queue.0, millis * 2), sys::rd_kafka_event_destroy);
            if event.0.is_null() {
                return Err(Code::OperationTimedOut);
            }
            checked(sys::rd_kafka_event_error(event.0), event)
        }
    }

    pub fn describe(
        &self,
        topics: &[Name],
    ) -> Result<BTreeMap<Name, Result<Described, Code>>, Code> {
        if topics.is_empty() {
            return Ok(BTreeMap::new());
        }
        let names: Vec<CString> =
            topics.iter().map(|name| c_string(name)).collect::<Result<_, _>>()?;
        let mut names: Vec<*const c_char> = names.iter().map(|name| name.as_ptr()).collect();
        // SAFETY: see the top of this file.
        unsafe {
            let asked =
                sys::rd_kafka_TopicCollection_of_topic_names(names.as_mut_ptr(), names.len());
            let asked = Owned(asked, sys::rd_kafka_TopicCollection_destroy);
            let event = self.request(|options, queue| {
                sys::rd_kafka_DescribeTopics(self.native(), asked.0, options, queue);
            })?;
            let result = sys::rd_kafka_event_DescribeTopics_result(event.0);
            let topics = array(|count| sys::rd_kafka_DescribeTopics_result_topics(result, count));
            let describe = |&topic: &*const sys::rd_kafka_TopicDescription_t| {
                let outcome = failure(sys::rd_kafka_TopicDescription_error(topic));
                (
                    name(sys::rd_kafka_TopicDescription_name(topic)),
                    outcome.map(|()| described(topic)),
                )
            };
            Ok(topics.iter().map(describe).collect())
        }
    }

    /// A topic's settings, with the defaults that it inherits.
    pub fn topic_config(&self, topic: &str) -> Result<BTreeMap<Name, Name>, Code> {
        let topic = c_string(topic)?;
        // SAFETY: see the top of this file.
        unsafe {
            let kind = sys::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC;
            let asked = sys::rd_kafka_ConfigResource_new(kind, topic.as_ptr());
            let mut asked = Owned(asked, sys::rd_kafka_ConfigResource_destroy);
            if asked.0.is_null() {
                return Err(Code::InvalidTopic);
            }
            let event = self.request(|options, queue| {
                sys::rd_kafka_DescribeConfigs(self.native(), &mut asked.0, 1, options, queue);
            })?;
            let result = sys::rd_kafka_event_DescribeConfigs_result(event.0);
            let found =
                array(|count| sys::rd_kafka_DescribeConfigs_result_resources(result, count));
            let &found = found.first().ok_or(Code::Partial)?;
            checked(sys::rd_kafka_ConfigResource_error(found), ())?;
            let setting = |&entry: &*const sys::rd_kafka_ConfigEntry_t| {
                (
                    name(sys::rd_kafka_ConfigEntry_name(entry)),
                    name(sys::rd_kafka_ConfigEntry_value(entry)),
                )
            };
            let entries = array(|count| sys::rd_kafka_ConfigResource_configs(found, count));
            Ok(entries.iter().map(setting).collect())
        }
    }

    pub fn offsets(&self, places: &[TopicPartition], request: Watermark) -> Result<Offsets, Code> {
        let offset = match request {
            Watermark::Low => Offset::Beginning,
            Watermark::High | Watermark::Stable => Offset::End,
        };
        let asked = list(places.iter().map(|place| (place, offset)))?;
        self.list_offsets(&asked, matches!(request, Watermark::Stable))
    }

    /// For each partition, the first offset stamped at or after the given time, or a negative
    /// offset if there is none.
    pub fn offsets_at(&self, times: &[(TopicPartition, Timestamp)]) -> Result<Offsets, Code> {
        let asked = times.iter().map(|(place, at)| (place, Offset::Offset(at.0.max(0) / 1_000)));
        self.list_offsets(&list(asked)?, false)
    }

    fn list_offsets(
        &self,
        asked: &TopicPartitionList,
        is_committed: bool,
    ) -> Result<Offsets, Code> {
        use sys::rd_kafka_IsolationLevel_t as Level;
        if asked.count() == 0 {
            return Ok(Offsets::new());
        }
        let level = match is_committed {
            true => Level::RD_KAFKA_ISOLATION_LEVEL_READ_COMMITTED,
            false => Level::RD_KAFKA_ISOLATION_LEVEL_READ_UNCOMMITTED,
        };
        // SAFETY: see the top of this file.
        unsafe {
            let event = self.request(|options, queue| {
                drop(Owned(
                    sys::rd_kafka_AdminOptions_set_isolation_level(options, level),
                    sys::rd_kafka_error_destroy,
                ));
                sys::rd_kafka_ListOffsets(self.native(), asked.ptr(), options, queue);
            })?;
            let result = sys::rd_kafka_event_ListOffsets_result(event.0);
            let infos = array(|count| sys::rd_kafka_ListOffsets_result_infos(result, count));
            let found =
                infos.iter().map(|info| sys::rd_kafka_ListOffsetsResultInfo_topic_partition(*info));
            let found = found.filter_map(|found| found.as_ref()).map(|found| entry(found));
            Ok(found.map(|(place, offset)| (place, offset.and_then(answered))).collect())
        }
    }

    /// Returns each partition's new low watermark.
    pub fn delete_before(&self, ends: &[(TopicPartition, i64)]) -> Result<Offsets, Code> {
        // A negative offset would mean all of the partition, with whatever has arrived since.
        let ends = list(ends.iter().map(|(place, end)| (place, Offset::Offset((*end).max(0)))))?;
        // SAFETY: see the top of this file.
        unsafe {
            let asked = sys::rd_kafka_DeleteRecords_new(ends.ptr());
            let mut asked = Owned(asked, sys::rd_kafka_DeleteRecords_destroy);
            let event = self.request(|options, queue| {
                sys::rd_kafka_DeleteRecords(self.native(), &mut asked.0, 1, options, queue);
            })?;
            let result = sys::rd_kafka_event_DeleteRecords_result(event.0);
            Ok(entries(sys::rd_kafka_DeleteRecords_result_offsets(result)))
        }
    }
}

pub(super) fn c_string(name: &str) -> Result<CString, Code> {
    CString::new(name).map_err(|_| Code::InvalidArgument)
}

fn list<'a>(
    offsets: impl Iterator<Item = (&'a TopicPartition, Offset)>,
) -> Result<TopicPartitionList, Code> {
    let mut list = TopicPartitionList::new();
    for ((topic, partition), offset) in offsets {
        c_string(topic)?;
        list.add_partition(topic, *partition)
            .set_offset(offset)
            .map_err(|_| Code::InvalidArgument)?;
    }
    Ok(list)
}

/// When a leader does not answer a request for offsets, librdkafka gives its partitions no error and
/// an invalid offset. Taken as an answer, that would make them look empty.
fn answered(offset: i64) -> Result<i64, Code> {
    let is_valid = Offset::from_raw(offset) != Offset::Invalid;
    is_valid.then_some(offset).ok_or(Code::RequestTimedOut)
}

fn checked<T>(error: sys::rd_kafka_resp_err_t, value: T) -> Result<T, Code> {
    match error.into() {
        Code::NoError => Ok(value),
        code => Err(code),
    }
}

// The functions below take pointers into an event that must still be alive.

pub(super) unsafe fn name(text: *const c_char) -> Name {
    String::from_utf8_lossy(unsafe { bytes_of(text) }).into()
}

pub(super) unsafe fn failure(error: *const sys::rd_kafka_error_t) -> Result<(), Code> {
    if error.is_null() { Ok(()) } else { checked(unsafe { sys::rd_kafka_error_code(error) }, ()) }
}

pub(super) unsafe fn array<'a, T>(get: impl FnOnce(*mut usize) -> *mut *const T) -> &'a [*const T] {
    let mut count = 0;
    let first = get(&mut count);
    unsafe { slice_of(first, count) }.unwrap_or_default()
}

unsafe fn entry(found: &sys::rd_kafka_topic_partition_t) -> (TopicPartition, Result<i64, Code>) {
    ((unsafe { name(found.topic) }, found.partition), checked(found.err, found.offset))
}

pub(super) unsafe fn entries(list: *const sys::rd_kafka_topic_partition_list_t) -> Offsets {
    unsafe {
        let found = list.as_ref().and_then(|list| slice_of(list.elems, list.cnt as usize));
        found.unwrap_or_default().iter().map(|found| entry(found)).collect()
    }
}

unsafe fn described(topic: *const sys::rd_kafka_TopicDescription_t) -> Described {
    unsafe {
        let id = sys::rd_kafka_TopicDescription_topic_id(topic);
        let found = array(|count| sys::rd_kafka_TopicDescription_partitions(topic, count));
        let mut partitions = vec![Partition::default(); found.len()];
        for &partition in found {
            let number = sys::rd_kafka_TopicPartitionInfo_partition(partition);
            let leader = sys::rd_kafka_TopicPartitionInfo_leader(partition);
            if let Some(slot) = partitions.get_mut(number as usize) {
                slot.has_leader = !leader.is_null() && sys::rd_kafka_Node_id(leader) >= 0;
            }
        }
        Described {
            incarnation: sys::rd_kafka_Uuid_least_significant_bits(id).cast_unsigned(),
            partitions,
        }
    }
}
