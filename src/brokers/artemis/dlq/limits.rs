//! What a job on a queue runs into on Artemis.

use super::ArtemisDlq;
use crate::brokers::Fault;
use crate::brokers::artemis::control::Control;
use crate::brokers::artemis::core;
use crate::brokers::repair::Limits;
use crate::model::plural::agreeing;
use crate::model::repair::Action;
use crate::model::repair::QueueState;

/// A message takes more of the heap than it does on disk.
const MEMORY_FACTOR: u64 = 2;

impl ArtemisDlq {
    pub(super) async fn find_limits(
        &self,
        queue: &QueueState,
        action: Action,
        passed_over: u64,
    ) -> Result<Limits, Fault> {
        let (control, settings) =
            (self.connection.control()?, self.settings.of(&queue.address).await?);
        let mut limits =
            Limits { warnings: Vec::new(), can_archive: self.connection.link().is_ok() };
        let mut warn =
            |holds: bool, warning: &str| limits.warnings.extend(holds.then(|| warning.to_owned()));
        let paging = paging_load(&control, queue, passed_over).await;
        if let Some((needed, room)) =
            paging.map_err(|error| self.fault(&error, "read the queue's size"))?
        {
            let megabytes = needed.div_ceil(1_000_000);
            if needed > room {
                return Err(Fault::input(format!(
                    "{} is paged to disk, and to get past the messages that stay the broker would load about {megabytes} MB \
                     of them, more than half its free global-max-size; select from the head of the queue, with a limit and no filter or group, or raise that",
                    queue.name
                )));
            }
            warn(
                passed_over > 0,
                &format!(
                    "the queue is paged to disk: the broker may load up to {passed_over}, about {megabytes} MB, into its memory",
                    passed_over = agreeing(passed_over, "message that stays", "messages that stay")
                ),
            );
            warn(
                action == Action::Expire,
                "the broker expires only messages that are in its memory, so paged ones may be skipped",
            );
        }
        let has_expiry_address = settings
            .expiry_address
            .as_deref()
            .is_some_and(|name| !name.is_empty() && *name != *queue.address);
        warn(
            action == Action::Expire && !has_expiry_address,
            "the queue has no expiry address but its own, so the broker discards these messages or leaves them",
        );
        warn(
            !action.may_destroy(),
            "a moved message gets a new broker id, loses its expiration, and bypasses its new queue's filter and diverts",
        );
        warn(
            action == Action::Move,
            "the broker overwrites a moved message's origin, so a replay from there would bring it back here",
        );
        warn(
            action.may_destroy() && self.connection.link().is_ok(),
            "an AMQP message is archived as Core shows it, and would be restored as a Core message",
        );
        warn(
            settings.limits_message_count(),
            "the address has max-size-messages, and each AMQP message that was previewed counts towards that until the broker restarts",
        );
        Ok(limits)
    }
}

/// If the queue is paged: the memory that passing over so many messages takes, and that it may take.
async fn paging_load(
    control: &Control,
    queue: &QueueState,
    passed_over: u64,
) -> core::Result<Option<(u64, u64)>> {
    if !is_paging(control, queue).await? {
        return Ok(None);
    }
    let bytes: u64 = control.attribute(&format!("queue.{}", queue.name), "persistentSize").await?;
    let most: i64 = control.attribute("broker", "globalMaxSize").await?;
    let used: i64 = control.attribute("broker", "addressMemoryUsage").await?;
    let room =
        if most > 0 { most.saturating_sub(used).max(0).cast_unsigned() / 2 } else { u64::MAX };
    Ok(Some((
        (bytes / queue.counters.depth.max(1))
            .saturating_mul(passed_over)
            .saturating_mul(MEMORY_FACTOR),
        room,
    )))
}

pub(super) async fn is_paging(control: &Control, queue: &QueueState) -> core::Result<bool> {
    control.attribute(&format!("address.{}", queue.address), "paging").await
}
