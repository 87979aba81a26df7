//! Passes a broker's log into the pipeline, from where the last run left off.

use std::sync::Arc;

use ractor::{Actor, ActorRef};

use super::Outcome;
use super::watched::{Round, Source};
use crate::brokers::{Cursor, Log};
use crate::store::{Database, Reader};

#[derive(Clone)]
pub struct LogReader {
    pub source: Source,
    pub log: Arc<dyn Log>,
    pub database: Database,
}

impl Actor for LogReader {
    type Msg = Round;
    type State = Box<dyn Cursor>;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Round>, (): ()) -> Outcome<Self::State> {
        let broker = &self.source.broker;
        // After a crash of this actor, what it sent last may not have been committed yet.
        let sent = broker.checkpoint.borrow().clone();
        let bookmarks = match sent {
            Some(sent) => sent.bookmarks.clone(),
            None => {
                let (database, name) = (self.database.clone(), broker.config.name.clone());
                tokio::task::spawn_blocking(move || Reader::open(&database)?.bookmarks(&name))
                    .await??
            }
        };
        myself.cast(Round)?;
        Ok(self.log.open(bookmarks))
    }

    async fn handle(
        &self,
        myself: ActorRef<Round>,
        Round: Round,
        cursor: &mut Self::State,
    ) -> Outcome {
        let (mut observations, checkpoint) = cursor.advance().await;
        observations.push(crate::model::Observation::Checkpoint(Box::new(checkpoint.clone())));
        self.source.intake.send(observations).await;
        self.source.broker.checkpoint.send_replace(Some(Arc::new(checkpoint)));
        Ok(myself.cast(Round)?)
    }
}
