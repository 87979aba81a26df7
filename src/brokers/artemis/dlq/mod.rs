//! Finds one node's dead-letter queues, reads queues for jobs, and carries jobs out.

mod limits;
mod operations;
pub mod summary;

use std::ops::ControlFlow;
use std::sync::Arc;

use async_trait::async_trait;
use foldhash::HashSet;

use super::OWN_PREFIX;
use super::address_settings::AddressSettings;
use super::connection::Connection;
use super::core::CoreError;
use super::listing;
use super::scan::Scanner;
use crate::brokers::Fault;
use crate::brokers::bridge::{Acted, DeadLetters, Scope};
use crate::brokers::repair::{Limits, Visitor};
use crate::clock;
use crate::model::message::Message;
use crate::model::repair::{Action, Item};
use crate::model::repair::{MessageSummary, QueueState};
use crate::model::survey::QueueKind;
use crate::model::{Micros, Survey};

const SETTINGS_MEMORY: Micros = Micros::minutes(30);
/// A far longer one would make a frame for which newer brokers drop the connection.
const LONGEST_NAME: usize = 4_096;
const DROPS: &str = "is on an address whose full policy is DROP, and could discard it";
const FAILS: &str = "is on an address whose full policy is FAIL: if it fills, the job stops, and the broker may hide \
    the message that it refused until it restarts";

pub struct ArtemisDlq {
    connection: Arc<Connection>,
    settings: Arc<AddressSettings>,
}

impl ArtemisDlq {
    pub fn new(connection: Arc<Connection>, settings: Arc<AddressSettings>) -> Self {
        Self { connection, settings }
    }

    fn fault(&self, error: &CoreError, action: &str) -> Fault {
        self.connection.management_fault(error, action)
    }
}

/// Nothing for a message that has to go by its id.
fn batch_filter(batch: &[Item]) -> Option<String> {
    let handles: Option<Vec<&str>> = batch.iter().map(|item| item.handle.as_deref()).collect();
    handles.map(|handles| summary::filter(handles.into_iter()))
}

#[async_trait]
impl DeadLetters for ArtemisDlq {
    async fn learn(&self, survey: &Survey, most: usize) -> Result<bool, Fault> {
        let horizon = Some(clock::now() - SETTINGS_MEMORY);
        let lasting =
            survey.addresses.iter().filter(|(_, reading)| reading.kind() != QueueKind::Temporary);
        let mut due: Vec<_> =
            lasting.filter(|(address, _)| self.settings.read_at(address) < horizon).collect();
        due.sort_by_key(|(_, reading)| {
            reading.copies(|it| it.dead_lettered.saturating_add(it.expired)) == 0
        });
        for (address, _) in due.iter().take(most) {
            self.settings.of(address).await?;
        }
        Ok(due.len() <= most)
    }

    async fn may_watch(&self, address: &str) -> bool {
        self.connection.link().is_ok()
            && self
                .settings
                .of(address)
                .await
                .is_ok_and(|settings| !settings.limits_message_count())
    }

    async fn queue(&self, name: &str) -> Result<Option<QueueState>, Fault> {
        if name.len() > LONGEST_NAME {
            return Ok(None);
        }
        let found = listing::queue_named(&*self.connection.control()?, name).await;
        let Some(mut queue) = found.map_err(|error| self.fault(&error, "list queues"))? else {
            return Ok(None);
        };
        let settings = self.settings.of(&queue.address).await?;
        let policies = [settings.address_full_message_policy, settings.page_full_message_policy];
        queue.hazard = queue.hazard.or(policies
            .iter()
            .flatten()
            .any(|policy| policy == "DROP")
            .then_some(DROPS));
        queue.caveat = policies.iter().flatten().any(|policy| policy == "FAIL").then_some(FAILS);
        queue.kind = self
            .settings
            .graveyard(&queue.address)
            .or(self.settings.graveyard(name))
            .unwrap_or(queue.kind);
        Ok(Some(queue))
    }

    async fn scan(
        &self,
        queue: &str,
        scope: Scope<'_>,
        visit: Visitor<'_, MessageSummary>,
    ) -> Result<(), Fault> {
        let filter = match scope {
            Scope::All => None,
            Scope::Filter(filter) => Some(filter.to_owned()),
            Scope::Replayed { newest_id, .. } => {
                Some(format!("{} > {newest_id}", summary::ORIGINAL_ID))
            }
        };
        Scanner::new(self.connection.clone())
            .summaries(queue, filter.as_deref(), visit)
            .await
            .map(drop)
    }

    async fn limits(
        &self,
        queue: &QueueState,
        action: Action,
        passed_over: u64,
    ) -> Result<Limits, Fault> {
        self.find_limits(queue, action, passed_over).await
    }

    fn batch_length(&self, items: &[Item]) -> usize {
        summary::fitting(items.iter().map_while(|item| item.handle.as_deref())).max(1)
    }

    async fn read_whole(
        &self,
        queue: &str,
        batch: &[Item],
        visit: Visitor<'_, (i64, Message)>,
    ) -> Result<(), Fault> {
        let mut wanted: HashSet<_> = batch.iter().map(|item| item.id).collect();
        let mut visit = |(summary, message): (MessageSummary, Message)| {
            let is_stopped = wanted.remove(&summary.id) && visit((summary.id, message)).is_break();
            if is_stopped || wanted.is_empty() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        };
        let scanner = Scanner::new(self.connection.clone());
        scanner.messages(queue, batch_filter(batch).as_deref(), &mut visit).await.map(drop)
    }

    async fn act(
        &self,
        queue: &QueueState,
        action: Action,
        batch: &[Item],
    ) -> Result<Acted, Fault> {
        let acted = operations::act(&*self.connection.control()?, queue, action, batch).await;
        acted
            .map(Acted::Count)
            .map_err(|error| self.fault(&error, &format!("{action} messages of {:?}", queue.name)))
    }
}
