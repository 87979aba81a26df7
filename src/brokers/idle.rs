//! An adapter with no nodes, for tests and benchmarks that feed the pipeline by hand.

use async_trait::async_trait;

use super::checks::{CleanupReport, DoctorReport};
use super::{Broker, Node, NodeHealth};
use crate::model::capture::profile::SourceProfile;
use crate::model::repair::QueueSemantics;

pub struct IdleBroker(pub SourceProfile);

#[async_trait]
impl Broker for IdleBroker {
    fn profile(&self) -> SourceProfile {
        self.0
    }

    fn queue_semantics(&self) -> QueueSemantics {
        QueueSemantics::default()
    }

    fn nodes(&self) -> Vec<Node> {
        Vec::new()
    }

    fn health(&self) -> Vec<NodeHealth> {
        Vec::new()
    }

    async fn run_checks(&self) -> Vec<DoctorReport> {
        Vec::new()
    }

    async fn clean_up(&self) -> Vec<CleanupReport> {
        Vec::new()
    }

    async fn close(&self) {}
}
