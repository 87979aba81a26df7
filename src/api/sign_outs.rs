//! The console's sessions that have been signed out. Each member refuses their cookies from then on,
//! also after a restart.

use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::cluster::{Cluster, Rpc};
use crate::model::Timestamp;
use crate::query::QUERY_TIMEOUT;
use crate::store::{self, Database};
use crate::{clock, lock};

pub struct SignOuts {
    database: Database,
    cluster: Option<Arc<Cluster>>,
    /// Each session, with the time at which its cookie expires.
    sessions: Mutex<HashMap<String, Timestamp>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct SignedOut(String, Timestamp);

impl Rpc for SignedOut {
    const NAME: &str = "signed out";
    type Answer = ();
}

impl SignOuts {
    pub fn open(database: Database, cluster: Option<Arc<Cluster>>) -> store::Result<Arc<Self>> {
        let sessions = Mutex::new(database.sign_outs()?);
        let sign_outs = Arc::new(Self { database, cluster, sessions });
        if let Some(cluster) = &sign_outs.cluster {
            cluster.serve(&sign_outs, async |own: Arc<Self>, _, ended: SignedOut| {
                own.add_here(ended).await
            });
        }
        Ok(sign_outs)
    }

    pub fn has(&self, session: &str) -> bool {
        lock(&self.sessions).contains_key(session)
    }

    pub async fn add(&self, session: String, until: Timestamp) {
        let ended = SignedOut(session, until);
        self.add_here(ended.clone()).await;
        if let Some(cluster) = &self.cluster {
            cluster.ask_all(&ended, QUERY_TIMEOUT).await;
        }
    }

    async fn add_here(&self, SignedOut(session, until): SignedOut) {
        let (database, now) = (self.database.clone(), clock::now());
        {
            let mut sessions = lock(&self.sessions);
            sessions.retain(|_, until| *until >= now);
            sessions.insert(session.clone(), until);
        }
        let stored =
            tokio::task::spawn_blocking(move || database.add_sign_out(&session, until, now));
        if let Ok(Err(error)) = stored.await {
            tracing::warn!(
                "a sign-out holds only until the agent restarts, as it cannot be stored: {error}"
            );
        }
    }
}
