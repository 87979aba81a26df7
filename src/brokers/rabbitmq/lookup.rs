//! Reads the settings of queues and exchanges for reads and jobs.
//!
//! Every answer is fresh, except while a job runs. The job's batches then share cached answers
//! briefly, as reading everything again for each batch would use up `safety.management_rate`.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

use super::catalog::{self, Queue};
use super::management::Management;
use super::names;
use super::policies::Policies;
use super::routing::Exchange;
use crate::brokers::BrokerError;
use crate::lock;
use crate::model::Name;
use crate::model::text::printable;

const LONGEST_REUSE: Duration = Duration::from_secs(2);
/// A job counts as running until this long after it last acted.
const JOB_PAUSE: Duration = Duration::from_millis(1_200);

pub fn alarm() -> BrokerError {
    BrokerError::transient("the broker takes no messages during its memory or disk alarm")
        .with_remedy("see the nodes in the management UI, or `rabbitmq-diagnostics alarms`")
}

#[derive(Default)]
struct Answers {
    job_seen_at: Option<Instant>,
    oldest_at: Option<Instant>,
    policies: Option<Arc<Policies>>,
    queues: HashMap<Name, Arc<Queue>>,
    exchanges: HashMap<Name, Arc<Exchange>>,
    has_no_alarm: bool,
}

pub struct Lookup {
    pub management: Arc<Management>,
    answers: Mutex<Answers>,
}

impl Lookup {
    pub fn new(management: Arc<Management>) -> Self {
        Self { management, answers: Mutex::default() }
    }

    /// Allows cached answers to be reused for a short time. Called whenever a job acts.
    pub fn allow_reuse(&self) {
        lock(&self.answers).job_seen_at = Some(Instant::now());
    }

    /// Clears the cache. Called when a person asks for something, as they may just have changed a
    /// setting.
    pub fn forget(&self) {
        *lock(&self.answers) = Answers::default();
    }

    pub fn is_job_running(&self) -> bool {
        lock(&self.answers).job_seen_at.is_some_and(|at| at.elapsed() < JOB_PAUSE)
    }

    fn reuse<T>(&self, find: impl FnOnce(&Answers) -> Option<T>) -> Option<T> {
        let is_job_running = self.is_job_running();
        let mut answers = lock(&self.answers);
        if answers.oldest_at.is_some_and(|at| at.elapsed() > LONGEST_REUSE) {
            *answers = Answers { job_seen_at: answers.job_seen_at, ..Answers::default() };
        }
        find(&answers).filter(|_| is_job_running)
    }

    fn keep(&self, add: impl FnOnce(&mut Answers)) {
        let mut answers = lock(&self.answers);
        answers.oldest_at.get_or_insert_with(Instant::now);
        add(&mut answers);
    }

    pub async fn policies(&self) -> Result<Arc<Policies>, BrokerError> {
        if let Some(policies) = self.reuse(|answers| answers.policies.clone()) {
            return Ok(policies);
        }
        let management = &self.management;
        let (users, operators, facts) = tokio::try_join!(
            management.list("policies", &[]),
            management.list("operator-policies", &[]),
            management.facts()
        )?;
        let has_default_delivery_limit = facts.is_at_least([4, 0]);
        let policies = Arc::new(Policies { users, operators, has_default_delivery_limit });
        self.keep(|answers| answers.policies = Some(policies.clone()));
        Ok(policies)
    }

    /// A queue with its effective settings.
    pub async fn queue(&self, name: &str) -> Result<Option<Arc<Queue>>, BrokerError> {
        self.queue_under(name, None).await
    }

    /// As `queue`, for a caller that may have read the policies already.
    pub async fn queue_under(
        &self,
        name: &str,
        policies: Option<&Policies>,
    ) -> Result<Option<Arc<Queue>>, BrokerError> {
        if names::is_internal(name) || name.len() > u8::MAX.into() {
            return Ok(None);
        }
        if let Some(queue) = self.reuse(|answers| answers.queues.get(name).cloned()) {
            return Ok(Some(queue));
        }
        let Some(mut queue) = catalog::describe(&self.management, name).await? else {
            return Ok(None);
        };
        queue.settings = match policies {
            Some(policies) => policies.settings(&queue),
            None => self.policies().await?.settings(&queue),
        };
        let queue = Arc::new(queue);
        self.keep(|answers| drop(answers.queues.insert(name.into(), queue.clone())));
        Ok(Some(queue))
    }

    pub async fn existing_queue(&self, name: &str) -> Result<Arc<Queue>, BrokerError> {
        self.queue(name).await?.ok_or_else(|| {
            BrokerError::input(format!("the queue {} no longer exists", printable(name)))
        })
    }

    /// An exchange with its bindings and its effective alternate exchange.
    pub async fn exchange(
        &self,
        name: &str,
        policies: &Policies,
    ) -> Result<Arc<Exchange>, BrokerError> {
        if let Some(exchange) = self.reuse(|answers| answers.exchanges.get(name).cloned()) {
            return Ok(exchange);
        }
        let exchange = Exchange::read(&self.management, name).await?;
        let exchange = Arc::new(exchange.under(name, policies));
        self.keep(|answers| drop(answers.exchanges.insert(name.into(), exchange.clone())));
        Ok(exchange)
    }

    /// Fails during a resource alarm. This asks the management API, because a connection hears of
    /// an alarm only after it has published, and by then its copies are in doubt.
    pub async fn check_no_alarm(&self) -> Result<(), BrokerError> {
        if self.reuse(|answers| answers.has_no_alarm.then_some(())).is_some() {
            return Ok(());
        }
        if self.management.has_alarm().await? {
            return Err(alarm());
        }
        self.keep(|answers| answers.has_no_alarm = true);
        Ok(())
    }
}
