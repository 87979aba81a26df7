//! The `QueueMutator` for RabbitMQ: a job's checks, and the entry points to the modules that act.

use std::collections::BTreeMap;

use async_trait::async_trait;

use super::copy::Routing;
use super::head::QuorumHead;
use super::monitor::Monitor;
use super::target::Follower;
use super::{READING_NOTE, RabbitDlq, batch, read_safety};
use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::catalog::Queue;
use crate::brokers::rabbitmq::{names, permissions};
use crate::brokers::repair::{
    Batch, HeadReader, Journal, Limits, QueueMutator, ReplayMonitor, Transfer,
};
use crate::model::Name;
use crate::model::explain::plural::counted;
use crate::model::repair::{Action, Item, QueueState, TargetCheck};
use crate::model::text::printable;

const MANY: u64 = 1_000;
/// The most origins whose permissions are checked, for a queue that cannot be scanned.
const MOST_ORIGINS_CHECKED: usize = 20;

impl RabbitDlq {
    pub async fn check_permissions(&self, source: &str, target: &str) -> Result<(), BrokerError> {
        let session = self.connection.link().await?.session.clone();
        permissions::check_repair(&session, source, target).await
    }

    /// Checks in advance for anything that would stop a job while it holds unacknowledged messages.
    pub(super) async fn check_head_job(
        &self,
        queue: &Queue,
        action: Action,
    ) -> Result<(), BrokerError> {
        if self.expects_amqp10(queue).await? {
            return Err(read_safety::amqp10_refusal(queue));
        } else if action.may_destroy() {
            return Ok(());
        }
        let holding_queue = names::holding_queue(&queue.name);
        self.check_holding_queue(&holding_queue).await?;
        if action == Action::Replay {
            let origins = self.discovery.feeders(&queue.name);
            for origin in origins.iter().take(MOST_ORIGINS_CHECKED) {
                self.check_permissions(&queue.name, &origin.name).await?;
            }
        }
        self.check_permissions(&queue.name, &holding_queue).await
    }

    /// Checks the further queues that unrouted messages go to. The job knows only of the first.
    async fn check_other_targets(
        &self,
        Transfer { action, source, target, items, .. }: &Transfer<'_>,
        check: &mut TargetCheck,
    ) -> Result<(), BrokerError> {
        let mut others = BTreeMap::<Name, Vec<&Item>>::new();
        for item in *items {
            let routing = Routing::from_handle(item.handle.as_deref()).unwrap_or_default();
            for name in routing.other_targets {
                others.entry(name).or_default().push(item);
            }
        }
        for (name, items) in others {
            if !self.lookup.is_job_running() {
                self.check_permissions(&source.name, &name).await?;
            }
            let count = counted(items.len() as u64, "message");
            let first = &target.name;
            check.warnings.push(format!("{name} also gets {count} for {first}, as their exchange routes to both; the trial waits only for the consumers of {first}"));
            if let Some(mut follower) = Follower::open(self, *action, &source.name, &name).await? {
                follow(&mut follower, &items, check).await?;
            }
        }
        Ok(())
    }
}

/// Adds to `check` the items whose copies the follower's target must not be sent, and its warnings.
async fn follow(
    follower: &mut Follower,
    items: &[&Item],
    check: &mut TargetCheck,
) -> Result<(), BrokerError> {
    let mut depends_on_headers = false;
    for item in items {
        let Some(next_hop) = follower.next_hop_by_handle(item.handle.as_deref()).await? else {
            continue;
        };
        depends_on_headers |= next_hop.depends_on_headers;
        if let Some(reason) = &next_hop.refusal {
            check.skipped.push((item.id, reason.clone()));
        }
    }
    let sending = &follower.sending;
    check.warnings.extend(notes(&sending.target, sending.action, depends_on_headers));
    Ok(())
}

