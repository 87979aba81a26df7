//! In a cluster, finds out which node one of this member's `urls` leads to, and whether the node is
//! reachable from here.

use std::time::Duration;

use tokio::sync::watch;

use super::state::NodeIdentity;
use crate::actors::Outcome;
use crate::actors::polling::Poller;
use crate::actors::sources::source::Source;
use crate::clock;
use crate::model::cluster::node_key;

const PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct NodeIdentifier(pub Source);

impl Poller for NodeIdentifier {
    type State = watch::Receiver<()>;

    async fn start(&self) -> Outcome<Self::State> {
        Ok(self.0.node.connection_changed.clone())
    }

    async fn poll(&self, connection: &mut Self::State) -> Outcome {
        let Source { broker, node, .. } = &self.0;
        connection.mark_unchanged();
        let identity = node.stats.identify().await;
        if let Some(cluster_state) = &broker.cluster_state {
            cluster_state.identities[node.index as usize].send_modify(|known| {
                if let Some(identity) = identity {
                    *known = Some(NodeIdentity { key: node_key(&identity), lost_at: None });
                } else if let Some(known) = known {
                    known.lost_at.get_or_insert_with(clock::now);
                }
            });
        }
        let _ = tokio::time::timeout(PERIOD, connection.changed()).await;
        Ok(())
    }
}
