//! In a cluster, finds out which node one of our URLs leads to, and whether it can be read from here.

use std::time::Duration;

use ractor::{Actor, ActorRef};
use tokio::sync::watch;

use super::state::NodeIdentity;
use crate::actors::Outcome;
use crate::actors::watched::{Round, Source};
use crate::model::cluster::node_key;
use crate::{clock, lock};

const PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct NodeIdentifier(pub Source);

impl Actor for NodeIdentifier {
    type Msg = Round;
    type State = watch::Receiver<()>;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Round>, (): ()) -> Outcome<Self::State> {
        myself.cast(Round)?;
        Ok(self.0.node.connection_changed.clone())
    }

    async fn handle(
        &self,
        myself: ActorRef<Round>,
        Round: Round,
        connection: &mut Self::State,
    ) -> Outcome {
        let Source { broker, node, .. } = &self.0;
        connection.mark_unchanged();
        let identity = node.topology.identify().await;
        if let Some(cluster_state) = &broker.cluster_state {
            let identities = &mut lock(&cluster_state.peer_state).identities;
            if let Some(identity) = identity {
                identities
                    .insert(node.index, NodeIdentity { key: node_key(&identity), lost_at: None });
            } else if let Some(known) = identities.get_mut(&node.index) {
                known.lost_at.get_or_insert_with(clock::now);
            }
        }
        let _ = tokio::time::timeout(PERIOD, connection.changed()).await;
        Ok(myself.cast(Round)?)
    }
}