#[async_trait]
impl QueueMutator for RabbitDlq {
    async fn limits(
        &self,
        queue: &QueueState,
        action: Action,
        passed_over: u64,
    ) -> Result<Limits, BrokerError> {
        if action == Action::Expire {
            return Err(BrokerError::input("RabbitMQ cannot be told to expire a message")
                .with_remedy("move or delete it instead"));
        }
        self.lookup.forget();
        let described = self.lookup.existing_queue(&queue.name).await?;
        read_safety::check_takeable(&described)?;
        let mut warnings = Vec::new();
        if queue.holding_queue.is_some() {
            self.check_head_job(&described, action).await?;
        } else {
            warnings.push(READING_NOTE.to_owned());
            if !described.is_classic() && described.argument("delivery-limit").is_none() {
                warnings.push("this quorum queue has no delivery limit, and must not be given one while it holds these messages: reads are still counted, and would count against it".to_owned());
            }
            if passed_over >= MANY && queue.counters.consumers > 0 {
                let passed_over = counted(passed_over, "message");
                warnings.push(format!("each batch reads again up to {passed_over} that the job leaves, so a low rate makes much work for the broker"));
            }
        }
        if !action.may_destroy() {
            warnings.push("a message leaves the queue only once its copy is confirmed, so a crash between the two leaves it in both".to_owned());
        }
        Ok(Limits { warnings, can_archive: true })
    }

    async fn check_source(
        &self,
        source: &QueueState,
        items: &[&Item],
    ) -> Result<Vec<(i64, Name)>, BrokerError> {
        self.find_lossy(&source.name, items).await
    }

    async fn check_target(&self, transfer: &Transfer<'_>) -> Result<TargetCheck, BrokerError> {
        let Transfer { action, source, target, items, .. } = transfer;
        if target.name == names::holding_queue(&source.name) {
            return self.check_holding_queue(&target.name).await.map(|_| TargetCheck::default());
        }
        if !self.lookup.is_job_running() {
            self.check_permissions(&source.name, &target.name).await?;
        }
        // A missing target is not an error here, as the batch defers that target's messages.
        let Some(mut follower) = Follower::open(self, *action, &source.name, &target.name).await?
        else {
            return Ok(TargetCheck::default());
        };
        // A preview that has only counted has no items to skip. If the target refused every
        // message, the whole queue would go to the holding queue.
        if source.holding_queue.is_some()
            && items.is_empty()
            && let Some(reason) = follower.refusal_of_all().await?
        {
            return Err(BrokerError::input(format!(
                "no message can be moved: {}",
                printable(&reason)
            )));
        }

        let mut check =
            TargetCheck { has_consumers: follower.sending.has_consumers, ..TargetCheck::default() };
        follow(&mut follower, items, &mut check).await?;
        if *action == Action::Replay {
            self.check_other_targets(transfer, &mut check).await?;
        }
        Ok(check)
    }

    async fn apply(&self, batch: &Batch<'_>, journal: &mut dyn Journal) -> Result<(), BrokerError> {
        self.lookup.allow_reuse();
        let outcome = batch::apply(self, batch, journal).await;
        let is_going_on = outcome.is_ok() && !journal.should_stop();
        if is_going_on {
            self.lookup.allow_reuse()
        } else {
            self.lookup.forget()
        }
        outcome
    }

    async fn finish(&self, source: &QueueState) {
        if self.paused(&source.name) > 0 {
            drop(self.lock_queue(&source.name).await);
        }
    }

    fn monitor(&self, source: &QueueState) -> Box<dyn ReplayMonitor> {
        self.lookup.forget();
        Box::new(Monitor::new(self, &source.name))
    }

    async fn open_head(
        &self,
        source: &QueueState,
        action: Action,
        target: Option<&str>,
    ) -> Result<Box<dyn HeadReader>, BrokerError> {
        self.lookup.forget();
        Ok(Box::new(QuorumHead::open(self, &source.name, action, target).await?))
    }
}

fn notes(target: &Queue, action: Action, depends_on_headers: bool) -> Vec<String> {
    let name = &target.name;
    let settings = &target.settings;
    let mut notes = Vec::new();
    if action == Action::Replay && settings.dead_letter.is_none() {
        notes.push(format!("{name} has no dead-letter exchange, so the broker discards a copy that its consumer rejects, and only the archive then has the message"));
    }
    if settings.has_length_limit() && settings.rejects_publish {
        notes.push(format!("{name} has a length limit, and is sent only what it has room for"));
    } else if settings.has_length_limit() {
        notes.push(format!("{name} drops its oldest messages at its length limit, so it is filled to half of that at most"));
    }
    if settings.message_ttl.is_some() && settings.dead_letter.is_none() {
        notes.push(format!("{name} has a message-ttl and no dead-letter exchange, so it is sent only a few messages ahead of its consumers"));
    } else if settings.message_ttl.is_some() {
        notes.push(format!(
            "{name} has a message-ttl, so a copy that is not consumed in time is dead-lettered"
        ));
    }
    if depends_on_headers {
        notes.push(format!("the dead letters of {name} are routed by their headers, so a message that no queue would take is skipped only when the job comes to it"));
    }
    notes
}
