//! The correlator's part in a cluster: it hands the flows of other members' shards to them.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::state::Sharing;
use crate::actors::correlator::Work;
use crate::actors::supervisor::Address;
use crate::cluster::Question;
use crate::model::cluster::ShardTable;
use crate::model::correlate::tracker::{Bequest, Estate};
use crate::model::{Micros, Name, Tracker};

const PATIENCE: Duration = Duration::from_secs(4);
/// Readers follow a change one after the other, and until all have, messages come to the old owner.
const UNREST: Micros = Micros::seconds(10);
/// Between searches for flows that are not ours: after a change, and otherwise.
const PERIODS: (Micros, Micros) = (Micros::millis(200), Micros::seconds(2));

#[derive(Serialize, Deserialize)]
pub struct Inherit {
    pub broker: Name,
    pub estate: Estate,
}

impl Question for Inherit {
    const NAME: &str = "inherit";
    /// Whether it was taken.
    type Answer = bool;
}

/// When one broker's flows were last searched.
#[derive(Default)]
pub struct Schedule {
    table: Option<Arc<ShardTable>>,
    changed_at: Micros,
    due_at: Micros,
}

impl Schedule {
    pub fn is_due(&mut self, sharing: &Sharing, now: Micros) -> bool {
        let table = sharing.share().table.clone();
        if self.table.replace(table.clone()).is_none_or(|last| !Arc::ptr_eq(&last, &table)) {
            (self.changed_at, self.due_at) = (now, now);
        }
        let is_due = now >= self.due_at && table.members.len() > 1;
        if is_due {
            self.due_at = now + if now - self.changed_at < UNREST { PERIODS.0 } else { PERIODS.1 };
        }
        is_due
    }
}

/// Each outcome comes back as [`Work::Bequeathed`].
pub fn begin(
    (index, name): (usize, &Name),
    tracker: &mut Tracker,
    sharing: &Sharing,
    correlator: &Address<Work>,
) {
    let Ok(underway) = sharing.handovers.clone().try_read_owned().map(Arc::new) else { return };
    let table = sharing.share().table.clone();
    let links: Vec<_> = table.members.iter().map(|member| sharing.cluster.link(member)).collect();
    let bequests =
        tracker.bequeath(|key| Some(table.owner(key)).filter(|heir| links[*heir].is_some()));
    for (heir, Bequest { estate, rows }) in bequests {
        let Some(link) = links[heir].clone() else { continue };
        let (question, correlator, underway) =
            (Inherit { broker: name.clone(), estate }, correlator.clone(), underway.clone());
        tokio::spawn(async move {
            let is_taken = link.ask(&question, PATIENCE).await == Ok(true);
            let returned = (!is_taken).then_some(question.estate);
            correlator.send(Work::Bequeathed { broker: index, rows, returned }).await;
            drop(underway);
        });
    }
}
